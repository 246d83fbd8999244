"""These rules find threads that wait for each other."""

import statistics
from collections.abc import Callable

from headrace.diagnostics.explain.history import FOLDED
from headrace.diagnostics.explain.interval import Interval, largest, sums
from headrace.diagnostics.explain.time_accounting import HELD_UP, RUNNING
from headrace.engine.causes import symptoms
from headrace.engine.causes.ranking import Finding, speedup_from_saving
from headrace.engine.causes.symptoms import Symptom

_OWN_WORK = (*RUNNING, *HELD_UP, "sleep", "network")


def gil(run: Interval) -> Finding | None:
    waited = run.by_thread("gil")
    if run.saturated or not waited:
        return None
    threads = run.history.threads
    crowded = run.colleagues(largest(waited))
    share = min(run.time("gil", threads=crowded) / max(run.time(*RUNNING, threads=crowded), run.seconds), 1)
    sharing = [t for t in crowded if waited[t] > 0.1 * max(waited.values()) or (t in run.workers and threads[t].stack)]
    if len(sharing) < 2 and FOLDED not in sharing:
        return None
    chief = [thread for thread in sharing if waited[thread] > 0.25 * max(waited.values())]
    many = None if FOLDED in sharing else max(len(chief), 2)
    wanted = run.demand + sum(waited.values()) / run.seconds
    symptom, gain = symptoms.gil_contention(run.use, many, runnable=wanted), min(wanted, run.cpus) / max(run.demand, 1)
    return Finding(symptom, run.where(*RUNNING, threads=sharing), share, share > 0.45, gain)


def gil_backlog(run: Interval) -> Finding | None:
    return _backlog(run, "gil", symptoms.late_for_gil)


def lock_backlog(run: Interval) -> Finding | None:
    return _backlog(run, "lock", symptoms.late_for_lock)


def _backlog(run: Interval, state: str, symptom: Callable[[float], Symptom]) -> Finding | None:
    """Find a worker that looks like a straggler, but is late only because the others had their turns first."""
    if not run.workers or (lost := run.time_before(state, run.workers[0])) < 0.6 * run.seconds:
        return None
    if not (late := straggler(run)):
        return None
    return late._replace(symptom=symptom(lost))


def lock(run: Interval) -> Finding | None:
    waited = run.by_thread("lock")
    waiters = [thread for thread, seconds in waited.items() if seconds > 0.05 * max(waited.values())]
    if not waiters or waiters == [run.main]:
        return None
    items = run.items.items()
    handing = (
        sum(s for i, s in items if i.state in RUNNING and run.classifier.read(i.stack).awaits == "lock") / run.effort
    )
    if run.saturated and run.busy > 0.8 * run.cpus and handing < 0.25:  # The CPUs are the limit, not the lock.
        return None
    queue = sum(waited.values()) / run.seconds
    # The holder is a thread that waits at other times, or works beside those that do.
    working = max(run.time(*_OWN_WORK, threads=set(waiters + run.workers) - {run.main}) / run.seconds, 1)
    share = min(queue / working + handing, 1)
    symptom = symptoms.lock_contention(run.use, queue, sum(waited.values()), handing)
    gain = max(min(1 + queue / working, run.cpus / max(run.busy, 1e-3)), speedup_from_saving(handing, 0.9))
    return Finding(symptom, run.where("lock"), share, share > 0.45, gain)


