"""These rules find time in which nothing useful runs."""

from headrace.diagnostics.explain.interval import Interval, Sums, largest, sums
from headrace.diagnostics.explain.time_accounting import HELD_UP
from headrace.engine.causes import symptoms
from headrace.engine.causes.ranking import Finding, speedup_from_saving

_BLOCKED = ("lock", "full", "idle", "starved", "child", "network", "stopped", "other", *HELD_UP)


def stall(run: Interval) -> Finding | None:
    """Find that nothing moved up to the end, and nothing was merely asleep. What woke again was only waiting."""
    history = run.history
    quiet, turns = _quiet_ending(run)
    if quiet < max(1, 0.5 * run.seconds, min(0.1 * history.seconds, 10)):
        return None
    blocked = run.by_thread(*_BLOCKED)
    stuck = [thread for thread in turns if turns[thread] <= 4 + quiet / 2 and blocked[thread] > 0.8 * quiet]
    stuck = [thread for thread in stuck if history.threads[thread].stack or history.threads[thread].first]
    asleep = {t for t, seconds in run.by_thread("sleep", "napping").items() if seconds > 0.3 * quiet}
    locked = [thread for thread in stuck if run.time("lock", "full", threads=[thread]) > 0.8 * quiet]
    own = sums((i.thread, s) for i, s in run.items.items() if i.state == "idle" and run.classifier.read(i.stack).direct)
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
    symptom = symptoms.no_progress(quiet, len(culprits), on_lock=bool(locked))
    return Finding(symptom, run.where(*_BLOCKED, threads=culprits), min(quiet / run.seconds, 1), decisive=True)


def _quiet_ending(run: Interval) -> tuple[float, Sums[int]]:
    """Return the seconds before the end of the work in which nothing moved, and how often each thread woke in them."""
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


def spinning(run: Interval) -> Finding | None:
    spinners = [thread for thread, seconds in run.by_thread("polling").items() if seconds > 0.05 * run.seconds]
    if not spinners:
        return None
    spun = run.time("polling")
    share = spun / run.effort
    # Spinning delays the others only where it takes a CPU, or the GIL, that they want.
    useful = max(run.demand - spun / run.seconds, 0)
    contended = useful > 0.1 and (run.demand > run.cpus or run.time("gil") > 0.3 * run.seconds)
    gain = (
        speedup_from_saving(share)
        if run.demand <= run.cpus
        else min(useful, run.cpus) / run.cpus * speedup_from_saving(share)
    )
    symptom = symptoms.spinning(share, spun, len(spinners))
    return Finding(symptom, run.where("polling"), share, share > 0.28, max(gain, 1) if contended else 1.0)


def napping(run: Interval) -> Finding | None:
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
    return Finding(symptoms.polling(share, rate), run.where("napping", "sleep", threads=[poller]), share, share > 0.5)


def waiting(run: Interval) -> Finding | None:
    if run.saturated:
        return None
    states = ("sleep", "napping", "network", "child")
    waited = run.by_thread(*states)
    share = 1 - min(run.demand + run.time(*HELD_UP) / run.seconds, 1)
    if ran := sum(run.running.values()):  # Many threads that each wait most of the time can add up to a busy CPU.
        own = sum(seconds * waited[t] / (waited[t] + seconds) for t, seconds in run.running.items() if seconds)
        share = max(share, own / ran)
    # What the main thread waits for is the cause, unless that is only its workers.
    mine = sums((state, run.time(state, threads=[run.main])) for state in states)
    threads = [run.main] if sum(mine.values()) > 0.3 * run.seconds else None
    spent = mine if threads else sums((state, run.time(state)) for state in states)
    state = largest(spent)
    if sum(spent.values()) < 0.3 * share * run.seconds:
        if run.time("idle", "starved", "lock", threads=[run.main]) < 0.5 * run.seconds or run.demand > 0.2:
            return None
        state, threads = "idle", [run.main]
    gain = min(speedup_from_saving(share, 1 - 1 / symptoms.WAITS_AT_ONCE), run.cpus / max(run.busy, 1e-3))
    symptom = symptoms.idle_waits(share, run.use, state)
    return Finding(symptom, run.where(state, threads=threads), share, share > 0.5, gain, from_cpu_count=True)


def other_program(run: Interval) -> Finding | None:
    history = run.history
    owners = {thread: history.processes[history.threads[thread].process] for thread in run.totals}
    programs = sums((owners[t].name, seconds) for t, seconds in run.running.items() if t and not owners[t].python)
    if not programs or run.demand >= 1.35 or not any(process.python for process in owners.values()):
        return None
    share = min(sum(programs.values()), run.time("child")) / run.seconds
    symptom, gain = (
        symptoms.slow_subprocess(share, run.use, largest(programs)),
        speedup_from_saving(min(share, 1), 1 - 1 / run.cpus),
    )
    return Finding(symptom, run.where("child"), share, share > 0.5, gain, from_cpu_count=True)
