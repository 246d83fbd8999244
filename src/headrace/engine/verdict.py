"""Names what limited a run, from its totals."""

from dataclasses import dataclass
from typing import NamedTuple

from headrace.engine.trace import Throttled
from headrace.units import count, format_seconds


@dataclass(frozen=True)
class StageReport:
    name: str
    executor: str  # "inline", "thread" or "process": where it ran last.
    workers: int
    reason: str  # Why there.
    items: int
    seconds: float  # Inside the stage, summed over its workers.
    cpu_seconds: float


@dataclass(frozen=True)
class Verdict:
    cause: str
    where: str | None
    evidence: str
    advice: str
    speedup: float | None = None

    def __str__(self) -> str:
        return f"{self.cause}{f' in {self.where}' if self.where else ''}: {self.evidence} {self.advice}".rstrip()


class Evidence(NamedTuple):
    seconds: float
    cpus: int
    stages: list[StageReport]
    consumer: float  # Seconds for which the caller held results.
    throttled: Throttled | None
    storage: str


def judge(run: Evidence) -> Verdict:
    if not run.stages or run.seconds <= 0:
        return Verdict("unknown", None, "Nothing ran.", "")
    busy = sum(stage.cpu_seconds for stage in run.stages) / run.seconds
    use = f"The stages kept {busy:.1f} of {count(run.cpus, 'CPU')} busy"
    hottest = max(run.stages, key=lambda stage: stage.cpu_seconds)
    slowest = max(run.stages, key=lambda stage: stage.seconds / stage.workers)
    load = slowest.seconds / slowest.workers / run.seconds

    if run.consumer > 0.7 * run.seconds and load < 0.7:
        evidence = f"Your loop took {run.consumer / run.seconds:.0%} of the time, and the data was ready for it."
        return Verdict("consumer", None, evidence, "A faster pipeline would gain little.")
    if busy > 0.7 * run.cpus:
        return Verdict("compute", hottest.name, f"{use}.", "More CPUs would make it faster.")
    if load > 0.5 and slowest.cpu_seconds < 0.5 * slowest.seconds and "GIL" not in slowest.reason:
        waited = f"{slowest.name} waited for {1 - slowest.cpu_seconds / slowest.seconds:.0%} of its time"
        if run.storage and slowest.reason == "built in" and slowest.name in ("read", "write"):
            return Verdict(
                "storage", slowest.name, f"{use}, and {waited}.", f"The storage ({run.storage}) is the limit."
            )
        if slowest.reason != "built in":
            return Verdict("waiting", slowest.name, f"{use}, and {waited}.", "More CPUs would not help.")
    if run.throttled and hottest.workers <= run.throttled.allowed < run.cpus:
        evidence = f"{use}: the budget has room for {count(run.throttled.allowed, 'task')} at once."
        gain = min(run.throttled.wanted, run.cpus) / run.throttled.allowed
        return Verdict("memory", hottest.name, evidence, "A larger budget would let the rest work.", gain)
    if load > 0.7 and slowest.workers == 1:
        return Verdict("serial", slowest.name, f"{use}.", f"It has one worker: {slowest.reason}.")
    if run.seconds < 1:
        return Verdict("startup", None, f"The run took only {format_seconds(run.seconds)}.", "")
    return Verdict("unknown", slowest.name, f"{use}, and no one cause stands out.", "")
