"""`Outputs`: the destination of a write into one or more sinks, each of which appears all at once."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence

from headrace.checkpoint.output import Output
from headrace.checkpoint.write_job import Destination
from headrace.engine.background import in_background
from headrace.engine.cluster_protocol import OnWorker, RemoteWrite
from headrace.engine.options import Options
from headrace.engine.parts import WHOLE, numbers_in
from headrace.engine.plan import Plan, Stage, Task, Work
from headrace.engine.trace import Planned, TaskEnded, Trace
from headrace.errors import UsageError
from headrace.storage.local import file_system, is_remote

_CHECKPOINT_SECONDS, _REMOTE_CHECKPOINT_SECONDS = 0.2, 2.0  # A server has many machines' syncs to serve.

Route = Callable[[str], Sequence[tuple[Output, str]]]


@dataclasses.dataclass(eq=False)
class Outputs(Destination):
    """Outputs that have been checked, and the work that feeds them.

    The work's last stage gives `(key, value)`, under its task's key. A part or a cluster needs a plan of known length
    with one task at each position. A failure that was skipped keeps the outputs from being finished.
    """

    outputs: Sequence[Output]
    feeding: Work
    options: Options
    trace: Trace
    route: Route | None = None  # Gives the outputs that a task feeds, and its key in each. By default it feeds all.
    on_worker: OnWorker | None = None  # Makes the same write on a cluster's worker.
    in_one_place: str | None = None  # Names a step for which each task needs the one before it.
    opened: Callable[[], None] = lambda: None  # Is called as each output is opened, and may add or undo tasks.
    expecting: Callable[[Sequence[int]], None] = lambda _: None  # Hears what is to run, for a source that reads ahead.
    verify: Callable[[], None] = lambda: None  # May raise, to keep a result from looking finished.

    knows_work_early = True

    def __post_init__(self) -> None:
        self._feeds = self.route or (lambda key: [(output, key) for output in self.outputs])
        self._is_remote = any(is_remote(file_system(output.path)) for output in self.outputs)
        self._keys: list[str] = []  # By position.
        self._positions: list[int] = []  # In this run's part.
        self._problem: Exception | None = None  # With a journal.
        self._has_failures = False

    def plan(self) -> None:
        """Number each output's tasks. A part is a run of them, whichever other outputs are written with it."""
        options, plan = self.options, self.feeding.plan
        if options.is_shared and (plan.length is None or (options.cluster and not self.on_worker)):
            raise UsageError("This job cannot be shared among machines. Leave out part= and cluster=.")
        self._keys = [plan.task(position, 1).key for position in range(plan.length or 0)]
        fed = list(map(self._feeds, self._keys))
        for output, key in (each for feeds in fed for each in feeds):
            output.numbers.setdefault(key, len(output.numbers))
        ours = {output: numbers_in(options.part or WHOLE, len(output.numbers)) for output in self.outputs}
        self._positions = [at for at, feeds in enumerate(fed) if any(it.numbers[key] in ours[it] for it, key in feeds)]
        if self.in_one_place and (options.part or options.cluster):
            who = "part 0" if options.part else "one worker"
            self.trace.warn(
                f"All the work is done by {who}, because {self.in_one_place} depends on all that came before."
            )
            self._positions = [] if options.part and options.part[0] else list(range(plan.length or 0))
        self.trace.listen(TaskEnded, self._see)

    def claim(self, cleanup: contextlib.ExitStack) -> None:
        for output in self.outputs:
            if not output.finished:
                cleanup.callback(output.close)
                output.open(self.opened)
        for output in self.outputs:
            output.under_way = True

    def resume(self) -> list[int]:
        if self.options.part:
            self.trace.emit(Planned(len(self._positions)))
        return self._left()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        pause = _REMOTE_CHECKPOINT_SECONDS if self._is_remote else _CHECKPOINT_SECONDS
        with in_background("journal", functools.partial(self._keep_journals, pause)):
            yield
        if self._problem:
            raise self._problem

    def work(self) -> Work:
        # A write that only copies into the page cache is work for a CPU, best done by the thread that holds the data.
        # One that waits for storage gets threads of its own, so that computing goes on meanwhile.
        cpus = 0 if self.options.durable or self._is_remote else 1
        last = Stage("write", self._put, cpus=cpus, memory=0, executor="thread", weighed=False, builtin=True)
        plan = _Some(self.feeding.plan, self._positions) if self.options.part else self.feeding.plan
        return dataclasses.replace(self.feeding, plan=plan, stages=[*self.feeding.stages, last])

    def delegate(self) -> RemoteWrite:
        assert self.on_worker
        for _ in range(len(self._positions) - len(self._left())):
            self.trace.emit(TaskEnded(1, reused=True))
        for output in self.outputs:
            if not output.finished:
                output.delegate()
        marker = next((output.lease.path for output in self.outputs if output.lease), None)
        first = self.outputs[0]  # Each output was checked against all the inputs.
        return RemoteWrite(self.on_worker, marker, str(first.path), list(first.inputs), bool(self.in_one_place))

    def expect(self, positions: Sequence[int]) -> None:
        self.expecting(positions)

    def is_done(self, task: Task) -> bool:
        return self._is_done(task.key)

    def collect(self, task: Task, ended: TaskEnded | None) -> None:
        if ended:
            for output, key in self._feeds(task.key):
                output.task_ended(key, failed=ended.failed)

    def checkpoint(self) -> None:
        for output in self.outputs:
            output.checkpoint()
        if self._problem:  # It may have taken some of these tasks with it.
            raise self._problem

    def commit(self) -> None:
        if self._has_failures:
            self.trace.warn("Some tasks failed, so the output is not finished. The next run tries only those.")
            return
        self.verify()
        for output in self.outputs:
            output.finish()

    def let_go(self) -> None:
        for lease in filter(None, [output.lease for output in self.outputs]):
            lease.path.unlink(missing_ok=True)

    def _put(self, keyed: tuple[str, object]) -> None:
        if self._problem:
            raise self._problem
        for output, key in self._feeds(keyed[0]):
            output.write(key, keyed[1])

    def _see(self, task: TaskEnded) -> None:
        self._has_failures |= task.failed

    def _left(self) -> list[int]:
        return [position for position in self._positions if not self._is_done(self._keys[position])]

    def _is_done(self, task: str) -> bool:
        return all(output.finished or key in output.done for output, key in self._feeds(task))

    def _keep_journals(self, pause: float, stop: threading.Event) -> None:
        """Checkpoint now and then, and once more at the end, however the run ends."""
        try:
            ending = False
            while not ending:
                ending = stop.wait(pause)
                self.checkpoint()
        except Exception as error:
            self._problem = error


@dataclasses.dataclass(frozen=True)
class _Some:
    """A plan of some of another's positions."""

    plan: Plan
    positions: Sequence[int]

    @property
    def length(self) -> int:
        return len(self.positions)

    def task(self, position: int, span: int) -> Task:
        return self.plan.task(self.positions[position], 1)
