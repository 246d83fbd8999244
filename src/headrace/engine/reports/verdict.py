"""Names what limited a run. Each rule judges the run's totals, and says how much of the time its cause explains."""

from collections.abc import Callable

from headrace.engine.pages.model import Finding, Verdict
from headrace.engine.reports.forecast import Evidence, Gain, Totals, gains, speedup
from headrace.system.limits import cpu_limit
from headrace.units import count, format_seconds

_MOST = 0.5  # Of the time. The first rule that explains this much gives the verdict.
_WORTH_SAYING = 0.25
_STARTING_PROCESSES = 0.2  # Seconds.


def judge(run: Evidence) -> list[Finding]:
    """The verdict first, then whatever else took a good part of the time."""
    if not run.stages or run.seconds <= 0:
        return [Finding(Verdict("unknown", None, "No task has run to its end." if run.budget else "Nothing ran.", ""))]
    found = [finding for rule in _RULES if (finding := rule(run)) and (finding.share or 0) >= _WORTH_SAYING]
    found.sort(key=lambda finding: -min(finding.share or 0, _MOST))
    if not found or (found[0].share or 0) < 0.4:
        undecided = _undecided(run)
        found = [Finding(undecided), *(finding for finding in found if finding.verdict.cause != undecided.cause)]
    if found[0].verdict.cause == "consumer" and (found[0].share or 0) > 0.8:
        return found[:1]  # Whatever the stages waited for, the loop's GIL included, the loop did not.
    # A later rule on the same stage is a vaguer account of the same time.
    return [
        finding
        for at, finding in enumerate(found)
        if not any(other.share and other.verdict.where == finding.verdict.where is not None for other in found[:at])
    ]


def _consumer(run: Evidence) -> Finding | None:
    share = min(1.0, run.consumer / run.seconds)
    # Workers that are never idle would be the limit as soon as the loop was any quicker.
    if share < 0.9 and any(run.load(stage) > 0.8 and not run.yields_to_loop(stage) for stage in run.stages):
        return None
    evidence = f"Your loop took {share:.0%} of the time" + (", and the data was ready for it." if share > 0.8 else ".")
    advice = "A faster pipeline would gain little." if share > 0.8 else "The rest went on waiting for data."
    if share > 0.8 and run.gpu_idle is not None:
        evidence += f" The GPU was idle for {run.gpu_idle:.0%} of the time."
    return Finding(Verdict("consumer", None, evidence, advice), share if share > 0.7 else min(share, 0.45))


def _cpu_limit(run: Evidence) -> Finding | None:
    stage = max(run.stages, key=lambda stage: stage.queued)
    queued, cpu = sum(each.queued for each in run.stages), sum(each.cpu for each in run.stages)
    if queued < 0.5 * cpu or _busy_cpus(run) > 0.7 * run.cpus or not queued:
        return None
    waited = queued / sum(each.seconds for each in run.stages)
    evidence = f"{_use(run)}, and spent {waited:.0%} of their time waiting for one."
    share, limit = run.load(stage) * min(1.0, 2 * waited), cpu_limit()
    if run.cpus > limit.amount:
        advice = f"The job has only {count(limit.amount, 'CPU')} ({limit.source}). Leave out cpus=, or ask for more."
        return Finding(Verdict("oversubscribed", stage.name, evidence, advice), share)
    advice = "Other programs are using the same CPUs, or the workers are pinned or throttled. Give it CPUs of its own."
    faster = min(1 + queued / max(cpu, 1e-9), run.cpus / max(_busy_cpus(run), 1e-9))
    gain = round(1 / (1 - min(share, 0.99) * (1 - 1 / faster)), 2)
    return Finding(Verdict("cpu_limit", stage.name, evidence, advice, gain), share)


def _memory(run: Evidence) -> Finding | None:
    gain, stage = _gain(run, "memory"), max(run.stages, key=lambda each: each.held if run.throttle(each) else 0)
    if gain.speedup < 1.15:
        return None
    evidence = f"{_use(run)}: the budget has room for {count(stage.placed.workers, 'task')} at once."
    advice = f"With {gain} the rest could work too."
    return Finding(Verdict("memory", stage.name, evidence, advice, gain.speedup), run.load(stage))


