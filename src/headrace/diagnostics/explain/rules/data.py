"""These rules look at how data is read, written and moved."""

from headrace.diagnostics.explain.interval import Interval, Sums
from headrace.diagnostics.explain.rules.overheads import fault_time, uses_mapped_file
from headrace.diagnostics.explain.time_accounting import HELD_UP, RUNNING
from headrace.engine.causes import symptoms
from headrace.engine.causes.ranking import Finding, speedup_from_saving
from headrace.storage.local import is_remote

_BULK_BYTES_PER_SECOND = (
    3e8  # Bytes a second. Activity that is slower than this with no wait for storage goes in small pieces.
)


def storage(run: Interval) -> Finding | None:
    blocked = run.time("storage")
    if not blocked:
        return None
    waiters = [thread for thread, seconds in run.by_thread("storage").items() if seconds > 0.02 * blocked]
    kernel = sum(run.running[t] * min(run.totals[t].system / (run.totals[t].cpu or 1), 1) for t in waiters)
    share = min((blocked + min(kernel, 4 * blocked)) / run.effort, 1)
    calls = run.total("read_calls", waiters) + run.total("write_calls", waiters)
    moved = run.total("read", waiters) + run.total("written", waiters)
    waits = [(kind, n) for piece in run.slices for cell in piece.cells.values() for (kind, _), n in cell.waits.items()]
    syncs = sum(n for kind, n in waits if kind == "sync") > sum(n for kind, n in waits if kind in ("file", "path"))
    small = moved < 256e3 * calls
    mount = run.file_system("storage")
    symptom = symptoms.storage_waits(
        share, moved / run.seconds, moved / max(calls, 1), str(mount or ""), syncs=syncs, small=small
    )
    decisive = share > 0.35 and blocked > 0.12 * run.effort and (run.cpus == 1 or run.busy < 0.8 * run.cpus)
    return Finding(symptom, run.where("storage"), share, decisive, speedup_from_saving(share, 0.95) if small else None)


def mapped_files(run: Interval) -> Finding | None:
    users = [thread for thread in run.totals if uses_mapped_file(run, thread)]
    # Pages written through a mapping reach the disk in a later fsync or close.
    writers = [thread for thread in users if run.totals[thread].dirtied > 2 * run.totals[thread].written + 1e6]
    blocked = run.time("mmap") + run.time("storage", threads=writers)
    share = min((blocked + sum(fault_time(run, mapped=True).values())) / run.effort, 1)
    mount = run.file_system("mmap")
    remote = mount is not None and is_remote(mount.kind)
    symptom = symptoms.mapped_file_faults(share, run.total("major_faults"), str(mount or ""), remote=remote)
    where = run.where("mmap") if blocked > 0.2 * share * run.effort else run.where(*RUNNING, threads=users)
    return Finding(
        symptom, where, share, share > 0.35, speedup_from_saving(share, 0.6)
    )  # The bytes must still be moved.


def row_by_row(run: Interval) -> Finding | None:
    spent, indexing = run.time("rows"), run.by_thread("indexing")
    spent += sum(
        s for t, s in indexing.items() if run.totals[t].read + run.totals[t].written < 3 * _BULK_BYTES_PER_SECOND * s
    )
    share = min(spent / run.effort, 1)
    moving = run.time("moving") / run.effort  # Workers are often there only because rows are slow.
    decisive = share > 0.4 or (share > 0.5 * moving and share + moving > 0.6)
    return Finding(
        symptoms.row_by_row(share), run.where("rows", "indexing"), share, decisive, speedup_from_saving(share, 0.95)
    )


def tiny_calls(run: Interval) -> Finding | None:
    spent, threads, buffered = 0.0, [], False
    for thread in run.workers:
        cell, own = run.totals[thread], run.time("work", "io", "rows", "indexing", threads=[thread])
        calls, moved = cell.read_calls + cell.write_calls, cell.read + cell.written
        in_calls = run.time("io", threads=[thread])
        waited = run.time("storage", threads=[thread])
        if cell.cpu <= 0 or own < 0.7 * run.running[thread] or not moved or not calls or waited > 0.3 * own:
            continue
        if calls > 10_000 * cell.cpu and moved < 8300 * calls:
            spent += max(in_calls, own * min(2.5 * cell.system / cell.cpu, 1))
        elif moved < _BULK_BYTES_PER_SECOND * in_calls * cell.cpu / run.running[thread] and calls > 200 * cell.cpu:
            spent, buffered = spent + in_calls, True
        else:
            continue
        threads.append(thread)
    if not threads:
        return None
    share = min(spent / run.effort, 1)
    calls = run.total("read_calls", threads) + run.total("write_calls", threads)
    moved = run.total("read", threads) + run.total("written", threads)
    symptom = symptoms.tiny_calls(share, calls / run.seconds, moved / run.seconds, buffered=buffered)
    where = run.where("io", threads=threads) or run.where(*RUNNING, threads=threads)
    return Finding(symptom, where, share, share > 0.4, speedup_from_saving(share, 0.95))


def serialization(run: Interval) -> Finding | None:
    movers = run.by_thread("moving")
    share = min(sum(movers.values()) / run.effort, 1)
    if not run.saturated and (busiest := max(movers.values(), default=0) / run.seconds) > 0.8:
        share = max(share, min(busiest, 1))  # One thread feeds all the workers, and cannot keep up.
    threads = [thread for thread, seconds in movers.items() if seconds > 0.02 * run.seconds]
    sent = run.total("written", threads)
    small = 0 < sent < 2000 * run.total("write_calls", threads)
    symptom = symptoms.pickling(share, bytes_per_second=sent / run.seconds if sent > 1e6 else 0, small_messages=small)
    gain = speedup_from_saving(1 - _without_moving(run, movers) / run.seconds)
    return Finding(symptom, run.where("moving"), share, share > 0.4, gain)


def _without_moving(run: Interval, movers: Sums[int]) -> float:
    """Return the seconds that the interval would take with no pickling.

    Threads that no longer wait for each other's bytes end with the busiest of them, or fill the CPUs.
    """
    own, away = run.by_thread(*RUNNING, *HELD_UP), run.by_thread("sleep", "network")
    left = {thread: own[thread] - 0.95 * movers[thread] for thread in own}
    # One that only sleeps, as a monitor does, holds nobody up.
    longest = max((left[n] + away[n] * (movers[n] > 0.02 * run.seconds) for n in left), default=run.seconds)
    return min(max(longest, (sum(left.values()) + run.unseen) / run.cpus), run.seconds)
