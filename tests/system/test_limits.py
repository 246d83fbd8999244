"""Limits, read from trees laid out as the kernel lays them out and from the schedulers' documented variables."""

import os
import socket
import sys
from pathlib import Path

import pytest

from headrace.storage import local
from headrace.system import batch_schedulers, cgroups
from headrace.system.children import choose_node, numa_nodes
from headrace.system.limits import cpu_limit, memory_limit
from tests.support import python

linux = pytest.mark.skipif(sys.platform != "linux", reason="it uses what only Linux has")


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def test_a_parents_cgroup_v2_limit_counts_and_cached_files_do_not(tmp_path):
    root = tree(
        tmp_path,
        {
            "proc/self/cgroup": "0::/slurm/job_7/step_0\n",
            "proc/self/mountinfo": "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n",
            "sys/fs/cgroup/slurm/job_7/step_0/cpu.max": "max 100000\n",
            "sys/fs/cgroup/slurm/job_7/step_0/memory.max": "max\n",
            "sys/fs/cgroup/slurm/job_7/memory.max": "9000000\n",
            "sys/fs/cgroup/slurm/job_7/memory.stat": "anon 1000000\nfile 7000000\nshmem 500000\nanon_thp 9\n",
            "sys/fs/cgroup/slurm/cpu.max": "50000 100000\n",
        },
    )
    assert memory_limit({}, root) == (7_500_000, str(root / "sys/fs/cgroup/slurm/job_7/memory.max"))
    assert [quota for quota, _ in cgroups.cpu_quotas(root)] == [0.5]
    assert cpu_limit({}, root).amount == 1


def test_cgroup_v1_is_found_where_a_container_mounts_only_its_own_subtree(tmp_path):
    root = tree(
        tmp_path,
        {
            "proc/self/cgroup": "5:cpuset:/\n4:memory:/docker/abc/inner\n2:cpu,cpuacct:/docker/abc/inner\n",
            "proc/self/mountinfo": "1 0 0:1 /docker/abc /cg/memory ro - cgroup cgroup rw,memory\n"
            "2 0 0:2 /docker/abc /cg/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n",
            "cg/memory/inner/memory.limit_in_bytes": "9223372036854771712\n",
            "cg/memory/memory.limit_in_bytes": "8000000\n",
            "cg/memory/memory.stat": "rss 5\nshmem 7\ntotal_cache 99\ntotal_rss 1000000\ntotal_shmem 2000000\n",
            "cg/cpu,cpuacct/inner/cpu.cfs_quota_us": "-1\n",
            "cg/cpu,cpuacct/inner/cpu.cfs_period_us": "100000\n",
            "cg/cpu,cpuacct/cpu.cfs_quota_us": "250000\n",
            "cg/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
        },
    )
    assert memory_limit({}, root).amount == 5_000_000
    assert [quota for quota, _ in cgroups.cpu_quotas(root)] == [2.5]


def test_a_v1_limit_above_what_a_container_sees_counts_and_spaces_in_mounts_are_read(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/job 7/step\n",
        "proc/self/mountinfo": "1 0 0:1 /job\\0407 /c\\040g ro - cgroup cgroup rw,memory\n",
        "c g/step/memory.limit_in_bytes": "9223372036854771712\n",
        "c g/step/memory.stat": "rss 5\nhierarchical_memory_limit 8000000\ntotal_rss 1000000\n",
    }
    assert memory_limit({}, tree(tmp_path, files)) == (7_000_000, str(tmp_path / "c g/step/memory.stat"))


@pytest.mark.parametrize(("group", "left"), [("/", [8_700_000]), ("/../other", [])])
def test_a_namespaces_v2_limit_counts_the_kernels_share_and_binds_only_those_inside(tmp_path, group, left):
    files = {
        "proc/self/cgroup": f"0::{group}\n",
        "proc/self/mountinfo": "30 24 0:26 / /cg rw - cgroup2 cgroup2 rw\n",
        "cg/memory.max": "9000000\n",
        "cg/memory.stat": "pagetables 100000\nslab_unreclaimable 200000\nslab_reclaimable 400000\n",
    }
    assert [size for size, _ in cgroups.memory_left(tree(tmp_path, files))] == left


