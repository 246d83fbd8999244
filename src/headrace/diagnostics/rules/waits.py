"""Rules about time in which nothing useful runs."""

from headrace.diagnostics.interval import Interval, Sums, largest, sums
from headrace.diagnostics.rules.finding import RuleFinding, percent, without
from headrace.diagnostics.time_accounting import HELD_UP
from headrace.units import count, format_seconds

_AT_ONCE = 8
_BLOCKED = ("lock", "full", "idle", "starved", "child", "network", "stopped", "other", *HELD_UP)


def stall(run: Interval) -> RuleFinding | None:
    """Nothing moved up to the end, and nothing was merely asleep. What woke up again was only waiting."""
    history = run.history
    quiet, turns = _quiet_ending(run)
    if quiet < max(1, 0.5 * run.seconds, min(0.1 * history.seconds, 10)):
        return None
    blocked = run.by_thread(*_BLOCKED)
    stuck = [thread for thread in turns if turns[thread] <= 4 + quiet / 2 and blocked[thread] > 0.8 * quiet]
    stuck = [thread for thread in stuck if history.threads[thread].stack or history.threads[thread].first]
    asleep = {t for t, seconds in run.by_thread("sleep", "napping").items() if seconds > 0.3 * quiet}
    locked = [thread for thread in stuck if run.time("lock", "full", threads=[thread]) > 0.8 * quiet]
    own = sums((i.thread, s) for i, s in run.items.items() if i.state == "idle" and run.reader.read(i.stack).direct)
    mutual = [thread for thread in stuck if own[thread] > 0.8 * quiet and thread != run.main]
    if locked or len(mutual) > 1:
        if asleep - {run.main} and not (history.cut_short and run.main in locked):
            return None
    else:
        awake = any(turns[t] > 4 + 20 * quiet for t in turns if t != run.main)
        alone = run.main not in stuck and len(stuck) < 2
        if not history.cut_short or asleep or awake or alone or quiet < min(0.3 * history.seconds, 30):
            return None
    culprits = locked or mutual or stuck
    what = "for a lock or for room in a queue" if locked else "for something that did not come"
    return RuleFinding(
        min(quiet / run.seconds, 1),
        True,
        run.where(*_BLOCKED, threads=culprits),
        f"Nothing made progress for the last {format_seconds(quiet)}: {count(len(culprits), 'thread')} waited {what}.",
        "Read each thread's stack: look for locks taken in two orders, a full pipe, or a worker that has died.",
    )


def _quiet_ending(run: Interval) -> tuple[float, Sums[int]]:
    """The seconds before the end of the work in which nothing moved, and how often each thread woke in them."""
    quiet, turns = 0.0, Sums[int]()
    last, time = run.history.end_of_work, run.start + run.seconds
    slack = max(0.35, run.history.width)  # For whatever ended it, such as a watchdog.
    for piece in reversed(run.slices if time > last - slack else []):
        cells = piece.cells.values()
        moved = sum(cell.read + cell.written + cell.fetched for cell in cells)
        if sum(cell.cpu for cell in cells) < 0.03 * piece.seconds + 1e-3 and moved < 1000:
            quiet += piece.seconds
            for thread, cell in piece.cells.items():
                turns[thread] += cell.turns
        elif time > last - slack:
            quiet, turns = 0.0, Sums[int]()
        else:
            break
        time -= piece.seconds
    return quiet, turns


def spinning(run: Interval) -> RuleFinding | None:
    spinners = [thread for thread, seconds in run.by_thread("polling").items() if seconds > 0.05 * run.seconds]
    if not spinners:
        return None
    spun = run.time("polling")
    share = spun / run.effort
    # Spinning delays the others only where it takes a CPU, or the GIL, that they want.
    useful = max(run.demand - spun / run.seconds, 0)
    contended = useful > 0.1 and (run.demand > run.cpus or run.time("gil") > 0.3 * run.seconds)
    gain = without(share) if run.demand <= run.cpus else min(useful, run.cpus) / run.cpus * without(share)
    return RuleFinding(
        share,
        share > 0.28,
        run.where("polling"),
        f"{count(len(spinners), 'thread')} spent {format_seconds(spun)} in a loop that only asks whether something "
        f"has happened, {percent(share)} of all the running time.",
        "Block until it happens (Event.wait, Queue.get, join, select).",
        max(gain, 1) if contended else 1.0,
    )


