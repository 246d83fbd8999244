"""Applies the rules to each phase of a run, and ranks what they find over the whole of it."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from headrace.diagnostics import phases
from headrace.diagnostics.activities import StackClassifier
from headrace.diagnostics.history import History
from headrace.diagnostics.interval import Interval
from headrace.diagnostics.rules import RULES
from headrace.diagnostics.rules.finding import RuleFinding
from headrace.diagnostics.rules.overheads import restarts
from headrace.diagnostics.time_accounting import RUNNING, Account, draw_up
from headrace.engine.pages import model
from headrace.engine.pages.model import Phase, Verdict
from headrace.units import count, format_seconds

SHORTEST = 0.3  # Seconds. Less gives too few samples.
_WORTH_NAMING = 0.15
# A fault comes before a somewhat longer phase in which nothing was wrong, or which only prepared for it.
_WEIGHTS = {"unknown": 0.4, "compute": 0.55, "serial": 0.6, "stall": 20.0}


@dataclass(frozen=True)
class Judgement:
    findings: list[model.Finding]  # The verdict first.
    phases: list[Phase]
    whole: Interval
    accounts: list[Account]

    @property
    def verdict(self) -> Verdict:
        return self.findings[0].verdict


class _Judged(NamedTuple):
    first: int
    stop: int
    stretch: Interval
    cause: str
    findings: dict[str, RuleFinding]


def judge(history: History) -> Judgement:
    reader = StackClassifier(history.stacks, history.code)
    accounts = draw_up(history, reader)
    whole = Interval(history, reader, accounts, 0, len(accounts))
    if history.seconds < SHORTEST:
        evidence = f"It ran for only {format_seconds(history.seconds)}, which is too short to judge."
        verdict = Verdict("unknown", None, evidence, "Give it a few seconds of work.")
        return Judgement([model.Finding(verdict, 1.0)], [Phase(0, history.seconds, verdict)], whole, accounts)

    def apply_rules(first: int, stop: int) -> _Judged:
        stretch = Interval(history, reader, accounts, first, stop)
        return _Judged(first, stop, stretch, *_apply_rules(stretch))

    parts: list[_Judged] = []
    for first, stop in itertools.pairwise(phases.cuts(history, accounts)):
        part = apply_rules(first, stop)
        if parts and parts[-1].cause == part.cause:
            if (joined := apply_rules(parts[-1].first, stop)).cause == part.cause:
                found = joined.findings[part.cause]
                if found.speedup:  # Each part's own prediction is better than one from their mean.
                    joined.findings[part.cause] = found._replace(speedup=_speedup(part.cause, [parts[-1], part]))
                parts[-1] = joined
                continue
        parts.append(part)
    timeline = [
        Phase(part.stretch.start, part.stretch.start + part.stretch.seconds, _verdict(part.cause, [part]))
        for part in parts
    ]
    return Judgement(_ranked(parts, history), timeline, whole, accounts)


def _apply_rules(stretch: Interval) -> tuple[str, dict[str, RuleFinding]]:
    chief, found = "", {}
    for cause, rule in RULES:
        if (finding := rule(stretch)) is None or cause == chief:
            continue
        if finding.decisive and not chief:
            chief, found[cause] = cause, finding
        elif finding.share >= _WORTH_NAMING and cause not in found and cause != "compute":
            # One busy thread is the symptom of most causes, and an idle machine of the rest.
            if cause not in ("serial", "waiting") or chief in ("", "per_record", "gc", "memory", "compute"):
                found[cause] = finding
    if not chief:
        evidence = f"{stretch.busy:.1f} of {count(stretch.cpus, 'CPU')} were busy, and no one cause stands out."
        advice = "The timeline and the flame graph (--html) may show more."
        chief, found["unknown"] = "unknown", RuleFinding(1.0, True, stretch.where(*RUNNING), evidence, advice)
    return chief, found


def _ranked(parts: list[_Judged], history: History) -> list[model.Finding]:
    seconds = history.seconds
    led: defaultdict[str, float] = defaultdict(float)
    explained: defaultdict[str, float] = defaultdict(float)
    for part in parts:
        led[part.cause] += part.stretch.seconds
        for cause, finding in part.findings.items():
            explained[cause] += part.stretch.seconds * min(finding.share, 1)
    scores = {cause: led[cause] * _WEIGHTS.get(cause, 1) for cause in explained}
    if led["startup"] and not restarts(history):
        # Imports are paid once, however much data there is: they come first only if there is little else.
        rest = seconds - led["startup"]
        scores["startup"] *= 1 if rest < 1 or rest < 0.2 * seconds else 0.01
    order = sorted(explained, key=lambda cause: (scores[cause], explained[cause]), reverse=True)
    order[1:] = sorted(order[1:], key=explained.__getitem__, reverse=True)
    return [
        model.Finding(_verdict(cause, parts), min(explained[cause] / seconds, 1))
        for cause in order
        if cause == order[0] or (explained[cause] > _WORTH_NAMING * seconds and cause != "unknown")
    ]


def _speedup(cause: str, parts: list[_Judged]) -> float:
    gains = [max(part.findings[cause].speedup or 1, 1) if cause in part.findings else 1 for part in parts]
    after = sum(part.stretch.seconds / gain for part, gain in zip(parts, gains, strict=True))
    return sum(part.stretch.seconds for part in parts) / after


def _verdict(cause: str, parts: list[_Judged]) -> Verdict:
    """In the words of the part where it weighs most, with the speed-up of all the parts together."""
    having = [(part.stretch, part.findings[cause]) for part in parts if cause in part.findings]
    stretch, finding = max(having, key=lambda pair: pair[0].seconds * pair[1].share)
    seconds = sum(part.stretch.seconds for part in parts)
    speedup = round(_speedup(cause, parts), 2) if finding.speedup else None
    evidence = finding.evidence
    if stretch.seconds < 0.8 * seconds:
        span = f"From {stretch.start:.1f} s to {stretch.start + stretch.seconds:.1f} s"
        evidence = f"{span}: {evidence[0].lower()}{evidence[1:]}"
    return Verdict(cause, finding.where, evidence, finding.advice, speedup)
