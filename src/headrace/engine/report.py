"""What a run did and why it took as long as it did, gathered from the trace."""

import dataclasses
import json
import time
import traceback
from dataclasses import dataclass, field
from typing import Any

from headrace.engine import trace as events
from headrace.engine.plan import Failure
from headrace.engine.verdict import Evidence, StageReport, Verdict, judge
from headrace.engine.workers import as_path, describe
from headrace.units import count, format_seconds, format_size, printable

FORMAT_VERSION = 1
_FAILURES_SHOWN = 5


@dataclass(frozen=True)
class Report:
    seconds: float
    done: int  # Tasks run now.
    reused: int  # Tasks found finished.
    failures: list[Failure]
    peak_memory: int
    budget: int | None
    cpus: int | None
    stages: list[StageReport]
    verdict: Verdict
    notes: list[str]  # Every warning, and every choice that the user did not make.
    clipped: int = 0  # Samples that did not fit their type, in the whole output.
    summary: str = ""

    def to_json(self) -> str:
        fields: dict[str, Any] = {"format": "headrace-report", "version": FORMAT_VERSION}
        fields |= dataclasses.asdict(dataclasses.replace(self, failures=[]))
        fields["failures"] = [
            {
                "item": failure.item,
                "stage": failure.stage,
                "error": describe(failure.error),
                "traceback": "".join(traceback.format_exception(failure.error)),
            }
            for failure in self.failures
        ]
        return json.dumps(fields, indent=2, default=str)

    def __str__(self) -> str:
        tasks = f"{count(self.done, 'task')} run" + (f", {self.reused:,} found finished" if self.reused else "")
        lines = [self.summary] if self.summary else []
        lines.append(f"Time     {format_seconds(self.seconds)}: {tasks}")
        if self.budget is not None:
            lines.append(f"Memory   {format_size(self.peak_memory)} at most, of a budget of {format_size(self.budget)}")
        width = max((len(stage.name) for stage in self.stages), default=0)
        for index, stage in enumerate(self.stages):
            where = "inline" if stage.executor == "inline" else count(stage.workers, stage.executor)
            why = "" if stage.reason == "built in" else f" ({stage.reason})"
            busy = f"{format_seconds(stage.seconds)} busy"
            lines.append(f"{'' if index else 'Stages':<9}{stage.name:<{width}}  {busy}, {where}{why}")
        if self.stages:
            lines.append(f"Verdict  {self.verdict}")
        if self.clipped:
            lines.append(
                f'Clipped  {count(self.clipped, "sample")} did not fit the type. astype("float32") keeps them.'
            )
        for failure in self.failures[:_FAILURES_SHOWN]:
            lines.append(f"Failed   item {failure.item} in {failure.stage}: {describe(failure.error)}")
        if len(self.failures) > _FAILURES_SHOWN:
            lines.append(f"Failed   and {len(self.failures) - _FAILURES_SHOWN:,} more")
        lines += [f"Note     {note}" for note in self.notes]
        return printable("\n".join(line.replace("\n", "\n         ") for line in lines))


@dataclass
class _Totals:
    name: str
    placed: events.Placed = field(default_factory=lambda: events.Placed(0, "inline", 1, "it has not run"))
    items: int = 0
    seconds: float = 0.0
    cpu: float = 0.0


class Recorder:
    """Listens to a trace. It keeps totals only, so its size does not grow with the run."""

    def __init__(self, trace: events.Trace) -> None:
        self._started, self._stopped = time.perf_counter(), 0.0
        self._began: events.Began | None = None
        self._throttled: events.Throttled | None = None
        self._stages: list[_Totals] = []
        self._failures: list[Failure] = []
        self._notes: list[str] = []
        self._done = self._reused = self._peak = 0
        self._consumer = 0.0
        trace.listen(events.Began, self._begin)
        trace.listen(events.Placed, lambda placed: setattr(self._stages[placed.stage], "placed", placed))
        trace.listen(events.Throttled, lambda event: setattr(self, "_throttled", event))
        trace.listen(events.JobEnded, self._add_job)
        trace.listen(events.TaskEnded, self._add_task)
        trace.listen(events.MemorySeen, lambda seen: setattr(self, "_peak", max(self._peak, seen.size)))
        trace.listen(events.Consumed, lambda held: setattr(self, "_consumer", self._consumer + held.seconds))
        trace.listen(events.Noted, lambda noted: self._notes.append(noted.text))
        trace.listen(Failure, self._failures.append)

    def stop(self) -> None:
        self._stopped = self._stopped or time.perf_counter()

    def report(self, *, storage: str = "") -> Report:
        """So far, or until `stop`. `storage` names the file systems in use."""
        seconds, began = (self._stopped or time.perf_counter()) - self._started, self._began
        stages = [
            StageReport(each.name, *each.placed[1:], each.items, each.seconds, each.cpu)
            for each in (self._stages if self._done or self._failures else ())
        ]
        cpus, budget = (began.cpus, began.budget) if began else (None, None)
        verdict = judge(Evidence(seconds, cpus or 1, stages, self._consumer, self._throttled, storage))
        failures, notes = sorted(self._failures, key=lambda failure: as_path(failure.item)), list(self._notes)
        return Report(seconds, self._done, self._reused, failures, self._peak, budget, cpus, stages, verdict, notes)

    def _begin(self, began: events.Began) -> None:
        self._began, self._stages = began, [_Totals(name) for name in began.stages]

    def _add_job(self, job: events.JobEnded) -> None:
        for totals, timing in zip(self._stages[job.first_stage :], job.timings, strict=False):
            totals.items += timing.values
            totals.seconds += timing.seconds
            totals.cpu += timing.cpu

    def _add_task(self, task: events.TaskEnded) -> None:
        self._reused += task.reused
        self._done += not task.reused and not task.failed
