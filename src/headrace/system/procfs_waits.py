"""Tells what another process's thread waits for: by its system call where that is shown, else by its wait channel."""

import os
import re
from typing import NamedTuple

from headrace.system import procfs

# The numbers of the calls that can block for long. "file" takes a descriptor first, and "path" a name.
_NUMBERS = {
    "x86_64": {
        "futex": (202,),
        "sleep": (34, 35, 128, 130, 230),
        "poll": (7, 23, 232, 270, 271, 281, 441),
        "child": (56, 58, 61, 247, 435),
        "socket": (42, 43, 44, 45, 46, 47, 288, 299, 307),
        "flock": (72, 73),
        "file": (0, 1, 17, 18, 19, 20, 40, 77, 217, 285, 295, 296, 326, 327, 328),
        "sync": (74, 75, 162, 277, 306),
        "path": (2, 3, 4, 5, 6, 21, 82, 83, 84, 87, 208, 221, 257, 258, 262, 263, 264, 316, 332, 426),
        "msync": (26,),
        "fault": (-1, 11, 28),
    },
    "aarch64": {
        "futex": (98,),
        "sleep": (101, 115, 133, 137),
        "poll": (22, 72, 73, 441),
        "child": (95, 220, 260, 435),
        "socket": (202, 203, 206, 207, 211, 212, 242, 243, 269),
        "flock": (25, 32),
        "file": (46, 47, 61, 63, 64, 65, 66, 67, 68, 69, 70, 71, 285, 286, 287),
        "sync": (81, 82, 83, 84, 267),
        "path": (4, 34, 35, 38, 48, 56, 57, 79, 80, 223, 276, 291, 426),
        "msync": (227,),
        "fault": (-1, 215, 233),
    },
}
_MACHINE = os.uname().machine if hasattr(os, "uname") else ""
_CALLS = {number: call for call, numbers in _NUMBERS.get(_MACHINE, {}).items() for number in numbers}
_CHANNELS = [
    (re.compile(pattern), kind)
    for pattern, kind in (
        (rb"futex", "futex"),
        (rb"nanosleep|pause|sigsuspend|sigtimedwait", "sleep"),
        (rb"poll|select", "poll"),
        (rb"^do_wait$|kernel_clone|vfork", "child"),
        (rb"pipe|fifo|wait_for_partner", "pipe"),
        (rb"unix_|^sk_|sock_|inet_|tcp_|skb_|wait_woken", "socket"),
        (rb"locks_|flock|setlk", "flock"),
        (rb"swap|reclaim|mem_cgroup|over_high|shrink_|compact", "memory"),
        (rb"signal_stop|ptrace_stop|refrigerator", "stopped"),
        (rb"fault|mkwrite", "fault"),
        (rb"folio|page|io_sched|jbd2|ext4|xfs|xlog|btrfs|nfs|rpc_|fuse|request_wait|ceph|osc_|blk|bio|buffer", "file"),
    )
]


class Wait(NamedTuple):
    """What a thread is blocked on.

    `kind` is a key of the tables above, or gil, lock (a futex that is not the GIL), terminal or other.
    """

    kind: str
    path: str = ""


def wait_of(pid: int, tid: int, interpreter: range) -> Wait | None:
    """Return what a thread waits for, or None if it is running or ready to."""
    task = f"{pid}/task/{tid}"
    words = procfs.read(task, "syscall").split()
    if words and words[0] == b"running":
        return None
    call = _CALLS.get(int(words[0])) if words else None
    if call is None:
        return _by_channel(task)
    first = int(words[1], 16)
    if call == "futex":
        return Wait("gil" if first in interpreter else "lock" if interpreter else "futex")
    if call == "poll" and not first:  # A select on no descriptor, which is how older Pythons sleep.
        return Wait("sleep")
    if call in ("file", "sync", "flock"):
        path = _target(pid, first)
        if path.startswith(("pipe:", "socket:", "anon_inode:", "/dev/pts", "/dev/tty")):
            return Wait({"p": "pipe", "s": "socket", "a": "poll", "/": "terminal"}[path[0]])
        named = _by_channel(task) if call == "file" else None
        return named if named and named.kind in ("pipe", "memory") else Wait(call, path)
    if call in ("fault", "path"):
        named = _by_channel(task)
        if named and named.kind in ("pipe", "memory", "stopped", "exit"):
            return named
    return Wait(call)


def _by_channel(task: str) -> Wait | None:
    stat = procfs.stat(task)
    if not stat or stat.state == "R":
        return None
    if stat.state in "TtZX":
        return Wait("stopped" if stat.state in "Tt" else "exit")
    channel = procfs.read(task, "wchan")
    kind = next((kind for pattern, kind in _CHANNELS if pattern.search(channel)), None)
    return Wait(kind or ("file" if stat.state == "D" else "other"))


def _target(pid: int, descriptor: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/fd/{descriptor}").removesuffix(" (deleted)")
    except OSError:
        return ""
