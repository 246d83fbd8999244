"""Lays a run's totals and timeline out as the charts of a page."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from headrace.engine.causes.ranking import RankedVerdict
from headrace.engine.pages.model import Lane, Page, Series, TimeSpan
from headrace.engine.reports.forecast import RunTotals
from headrace.engine.reports.timeline import TimelineSnapshot, stage_states
from headrace.units import count


class Charts(NamedTuple):
    """What a run's page draws, beyond the report's own fields. It is not stored in a report's JSON."""

    run: RunTotals
    history: TimelineSnapshot
    findings: Sequence[RankedVerdict]
    pids: Sequence[int]
    gpus: Sequence[int]

    def added_to(self, page: Page) -> Page:
        """Return the page with the findings, the timeline, the plots and the flame graph."""
        page = dataclasses.replace(page, findings=self.findings, stacks=_stacks(self.run))
        if not self.run.stages:
            return page
        lanes = [*_stage_lanes(self), *_process_lanes(self)]
        return dataclasses.replace(page, lanes=lanes, series=list(_series(self)))


def _stage_lanes(charts: Charts) -> Iterator[Lane]:
    run, history = charts.run, charts.history
    for index, seconds in enumerate(stage_states(history, [(stage.began, stage.ended) for stage in run.stages])):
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


def _process_lanes(charts: Charts) -> Iterator[Lane]:
    """Yield a lane for each process, as a share of one CPU, or of as many as it ever kept busy."""
    history = charts.history
    names = ["this process", *(f"worker {pid}" for pid in charts.pids[1:]), "later workers"]
    for number, name in enumerate(names):
        alive, cpu, queued = (history.track((kind, number)) for kind in ("alive", "cpu", "queued"))
        if rates := [(a + b) / time for a, b, time in zip(cpu, queued, alive, strict=True) if time > 1e-6]:
            scale = min(charts.run.cpus, max(1, round(max(rates))))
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


def _series(charts: Charts) -> Iterator[Series]:
    run, history = charts.run, charts.history
    numbers, alive = range(len(charts.pids) + 1), history.track(("alive", 0))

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
    for index in charts.gpus:
        yield Series(
            "GPU", f"GPU {index}", "share", rates(*(history.track((k, index)) for k in ("gpu", "gpu seen"))), 1
        )


def _stacks(run: RunTotals) -> dict[tuple[str, ...], float]:
    """Return where the workers' time went, by stage. Their own stacks are not sampled: `headrace explain` does that."""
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