def _gpu(run: Evidence) -> Finding | None:
    held = min(run.seconds, sum(each.gpu for each in run.stages) / max(run.gpus, 1))
    share = held / run.seconds
    stage = max(run.stages, key=lambda stage: stage.gpu)
    if not run.gpus or held < 0.7 * run.working:
        return None
    gain = _gain(run, "gpus")
    evidence = f"The stages held {count(run.gpus, 'GPU')} for {share:.0%} of the time"
    advice = "Another GPU would make it faster." if gain.speedup > 1.05 else "Another GPU alone would gain little."
    if run.gpu_idle is not None:
        evidence += f", and no kernel ran for {run.gpu_idle:.0%} of it"
        if 1 - run.gpu_idle < 0.6 * share:
            advice += " So might sharing one (gpus=0.5), or moving the stage's CPU work into a stage of its own."
    return Finding(Verdict("compute", stage.name, f"{evidence}.", advice, gain.speedup), share)


def _serialization(run: Evidence) -> Finding | None:
    stage = max(run.stages, key=lambda stage: stage.moving)
    moving, held = (sum(getattr(each, name) for each in run.pool_of(stage)) for name in ("moving", "held"))
    if stage.placed.executor != "process" or moving <= 0.4 * held:
        return None
    evidence = f"Its worker processes spent {moving / held:.0%} of their time waiting for data to be sent either way."
    advice = 'Pass arrays rather than many small objects, or keep the stage in this process with executor="auto".'
    return Finding(Verdict("serialization", stage.name, evidence, advice), run.load(stage) * moving / held)


def _straggler(run: Evidence) -> Finding | None:
    stage = max(run.stages, key=lambda stage: stage.slowest)
    workers, others = stage.placed.workers, stage.seconds - stage.slowest
    if workers < 2 or stage.items < 2 or run.load(stage) > 0.8 or stage.slowest < 3 * others / (stage.items - 1):
        return None
    took, usual = format_seconds(stage.slowest), format_seconds(others / (stage.items - 1))
    evidence = f"One item took {took}, where the others took {usual} each, and workers stood idle meanwhile."
    advice = "Split large items with flat_map, or put them first."
    gain = run.seconds / max(run.seconds - stage.slowest * (1 - 1 / workers), stage.seconds / workers)
    return Finding(Verdict("straggler", stage.name, evidence, advice, round(gain, 2)), stage.slowest / run.seconds)


def _compute(run: Evidence) -> Finding | None:
    use, stage = min(1.0, _busy_cpus(run) / run.cpus), max(run.stages, key=lambda stage: stage.cpu)
    if use < 0.7:
        return None
    gain, part = _gain(run, "cpus"), stage.cpu / max(sum(each.cpu for each in run.stages), 1e-9)
    evidence = f"{_use(run)}, and {part:.0%} of that was {stage.name}."
    advice = f"Nothing is wrong. It would be faster with {gain}."
    if gain.speedup < 1.1:
        advice = f"More CPUs alone would gain little. Make {stage.name} cheaper."
    return Finding(Verdict("compute", stage.name, evidence, advice, gain.speedup), use * run.working / run.seconds)


def _gil(run: Evidence) -> Finding | None:
    stage = _slowest(run)
    if run.cpus < 2 or not run.takes_turns(stage):
        return None
    if stage.placed.reason == "you chose it":
        evidence = f"{_use(run)}: {stage.placed.workers} threads took turns, as they do where a function holds the GIL."
        advice = 'Pass executor="process", or leave the choice to Headrace.'
    else:
        evidence, advice = f"{_use(run)}.", f"It is not in processes: {stage.placed.reason}."
    gain = speedup(run, spread=stage, cost=_STARTING_PROCESSES)
    share = min(1.0, sum(each.cpu for each in run.pool_of(stage)) / run.seconds)
    return Finding(Verdict("gil", stage.name, evidence, advice, gain), share)


