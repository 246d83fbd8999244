"""`WriteJob`: the one driver of every write, whatever it writes and wherever it runs.

plan --> claim --> resume --> run ------------------------------> commit
                               |  here, on the local engine
                               |  or on a cluster, whose workers each run a WriteJob of their own

A `Destination` says where results go: into sinks (`writing.py`), or into a file for each item (`filesets/job.py`).
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager

from headrace.engine.cluster_protocol import Cluster, RemoteWrite, WorkerShare
from headrace.engine.options import Options
from headrace.engine.plan import Task, Work
from headrace.engine.runner import Run
from headrace.engine.trace import TaskEnded, Trace
from headrace.system.termination import graceful_shutdown


class Destination(ABC):
    """Where a write's results go, and which of them are there already. The methods come in the order of their use."""

    knows_work_early = False  # Whether `work` may be called before `resume`.

    def plan(self) -> None:  # noqa: B027
        """Decide which tasks are this run's, without changing anything in storage."""

    @abstractmethod
    def claim(self, cleanup: contextlib.ExitStack) -> None:
        """Take the leases, and add to `cleanup` what gives them up again."""

    @abstractmethod
    def resume(self) -> Sequence[int] | None:
        """Return the positions of the plan that are left to do, or None if there is nothing to run."""

    @abstractmethod
    def running(self) -> AbstractContextManager[object]:
        """Return a context that lasts as long as tasks run, here or elsewhere."""

    @abstractmethod
    def work(self) -> Work:
        """Return the work, whose last stage stores each result. It is called where the tasks run."""

    @abstractmethod
    def delegate(self) -> RemoteWrite:
        """Return what a cluster's workers need to run the tasks. It is called in place of `work`."""

    def expect(self, positions: Sequence[int]) -> None:  # noqa: B027
        """Hear which positions this process is about to run, in their order."""

    def is_done(self, task: Task) -> bool:
        return False

    @abstractmethod
    def collect(self, task: Task, ended: TaskEnded | None) -> None:
        """Hear of each piece of a task. Only the last brings its end."""

    @abstractmethod
    def checkpoint(self) -> None:
        """Make the journal's record of every task that has ended durable."""

    def commit(self) -> None:  # noqa: B027
        """Make the results appear, if all are there."""

    @abstractmethod
    def let_go(self) -> None:
        """Remove the leases of a process that is about to be killed, so that no other machine waits for them."""


class WriteJob:
    """One attempt at a write. Killed at any moment, it leaves what the next attempt needs to do only the rest."""

    def __init__(self, destination: Destination, options: Options, trace: Trace) -> None:
        self._destination, self._options, self._trace = destination, options, trace
        self._placement: _Placement
        if options.share:
            self._placement = _OnWorker(destination, options, trace, options.share)
        elif options.cluster:
            self._placement = _OnCluster(destination, options, trace, options.cluster)
        else:
            self._placement = _Here(destination, options, trace)

    def run(self) -> None:
        destination, placement = self._destination, self._placement
        for note in self._options.notes:
            self._trace.note(note)
        destination.plan()
        placement.prepare()
        with graceful_shutdown(destination.let_go), contextlib.ExitStack() as cleanup:
            destination.claim(cleanup)
            if (left := destination.resume()) is not None:
                with destination.running():
                    placement.run(left)
            placement.commit()


class _Placement(ABC):
    """Where a job's tasks run."""

    def __init__(self, destination: Destination, options: Options, trace: Trace) -> None:
        self._destination, self._options, self._trace = destination, options, trace

    def prepare(self) -> None:  # noqa: B027
        """Refuse what cannot run, before anything is made."""

    @abstractmethod
    def run(self, left: Sequence[int]) -> None: ...

    def commit(self) -> None:
        self._destination.commit()


class _Here(_Placement):
    _run: Run | None = None

    def prepare(self) -> None:
        if self._destination.knows_work_early:  # Making the run checks the budget.
            self._run = self._make_run()

    def run(self, left: Sequence[int]) -> None:
        run = self._run or self._make_run()
        self._destination.expect(left)
        run.complete()

    def _make_run(self) -> Run:
        it = self._destination
        return Run(it.work(), self._options, self._trace, collect=it.collect, is_done=it.is_done)


class _OnCluster(_Placement):
    def __init__(self, destination: Destination, options: Options, trace: Trace, cluster: Cluster[Options]) -> None:
        super().__init__(destination, options, trace)
        self._cluster = cluster

    def run(self, left: Sequence[int]) -> None:
        write = self._destination.delegate()
        if left:
            self._cluster.run(write, left, self._options, self._trace)


class _OnWorker(_Placement):
    def __init__(self, destination: Destination, options: Options, trace: Trace, share: WorkerShare[Options]) -> None:
        super().__init__(destination, options, trace)
        self._share = share

    def run(self, left: Sequence[int]) -> None:
        """Run whichever positions the driver sends."""
        it = self._destination
        self._share.run(
            it.work(), self._options, self._trace, collect=it.collect, settle=it.checkpoint, expect=it.expect
        )

    def commit(self) -> None:
        """The driver commits."""