def napping(run: Interval) -> RuleFinding | None:
    napped = run.by_thread("napping")
    for thread, seconds in run.by_thread("sleep").items():
        if run.totals[thread].turns > 2500 * run.seconds:  # Whatever the loop looks like, that is no real sleep.
            napped[thread] += seconds
    if not napped:
        return None
    poller = largest(napped)
    share = min((napped[poller] + run.running[poller]) / run.seconds, 1)
    rate = run.totals[poller].turns / run.seconds
    # Looking at busy workers now and then is no fault.
    if rate < 15 or napped[poller] < 0.3 * run.seconds or run.demand > (1.5 if rate > 400 and run.cpus > 1 else 0.5):
        return None
    return RuleFinding(
        share,
        share > 0.5,
        run.where("napping", "sleep", threads=[poller]),
        f"For {percent(share)} of the time it polled, waking about {rate:,.0f} times a second.",
        "Block until it happens (Event.wait, Queue.get, join, select), and see why it takes so long.",
    )


def waiting(run: Interval) -> RuleFinding | None:
    if run.saturated:
        return None
    states = ("sleep", "napping", "network", "child")
    waited = run.by_thread(*states)
    share = 1 - min(run.demand + run.time(*HELD_UP) / run.seconds, 1)
    if ran := sum(run.running.values()):  # Many threads that each wait most of the time can add up to a busy CPU.
        own = sum(seconds * waited[t] / (waited[t] + seconds) for t, seconds in run.running.items() if seconds)
        share = max(share, own / ran)
    names = {"sleep": "sleeping", "network": "waiting for the network or an event loop"}
    names |= {"child": "waiting for a subprocess, a pipe or the terminal", "napping": "sleeping between polls"}
    # What the main thread waits for is the cause, unless that is only its workers.
    mine = sums((state, run.time(state, threads=[run.main])) for state in states)
    threads = [run.main] if sum(mine.values()) > 0.3 * run.seconds else None
    spent = mine if threads else sums((state, run.time(state)) for state in states)
    state, doing = largest(spent), names[largest(spent)]
    if sum(spent.values()) < 0.3 * share * run.seconds:
        if run.time("idle", "starved", "lock", threads=[run.main]) < 0.5 * run.seconds or run.demand > 0.2:
            return None
        state, doing, threads = "idle", "waiting for an event or a timeout", [run.main]
    room = run.cpus / max(run.busy, 1e-3)
    return RuleFinding(
        share,
        share > 0.5,
        run.where(state, threads=threads),
        f"It spent {percent(share)} of the time {doing}, and {run.busy:.1f} of {count(run.cpus, 'CPU')} were busy.",
        f"More CPUs would not help. Shorten the waits, or have {_AT_ONCE} times as many under way at once "
        "(threads or asyncio).",
        min(without(share, 1 - 1 / _AT_ONCE), room),
    )


def other_program(run: Interval) -> RuleFinding | None:
    history = run.history
    owners = {thread: history.processes[history.threads[thread].process] for thread in run.totals}
    programs = sums((owners[t].name, seconds) for t, seconds in run.running.items() if t and not owners[t].python)
    if not programs or run.demand >= 1.35 or not any(process.python for process in owners.values()):
        return None
    share = min(sum(programs.values()), run.time("child")) / run.seconds
    return RuleFinding(
        share,
        share > 0.5,
        run.where("child"),
        f"It spent {percent(share)} of the time waiting for a subprocess, mostly {largest(programs)}, and "
        f"{run.busy:.1f} of {count(run.cpus, 'CPU')} were busy.",
        f"The time is that program's. If the calls are independent, run {run.cpus} at once.",
        without(min(share, 1), 1 - 1 / run.cpus),
    )
