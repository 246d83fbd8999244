"""What the engine asks of a cluster. It has no scheduler for machines of its own: `headrace.cluster` stands on Dask's.

driver:  opens the output -> Cluster.run(write, positions) -------------------------> finishes the output
worker:                       write.on_worker -> a WriteJob -> WorkerShare.run(its work)
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from headrace.engine.plan import Task, Work
from headrace.engine.trace import TaskEnded, Trace

RunOptions = TypeVar("RunOptions", contravariant=True)  # `Options`, which hold these in their turn.
OnWorker = Callable[..., object]  # Makes a write on a worker, given that worker's options and trace.
Collect = Callable[[Task, TaskEnded | None], None]  # For each piece of a task. Only its last brings the end.


class RemoteWrite(NamedTuple):
    """What a cluster's workers need to take part in a write."""

    on_worker: OnWorker  # It is pickled.
    marker: Path | None  # The driver's claim: a worker must see it, and stops when it has gone.
    output: str
    inputs: Sequence[Path]
    in_order: bool = False  # Each task needs the one before it.


class Cluster(Protocol[RunOptions]):
    """A set of machines that can run a write's tasks."""

    def run(self, write: RemoteWrite, positions: Sequence[int], options: RunOptions, trace: Trace) -> None:
        """Return when each of these positions of the plan is in a worker's journal, or has failed and been skipped."""


class WorkerShare(Protocol[RunOptions]):
    """One worker's side of a write on a cluster."""

    def check(self) -> None:
        """Raise if the driver no longer holds the output. This is cheap enough to call before each write."""

    def run(
        self,
        work: Work,
        options: RunOptions,
        trace: Trace,
        *,
        collect: Collect,
        settle: Callable[[], None],
        expect: Callable[[Sequence[int]], None] = ...,
    ) -> None:
        """Run the positions that arrive, until the driver has no more. `settle` journals the tasks that have ended."""
