"""Lays a run's report and its timeline out as a page."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from headrace.engine.causes.ranking import RankedVerdict
from headrace.engine.pages.model import Lane, Page, PageTable, Series, TimeSpan
from headrace.engine.reports.forecast import Evidence
from headrace.engine.reports.timeline import TimelineSnapshot
from headrace.engine.reports.timeline_states import states
from headrace.engine.workers.base import describe
from headrace.units import count, format_seconds, format_size

if TYPE_CHECKING:
    from headrace.engine.reports.report import Report

_FAILURES_SHOWN = 200


class Details(NamedTuple):
    """What a page needs beyond the report's fields."""

    run: Evidence
    history: TimelineSnapshot
    findings: Sequence[RankedVerdict]
    pids: Sequence[int]
    gpus: Sequence[int]


def page_of(report: "Report", details: Details) -> Page:
    facts = {"Time": format_seconds(report.seconds), "Tasks": f"{report.done:,} run"}
    if report.reused:
        facts["Tasks"] += f", {report.reused:,} found finished"
    if report.budget is not None:
        facts["CPUs"] = str(report.cpus)
        facts["Memory"] = f"{format_size(report.peak_memory)} at most, of {format_size(report.budget)}"
    if report.gpu_idle is not None:
        facts["GPU idle"] = f"{report.gpu_idle:.0%}"
    if report.failures:
        facts["Failed"] = count(len(report.failures), "item")
    if report.clipped:
        facts["Clipped"] = count(report.clipped, "sample")
    title = report.summary or " \N{RIGHTWARDS ARROW} ".join(stage.name for stage in report.stages) or "An empty run"
    return Page(
        title,
        report.seconds,
        report.verdict,
        facts,
        details.findings,
        lanes=[*_stage_lanes(details), *_process_lanes(details)] if report.stages else [],
        series=list(_series(details)) if report.stages else [],
        stacks=_stacks(details.run),
        tables=list(_tables(report)),
        notes=report.notes,
    )


def _stage_lanes(details: Details) -> Iterator[Lane]:
    run, history = details.run, details.history
    for index, seconds in enumerate(states(history, [(stage.began, stage.ended) for stage in run.stages])):
        stage, busy = run.stages[index], seconds.pop("busy")
        inside, cpu = history.track((index, "inside")), history.track((index, "cpu"))
        # Busy is split as its thread's time was, unless a GPU or native threads may have been at work meanwhile.
        splits = not stage.gpu and stage.placed.cpus <= 1
        parts = [min(1.0, b / a) if a and splits else 1.0 for a, b in zip(inside, cpu, strict=True)]
        off = [total * (1 - part) for total, part in zip(busy, parts, strict=True)]
        queued = min(1.0, stage.queued / max(stage.seconds - stage.cpu, 1e-9))
        waiting = "gil" if run.takes_turns(stage) else "storage" if stage.is_storage else "waiting"
        seconds["busy"] = [total - rest for total, rest in zip(busy, off, strict=True)]
        seconds["queued"], seconds[waiting] = ([rest * share for rest in off] for share in (queued, 1 - queued))
        if waiting == "gil":
            seconds["gil"] = [a + b for a, b in zip(seconds["gil"], seconds.pop("moving"), strict=True)]
        yield Lane("Stages", stage.name, _spans(history, seconds))
    if run.consumer:
        held = history.track("consumer")
        starved = [width - each for width, each in zip(history.widths, held, strict=True)]
        yield Lane("Stages", "your loop", _spans(history, {"busy": held, "starved": starved}))


