"""Accounts for each thread's time in each slice: in which state it was spent, and under which stack.

The kernel's totals say exactly how long a thread ran and how long it was blocked. Samples only share those out.
"""

from collections import defaultdict
from typing import NamedTuple

from headrace.diagnostics.explain.activities import Activity, StackClassifier
from headrace.diagnostics.explain.history import History, Thread, ThreadUsage

# On a CPU, or queued for one.
RUNNING = ("work", "step", "rows", "indexing", "moving", "polling", "startup", "io")
# Blocked, on something that the thread's own work needs. The other blocked states are:
#   gil, lock                       another thread has it
#   sleep, napping, network, child  napping is sleep between two polls
#   full, starved, idle             for room in a queue, for a loader, for other threads or for more work
#   stopped, other
HELD_UP = ("storage", "mmap", "memory", "starting")
_WAKE_UP_SECONDS = 3e-5
_FAMILIES = {"sleep": "sleep", "file": "storage", "sync": "storage", "path": "storage", "msync": "storage"}


class ThreadActivity(NamedTuple):
    """A thread in one state under one stack. An `Account` has the seconds that were spent so."""

    thread: int
    state: str
    stack: int
    mount: str = ""


Account = dict[ThreadActivity, float]  # Seconds.


def account_for_time(history: History, classifier: StackClassifier) -> list[Account]:
    """Return an account for each slice of the history."""
    accounts: list[Account] = [defaultdict(float) for _ in history.slices]
    cells = defaultdict(list)
    for index, piece in enumerate(history.slices):
        for number, cell in piece.cells.items():
            if cell.alive > 0 and number in history.threads:
                cells[number].append((index, cell))
    for number, own in cells.items():
        thread = history.threads[number]
        process = history.processes[thread.process]
        # A slice with no sample borrows the last one's, or else the first one's.
        stacks = next((cell.stacks for _, cell in own if cell.stacks), {0: 1.0})
        waits = next((cell.waits for _, cell in own if cell.waits), {("other", ""): 1.0})
        for index, cell in own:
            stacks, waits = cell.stacks or stacks, cell.waits or waits
            late = process.exiting is not None and (index + 0.5) * history.width > process.exiting
            if thread.first and late and not cell.stacks:
                accounts[index][ThreadActivity(number, "startup", 0)] += min(cell.cpu + cell.queued, cell.alive)
            else:
                _share_out(accounts[index], number, thread, cell, stacks, waits, classifier, process.probed)
    return accounts


def _share_out(
    account: Account,
    number: int,
    thread: Thread,
    cell: ThreadUsage,
    stacks: dict[int, float],
    waits: dict[tuple[str, str], float],
    classifier: StackClassifier,
    probed: bool,
) -> None:
    running = cell.cpu + cell.queued
    blocked, samples = max(cell.alive - running, 0), sum(waits.values())
    scale = cell.alive / (sum(stacks.values()) or 1)
    left = {stack: seconds * scale for stack, seconds in stacks.items()}
    activities = {stack: classifier.read(stack) for stack in stacks}
    for (kind, mount), seen in sorted(waits.items(), key=lambda wait: wait[0][0] == "gil"):
        seconds = blocked * seen / samples
        family = _FAMILIES.get(kind, "signal")
        fitting = [stack for stack in stacks if family in activities[stack].parks and kind not in ("gil", "fault")]
        weights = {stack: left[stack] + 1e-6 for stack in fitting or stacks}
        total = sum(weights.values())
        for stack, weight in weights.items():
            if not stack and probed and not thread.first and kind in ("lock", "futex", "sleep", "poll", "other"):
                state = "idle"  # A native library's pool.
            else:
                state = _blocked_state(kind, activities[stack], cell, bool(stack))
            where = (cell.mapped if state == "mmap" else mount) or ""
            account[ThreadActivity(number, state, stack, where)] += seconds * weight / total
            left[stack] = max(left[stack] - seconds * weight / total, 0)
    weights = {stack: seconds + 1e-9 for stack, seconds in left.items()}
    total = sum(weights.values())
    resting = sum(weight for stack, weight in weights.items() if activities[stack].rests) / total
    believed = resting
    if any(not activity.rests for activity in activities.values()):
        # Samples gather where the GIL is released. A line that only waits can cost no more than its wake-ups do.
        believed = min(resting, cell.turns * _WAKE_UP_SECONDS / (cell.cpu or 1))
    for stack, weight in weights.items():
        scale = believed / resting if activities[stack].rests else (1 - believed) / (1 - resting)
        account[ThreadActivity(number, activities[stack].doing, stack)] += running * scale * weight / total


def _blocked_state(kind: str, activity: Activity, cell: ThreadUsage, has_stack: bool) -> str:
    if kind in ("gil", "memory", "stopped"):
        return kind
    if activity.awaits == "starting":
        return "starting"
    if kind == "flock":
        return "lock"
    if kind == "msync" or (kind == "fault" and cell.mapped is not None):
        return "mmap"
    if kind == "fault":
        return "memory"
    if kind in ("file", "sync", "path"):
        return "storage"
    if kind == "futex" and has_stack and "signal" not in activity.parks and cell.turns > 50 * cell.alive:
        return "gil"  # Its address is not known, but no other lock wakes its waiters every 5 ms.
    awaits = activity.awaits
    if awaits in ("maybe_lock", "lock_or_sleep"):
        awaits = "lock" if kind in ("lock", "futex") or (kind, awaits) == ("sleep", "maybe_lock") else ""
    if activity.doing == "polling" and awaits != "lock":
        return "napping"
    if awaits and (kind, awaits) != ("sleep", "starved"):
        return awaits
    if kind in ("lock", "futex", "other"):
        return "other" if kind == "other" else "idle"
    return {"sleep": "sleep", "child": "child", "pipe": "child", "terminal": "child"}.get(kind, "network")
