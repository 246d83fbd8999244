"""Reads the CPU quotas and memory limits of this process's control groups, v1 and v2, and of all their parents."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from headrace.system.procfs import unescaped

_UNLIMITED = 1 << 60  # v1 spells "no limit" as a number just under 2^63.
_HELD_V1 = ("total_rss", "total_shmem")  # Without `total_`, a figure leaves out the group's children.
_HELD_V2 = ("anon", "shmem", "slab_unreclaimable", "pagetables", "kernel_stack")


def cpu_quotas(root: Path, pid: int | str = "self") -> Iterator[tuple[float, Path]]:
    """Yield each quota in CPUs, with the file that sets it."""
    for folder in _folders("cpu", root, pid):
        if (file := folder / "cpu.max").exists():
            quota, _, period = _text(file).partition(" ")
        else:
            file = folder / "cpu.cfs_quota_us"
            quota, period = _text(file), _text(folder / "cpu.cfs_period_us")
        if quota.isdecimal() and period.isdecimal() and int(period):
            yield int(quota) / int(period), file


def memory_left(root: Path) -> Iterator[tuple[int, Path]]:
    """Yield the bytes left under each limit, with the file that sets it. Cached files count as free."""
    for folder in _folders("memory", root):
        figures = dict(re.findall(r"^(\w+) (\d+)$", _text(folder / "memory.stat"), re.MULTILINE))
        held = sum(int(figures.get(name, 0)) for name in (_HELD_V1 if "total_rss" in figures else _HELD_V2))
        limits = {name: _text(folder / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")}
        # v1 also gives the tightest limit above, which may be on a group that a container cannot see.
        limits["memory.stat"] = figures.get("hierarchical_memory_limit", "")
        for name, limit in limits.items():
            if limit.isdecimal() and int(limit) < _UNLIMITED:
                yield int(limit) - held, folder / name


def _folders(controller: str, root: Path, pid: int | str = "self") -> Iterator[Path]:
    """Yield a controller's folders, from the process's group up to the top of what is mounted."""
    groups = {}
    for line in _text(root / f"proc/{pid}/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(",") or not controllers:
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(group)
    for line in _text(root / "proc/self/mountinfo").splitlines():
        mount, _, system = (part.split() for part in line.partition(" - "))
        if not system or system[0] not in groups:
            continue
        if system[0] == "cgroup" and controller not in system[-1].split(","):
            continue
        member, mounted = groups[system[0]], PurePosixPath(unescaped(mount[3]))
        # A container may see only its own subtree, mounted at the top.
        inside = member.relative_to(mounted) if member.is_relative_to(mounted) else PurePosixPath()
        if ".." not in inside.parts:  # With it, the process is outside our cgroup namespace, and not under its limits.
            for level in (inside, *inside.parents):
                yield root / unescaped(mount[4]).lstrip("/") / level


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""
