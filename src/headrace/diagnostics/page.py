"""Fills the model that the HTML page and the Perfetto trace are drawn from."""

import itertools
from collections import defaultdict
from collections.abc import Callable

from headrace.diagnostics import reporting
from headrace.diagnostics.diagnosis import Diagnosis
from headrace.diagnostics.history import History, TimeSlice
from headrace.diagnostics.interval import label, largest, sums
from headrace.diagnostics.launch import CommandRun
from headrace.diagnostics.time_accounting import HELD_UP, RUNNING, ThreadActivity
from headrace.engine.pages.model import Lane, Page, PhaseVerdict, Series, TimeSpan

_LANES = 200
_SHOWN_AS = (
    dict.fromkeys(RUNNING, "busy")
    | dict.fromkeys(("sleep", "napping", "network", "child", "stopped", "other"), "waiting")
    | {"moving": "moving", "startup": "startup", "starting": "startup", "polling": "polling"}
    | {"mmap": "storage", "full": "blocked"}
)


def to_page(run: CommandRun, diagnosis: Diagnosis) -> Page:
    history = run.history
    edges = [0.0, *itertools.accumulate(piece.seconds for piece in history.slices)]
    lanes, left_out = _lanes(history, diagnosis, edges)
    notes = [*reporting.stall_notes(history, diagnosis), *reporting.notes(run)]
    return Page(
        title=run.title,
        seconds=history.seconds,
        verdict=diagnosis.verdict,
        facts=reporting.facts(run, diagnosis),
        findings=diagnosis.findings,
        phases=[PhaseVerdict(phase.start, phase.stop, phase.verdict) for phase in diagnosis.phases],
        lanes=lanes,
        series=_series(history, edges),
        stacks=_stacks(history, diagnosis),
        notes=notes + ([f"The timeline leaves out the {left_out:,} least busy threads."] if left_out else []),
    )


def _lanes(history: History, diagnosis: Diagnosis, edges: list[float]) -> tuple[list[Lane], int]:
    spans = defaultdict(list)
    for index, (piece, account) in enumerate(zip(history.slices, diagnosis.accounts, strict=True)):
        items: defaultdict[int, dict[ThreadActivity, float]] = defaultdict(dict)
        for item, seconds in account.items():
            items[item.thread][item] = seconds
        for thread, own in items.items():
            if (total := sum(own.values())) > 0:
                cell = piece.cells[thread]
                queued = cell.queued / ((cell.cpu + cell.queued) or 1)
                mix: defaultdict[str, float] = defaultdict(float)
                for item, seconds in own.items():
                    waited = queued if item.state in RUNNING else 0
                    mix[_SHOWN_AS.get(item.state, item.state)] += seconds / total * (1 - waited)
                    mix["queued"] += seconds / total * waited
                stack = history.stacks[largest(own).stack]
                shown = {state: share for state, share in mix.items() if share >= 0.02}
                detail = label(stack[0]) if stack else ""
                spans[thread].append(TimeSpan(edges[index], edges[index + 1], largest(mix), detail, shown))
    busiest = sorted(spans, key=lambda thread: -diagnosis.whole.totals[thread].cpu)[:_LANES]
    lanes = []
    for number in sorted(busiest, key=lambda number: (history.threads[number].process, number)):
        record = history.threads[number]
        process = history.processes[record.process]
        group = f"{process.name} ({process.pid})" if process.pid else process.name
        lanes.append(Lane(group, record.name, spans[number]))
    return lanes, len(spans) - len(busiest)


def _series(history: History, edges: list[float]) -> list[Series]:
    def points(measure: Callable[[TimeSlice], float]) -> list[tuple[float, float]]:
        return [(start, measure(piece)) for start, piece in zip(edges, history.slices, strict=False) if piece.seconds]

    def rate(counter: str) -> list[tuple[float, float]]:
        return points(lambda piece: sum(getattr(cell, counter) for cell in piece.cells.values()) / piece.seconds)

    return [
        Series("CPU", "running", "cpus", rate("cpu"), history.cpus),
        Series("CPU", "queued", "cpus", rate("queued")),
        Series("Memory", "private", "bytes", [point for point in points(lambda piece: piece.memory) if point[1]]),
        Series("I/O", "read", "bytes/s", rate("read")),
        Series("I/O", "written", "bytes/s", rate("written")),
        Series("I/O", "from storage", "bytes/s", rate("fetched")),
    ]


def _stacks(history: History, diagnosis: Diagnosis) -> dict[tuple[str, ...], float]:
    """Without the threads that only wait for others, which would drown the rest."""
    shown = (*RUNNING, *HELD_UP, "lock", "sleep", "napping", "network", "child")

    def frames(item: ThreadActivity) -> tuple[str, ...]:
        process = history.processes[history.threads[item.thread].process]
        stack = [label(frame, line=False) for frame in reversed(history.stacks[item.stack])] or ["[no Python stack]"]
        return (process.name, *stack, *([] if item.state in RUNNING else [f"[{item.state}]"]))

    items = diagnosis.whole.items.items()
    return dict(sums((frames(item), seconds) for item, seconds in items if item.state in shown and seconds > 1e-3))