def _storage(run: Evidence) -> Finding | None:
    where = f" ({run.storage})" if run.storage else ""
    advice = f"The storage{where} is the limit, so more CPUs would not help. `headrace doctor DIR` measures it."
    if (stage := _slowest(run)).waits and stage.is_storage and not run.yields_to_loop(stage):
        return Finding(Verdict("storage", stage.name, _waited(run, stage), advice), run.load(stage))
    if (last := run.stages[-1]).is_storage and last.name == "write":
        ending = run.ending
        evidence = f"Finishing and syncing the output took {format_seconds(ending)} after the last task."
        return Finding(Verdict("storage", last.name, evidence, advice), ending / run.seconds if ending > 0.5 else 0)
    return None


def _waiting(run: Evidence) -> Finding | None:
    stage = _slowest(run)
    if not stage.waits or stage.is_storage or stage.gpu:
        return None
    advice = "It sleeps, or waits for storage, a network, a lock or a program, so more CPUs would not help."
    if stage.placed.reason == "you chose it":
        advice = 'With executor="auto", a stage that waits gets as many threads as make it faster.'
    # Its threads grow until they stop helping, so the last of them may have had little to do.
    always = min(1.0, stage.seconds / run.seconds) * (1 - _busy_cpus(run) / run.cpus) - run.consumer / run.seconds
    return Finding(Verdict("waiting", stage.name, _waited(run, stage), advice), max(run.load(stage), always))


def _serial(run: Evidence) -> Finding | None:
    stage = _slowest(run)
    if stage.placed.workers > 1 or run.cpus < 2 or stage.waits or stage.gpu:
        return None
    advice, gain = f"It has one worker: {stage.placed.reason}.", None
    if stage.items == 1:
        advice = "It had only one item. Split the work with flat_map."
    elif stage.placed.executor == "inline" and stage.placed.reason == "you chose it":
        advice = 'It has one worker because of executor="inline". Leave the choice to Headrace.'
        gain = speedup(run, spread=stage, cost=_STARTING_PROCESSES)
    return Finding(Verdict("serial", stage.name, f"{_use(run)}.", advice, gain), run.load(stage))


def _startup(run: Evidence) -> Finding | None:
    if run.starting < 0.1:
        return None
    evidence = f"Starting took {format_seconds(run.starting)}: importing, compiling, or building stages in workers."
    return Finding(Verdict("startup", None, evidence, "A longer run pays that only once."), run.starting / run.seconds)


_RULES: tuple[Callable[[Evidence], Finding | None], ...] = (
    _consumer,
    _cpu_limit,
    _memory,
    _gpu,
    _serialization,
    _straggler,
    _compute,
    _gil,
    _storage,
    _waiting,
    _serial,
    _startup,
)


def _undecided(run: Evidence) -> Verdict:
    if run.seconds < 1:
        return Verdict("startup", None, f"The run took only {format_seconds(run.seconds)}.", "")
    return Verdict("unknown", _slowest(run).name, f"{_use(run)}, and no one cause stands out.", "")


def _slowest(run: Evidence) -> Totals:
    """The longest stage in the busiest pool."""
    return max(run.stages, key=lambda stage: (run.load(stage), stage.held))


def _busy_cpus(run: Evidence) -> float:
    """Between the start and the ending."""
    return (sum(stage.cpu for stage in run.stages) + min(run.other_cpu, run.consumer)) / run.working


def _use(run: Evidence) -> str:
    who = "The stages and your loop" if min(run.other_cpu, run.consumer) > 0.1 * run.seconds else "The stages"
    return f"{who} kept {min(_busy_cpus(run), run.cpus):.1f} of {count(run.cpus, 'CPU')} busy"


def _waited(run: Evidence, stage: Totals) -> str:
    return f"{_use(run)}, and {stage.name} waited for {1 - (stage.cpu + stage.queued) / stage.seconds:.0%} of its time."


def _gain(run: Evidence, resource: str) -> Gain:
    return next(gain for gain in gains(run) if gain.resource == resource)
