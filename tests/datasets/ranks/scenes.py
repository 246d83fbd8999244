"""The ranks of a gloo group, mostly three, play every scene in turn. Each writes what it saw to FOLDER/RANK.json.

python scenes.py FOLDER
"""

import itertools
import json
import multiprocessing
import random
import socket
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

import headrace as hr
from headrace.datasets import equal_steps

WORLD = 3


def kept(row):
    """Of 0 to 89, rank 0 keeps 30, rank 1 keeps 6 and rank 2 keeps 16."""
    return row % 3 == 0 or (row % 3 == 1 and row % 5 == 0) or (row % 3 == 2 and row < 48)


def filtered():
    return hr.items(range(90)).shard().filter(kept)


def trained(values):
    """Take part in one of the training's own collectives at each step."""
    taken = []
    for value in values:
        dist.all_reduce(torch.ones(1))
        taken.append(value.tolist() if hasattr(value, "tolist") else value)
    return taken


def from_rank_0(value):
    dist.broadcast_object_list(box := [value])
    return json.loads(json.dumps(box[0]))


class Wrapped(IterableDataset):
    def __init__(self, pipeline):
        self.pipeline = pipeline

    def __iter__(self):
        return iter(self.pipeline)


def filter_(rank):
    with filtered().loader() as loader:
        return [trained(loader), trained(loader), trained(filtered().loader(cpus=1))]


def flat_map(rank):
    return trained(hr.items(range(9)).shuffle(1).shard().flat_map(lambda n: [(n, at) for at in range(n * n)]))


def pack(rank):
    rows = [{"tokens": list(range(100 * n, 100 * n + (4, 12, 40)[n % 3]))} for n in range(30)]
    return trained(hr.items(rows).shard().pack(4, column="tokens").batch(2).map(lambda batch: batch["tokens"]))


