"""Reads what a batch scheduler (Slurm or SGE) has granted this job, from the variables that it sets."""

import re
from collections.abc import Iterator, Mapping


def granted_cpus(environment: Mapping[str, str]) -> Iterator[tuple[int, str]]:
    """Each count, with the variable that gives it."""
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "NSLOTS"):
        if cpus := _number(environment, name):
            yield cpus, name


def granted_memory(environment: Mapping[str, str]) -> Iterator[tuple[int, str]]:
    """Each amount in bytes, with the variable that gives it."""
    on_node = _number(environment, "SLURM_CPUS_ON_NODE")
    ours = on_node or _number(environment, "SLURM_CPUS_PER_TASK") or 1
    if _number(environment, "SLURM_NTASKS") > 1:  # The job's other tasks share the node's memory with us.
        ours = min(ours, _number(environment, "SLURM_CPUS_PER_TASK") or ours)
    if mebibytes := _number(environment, "SLURM_MEM_PER_NODE"):
        yield (mebibytes << 20) * ours // (on_node or ours), "SLURM_MEM_PER_NODE"
    if mebibytes := _number(environment, "SLURM_MEM_PER_CPU"):
        yield (mebibytes << 20) * ours, "SLURM_MEM_PER_CPU"
    # SGE enforces h_vmem as an rlimit, which is read with the others. Some versions also publish what they granted.
    for name in ("SGE_HGR_m_mem_free", "SGE_HGR_h_vmem"):
        if match := re.fullmatch(r"(\d+(?:\.\d*)?)([kmgtKMGT]?)", environment.get(name, "")):
            power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
            if size := int(float(match[1]) * (1024 if match[2].isupper() else 1000) ** power):
                yield size, name


def _number(environment: Mapping[str, str], name: str) -> int:
    """Zero where it is unset, which is also how Slurm says "all"."""
    text = environment.get(name, "").strip()
    return int(text) if text.isdecimal() else 0
