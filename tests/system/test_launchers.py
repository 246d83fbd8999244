"""Ranks, and their shares of a machine, from the variables that launchers and schedulers document."""

import json
import os
import sys

import pytest

import headrace as hr
from headrace.system import batch_schedulers, gpus, launchers
from headrace.system.limits import cpu_limit, memory_limit
from tests.servers.slurm import slurm
from tests.support import python
from tests.system.test_limits import linux, tree

SRUN = "SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=4"


def parsed(variables):
    return dict(pair.split("=") for pair in variables.split())


@pytest.mark.parametrize(
    ("variables", "rank", "world", "local"),
    [
        ("", 0, 1, 1),
        (f"RANK=5 WORLD_SIZE=8 LOCAL_WORLD_SIZE=2 LOCAL_RANK=1 SLURM_PROCID=2 {SRUN}", 5, 8, 2),
        ("WORLD_SIZE=4 LOCAL_RANK=3 NODE_RANK=0 MASTER_ADDR=127.0.0.1", 3, 4, 4),
        ("WORLD_SIZE=8 LOCAL_RANK=3 NODE_RANK=1 MASTER_ADDR=node0", 7, 8, 4),
        ("WORLD_SIZE=8 LOCAL_RANK=0 NODE_RANK=1 MASTER_ADDR=node0 NNODES=4", 2, 8, 2),
        ("WORLD_SIZE=8 LOCAL_RANK=1 NODE_RANK=0 MASTER_ADDR=node0 SLURM_NNODES=2", 1, 8, 4),
        ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_SIZE=3", 3, 6, 3),
        ("MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=6 MV2_COMM_WORLD_LOCAL_SIZE=2", 3, 6, 2),
        ("PMI_RANK=1 PMI_SIZE=6 MPI_LOCALNRANKS=6", 1, 6, 6),
        (f"SLURM_PROCID=2 {SRUN}", 2, 4, 4),
        (f"WORLD_SIZE=4 SLURM_PROCID=2 {SRUN}", 2, 4, 4),
        ("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_TASKS_PER_NODE=4", 0, 1, 1),
        (f"SLURM_PROCID=0 SLURM_PTY_PORT=4001 {SRUN}", 0, 1, 1),
        (f"SLURM_PROCID=0 SLURM_PTY_PORT=4001 PMI_RANK=0 PMI_SIZE=4 {SRUN}", 0, 1, 1),
        (f"SLURM_PROCID=0 SLURM_PTY_PORT=4001 PMI_RANK=0 PMI_SIZE=2 MPI_LOCALNRANKS=2 {SRUN}", 0, 2, 2),
        (f"SLURM_PROCID=0 SLURM_PTY_PORT=4001 RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 {SRUN}", 0, 2, 2),
    ],
)
def test_the_rank_and_the_ranks_on_this_machine_are_the_launchers(variables, rank, world, local):
    environment = parsed(variables)
    assert (*launchers.rank_and_world(environment), launchers.local_ranks(environment)) == (rank, world, local)


