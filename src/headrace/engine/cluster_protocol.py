"""What the engine asks of a cluster. It has no scheduler for machines of its own: `headrace.cluster` stands on Dask's.

driver:  opens the output -> Cluster.run(errand, positions) ------------------------> finishes the output
worker:                       errand.again -> the same write -> Share.run(its work)
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from headrace.engine.plan import Task, Work
from headrace.engine.trace import TaskEnded, Trace

if TYPE_CHECKING:
    from headrace.engine.options import Options

Again = Callable[["Options", Trace], object]
Collect = Callable[[Task, TaskEnded | None], None]  # For each piece of a task. Only its last brings the end.


class Errand(NamedTuple):
    again: Again  # Makes the same write, with a worker's options. It is pickled.
    marker: Path | None  # The driver's claim: a worker must see it, and stops when it has gone.
    output: str
    inputs: Sequence[Path]
    in_order: bool = False  # Each task needs the one before it.


class Cluster(Protocol):
    def run(self, remote_task: Errand, positions: Sequence[int], options: "Options", trace: Trace) -> None:
        """Run these positions of the plan, until each is in a worker's journal, or has failed and been skipped."""


class Share(Protocol):
    """A cluster's worker runs its share of a write through this."""

    def check(self) -> None:
        """Raise an error if the driver no longer holds the output. It is cheap enough to call before each write."""

    def run(
        self,
        work: Work,
        options: "Options",
        trace: Trace,
        *,
        collect: Collect,
        settle: Callable[[], None],
        expect: Callable[[Sequence[int]], None] = ...,
    ) -> None:
        """Run the positions that arrive, until the driver has no more. `settle` journals the tasks that have ended."""
