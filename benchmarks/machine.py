"""The machine: what it is, how to use a part of it, and how to keep a group's peers from reaching beyond it."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from benchmarks.rows import CPUS
from headrace.system.limits import allowed_cpus

_OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "RAY_DATA_USAGE_DISABLED": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "UCX_NET_DEVICES": "lo",
}
# Without a second address, getaddrinfo refuses even 127.0.0.1. The shell stays, to reap what servers leave behind.
_LOOPBACK = """set -e; ip link set lo up; ip addr add 127.0.0.2/8 dev lo; hostname node1
hosts=$(mktemp); echo "127.0.0.1 localhost node1" > "$hosts"; chmod 644 "$hosts"
trap 'rm "$hosts"' EXIT  # Not sooner: a server's own namespace cannot mount over a file that has been removed.
mount --bind "$hosts" /etc/hosts; "$@"; exit"""


def hardware(folder: Path) -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    processor = names[0].partition(": ")[2] if names else platform.processor()
    mounts = [each for each in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(each.mountpoint)]
    storage = max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype if mounts else "unknown storage"
    memory = psutil.virtual_memory().total / 2**30
    return f"{CPUS} CPUs of {processor}, {memory:.0f} GiB, {storage}, {platform.system()} {platform.machine()}"


def versions(modules: Iterable[str]) -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for module in ("headrace", "numba", "numpy", *modules):
        for package in _packages().get(module, [module]):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                found[package] = importlib.metadata.version(package)
    return found


_packages = functools.cache(importlib.metadata.packages_distributions)


@contextlib.contextmanager
def on_cpus(count: int | None) -> Iterator[None]:
    """Threads and processes that are started inside inherit it, so a run on one CPU really has only one."""
    everything = allowed_cpus()
    os.sched_setaffinity(0, sorted(everything)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, everything)


@functools.cache
def isolation() -> list[str]:
    """The words that give a command a network of its own, and end all that it starts with it. Empty if none can."""
    if not shutil.which("unshare"):
        return []
    words = ["unshare", "-nmupf" + "r" * bool(os.geteuid()), "--mount-proc", "--kill-child"]
    words += ["bash", "-c", _LOOPBACK, "-"]
    return [] if subprocess.run([*words, "true"], capture_output=True).returncode else words


def offline_environment(home: Path) -> dict[str, str]:
    """With a home of its own, but the usual cache, in which the kernels are already compiled."""
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")  # Or Ray asks the cloud's metadata service.
    usual = {"XDG_CACHE_HOME": str(Path.home() / ".cache"), "PYTHONUSERBASE": str(Path.home() / ".local")}
    places = filter(None, [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")])
    return {**usual, **os.environ, **_OFFLINE, "HOME": str(home), "PYTHONPATH": os.pathsep.join(places)}