@pytest.mark.parametrize(
    ("variables", "cpus", "memory"),
    [
        ("SLURM_CPUS_PER_TASK=4 SLURM_CPUS_ON_NODE=4 SLURM_MEM_PER_NODE=500", 4, 500 << 20),
        ("SLURM_CPUS_ON_NODE=6 SLURM_MEM_PER_CPU=100", 6, 600 << 20),
        ("SLURM_NTASKS=4 SLURM_CPUS_PER_TASK=2 SLURM_CPUS_ON_NODE=8 SLURM_MEM_PER_NODE=800", 2, 200 << 20),
        ("SLURM_CPUS_ON_NODE=junk SLURM_MEM_PER_NODE=0", None, None),
        ("NSLOTS=3 SGE_HGR_m_mem_free=1.500G SGE_HGR_h_vmem=2g", 3, 1536 << 20),
        ("SLURM_NTASKS=4 SLURM_CPUS_ON_NODE=4 SLURM_MEM_PER_NODE=800", 4, 800 << 20),
        ("SLURM_NTASKS=4 SLURM_CPUS_ON_NODE=4 SLURM_MEM_PER_NODE=800 SLURM_STEP_TASKS_PER_NODE=4", 1, 200 << 20),
        ("SLURM_CPUS_ON_NODE=8 SLURM_MEM_PER_CPU=100 SLURM_STEP_TASKS_PER_NODE=4(x3),2 SLURM_NODEID=3", 4, 400 << 20),
        ("SLURM_MEM_PER_GPU=300 SLURM_GPUS_ON_NODE=2", None, 600 << 20),
        ("NSLOTS=2 HEADRACE_GRANTED_BYTES=16000000000", 2, 16e9),
        ("PBS_JOBID=7.server NCPUS=5", 5, None),
        ("NCPUS=5", None, None),
        ("PBS_NUM_PPN=6", 6, None),
        ("LSB_DJOB_NUMPROC=7", 7, None),
    ],
)
def test_the_schedulers_grants_are_read(variables, cpus, memory):
    environment = dict(pair.split("=") for pair in variables.split())
    assert min(batch_schedulers.granted_cpus(environment), default=[None])[0] == cpus
    assert min(batch_schedulers.granted_memory(environment), default=[None])[0] == memory


def test_an_sge_job_on_several_hosts_has_only_the_slots_on_this_one(tmp_path):
    host = socket.gethostname().partition(".")[0]
    (tmp_path / "hosts").write_text(f"{host}0 9 all.q UNDEFINED\n{host}.example.org 2 all.q 0,0:0,1\n{host} 1 b.q -\n")
    environment = {"NSLOTS": "12", "NHOSTS": "2", "PE_HOSTFILE": str(tmp_path / "hosts")}
    assert min(batch_schedulers.granted_cpus(environment)) == (3, "PE_HOSTFILE")


@linux
def test_real_affinity_and_rlimits_bound_a_default_run():
    code = """
import os, resource, psutil, headrace as hr
loader = hr.items([1]).map(str).loader()
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 1_200_000_000,) * 2)
list(loader)
print(loader.report().cpus, loader.report().budget)"""
    cpus, budget = map(int, python(code).split())
    assert (cpus, 280e6 < budget <= 300e6) == (1, True)


def test_the_cpu_count_has_a_fallback(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert 1 <= cpu_limit({}, tmp_path).amount <= os.cpu_count()


@linux
def test_the_file_system_is_that_of_the_deepest_mount():
    assert local.file_system(Path("/proc/not/yet/made")) == "proc"
    assert [local.is_remote(kind) for kind in ("nfs4", "fuse.glusterfs", "lustre", "ext4")] == [
        True,
        True,
        True,
        False,
    ]


def test_each_worker_gets_one_numa_node_by_load_unless_it_is_too_wide(tmp_path):
    lists = {
        f"sys/devices/system/node/node{n}/cpulist": text for n, text in enumerate(["0-3,8-11\n", "4-7,12\n", "\n"])
    }
    nodes = numa_nodes(frozenset([0, 1, 2, 8, 4, 12]), tree(tmp_path, lists))
    assert nodes == [{0, 1, 2, 8}, {4, 12}]
    taken = []
    for _ in range(6):
        taken.append((choose_node(nodes, taken, 1), 1))
    assert [sum(node == where for where, _ in taken) for node in nodes] == [4, 2]
    assert (choose_node(nodes, taken, 3), choose_node(nodes, taken, 5)) == (nodes[0], nodes[0] | nodes[1])
