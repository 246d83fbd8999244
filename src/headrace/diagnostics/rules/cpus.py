"""Rules that compare the threads that want a CPU with the CPUs that there are."""

from headrace.diagnostics.interval import Interval
from headrace.diagnostics.rules.finding import RuleFinding, percent
from headrace.diagnostics.time_accounting import RUNNING
from headrace.units import count


def quota(run: Interval) -> RuleFinding | None:
    share = sum(piece.throttled for piece in run.slices) / run.seconds
    allowed = min((piece.quota for piece in run.slices if piece.quota), default=0)
    wanted = min(run.demand, len(run.affinity))
    if not allowed or wanted < 1.25 * allowed:
        return None
    return RuleFinding(
        share,
        share > 0.4,
        run.where(*RUNNING),
        f"A control group's quota of {allowed:.3g} CPUs throttled it for {percent(share)} of the time, while "
        f"{run.demand:.1f} threads wanted to run.",
        "Raise the quota (docker --cpus, or the pod's CPU limit). Until then, more workers gain nothing.",
        wanted / allowed,
    )


def pinned(run: Interval) -> RuleFinding | None:
    history = run.history
    # The threads confined to each set of CPUs, with those confined to a part of it.
    sets = {run.totals[thread].affinity for thread in run.workers} - {frozenset()}
    inside = {cpus: [t for t in run.running if cpus >= (run.totals[t].affinity or history.affinity)] for cpus in sets}
    wanted = {cpus: min(sum(run.running[t] for t in inside[cpus]) / run.seconds, run.demand) for cpus in sets}
    crowded = max(sets, key=lambda cpus: wanted[cpus] / len(cpus), default=None)
    if not crowded or wanted[crowded] < 1.5 * len(crowded):
        return None
    if len(crowded) < len(history.affinity):
        available = history.cpus
        advice = "Remove the pinning (taskset, sched_setaffinity, OMP_PROC_BIND), or give each worker its own CPUs."
    elif len(crowded) == 1:  # A wider allocation is what the user asked for, and other rules judge its use.
        available = history.machine_cpus
        advice = "The whole job has one CPU. Ask for more (--cpus-per-task, taskset, --cpuset-cpus)."
    else:
        return None
    if (gain := min(run.demand, available) / max(run.demand - wanted[crowded] + len(crowded), 1)) < 1.2:
        return None
    share = min(wanted[crowded] / run.demand, 1)
    names = ", ".join(map(str, sorted(crowded)))
    return RuleFinding(
        share,
        share > 0.5,
        run.where(*RUNNING, threads=inside[crowded]),
        f"{wanted[crowded]:.1f} runnable threads were pinned to {count(len(crowded), 'CPU')} ({names}) of {available}.",
        advice,
        gain,
    )


def oversubscribed(run: Interval) -> RuleFinding | None:
    if run.demand <= max(2.2 * run.cpus, run.cpus + 4.4):
        return None
    threads = run.history.threads
    processes = len({threads[thread].process for thread in run.workers})
    pools = sum(threads[thread].stack is None for thread in run.workers) >= processes
    advice = f"Use {count(run.cpus, 'worker')}."
    if pools:
        advice = (
            f"Native thread pools multiply the workers. Keep workers times threads to {run.cpus}: set "
            "OMP_NUM_THREADS, OPENBLAS_NUM_THREADS and MKL_NUM_THREADS, or use threadpoolctl."
        )
    share = 1 - run.cpus / run.demand
    return RuleFinding(
        share,
        True,
        run.where(*RUNNING),
        f"{run.demand:.0f} threads in {count(processes, 'process')} were runnable on {count(run.cpus, 'CPU')} "
        f"({run.history.cpus_source}), and spent {percent(share)} of their time queued for one.",
        advice,
    )


def serial(run: Interval) -> RuleFinding | None:
    if run.cpus < 2 or run.demand < 0.5:
        return None
    share = run.part_of_time(lambda demand: 0.3 < demand < 1.35)
    return RuleFinding(
        share,
        share > 0.5 and run.demand < 1.5,
        run.where(*RUNNING),
        f"One thread at a time worked for {percent(share)} of the time: {run.busy:.1f} of {run.cpus} CPUs were busy.",
        f"If its items are independent, share them among {run.cpus} processes, as hr.items(...).map(...) and "
        "hr.files(...).map(...) do.",
        1 / (1 - share + share * min(run.demand, 1) / run.cpus + share * max(1 - run.demand, 0)),
    )


def compute(run: Interval) -> RuleFinding | None:
    enough = 1.35 if run.cpus > 1 else 0.7
    if run.demand < enough:
        return None
    evidence = f"{run.busy:.1f} of {count(run.cpus, 'CPU')} were busy with useful work."
    advice = "Nothing is wrong. Only more CPUs, or less work in this function, would make it faster."
    if not run.saturated and run.cpus - run.demand >= 1:
        advice = f"Nothing holds the workers back. There are CPUs for {run.cpus} of them."
    elif run.busy < 0.75 * min(run.demand, run.cpus):
        evidence += " Other programs took the rest."
    return RuleFinding(run.part_of_time(lambda demand: demand >= enough), True, run.where(*RUNNING), evidence, advice)
