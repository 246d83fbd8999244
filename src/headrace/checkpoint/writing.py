"""Runs work into one or more sinks, so that a kill at any moment loses almost nothing."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from headrace.checkpoint.output import Output
from headrace.engine.background import in_background
from headrace.engine.cluster_protocol import Again, Errand
from headrace.engine.options import Options
from headrace.engine.parts import WHOLE, numbers_in
from headrace.engine.plan import Plan, Stage, Task, Work
from headrace.engine.runner import Run
from headrace.engine.trace import Planned, TaskEnded, Trace
from headrace.errors import UsageError
from headrace.storage.local import file_system, is_remote
from headrace.system.termination import leaving_in_time

_CHECKPOINT_SECONDS, _REMOTE_CHECKPOINT_SECONDS = 0.2, 2.0  # A server has many machines' syncs to serve.

Route = Callable[[str], Sequence[tuple[Output, str]]]


def write(
    work: Work,
    outputs: Sequence[Output],
    options: Options,
    trace: Trace,
    verify: Callable[[], None] = lambda: None,
    *,
    route: Route | None = None,
    again: Again | None = None,
    expect: Callable[[Sequence[int]], None] = lambda _: None,
    in_one_place: str | None = None,
    opened: Callable[[], None] = lambda: None,
) -> None:
    """The outputs must have been checked. The last stage's values are `(key, value)`, under their task's key.

    `verify` may raise, to keep a result from looking finished. So does any failure that was skipped.
    `route` gives the outputs that a task feeds, and its key in each. By default every task feeds them all.
    A part or a cluster needs a plan of known length with one task at each position, and a cluster needs `again`.
    `expect` is told the positions that this process is about to run, in their order, for a source that reads ahead.
    `in_one_place` names a step for which each task needs the one before it, so that the work cannot be shared.
    `opened` is called as each output is opened, and may add to the tasks that it has done, or undo some.
    """
    if options.is_shared and (work.plan.length is None or (options.cluster and not again)):
        raise UsageError("This job cannot be shared among machines. Leave out part= and cluster=.")
    for note in options.notes:
        trace.note(note)
    remote = any(is_remote(file_system(output.path)) for output in outputs)
    writer = _Writer(outputs, route or (lambda key: [(output, key) for output in outputs]))
    positions = writer.positions(work.plan, options)
    if in_one_place and (options.part or options.cluster):
        who = "part 0" if options.part else "one worker"
        trace.warn(f"All the work is done by {who}, because {in_one_place} depends on all that came before.")
        positions = [] if options.part and options.part[0] else list(range(work.plan.length or 0))
    trace.listen(TaskEnded, writer.see)

    # A write that only copies into the page cache is work for a CPU, best done by the thread that holds the data.
    # One that waits for storage gets threads of its own, so that computing goes on meanwhile.
    cpus = 0 if options.durable or remote else 1
    last = Stage("write", writer.put, cpus=cpus, memory=0, executor="thread", weighed=False, builtin=True)
    work = dataclasses.replace(work, stages=[*work.stages, last])
    local = None
    if not options.share and not options.cluster:  # A budget is refused here, before anything is made.
        ours = dataclasses.replace(work, plan=_Some(work.plan, positions)) if options.part else work
        local = Run(ours, options, trace, collect=writer.collect, is_done=writer.is_done)

    def run() -> None:
        if options.share:
            options.share.run(work, options, trace, collect=writer.collect, settle=writer.settle, expect=expect)
            return
        left = writer.left_of(positions)
        if local:
            expect(left)
            local.complete()
            return
        for _ in range(len(positions) - len(left)):
            trace.emit(TaskEnded(1, reused=True))
        if left and options.cluster and again:
            marker = next(output.claim.path for output in outputs if output.claim)
            inputs = list(outputs[0].inputs)  # Each output was checked against all of them.
            remote_task = Errand(again, marker, str(outputs[0].path), inputs, bool(in_one_place))
            options.cluster.run(remote_task, left, options, trace)

    with leaving_in_time(writer.let_go), contextlib.ExitStack() as stack:
        for output in outputs:
            if not output.finished:
                stack.callback(output.close)
                output.open(opened)
        for output in outputs:
            output.under_way = True
        if options.part:
            trace.emit(Planned(len(positions)))
        pause = _REMOTE_CHECKPOINT_SECONDS if remote else _CHECKPOINT_SECONDS
        with in_background("journal", functools.partial(writer.keep_journals, pause)):
            run()
        if writer.problem:
            raise writer.problem
        if options.share:
            return
        if writer.failed:
            trace.warn("Some tasks failed, so the output is not finished. The next run tries only those.")
            return
        verify()
        for output in outputs:
            output.finish()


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


class _Writer:
    def __init__(self, outputs: Sequence[Output], feeds: Route) -> None:
        self.problem: Exception | None = None  # With a journal.
        self.failed = False
        self._outputs, self._feeds = outputs, feeds
        self._keys: list[str] = []  # By position.

    def positions(self, plan: Plan, options: Options) -> list[int]:
        """Numbers each output's tasks, and gives the positions in this run's part.

        A part is a run of each output's own tasks, so it is the same whichever other outputs are written with it.
        """
        self._keys = [plan.task(position, 1).key for position in range(plan.length or 0)]
        fed = list(map(self._feeds, self._keys))
        for output, key in (each for feeds in fed for each in feeds):
            output.numbers.setdefault(key, len(output.numbers))
        ours = {output: numbers_in(options.part or WHOLE, len(output.numbers)) for output in self._outputs}
        return [at for at, feeds in enumerate(fed) if any(out.numbers[key] in ours[out] for out, key in feeds)]

    def put(self, keyed: tuple[str, Any]) -> None:
        if self.problem:
            raise self.problem
        for output, key in self._feeds(keyed[0]):
            output.write(key, keyed[1])

    def collect(self, task: Task, ended: TaskEnded | None) -> None:
        if ended:
            for output, key in self._feeds(task.key):
                output.task_ended(key, failed=ended.failed)

    def see(self, task: TaskEnded) -> None:
        self.failed |= task.failed

    def let_go(self) -> None:
        """For a process that is about to be killed, so that no other machine waits for its leases to end."""
        for claim in filter(None, [output.claim for output in self._outputs]):
            claim.path.unlink(missing_ok=True)

    def is_done(self, task: Task) -> bool:
        return self._is_done(task.key)

    def left_of(self, positions: Sequence[int]) -> list[int]:
        return [position for position in positions if not self._is_done(self._keys[position])]

    def settle(self) -> None:
        for output in self._outputs:
            output.checkpoint()
        if self.problem:  # It may have taken some of these tasks with it.
            raise self.problem

    def keep_journals(self, pause: float, stop: threading.Event) -> None:
        """Now and then, and once more at the end, however the run ends."""
        try:
            ending = False
            while not ending:
                ending = stop.wait(pause)
                self.settle()
        except Exception as error:
            self.problem = error

    def _is_done(self, task: str) -> bool:
        return all(output.finished or key in output.done for output, key in self._feeds(task))