def _process_lanes(details: Details) -> Iterator[Lane]:
    """As a share of one CPU, or of as many as the process ever kept busy."""
    history = details.history
    names = ["this process", *(f"worker {pid}" for pid in details.pids[1:]), "later workers"]
    for number, name in enumerate(names):
        alive, cpu, queued = (history.track((kind, number)) for kind in ("alive", "cpu", "queued"))
        if rates := [(a + b) / time for a, b, time in zip(cpu, queued, alive, strict=True) if time > 1e-6]:
            scale = min(details.run.cpus, max(1, round(max(rates))))
            busy = [min(time, each / scale) for each, time in zip(cpu, alive, strict=True)]
            waiting = [min(time - used, each / scale) for each, used, time in zip(queued, busy, alive, strict=True)]
            idle = [time - a - b for time, a, b in zip(alive, busy, waiting, strict=True)]
            seconds = {"busy": busy, "queued": waiting, "idle": idle}
            yield Lane("Processes", name, _spans(history, seconds, f"of {count(scale, 'CPU')}"))


def _spans(history: TimelineSnapshot, seconds: Mapping[str, Sequence[float]], detail: str = "") -> list[TimeSpan]:
    spans: list[TimeSpan] = []
    for at, (start, width) in enumerate(zip(history.edges, history.widths, strict=False)):
        shares = {state: min(1.0, round(track[at] / width, 2)) for state, track in seconds.items()}
        if mix := {state: share for state, share in shares.items() if share > 0}:
            if spans and spans[-1].mix == mix and spans[-1].stop == start:
                start = spans.pop().start
            spans.append(TimeSpan(start, history.edges[at + 1], max(mix, key=mix.__getitem__), detail, mix))
    return spans


def _series(details: Details) -> Iterator[Series]:
    run, history = details.run, details.history
    numbers, alive = range(len(details.pids) + 1), history.track(("alive", 0))

    def rates(amounts: Sequence[float], seconds: Sequence[float] = alive) -> list[tuple[float, float]]:
        return [(start, a / b) for start, a, b in zip(history.edges, amounts, seconds, strict=False) if b > 1e-6]

    cpu = [sum(each) for each in zip(*(history.track(("cpu", number)) for number in numbers), strict=True)]
    yield Series("CPU", "in use", "cpus", rates(cpu), run.cpus)
    levels = [(start, size) for start, size in zip(history.edges, history.track("memory"), strict=False) if size]
    levels = levels or [(start, 0) for start, _ in rates(cpu)]  # A run may fit in what its process had already.
    yield Series("Memory", "in use", "bytes", levels, run.budget)
    for name in ("read", "written"):
        if name in history.tracks:
            yield Series("I/O", name, "bytes/s", rates(history.track(name)))
    for index in details.gpus:
        yield Series(
            "GPU", f"GPU {index}", "share", rates(*(history.track((k, index)) for k in ("gpu", "gpu seen"))), 1
        )


def _stacks(run: Evidence) -> dict[tuple[str, ...], float]:
    """Where the workers' time went. Their own stacks are not sampled: `headrace explain` does that."""
    stacks: dict[tuple[str, ...], float] = {("your loop",): run.consumer}
    for stage in run.stages:
        computing = min(stage.cpu, stage.seconds)
        parts = {
            "computing": computing,
            "waiting for a CPU": stage.queued,
            "waiting for a GPU": stage.gpu_waited,
            "waiting": stage.seconds - computing - stage.queued - stage.gpu_waited,
            "being handed over": stage.moving,
        }
        for name, seconds in parts.items():
            stacks[stage.name, name] = stacks.get((stage.name, name), 0) + max(0.0, seconds)
    return stacks


def _tables(report: "Report") -> Iterator[PageTable]:
    stages = [
        [stage.name, f"{stage.items:,}", *stage.shares(report.seconds), stage.place, stage.reason]
        for stage in report.stages
    ]
    yield PageTable("Stages", ["Stage", "Items", "Busy", "Starved", "Blocked", "Where", "Why there"], stages)
    gains = [[str(gain), f"{gain.speedup:.1f}\N{MULTIPLICATION SIGN}"] for gain in report.gains]
    yield PageTable("What more would gain", ["With", "Predicted speed"], gains)
    failures = [[str(each.item), each.stage, describe(each.error)] for each in report.failures[:_FAILURES_SHOWN]]
    title = "Failures" if len(failures) == len(report.failures) else f"The first {len(failures)} failures"
    yield PageTable(title, ["Item", "Stage", "Error"], failures)
