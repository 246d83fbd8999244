"""Has a rerun try the skipped rows again, and redo only the tasks in which one now succeeds.

The rows are first tried alone, so that rows which always fail cost a rerun next to nothing. The other tasks of an
output that was finished are read back from its files.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Generator, Mapping, Sequence

import pyarrow as pa

from headrace.checkpoint.output import Output
from headrace.datasets.logical_plan import Batch, LogicalPlan, Shape
from headrace.datasets.physical_plan import PhysicalPlan
from headrace.datasets.sections import Grid
from headrace.engine.options import Options
from headrace.engine.parts import WHOLE, numbers_in
from headrace.engine.plan import Failure
from headrace.engine.trace import Trace
from headrace.errors import InputError
from headrace.tables.encoders import keeps_values
from headrace.tables.fragments import Fragment, read_index
from headrace.tables.record_format import RecordFiles, format_of
from headrace.tables.rows_to_arrow import cast, joined
from headrace.tables.sidecar import RecordSidecar
from headrace.tables.sink import RecordSink
from headrace.tables.skipped_rows import Skip, distinct, separable_steps


class Retries:
    """One run's second try at the rows that earlier runs of its job skipped."""

    def __init__(
        self, logical_plan: LogicalPlan, grid: Grid, sink: RecordSink, output: Output, options: Options
    ) -> None:
        self._logical_plan, self._grid, self._sink, self._output, self._options = (
            logical_plan,
            grid,
            sink,
            output,
            options,
        )
        self._in_order = bool(logical_plan.sequential())
        self._ours = numbers_in(options.part or WHOLE, grid.length)
        if self._in_order:  # Part 0 does it all.
            self._ours = range(grid.length * (not options.part or not options.part[0]))
        self._kept: dict[int, Sequence[Skip]] = {}  # By task, where they are still missing.
        self._again: set[int] = set()
        self._reopened = False
        self._failures: dict[tuple[tuple[int, ...], str], Failure] = {}  # Of this run's tries.

    def reopen_if_rows_recover(self) -> None:
        """Have a finished output written again if a row that it lacks may now succeed."""
        stored, sidecar = self._output.finished, self._sink.sidecar
        if not stored or not sidecar or not sidecar.skipped:
            return
        if stored.stateful:  # A row alone would meet another state than it does in its turn.
            self._again = set(self._ours)
        else:
            self._sort_out(self._by_task(sidecar.skipped), finished=True)
        if self._again:
            self._reopened = True
            self._output.reopen()

    def opened(self) -> None:
        """Settle which tasks count as done, in an output that has just been begun or resumed."""
        output = self._output
        if self._reopened and not output.done:
            self._read_back()
            return
        tasks = sorted(int(key) for key, counts in output.done.items() if counts.get("skipped"))
        untried = [task for task in tasks if task in self._ours and task not in {*self._kept, *self._again}]
        self._sort_out({task: read_index(self._sink.fragment(task)).skipped for task in untried}, finished=False)
        if self._again and self._in_order:
            first = min(self._again)
            self._again = set(range(first, self._grid.length))
            self._kept = {task: skips for task, skips in self._kept.items() if task < first}
        if undone := [str(task) for task in sorted(self._again) if str(task) in output.done]:
            output.undo(undone)

    def failures(self, heard: Sequence[Failure]) -> list[Failure]:
        """Return all that the output lacks, or this part of it does. `heard` are the failures of the run's tasks."""
        if self._output.finished and self._sink.sidecar:
            skips = self._sink.sidecar.skipped
        else:
            skips = distinct(skip for skips in self._kept.values() for skip in skips)
        live = {Skip.of(failure)[:3] for failure in heard}
        return [*heard, *(self._failures.get(it[:2]) or it.failure() for it in skips if it[:3] not in live)]

    def _by_task(self, skips: Sequence[Skip]) -> dict[int, list[Skip]]:
        tasks = collections.defaultdict(list)
        for skip in skips:
            tasks[0 if self._in_order else (skip.position or 0) // self._grid.each].append(skip)
        return {task: skips for task, skips in tasks.items() if task in self._ours}

    def _sort_out(self, tasks: Mapping[int, Sequence[Skip]], *, finished: bool) -> None:
        """Divide tasks with skipped rows into those to do again and those to keep."""
        # A driver may lack what the functions need, such as a GPU.
        alone = [] if self._options.cluster else [it for skips in tasks.values() for it in skips]
        alone = [skip for skip in alone if skip.position is not None]
        tried = {skip[:2] for skip in alone}
        if alone:
            self._try(alone)
        # Rows that cannot be tried alone wait for the job's end, or else a job under a time limit might never reach it.
        may_wait = not finished and self._options.on_error == "skip"
        for task, skips in tasks.items():
            if all(skip[:2] in self._failures if skip[:2] in tried else may_wait for skip in skips):
                self._kept[task] = skips
            else:
                self._again.add(task)

    def _try(self, skips: Sequence[Skip]) -> None:
        logical_plan = dataclasses.replace(
            self._logical_plan, steps=self._logical_plan.steps[: separable_steps(self._logical_plan)]
        )
        unit = next((step.rows for step in logical_plan.steps if isinstance(step, Batch)), 1)
        starts = sorted({(skip.position or 0) // unit * unit for skip in skips})
        options = dataclasses.replace(self._options, part=None)
        stream, trace = PhysicalPlan(logical_plan, options, Shape("arrow", ragged=True, written=True)), _Unheard()
        trace.listen(Failure, lambda failure: self._failures.setdefault(Skip.of(failure)[:2], failure))
        stream.relay.switch(trace)
        stream.keep_to([range(start, start + unit) for start in starts])
        with contextlib.closing(stream.node), contextlib.closing(stream.node.chunks(0, None)) as chunks:
            collections.deque(chunks, maxlen=0)

    def _read_back(self) -> None:
        """Make the fragments of the tasks that stay as they are from the finished output's rows."""
        output, stored, sidecar = self._output, self._sink.stored(), self._sink.sidecar
        self._kept.clear()
        if self._in_order or not stored or not sidecar or stored.stateful or not output.is_reusable(stored):
            return
        if not keeps_values(self._sink.encoder) or (
            self._sink.packed and self._sink.packed.positions
        ):  # These do not give back the same values.
            return
        if not sidecar.layout or len(sidecar.layout.pieces) != self._grid.length:
            return
        output.dependencies.inherit(stored.reads)
        skipped = collections.defaultdict(list)
        for skip in sidecar.skipped:
            skipped[(skip.position or 0) // self._grid.each].append(skip)
        # What cannot be read back, such as the tokens that `pack` had left over, is computed again.
        with contextlib.suppress(InputError, EOFError), contextlib.closing(self._pieces(sidecar)) as tables:
            for task, pieces in enumerate(sidecar.layout.pieces):
                fragment = Fragment(sidecar.layout.schema, None)
                for _, size in pieces:
                    table = next(tables)
                    if task not in self._again:
                        fragment.add(table, size)
                        output.write(str(task), fragment)
                if task not in self._again:
                    fragment.end(None, skipped[task])
                    output.write(str(task), fragment)
                    output.task_ended(str(task), failed=False)
                    self._kept[task] = skipped[task]
        output.checkpoint()

    def _pieces(self, sidecar: RecordSidecar) -> Generator[pa.Table, None, None]:
        """Yield the finished output's rows as its fragments held them."""
        assert sidecar.layout
        schema, paths = sidecar.layout.schema, tuple(map(self._sink.path.with_name, sidecar.shards))
        data = RecordFiles(format_of(paths[0]), paths).open() if sidecar.stored.counts["rows"] else None
        batches, held = data.batches() if data else iter(()), list[pa.Table]()
        for rows, _ in (piece for pieces in sidecar.layout.pieces for piece in pieces):
            count = sum(map(len, held))
            while count < rows:
                if (batch := next(batches, None)) is None:
                    raise EOFError
                columns = [column.flatten() for column in batch.columns] if self._sink.packed else batch.columns
                held.append(cast(pa.table(columns, names=schema.names), schema))
                count += len(held[-1])
            whole = pa.concat_tables(held)
            held = [whole.slice(rows)]
            yield joined([whole.slice(0, rows)])


class _Unheard(Trace):
    def warn(self, text: str) -> None:
        """The write's own run gives the same warnings."""
