"""The CPUs, memory and GPUs that this job has, and what about them is likely to surprise."""

import os
import platform
from collections.abc import Iterator
from typing import Any

import psutil

from headrace.system import nvml
from headrace.system.children import numa_nodes
from headrace.system.gpus import listed_gpus
from headrace.system.limits import allowed_cpus, cpu_limit, memory_limit
from headrace.units import count

# The widest first, by LLVM's names.
_VECTORS = (("avx512bw", "AVX-512", 512), ("avx2", "AVX2", 256), ("neon", "NEON", 128), ("sse2", "SSE2", 128))
_POOLS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")
_PINNING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def describe_machine() -> dict[str, Any]:
    cpus, memory = cpu_limit(), memory_limit()
    return {
        "cpus": {"count": cpus.amount, "limit": cpus.source, "on_machine": os.cpu_count() or cpus.amount},
        "memory": {"bytes": memory.amount, "limit": memory.source, "on_machine": psutil.virtual_memory().total},
        "numa": [sorted(node) for node in numa_nodes(allowed_cpus())],
        "vectors": _vectors(),
        "gpus": _gpus(),
    }


def machine_notes(found: dict[str, Any]) -> Iterator[str]:
    """They name variables, but never give their values."""
    ours, all_cpus = found["cpus"]["count"], found["cpus"]["on_machine"]
    if ours < all_cpus:
        yield (
            f"os.cpu_count() says {all_cpus}, and this job has {count(ours, 'CPU')}. A pool that sizes itself by the "
            "first, as multiprocessing's does, will be too large. Headrace uses the second."
        )
    for name in _POOLS:
        if (value := os.environ.get(name, "")).isdecimal() and int(value) > ours:
            yield f"{name} asks for more threads than this job has CPUs, so they will take turns."
    for name in _PINNING:
        if os.environ.get(name, "").lower() not in ("", "false", "none", "disabled"):
            yield f"{name} is set, which can pin every worker process onto the same CPU. Unset it if workers are slow."


def _vectors() -> dict[str, Any]:
    from llvmlite import binding

    try:
        features = binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot ask on every system.
        features = {}
    if platform.machine().lower() in ("arm64", "aarch64"):
        features["neon"] = True
    name, bits = next(((name, bits) for flag, name, bits in _VECTORS if features.get(flag)), ("unknown", None))
    return {"name": name, "bits": bits}


def _gpus() -> list[dict[str, Any]]:
    listed = listed_gpus()
    visible = nvml.devices() if listed is None else list(map(nvml.find, listed))
    return [
        {
            "index": device.index,
            "name": device.name,
            "memory": device.memory,
            "visible": device in visible,
            "busy": nvml.busy_share(device.index),
        }
        for device in nvml.devices()
    ]
