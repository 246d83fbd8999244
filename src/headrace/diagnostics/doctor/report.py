"""Gathers what a job has been given, from its limits and from measurements, and words it with notes on surprises."""

import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from headrace.diagnostics.doctor.probes import probe, remove
from headrace.diagnostics.doctor.storage import READERS, WRITERS
from headrace.errors import InputError
from headrace.system import nvml
from headrace.system.children import numa_nodes
from headrace.system.gpus import listed_gpus
from headrace.system.limits import allowed_cpus, cpu_limit, memory_limit
from headrace.units import count, format_size, printable

FORMAT_VERSION = 1
SLACK_SECONDS = 5  # How long a measurement may take beyond its own time.
_TRANSPORT = ("name", "fallback_reason", "bytes_per_second", "round_trip_seconds")
_WRITES = {"sequential_write": "in order", "parallel_write": f"from {WRITERS} threads", "mmap_write": "through mmap"}
_READS = ("sequential_read", "random_reads", "parallel_random_reads", "reads_cached", "read_from")
_STORAGE = ("file_system", "remote", "free_bytes", *_WRITES, *_READS)
# The widest first, by LLVM's names.
_VECTORS = (("avx512bw", "AVX-512", 512), ("avx2", "AVX2", 256), ("neon", "NEON", 128), ("sse2", "SSE2", 128))
_POOLS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")
_PINNING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def check(folder: Path, seconds: float) -> dict[str, Any]:
    """Return the document that `--json` prints. `seconds` is for each speed, and what is not measured is None."""
    scratch = folder / f".headrace-doctor-{os.urandom(6).hex()}"
    try:
        storage = probe("storage", seconds, SLACK_SECONDS + 6 * seconds, scratch)
    finally:
        remove(scratch)
    if "refused" in storage:
        raise InputError(f"{folder} {storage['refused']}. Name the folder that your job reads from or writes to.")
    found = {"format": "headrace-doctor", "version": FORMAT_VERSION, **_describe_machine()}
    found["transport"] = dict.fromkeys(_TRANSPORT) | probe("transport", seconds, SLACK_SECONDS + seconds)
    found["storage"] = {"path": str(folder), **dict.fromkeys(_STORAGE), **storage}
    found["notes"] = [*_machine_notes(found), *_storage_notes(found["storage"])]
    return found


def describe(found: dict[str, Any]) -> str:
    """Return the document from `check` as lines for a person."""
    cpus, memory, vectors, numa = found["cpus"], found["memory"], found["vectors"], found["numa"]
    left, installed = format_size(memory["bytes"]), format_size(memory["on_machine"])
    lines = [
        ("CPUs", f"{cpus['count']} of the machine's {cpus['on_machine']}, set by {cpus['limit']}"),
        ("Memory", f"{left} left of the machine's {installed}, set by {memory['limit']}"),
        ("NUMA", f"{count(len(numa), 'node')}, with {', '.join(str(len(node)) for node in numa)} of the allowed CPUs"),
        ("Vectors", vectors["name"] + (f", {vectors['bits']} bits" if vectors["bits"] else "")),
        *([("GPU", _gpu(gpu)) for gpu in found["gpus"]] or [("GPU", "none that NVIDIA's driver knows of")]),
        *_transport(found["transport"]),
        *_storage(found["storage"]),
        *(("Note", note) for note in found["notes"]),
    ]
    return "\n".join(f"{label:<11}" + printable(text).replace("\n", "\\n") for label, text in lines)


def _gpu(gpu: dict[str, Any]) -> str:
    busy = "" if gpu["busy"] is None else f", {gpu['busy']:.0%} busy"
    hidden = "" if gpu["visible"] else ", hidden by CUDA_VISIBLE_DEVICES"
    return f"{gpu['index']}: {gpu['name']}, {format_size(gpu['memory'])}{busy}{hidden}"


def _transport(transport: dict[str, Any]) -> Iterator[tuple[str, str]]:
    parts = [transport["name"] or "unknown"]
    if transport["bytes_per_second"]:
        parts.append(f"{format_size(transport['bytes_per_second'])}/s between two processes")
    if transport["round_trip_seconds"]:
        parts.append(f"{transport['round_trip_seconds'] * 1e6:,.0f} microseconds there and back")
    yield "Transport", ", ".join(parts)
    if transport["fallback_reason"]:
        yield "", f"It is not shared memory, because {transport['fallback_reason']}."
    if transport["problem"]:
        yield "", f"Not all was measured: {transport['problem']}."


def _storage(storage: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if storage["file_system"]:
        kind = storage["file_system"] + (" (network)" if storage["remote"] else "")
        yield "Storage", f"{storage['path']}: {kind}, {format_size(storage['free_bytes'])} free"
    else:
        yield "Storage", storage["path"]
    if writes := [f"{format_size(storage[name])}/s {how}" for name, how in _WRITES.items() if storage[name]]:
        yield "  write", f"{', '.join(writes)}, all synced"
    if storage["sequential_read"]:
        source = f", from {storage['read_from']}" if storage["read_from"] else ""
        yield "  read", f"{format_size(storage['sequential_read'])}/s in order{source}"
    if one := storage["random_reads"]:
        many = storage["parallel_random_reads"]
        yield "  random", f"{one:,.0f} reads/s of 4 KiB" + (f", {many:,.0f} from {READERS} threads" if many else "")
    if storage["problem"]:
        yield "", f"Not all was measured: {storage['problem']}."


def _storage_notes(storage: dict[str, Any]) -> Iterator[str]:
    if storage["mmap_write"] and (ratio := storage["sequential_write"] / storage["mmap_write"]) > 1.5:
        yield (
            f"Writing through mmap, as numpy.memmap does, is {ratio:.1f} times slower here than "
            "plain writes. Headrace never writes that way."
        )
    if storage["random_reads"] and storage["random_reads"] < 1000:
        yield (
            "Random reads are slow here, so a shuffled loader will be too. Copy the data to a local disk, "
            "or use hr.records(..., cache=) or shuffle(window=)."
        )
    if storage["file_system"] in ("tmpfs", "ramfs"):
        yield "This folder is in memory, so what is written to it counts against the job's memory."
    if storage["reads_cached"]:
        yield "This system cannot drop a file from its cache, so the reads may have come from memory."


def _describe_machine() -> dict[str, Any]:
    cpus, memory = cpu_limit(), memory_limit()
    return {
        "cpus": {"count": cpus.amount, "limit": cpus.source, "on_machine": os.cpu_count() or cpus.amount},
        "memory": {"bytes": memory.amount, "limit": memory.source, "on_machine": psutil.virtual_memory().total},
        "numa": [sorted(node) for node in numa_nodes(allowed_cpus())],
        "vectors": _vectors(),
        "gpus": _gpus(),
    }


def _machine_notes(found: dict[str, Any]) -> Iterator[str]:
    """Yield notes on settings that are likely to slow a job. They name variables, but never give their values."""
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