def skipped(rank):
    return trained(hr.items(range(90)).shard().map(lambda row: row // kept(row)).loader(on_error="skip"))


def one_rank_has_nothing(rank):
    return [trained(hr.items(range(30)).shard().filter(keep)) for keep in (lambda n: n % 3 == 1, lambda n: n == 1)]


def stated_ranks(rank):
    ours = trained(hr.items(range(90)).shard(rank, WORLD).filter(kept))
    return [ours, list(hr.items(range(10)).shard(rank % 2, 2).filter(bool))]


def one_rank_looks(rank):
    """Before loops that follow on each other, and before loops whose epoch is named."""
    seen = []
    for names_epoch in (False, True):
        loader = hr.items(range(30)).shuffle(1).shard().loader()
        if rank == 0:
            next(iter(loader))
        if names_epoch:
            loader.set_epoch(0)
        seen += [loader.epoch, trained(loader), trained(loader)]
    loader = hr.items(range(3000)).shuffle(1).shard().loader()
    return seen, [next(iter(loader)) for _ in range(4)]


def resumed(rank):
    """From rank 0's state after each step, with what the uninterrupted loop gave."""
    loader, whole, states = filtered().loader(), [], []
    for value in loader:
        whole.append(value)
        states.append(loader.state_dict())
    rests = []
    for state in states:
        (loader := filtered().loader()).load_state_dict(from_rank_0(state))
        loader.load_state_dict(loader.state_dict())
        rests.append(trained(loader))
    return whole, rests


class Uneven:
    def splits(self):
        return [40, 3, 9, 1]

    def read(self, split, state):
        yield from (([100 * split + row], row + 1) for row in range(state or 0, split))

    def identity(self):
        return "uneven"


def stream(rank):
    """The ranks have splits of different lengths. All resume from rank 0's state."""
    pipeline = hr.stream(Uneven()).shuffle(1, window=4).shard()
    values = iter(loader := pipeline.loader())
    first = trained(itertools.islice(values, 6))
    state, rest = from_rank_0(loader.state_dict()), trained(values)
    (loader := pipeline.loader()).load_state_dict(state)
    return first, rest, trained(loader)


def resumed_draws(rank):
    """Each rank has a seed of its own, and its generator has moved on by the time that it resumes."""
    random.seed(rank)
    pipeline = hr.items(range(90)).shard().filter(lambda _: random.random() < 0.5)
    values = iter(loader := pipeline.loader())
    trained(itertools.islice(values, 5))
    state, rest = from_rank_0(loader.state_dict()), trained(values)
    random.seed(99)
    (loader := pipeline.loader()).load_state_dict(state)
    return rest, trained(loader)


def all_break(rank):
    loader = filtered().loader()
    return [trained(itertools.islice(loader, 8)), trained(loader)]


def one_breaks(rank):
    loader = filtered().loader()
    first = list(itertools.islice(loader, 2 if rank == 1 else None))
    dist.barrier()
    return [first, trained(loader)]


def one_fails(rank):
    taken = []
    try:
        for value in filtered().map(lambda row: row // (row != 8)):
            taken.append(value)
    except hr.StageError:
        return [taken, "failed"]
    return [taken, "ended"]


def evaluation_on_rank_0(rank):
    return list(hr.items(range(90)).shard(mode="eval").filter(kept)) if rank == 0 else None


def dataloader_workers(rank):
    plain = hr.items(range(100)).shuffle(1).shard()
    loaders = (DataLoader(Wrapped(each), batch_size=None, num_workers=2) for each in (plain, filtered()))
    return [list(plain), *map(trained, loaders)]


def spawned_dataloader_worker(rank):
    if rank != 1:
        return None
    dataset = Wrapped(hr.items(range(12)).shard())
    return list(DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context="spawn"))


def rank_0_alone(rank):
    """It makes no difference to a later loop of all ranks, or to a group that the user makes."""
    equal_steps.PATIENCE_SECONDS = 0.05
    alone = list(filtered()) if rank == 0 else None
    equal_steps.PATIENCE_SECONDS = 60
    dist.barrier(dist.new_group())
    return [alone, trained(filtered())]


def rank_0_is_late(rank):
    """It begins only when the others have given up waiting, and have taken their first step."""
    equal_steps.PATIENCE_SECONDS = 0.05
    values = iter(filtered())
    first = [next(values)] if rank else []
    equal_steps.PATIENCE_SECONDS = 60
    dist.barrier()
    return trained(itertools.chain(first, values))


def rank_0_looks_first(rank):
    """The others meet its look at one batch, and then have to find its real loop."""
    values = iter(filtered())
    first = [next(values)]
    if rank == 0:
        equal_steps.PATIENCE_SECONDS, values, first = 0.05, iter(filtered()), []
    return trained(itertools.chain(first, values))


SCENES = (
    *(
        filter_,
        flat_map,
        pack,
        skipped,
        one_rank_has_nothing,
        stated_ranks,
        one_rank_looks,
        resumed,
        stream,
        resumed_draws,
        all_break,
        one_breaks,
        one_fails,
    ),
    *(evaluation_on_rank_0, dataloader_workers, spawned_dataloader_worker, rank_0_alone, rank_0_is_late),
    rank_0_looks_first,
)


def tensor_parallel(rank):
    """Of four ranks, two read each shard."""
    return trained(hr.items(range(40)).shard(rank // 2, 2).filter(lambda row: row % 2 == 0 or row % 5 == 0))


def play(rank, folder, port, ready):
    ready.wait()
    store = dist.TCPStore("127.0.0.1", port.value, wait_for_workers=False)
    equal_steps.PATIENCE_SECONDS, seen = 60, {}
    for world, scenes in ((WORLD + 1, [tensor_parallel]), (WORLD, SCENES)):
        if rank >= world:
            break
        dist.init_process_group("gloo", store=dist.PrefixStore(str(world), store), rank=rank, world_size=world)
        for scene in scenes:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                result = scene(rank)
            said = [str(each.message) for each in caught if each.category is hr.HeadraceWarning]
            seen[scene.__name__] = {"result": result, "warnings": said}
            dist.barrier()
        dist.destroy_process_group()
    (folder / f"{rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    context = multiprocessing.get_context("fork")  # So that torch is imported once.
    port, ready = context.Value("i"), context.Event()
    ranks = [context.Process(target=play, args=(n, Path(sys.argv[1]), port, ready)) for n in range(WORLD + 1)]
    for process in ranks:
        process.start()
    listener = socket.create_server(("127.0.0.1", 0))
    port.value = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port.value, is_master=True, master_listen_fd=listener.detach())
    ready.set()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks))
