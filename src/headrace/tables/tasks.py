"""The tasks of a write of records: each section of the pipeline's stream becomes one fragment."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from headrace.datasets.logical_plan import Batch, LogicalPlan, Pack, PlanSource
from headrace.datasets.packing import POSITIONS, Packing, added_tokens
from headrace.datasets.physical_plan import PhysicalPlan
from headrace.datasets.sections import Grid, Sections
from headrace.datasets.selection import base_of
from headrace.datasets.streaming import positions_of
from headrace.datasets.tokenizing import TOKENS, Tokenize
from headrace.engine.plan import Stage, Task, Work
from headrace.tables.dictionary_types import with_wide_dictionaries
from headrace.tables.encoders import check_fits, try_rows
from headrace.tables.fragments import Fragment, read_index
from headrace.tables.rows_to_arrow import narrowed, rough_size, table_of, widened
from headrace.tables.sink import RecordSink
from headrace.tables.skipped_rows import Skips
from headrace.tables.source import Records

_FRAGMENT_BYTES = 8 << 20  # Of the source for one task, and of rows that one holds before it stores some.
_BATCH_BYTES, _ROW_BYTES = 4 << 20, 2 << 20  # Converted at once. As Python objects, rows take ten times that.
_SAMPLED = 16  # One row in so many is sized before it is converted.
_LEAST, _MOST = 64, 16384


def grid_of(logical_plan: LogicalPlan, tasks: int | None) -> Grid:
    """Cut a plan's source into sections, one for each of at most so many tasks."""
    counts = [(source, positions_of(logical_plan, source, ordering)) for source, ordering in logical_plan.sources()]
    batch = (
        None
        if logical_plan.sequential()
        else next((step for step in logical_plan.steps if isinstance(step, Batch)), None)
    )
    records = sum(count for _, count in counts)
    records, unit = (batch.kept(records), batch.rows) if batch else (records, 1)
    return Grid(records, unit * max(1, -(-records // (unit * (tasks or _usual_tasks(logical_plan, counts))))))


def _usual_tasks(logical_plan: LogicalPlan, counts: Sequence[tuple[PlanSource, int]]) -> int:
    """Return a number of tasks. They are what machines share and a kill loses, and each costs a millisecond.

    What a function costs is not known, so with one there are more for a longer source, whatever its size.
    """
    bases = [(base_of(source), count) for source, count in counts]
    sizes = [count * each.data.record_bytes(heaviest=False) for each, count in bases if isinstance(each, Records)]
    tasks = max(1, math.ceil(sum(sizes) / _FRAGMENT_BYTES))
    if len(sizes) < len(counts) or any(map(_runs_code, logical_plan.all_steps())):
        tasks = max(tasks, _LEAST, math.isqrt(sum(count for _, count in counts)) // 8)
    return min(tasks, _MOST)


def _runs_code(step: object) -> bool:
    return isinstance(step, Stage) or (isinstance(step, Batch) and step.collate is not None)


def last_pack(logical_plan: LogicalPlan) -> Pack | None:
    """Return a final `pack` step. Only its cuts depend on what came before, and the join makes those."""
    return last if logical_plan.steps and isinstance(last := logical_plan.steps[-1], Pack) and not last.whole else None


class Fragments:
    """The plan, and the source for it. `store` takes the earlier rows of a fragment that grows large."""

    def __init__(
        self, stream: PhysicalPlan, grid: Grid, sink: RecordSink, store: Callable[[str, Fragment], None]
    ) -> None:
        self.length, self._sink, self._store = grid.length, sink, store
        logical_plan, node = stream.logical_plan, stream.node
        self._batched, self._pack, self._kept = (
            logical_plan.batched(),
            last_pack(logical_plan),
            _kept_schema(logical_plan),
        )
        self._schema = with_wide_dictionaries(self._kept) if self._kept else pa.schema([])
        if self._pack:
            assert isinstance(node, Packing)
            self._documents, node = node.documents, node.unpacked
        self._token_columns = _token_columns(logical_plan)
        self._seen = pa.schema([])  # So that a fault shows long before the join.
        state_after = (lambda number: read_index(sink.fragment(number)).after) if logical_plan.sequential() else None
        self._types = logical_plan.row_types(len(logical_plan.steps))
        self.skips = Skips(logical_plan, grid)
        self.sections = Sections(stream, node, grid, state_after)

    def task(self, position: int, span: int) -> Task:
        return Task(str(position), position)

    def work(self) -> Work:
        return Work(self, [Stage("fragments", self._make, memory=0, executor="inline", builtin=True)])

    def _make(self, number: int) -> tuple[str, Fragment]:
        """Make a section's fragment. Types follow from values converted together, so those depend on it alone."""
        self.sections.begin(number)
        key, fragment = str(number), Fragment(self._schema, self.sections.state())
        wanted, more = 1, True
        while more:
            keys, values, more = self._take(wanted)
            table, taken = self._table(keys, values), len(values)
            del keys, values
            if table is not None:
                if not self._seen and not self._pack:
                    try_rows(self._sink.encoder, table)
                if fragment.nbytes >= _FRAGMENT_BYTES:
                    self._store(key, fragment)
                fitting = taken * (_BATCH_BYTES if self._batched else _ROW_BYTES) // fragment.add(table)
                wanted = max(1, min(32 * taken, fitting))
            self._check(fragment.index.schema)
        fragment.end(self.sections.state(), self.skips.take(number))
        return key, fragment

    def _take(self, wanted: int) -> tuple[list[Any], list[Any], bool]:
        """Return keys, values, and whether there may be more. It takes fewer if they prove unusually large."""
        keys, values, size = list[Any](), list[Any](), 0
        while len(values) < wanted and size < _FRAGMENT_BYTES:
            names, some = self.sections.take(asked := min(wanted - len(values), 1 if self._batched else _SAMPLED))
            keys += names
            values += some
            if len(some) < asked:
                return keys, values, False
            size += asked * rough_size(some[-1])
        return keys, values, True

    def _table(self, keys: list[Any], values: list[Any]) -> pa.Table | None:
        if self._pack and values:
            lengths, columns = self._documents(keys, values)
            is_blank = lengths.max() <= added_tokens(self._pack)  # Empty documents do not tell a mask's type.
            arrays = [
                pa.nulls(len(each)) if is_blank and each.dtype == bool and name != POSITIONS else each
                for name, each in columns.items()
            ]
            table = pa.table(arrays, names=list(map(str, columns)))
        else:
            table = table_of(values, batched=self._batched, schema=self._kept, types=self._types)
        return narrowed(table, self._token_columns) if table is not None and len(table) else None

    def _check(self, schema: pa.Schema) -> None:
        if (seen := widened(self._seen, schema)) != self._seen:
            check_fits(self._sink.encoder, seen)
            self._seen = seen


def _token_columns(logical_plan: LogicalPlan) -> Callable[[str], bool]:
    """Return a test of which columns are tokens as `tokenize` or `pack` left them, with no type that anyone chose."""
    for step in reversed(logical_plan.steps):
        if isinstance(step, Pack):
            return lambda name: True
        if isinstance(step, Stage) and step.kind != "filter":
            return lambda name, step=step: isinstance(step.function, Tokenize) and name == TOKENS  # type: ignore[misc]
        if isinstance(step, Batch) and step.collate:
            return lambda name: False
    return lambda name: hasattr(base_of(logical_plan.source), "unpacked")


def _kept_schema(logical_plan: LogicalPlan) -> Any:
    """Return the source's schema, where rows reach the output as they were."""
    last = logical_plan.steps[-1] if logical_plan.steps else None
    plainly_batched = isinstance(last, Batch) and last.pad is None and not last.collate
    return logical_plan.row_types(len(logical_plan.steps) - plainly_batched).schema