def straggler(run: Interval) -> Finding | None:
    # While the main thread only waits for them, workers are busy even when they sleep or wait for the network.
    supervised = run.demand < 0.5 and run.time("idle", threads=[run.main]) > 0.7 * run.seconds
    states = _OWN_WORK if supervised else RUNNING
    busy = run.by_thread(*states)
    if (run.cpus < 2 and not supervised) or not busy or (last := largest(busy)) == run.main:
        return None
    peers = _peers(run, last)
    if (
        not peers
        or run.time("lock", "full", *(() if supervised else ("sleep", "network")), threads=peers) > 0.3 * run.seconds
    ):
        return None
    with_work = run.by_thread(*states, "gil")
    if statistics.median(with_work[peer] for peer in peers) > 0.7 * run.seconds and not supervised:
        return None  # They took turns to the end. On a busy machine that looks like one worker at a time.
    group = len(peers) + 1
    room = group if supervised else min(group, run.cpus)
    active = sum(busy[thread] for thread in (last, *peers)) / run.seconds
    few = max(1.5, 0.25 * room)
    typical = statistics.median(busy[peer] for peer in peers)
    if supervised:
        share = (busy[last] - max(busy[peer] for peer in peers)) / run.seconds
    elif not 0.5 < run.demand < few:
        return None
    else:
        share = run.part_of_time(lambda demand: demand < few)
        # Rounds that each end with one worker left, unlike tasks that are handed out one at a time.
        if busy[last] < 3 * typical and _overlap(run, {last, *peers}) < 0.12:
            return None
    symptom = symptoms.uneven_work(share, run.use, 1 if supervised else max(round(active), 1), group)
    return Finding(symptom, run.where(*states, threads=[last]), share, share > 0.5, room / max(active, 1))


def _overlap(run: Interval, workers: set[int]) -> float:
    """Return the share of the interval in which more than one of the workers ran."""
    ran = (sum(s for i, s in account.items() if i.thread in workers and i.state in RUNNING) for account in run.accounts)
    pairs = zip(run.slices, ran, strict=True)
    return sum(piece.seconds for piece, seconds in pairs if seconds > 1.2 * piece.seconds) / run.seconds


def _peers(run: Interval, number: int) -> list[int]:
    """Return the threads or processes that were started beside this one, to do the same or a shorter job."""
    history = run.history
    one = history.threads[number]
    entry = run.classifier.read(one.stack or 0).entry
    found = []
    for candidate, other in history.threads.items():
        if one.first:
            ours, theirs = history.processes[one.process], history.processes[other.process]
            related = other.first and (theirs.parent, theirs.name) == (ours.parent, ours.name)
        else:
            related = not other.first and other.process == one.process and other.stack is not None
        overlap = min(one.ended or history.seconds, other.ended or history.seconds) - max(one.born, other.born)
        together = abs(one.born - other.born) < 0.06 or overlap > (0.12 if other.born < 5 else 0.25)
        finished = other.ended is not None and other.ended < run.start + 0.5 * run.seconds
        alike = finished or run.classifier.read(other.stack or 0).entry == entry
        if candidate != number and related and together and alike:
            found.append(candidate)
    return found


def consumer(run: Interval) -> Finding | None:
    read, threads = run.classifier.read, run.history.threads
    steps = ("work", "step", "sleep", "gil")
    outside = sums(
        (i.thread, s) for i, s in run.items.items() if i.state in steps and i.stack and not read(i.stack).loader
    )
    if not outside:
        return None
    taker = run.main if outside[run.main] > 0.6 * run.seconds else largest(outside)
    share = outside[taker] / run.seconds
    others = [thread for thread in run.totals if thread != taker and threads[thread].stack is not None]
    if share < 0.65 or sum(outside[thread] for thread in others if thread in run.workers) > 0.7 * run.seconds:
        return None
    loading = sums((item.thread, seconds) for item, seconds in run.items.items() if read(item.stack).loader)
    training = run.time("step", "sleep", threads=[taker]) > 0.5 * run.seconds  # Then any pool can be its loader.
    resting = run.by_thread("starved", *(["idle"] if training else []))
    feeders = [t for t in others if resting[t] > 0.3 * run.seconds and run.totals[t].turns > 3 + run.seconds]
    feeders = [
        t
        for t in feeders
        if loading[t] or read(threads[t].stack or 0).entry in ("worker", "_worker", "_process_worker")
    ]
    if (full := run.time("full", threads=others)) > 0.25 * run.seconds:
        symptom = symptoms.slow_consumer(share, full_queue_seconds=full)
    elif feeders and taker == run.main:
        idle = sum(resting[thread] for thread in feeders) / len(feeders) / run.seconds
        symptom = symptoms.slow_consumer(share, workers_idle_share=idle)
    elif loading[taker] and taker == run.main:
        symptom = symptoms.slow_consumer(share, loading_share=loading[taker] / run.seconds)
    else:
        return None
    return Finding(symptom, run.where(*steps, threads=[taker]), share, decisive=True)
