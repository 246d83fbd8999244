"""What the benchmarks share: interleaved rounds, and a table of ratios."""

import importlib.metadata
import platform
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path

from headrace.host.limits import cpu_limit


def describe_machine(*packages: str) -> None:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    processor = names[0].partition(": ")[2] if names else platform.processor()
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("headrace", *packages))
    print(f"{processor}, {cpu_limit().amount} CPUs, Python {platform.python_version()}, {versions}\n", flush=True)


def interleave(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each contender's seconds. They take turns, so that a slow minute on the machine falls on all of them."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            seconds[name].append(run())
    return seconds


def fastest(settings: Mapping[str, Callable[[], float]], rounds: int = 1) -> str:
    """The name of the peer's best settings."""
    seconds = interleave(settings, rounds)
    return min(seconds, key=lambda name: statistics.median(seconds[name]))


def print_ratio(job: str, ours: list[float], theirs: list[float], remark: str = "") -> None:
    def spread(seconds: list[float]) -> str:
        return f"{statistics.median(seconds):.3g} s ({min(seconds):.3g}-{max(seconds):.3g})"

    ratio = statistics.median(theirs) / statistics.median(ours)
    print(f"| {job} | {spread(ours)} | {spread(theirs)} | {ratio:.3g}x | {remark} |", flush=True)


def print_heading() -> None:
    print("| Job | Headrace | Peer | Ratio | Notes |\n|---|---|---|---|---|", flush=True)
