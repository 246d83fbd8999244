"""What a run did and why it took as long as it did, gathered from the trace."""

import os
from dataclasses import dataclass, field

from headrace.engine.causes.verdict import Verdict
from headrace.engine.pages.model import Page
from headrace.engine.plan import Failure
from headrace.engine.reports import serialization
from headrace.engine.reports.forecast import Gain, gains
from headrace.engine.reports.page import Details, page_of
from headrace.engine.reports.rules import diagnose
from headrace.engine.reports.timeline_states import states
from headrace.engine.reports.totals import Tally
from headrace.engine.trace import Delegated, Trace
from headrace.engine.workers.base import as_path, describe
from headrace.storage.objects.retries import setbacks, setbacks_since
from headrace.units import count, format_seconds, format_size, printable

_FAILURES_SHOWN = 5


@dataclass(frozen=True)
class StageReport:
    name: str
    executor: str  # "inline", "thread", "process" or "gpu": where it ran last.
    workers: int
    reason: str  # Why there.
    items: int
    seconds: float  # Inside the stage, summed over its workers.
    cpu_seconds: float
    # Seconds of the run, for its average worker. They add up to the run's, less starting and the time after its end.
    busy: float = 0.0
    starved: float = 0.0  # Waiting for an earlier stage.
    blocked: float = 0.0  # Waiting for a later one, or for the caller.

    @property
    def place(self) -> str:
        kind = "GPU slot" if self.executor == "gpu" else self.executor
        return kind if kind == "inline" else count(self.workers, kind)

    def shares(self, seconds: float) -> list[str]:
        return [f"{part / max(seconds, 1e-9):.0%}" for part in (self.busy, self.starved, self.blocked)]


@dataclass(frozen=True)
class WorkerReport:
    address: str
    cpus: int
    budget: int
    peak_memory: int
    seconds: float
    done: int
    cause: str  # Of its own verdict.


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
    findings: list[Verdict] = field(default_factory=list)  # The verdict, then whatever else took much of the time.
    gains: list[Gain] = field(default_factory=list)
    gpu_idle: float | None = None  # The share of the time in which no kernel ran on the GPUs in use.
    finished: bool = True  # False where a write has left something to do: for other parts, or what failed.
    workers: list[WorkerReport] = field(default_factory=list)  # A cluster's.
    _details: Details | None = field(default=None, repr=False, compare=False)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """One page that needs no network: the verdict, a timeline of the stages and processes, and plots."""
        from headrace.engine.pages.html import save_html

        save_html(self._page(), path)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """The timeline, for Perfetto. A name that ends in ".gz" is compressed."""
        from headrace.engine.pages.perfetto import save_trace

        save_trace(self._page(), path)

    def _page(self) -> Page:
        return page_of(self, self._details) if self._details else Page(self.summary, self.seconds, self.verdict)

    def to_json(self) -> str:
        return serialization.to_json(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Report":
        """What `to_json` or `--json` gave. It has no timeline, and of each failure's error only the words."""
        return serialization.from_json(cls, text)

    def __str__(self) -> str:
        tasks = f"{count(self.done, 'task')} run" + (f", {self.reused:,} found finished" if self.reused else "")
        lines = [self.summary] if self.summary else []
        lines.append(f"Time     {format_seconds(self.seconds)}: {tasks}")
        if self.workers:
            lines.append(f"Cluster  {count(len(self.workers), 'worker')}, with {count(self.cpus or 0, 'CPU')} in all")
        if self.budget is not None:
            where = " on a worker" * bool(self.workers)
            lines.append(
                f"Memory   {format_size(self.peak_memory)} at most{where}, of a budget of {format_size(self.budget)}"
            )
        width = max((len(stage.name) for stage in self.stages), default=0)
        for index, stage in enumerate(self.stages):
            why = "" if stage.reason == "built in" else f" ({stage.reason})"
            shares = "{:>4} busy {:>4} starved {:>4} blocked".format(*stage.shares(self.seconds))
            lines.append(f"{'' if index else 'Stages':<9}{stage.name:<{width}} {shares}  {stage.place}{why}")
        if self.stages:
            lines.append(f"Verdict  {self.verdict}")
        lines += [f"Also     {finding}" for finding in self.findings[1:]]
        if worth := [f"{gain.speedup:.1f}x with {gain}" for gain in self.gains if gain.speedup >= 1.05]:
            lines.append(f"Predict  {', '.join(worth)}")
        if self.gpu_idle is not None:
            lines.append(f"GPU      idle for {self.gpu_idle:.0%} of the time")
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


class ReportRecorder:
    """Listens to a trace, and reports on it at any moment."""

    def __init__(self, trace: Trace) -> None:
        self._tally = Tally(trace)
        self._delegated: list[Delegated] = []
        self._setbacks = setbacks.copy()
        trace.listen(Delegated, self._delegated.append)

    def stop(self) -> None:
        self._tally.stop()

    def report(self, *, storage: str = "") -> Report:
        """So far, or until `stop`. `storage` names the file systems in use."""
        tally = self._tally
        run, history = tally.evidence(storage)
        findings, stages = diagnose(run), []
        spent = states(history, [(stage.began, stage.ended) for stage in run.stages])
        for stage, bins in zip(run.stages, spent, strict=True):
            placed, busy = stage.placed, sum(bins["busy"]) + sum(bins["moving"])
            totals = stage.items, stage.seconds, stage.cpu, busy, sum(bins["starved"]), sum(bins["blocked"])
            stages.append(StageReport(stage.name, placed.executor, placed.workers, placed.reason, *totals))
        report = Report(
            seconds=run.seconds,
            done=tally.done,
            reused=tally.reused,
            failures=sorted(tally.failures, key=lambda failure: as_path(failure.item)),
            peak_memory=tally.peak,
            budget=run.budget if tally.began else None,
            cpus=run.cpus if tally.began else None,
            stages=stages,
            verdict=findings[0].verdict,
            notes=[*tally.notes, *setbacks_since(self._setbacks)],
            findings=[finding.verdict for finding in findings],
            gains=gains(run),
            gpu_idle=run.gpu_idle,
            _details=Details(run, history, findings, list(tally.sampler.pids), list(tally.sampler.gpus)),
        )
        if self._delegated:
            from headrace.engine.reports.merging import merged

            return merged(report, dict(self._delegated))
        return report
