"""Gathers the facts and the measurements, and words them."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headrace.diagnostics.doctor.machine import describe_machine, machine_notes
from headrace.diagnostics.doctor.probes import probe, remove
from headrace.diagnostics.doctor.storage import READERS, WRITERS
from headrace.errors import InputError
from headrace.units import count, format_size, printable

FORMAT_VERSION = 1
PATIENCE = 5  # Seconds that a measurement may take beyond its own.
_TRANSPORT = ("name", "fallback_reason", "bytes_per_second", "round_trip_seconds")
_WRITES = {"sequential_write": "in order", "parallel_write": f"from {WRITERS} threads", "mmap_write": "through mmap"}
_READS = ("sequential_read", "random_reads", "parallel_random_reads", "reads_cached", "read_from")
_STORAGE = ("file_system", "remote", "free_bytes", *_WRITES, *_READS)


def check(folder: Path, seconds: float) -> dict[str, Any]:
    """`seconds` is for each speed. What could not be measured is None."""
    scratch = folder / f".headrace-doctor-{os.urandom(6).hex()}"
    try:
        storage = probe("storage", seconds, PATIENCE + 6 * seconds, scratch)
    finally:
        remove(scratch)
    if "refused" in storage:
        raise InputError(f"{folder} {storage['refused']}. Name the folder that your job reads from or writes to.")
    found = {"format": "headrace-doctor", "version": FORMAT_VERSION, **describe_machine()}
    found["transport"] = dict.fromkeys(_TRANSPORT) | probe("transport", seconds, PATIENCE + seconds)
    found["storage"] = {"path": str(folder), **dict.fromkeys(_STORAGE), **storage}
    found["notes"] = [*machine_notes(found), *_storage_notes(found["storage"])]
    return found


def describe(found: dict[str, Any]) -> str:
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
