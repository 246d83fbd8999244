"""Makes one report of a cluster's. Each worker has judged its own share, and the commonest verdict stands."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from headrace.engine.causes import symptoms
from headrace.engine.causes.ranking import Finding
from headrace.engine.reports.report import Report, StageReport, WorkerReport
from headrace.units import count


def merged(driver: Report, shares: Mapping[str, Report]) -> Report:
    """The driver's has the tasks, the failures and the notes. The timeline is that of one typical worker."""
    workers = [
        WorkerReport(address, it.cpus or 0, it.budget or 0, it.peak_memory, it.seconds, it.done, it.verdict.cause)
        for address, it in sorted(shares.items())
    ]
    if not (busy := {address: report for address, report in shares.items() if report.stages}):
        return dataclasses.replace(driver, workers=workers)
    causes: Counter[str] = Counter()
    for report in busy.values():
        causes[report.verdict.cause] += report.done + 1
    alike = [address for address, report in busy.items() if report.verdict.cause == causes.most_common(1)[0][0]]
    typical = busy[address := max(alike, key=lambda address: busy[address].seconds)]
    where = f"On {len(alike):,} of {count(len(busy), 'worker')}, such as {address}: "
    findings = [dataclasses.replace(typical.verdict, evidence=where + typical.verdict.evidence), *typical.findings[1:]]
    if (outside := driver.seconds - max(report.seconds for report in busy.values())) > driver.seconds / 2:
        idle = Finding(symptoms.idle_cluster(outside), None, outside / driver.seconds, decisive=True)
        findings.insert(0, idle.verdict())
    fullest = max(busy.values(), key=lambda report: report.peak_memory)
    return dataclasses.replace(
        driver,
        peak_memory=fullest.peak_memory,
        budget=fullest.budget,
        cpus=sum(worker.cpus for worker in workers),
        stages=[_summed(stages) for stages in zip(*(report.stages for report in busy.values()), strict=False)],
        verdict=findings[0],
        findings=findings,
        gains=typical.gains,
        gpu_idle=typical.gpu_idle,
        workers=workers,
        _details=typical._details,
    )


def _summed(stages: Sequence[StageReport]) -> StageReport:
    workers = sum(stage.workers for stage in stages)
    sums: dict[str, Any] = {}
    for name in ("items", "seconds", "cpu_seconds"):
        sums[name] = sum(getattr(stage, name) for stage in stages)
    for name in ("busy", "starved", "blocked"):
        sums[name] = sum(getattr(stage, name) * stage.workers for stage in stages) / workers
    return dataclasses.replace(max(stages, key=lambda stage: stage.items), workers=workers, **sums)