def test_a_rank_that_the_variables_leave_open_is_refused_only_when_it_is_needed(monkeypatch, tmp_path):
    for name, value in parsed("WORLD_SIZE=8 LOCAL_RANK=1 NODE_RANK=1").items():  # Of 2 nodes, or of 4.
        monkeypatch.setenv(name, value)
    (tmp_path / "rows.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(16)))
    loader = hr.records(tmp_path / "rows.csv").shuffle().shard().loader()
    with pytest.raises(hr.UsageError, match="LOCAL_WORLD_SIZE"):
        list(loader)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    loader.set_epoch(0)
    assert list(loader) == list(hr.records(tmp_path / "rows.csv").shuffle().shard(3, 8))


@pytest.mark.parametrize(
    ("variables", "cpus", "mebibytes"),
    [
        ("SLURM_NTASKS=2 SLURM_CPUS_PER_TASK=32 SLURM_CPUS_ON_NODE=32 SLURM_MEM_PER_NODE=800", 8, 200),  # torchrun
        ("SLURM_NTASKS=4 SLURM_CPUS_PER_TASK=8 SLURM_CPUS_ON_NODE=32 SLURM_MEM_PER_CPU=25", 8, 200),  # mpirun
        (f"SLURM_NTASKS=4 SLURM_CPUS_PER_TASK=8 SLURM_CPUS_ON_NODE=32 SLURM_MEM_PER_NODE=800 {SRUN}", 8, 200),
        ("NSLOTS=32 SGE_HGR_m_mem_free=800M", 8, 200),
    ],
)
def test_four_ranks_divide_a_schedulers_grant_once(variables, cpus, mebibytes):
    assert min(batch_schedulers.granted_cpus(parsed(variables), 4))[0] == cpus
    assert min(batch_schedulers.granted_memory(parsed(variables), 4))[0] == mebibytes << 20


def test_ranks_divide_a_cgroups_memory_and_the_machines_cpus(tmp_path):
    files = {
        "proc/self/cgroup": "0::/\n",
        "proc/self/mountinfo": "30 24 0:26 / /cg rw - cgroup2 cgroup2 rw\n",
        "cg/memory.max": "8000000\n",
    }
    root, ranks = tree(tmp_path, files), {"LOCAL_WORLD_SIZE": "2"}
    assert memory_limit(ranks, root) == (4_000_000, f"{root / 'cg/memory.max'}, shared by 2 ranks")
    assert cpu_limit(ranks, root).amount == max(1, cpu_limit({}, root).amount // 2)


def test_a_loader_that_was_made_before_the_other_ranks_started_takes_only_its_share(monkeypatch):
    with hr.items(range(9)).filter(bool).batch(2).loader() as loader:
        list(loader)
        alone = loader.report().budget
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "16")
        list(loader)
        assert loader.report().budget < alone / 8


@pytest.mark.parametrize(
    ("variables", "listed", "ordinals"),
    [
        ({"SGE_GPU": "gpu2 gpu3"}, ["2", "3"], [2, 3]),
        ({"SGE_GPU": "1,3"}, ["1", "3"], [1, 3]),
        ({"SGE_HGR_gpu": "GPU1"}, ["1"], [1]),
        ({"SGE_HGR_gpu": "3", "CUDA_VISIBLE_DEVICES": "1,2,3"}, ["3"], [2]),
        ({"SGE_HGR_gpu_card": "3", "CUDA_VISIBLE_DEVICES": "0"}, ["0"], [0]),
        ({"SGE_GPU": "3", "CUDA_VISIBLE_DEVICES": ""}, [], []),
        ({"SGE_HGR_gpu": "1.000000"}, None, []),  # An amount, which names no device.
    ],
)
def test_only_the_gpus_that_sge_granted_are_used(monkeypatch, variables, listed, ordinals):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus, "_probe", lambda _: [1 << 30] * 4)  # A machine of four.
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    devices = gpus.find_gpus() if listed else []
    assert (gpus.listed_gpus(), [gpus.ordinal_of(device, devices) for device in devices]) == (listed, ordinals)


WORKERS = """
import json, os, resource, sys, time, warnings, psutil, headrace as hr
warnings.simplefilter("ignore")
resource.setrlimit(getattr(resource, sys.argv[1]), json.loads(sys.argv[2]))
with hr.items(range(12)).map(lambda _: time.sleep(0.05) or os.getpid(), executor="process").loader(cpus=4) as loader:
    pids, ours = set(loader), psutil.Process()
    mapped = sum(each.memory_info().vms for each in (ours, *ours.children()))
    print(json.dumps([os.getpid() in pids, loader.report().stages[-1].workers, mapped, str(loader.report())]))
"""


@linux
def test_workers_raise_a_soft_limit_on_open_files_and_fit_a_hard_one():
    assert json.loads(python(WORKERS, "RLIMIT_NOFILE", "[32, 1024]"))[:2] == [False, 4]
    in_caller, workers, _, report = json.loads(python(WORKERS, "RLIMIT_NOFILE", "[32, 48]"))
    assert (in_caller, workers < 4, "48 open files" in report) == (False, True, True)


@linux
def test_all_of_an_sge_jobs_processes_together_fit_its_h_vmem():
    environment = os.environ | {"JOB_ID": "7", "SGE_ROOT": "/opt/sge", "OPENBLAS_NUM_THREADS": "1"}
    limit = 1_300_000_000
    in_caller, workers, mapped, _ = json.loads(python(WORKERS, "RLIMIT_AS", [limit, limit], env=environment))
    assert (in_caller, workers < 4, mapped < limit) == (False, True, True)


COUNTING = "import sys, headrace as hr\nprint(len(list(hr.items(range(12)).shard())), file=open(sys.argv[1], 'a'))"
IN_A_TERMINAL = """
import contextlib, os, pty, sys
child, terminal = pty.fork()
if not child:
    os.execvp("srun", ["srun", "-n2", "--pty", "bash", "--norc"])
shown = b""
while b"bash-" not in shown:
    shown += os.read(terminal, 1000)
os.write(terminal, sys.argv[1].encode() + b"; exit\\n")
with contextlib.suppress(OSError):
    while os.read(terminal, 1000):
        pass
"""


@linux
def test_only_the_tasks_of_a_real_srun_divide_the_rows_also_when_started_from_an_interactive_shell(tmp_path):
    (tmp_path / "count.py").write_text(COUNTING)
    count = f"{sys.executable} {tmp_path}/count.py {tmp_path}/"
    typed = f"{count}shell; srun --overlap -n2 {count}step; sbatch --wait -n2 -o /dev/null --wrap '{count}batch'"
    with slurm(tmp_path) as cluster:
        cluster.run(sys.executable, "-c", IN_A_TERMINAL, typed)
    counts = [(tmp_path / name).read_text().split() for name in ("shell", "step", "batch")]
    assert counts == [["12"], ["6", "6"], ["12"]]
