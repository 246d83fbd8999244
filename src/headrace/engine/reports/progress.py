"""Shows how far a run is: a bar on a terminal, and plain lines in a job's log."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

from headrace.engine.background import in_background
from headrace.engine.trace import Planned, TaskEnded, Trace
from headrace.units import format_seconds, printable


@contextlib.contextmanager
def showing_progress(
    trace: Trace, wanted: bool | None, label: str, total: int | None, speed: Callable[[float], str]
) -> Iterator[None]:
    """Show progress within the block. With `wanted=None`, short work shows nothing.

    `speed` turns a number of positions a second into words.
    """
    if wanted is False or sys.stderr is None:
        yield
        return
    meter = _Meter(total, speed)
    trace.listen(TaskEnded, meter.add)
    trace.listen(Planned, lambda planned: setattr(meter, "total", planned.positions))
    show = _show_bar if sys.stderr.isatty() else _show_lines

    def display(stop: threading.Event) -> None:
        with contextlib.suppress(OSError, ValueError):  # A closed or full log is no reason to stop the work.
            if wanted or not stop.wait(1.0 if show is _show_bar else 5.0):
                show(meter, printable(label), stop)

    with in_background("progress", display):
        yield


class _Meter:
    """Counts finished positions, and reads as a line of progress."""

    def __init__(self, total: int | None, speed: Callable[[float], str]) -> None:
        self.total, self.finished = total, 0
        self._speed, self._fresh, self._started = speed, 0, time.monotonic()

    def add(self, task: TaskEnded) -> None:
        self.finished += task.span
        self._fresh += 0 if task.reused else task.span

    def __str__(self) -> str:
        rate = self._fresh / max(time.monotonic() - self._started, 1e-6)
        parts = [f"{self.finished * 100 // self.total}%" if self.total else f"{self.finished:,} done"]
        if rate:
            parts.append(self._speed(rate))
            if self.total and self.finished < self.total:
                parts.append(f"{format_seconds((self.total - self.finished) / rate)} left")
        return ", ".join(parts)


def _show_lines(meter: _Meter, label: str, stop: threading.Event) -> None:
    pause = 10.0
    while not stop.is_set():
        print(f"{label}: {meter}", file=sys.stderr, flush=True)
        stop.wait(pause)
        pause = min(1.25 * pause, 120)  # A run of hours does not fill its log.
    print(f"{label}: {meter}", file=sys.stderr, flush=True)


def _show_bar(meter: _Meter, label: str, stop: threading.Event) -> None:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[state]}")
    console = Console(stderr=True)
    with Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=meter.total, state="")
        while True:
            bar.update(task, completed=meter.finished, total=meter.total, state=str(meter), refresh=True)
            if stop.wait(0.2):
                break
