"""Finds this process's rank in a distributed job, and how many ranks share its machine.

A torch.distributed process group answers first. Before one exists, and in processes that have none, the launcher's
variables do. Nothing here imports torch.
"""

import contextlib
import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from headrace.errors import UsageError
from headrace.system import batch_schedulers, compat

# Each launcher's variables for the rank and for the number of ranks. The innermost launcher comes first.
_TORCH = ("RANK", "WORLD_SIZE")
_PMI = ("PMI_RANK", "PMI_SIZE")
_SRUN = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")  # A batch script is one process, whatever --ntasks is.
_LAUNCHERS = (
    _TORCH,
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    _PMI,
    _SRUN,
)
_LOCAL_SIZES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",  # MPICH and Intel MPI.
    "PMI_LOCAL_SIZE",  # Cray.
)
_NODE_COUNTS = ("GROUP_WORLD_SIZE", "NNODES", "NUM_NODES", "SLURM_NNODES")


class StoreAddress(NamedTuple):
    """The place where the key-value store of a process group is: a host and a port, or a file's path and no port."""

    location: str
    port: int | None


class DataLoaderWorker(NamedTuple):
    id: int
    workers: int
    iterable: bool  # Whether its data set is an IterableDataset, which every worker iterates for itself.


def process_group() -> Any:
    """Return torch.distributed's default process group, or None."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.group.WORLD
    return None


def store_address(environment: Mapping[str, str] = os.environ) -> StoreAddress | None:
    """Return the address of the default process group's store: its own, or else the one that the launcher gave."""
    if not process_group():
        host, port = environment.get("MASTER_ADDR"), batch_schedulers.number(environment, "MASTER_PORT")
        return StoreAddress(host, port) if host and port else None
    store = compat.default_store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if hasattr(store, "port"):
        return StoreAddress(store.host, store.port)
    return StoreAddress(store.path, None) if hasattr(store, "path") else None


def dataloader_worker() -> DataLoaderWorker | None:
    """Return which worker of a torch DataLoader this process is, or None if it is none."""
    data = sys.modules.get("torch.utils.data")
    if not (data and (worker := data.get_worker_info())):
        return None
    return DataLoaderWorker(worker.id, worker.num_workers, isinstance(worker.dataset, data.IterableDataset))


def rank_and_world(environment: Mapping[str, str] = os.environ) -> tuple[int, int]:
    """Return this process's rank and the number of ranks. With no launcher it is rank 0 of 1."""
    if group := process_group():
        return group.rank(), group.size()
    unranked = 0  # A WORLD_SIZE that came with no RANK.
    for names in _LAUNCHERS:
        rank, world = (environment.get(name, "").strip() for name in names)
        if not world or _only_inherited(names, environment):
            continue
        if names == _TORCH and not rank and world.isdecimal():
            unranked = int(world)
        elif rank.isdecimal() and world.isdecimal() and int(rank) < int(world):
            if unranked <= 1 or unranked == int(world):  # Batch scripts often export WORLD_SIZE for srun's tasks.
                return int(rank), int(world)
        elif world != "1":
            raise _no_rank(names, environment)
    return (_lightning_rank(unranked, environment), unranked) if unranked > 1 else (0, 1)


def local_ranks(environment: Mapping[str, str] = os.environ) -> int:
    """Return how many ranks of this job run on this machine, at least 1."""
    for name in _LOCAL_SIZES:
        if ranks := batch_schedulers.number(environment, name):
            return ranks
    if (tasks := batch_schedulers.slurm_tasks_here(environment)) > 1:
        return tasks
    if group := process_group():
        address = store_address()
        world, host = group.size(), address.location if address and address.port else ""
    elif "LOCAL_RANK" in environment:
        world, host = batch_schedulers.number(environment, "WORLD_SIZE"), environment.get("MASTER_ADDR", "")
    else:
        return 1
    if per_node := _ranks_per_node(world, environment):
        return per_node
    if host in ("", "localhost", "::1") or host.startswith("127."):
        return max(1, world)
    cuda = sys.modules.get("torch.cuda")
    devices: int = cuda.device_count() if cuda and cuda.is_initialized() else 0  # There is usually a rank for each.
    return max(batch_schedulers.number(environment, "LOCAL_RANK") + 1, min(devices, world))


def launcher_pid() -> int:
    """Return the id of the process that started this machine's ranks. Under Lightning that is the first rank."""
    import psutil

    process, names = psutil.Process(), {"LOCAL_RANK", *(rank for rank, _ in _LAUNCHERS)}
    with contextlib.suppress(psutil.Error):
        ours = {(name, value) for name, value in process.environ().items() if name in names}
        # A wrapper script stands between the two, with the same variables.
        while ours and ours <= process.environ().items() and (parent := process.parent()):
            process = parent
    return process.pid


def _only_inherited(names: tuple[str, str], environment: Mapping[str, str]) -> bool:
    """Tell whether these variables describe the tasks of an `srun` that did not start copies of this program."""
    from_srun = names == _SRUN or (names == _PMI and not any(name in environment for name in _LOCAL_SIZES))
    return from_srun and batch_schedulers.is_lone_slurm_task(environment)


def _lightning_rank(world: int, environment: Mapping[str, str]) -> int:
    """Return the rank from LOCAL_RANK and NODE_RANK, which is all that Lightning's own launcher sets."""
    if not environment.get("LOCAL_RANK", "").strip().isdecimal():
        raise _no_rank(_TORCH, environment)
    local, node = batch_schedulers.number(environment, "LOCAL_RANK"), _node_rank(environment)
    per_node = _ranks_per_node(world, environment) if node else world
    if not per_node or local >= per_node or node * per_node + local >= world:
        raise UsageError(
            f"NODE_RANK is {node}, LOCAL_RANK is {local} and WORLD_SIZE is {world}, which do not settle the rank. "
            "Set LOCAL_WORLD_SIZE to the number of ranks on each node, or pass shard(rank, world)."
        )
    return node * per_node + local


def _ranks_per_node(world: int, environment: Mapping[str, str]) -> int | None:
    """Return how many ranks each node has, where that is stated or only one number fits."""
    if stated := batch_schedulers.number(environment, "LOCAL_WORLD_SIZE"):
        return stated
    local, node = batch_schedulers.number(environment, "LOCAL_RANK"), _node_rank(environment)
    for name in _NODE_COUNTS:
        if (
            (nodes := batch_schedulers.number(environment, name)) > node
            and not world % nodes
            and world // nodes > local
        ):
            return world // nodes
    fitting = [ranks for ranks in range(local + 1, min(world // (node + 1), 4096) + 1) if not world % ranks]
    return fitting[0] if len(fitting) == 1 else None


def _node_rank(environment: Mapping[str, str]) -> int:
    return batch_schedulers.number(environment, "NODE_RANK" if "NODE_RANK" in environment else "GROUP_RANK")


def _no_rank(names: tuple[str, str], environment: Mapping[str, str]) -> UsageError:
    rank, world = (environment.get(name, "").strip() for name in names)
    return UsageError(
        f"{names[0]} is {rank or 'unset'!r} and {names[1]} is {world!r}, which name no rank. "
        "Correct them, or pass shard(rank, world)."
    )
