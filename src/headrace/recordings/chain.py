"""A source and its steps, computed on a fixed grid of blocks.

A filter's last bits depend on where its block starts. So the grid depends on the source and the steps alone, and any
range of samples, however it is asked for, is cut from whole blocks of it.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from headrace.engine.fingerprint import CodeIdentity
from headrace.recordings.lowering import lower
from headrace.recordings.operations import Map, Operation, Slice, Span
from headrace.recordings.sidecar import Provenance
from headrace.recordings.source import Rows, Source, Wrapper, cut_rows, rows_room
from headrace.recordings.steps import Mapping, Slicing, Step
from headrace.recordings.workspace import Workspace

_PAGE_ROWS = 4096  # Any multiple of this many rows is a whole number of pages.
_BLOCK_ROWS = 8192  # Large enough that margins cost little, and small enough that a strip stays near the core.


def whole_pages(rows: int) -> int:
    return -(-rows // _PAGE_ROWS) * _PAGE_ROWS


class Loaded(NamedTuple):
    """The input for a range of output."""

    span: Span
    first: int  # The source's time of the first row.
    rows: Rows


class Chain(Wrapper):
    def __init__(self, source: Source, steps: Sequence[Step]) -> None:
        super().__init__([source], steps[-1].after if steps else source.facts)
        self.source, self.steps = source, steps
        self._start = sum(step.start for step in steps if isinstance(step, Slicing))  # In the source's time.

    def __reduce__(self) -> tuple[Any, ...]:
        return Chain, (self.source, self.steps)

    @functools.cached_property
    def _operations(self) -> list[Operation]:
        return lower(self.source.facts, self.steps)

    @functools.cached_property
    def block_rows(self) -> int:
        margin = sum(operation.margin for operation in self._operations)
        narrow = min(max(256 // self.source.facts.channels, 1), 8)  # Few channels would make for tiny tasks.
        # Long margins get long blocks, though not so long that memory grows faster than the waste shrinks.
        rows = max(_BLOCK_ROWS * narrow, min(4 * margin, 65536), margin)
        return whole_pages(rows)

    @functools.cached_property
    def _grid(self) -> tuple[int, int] | None:
        """Where the output starts on the grid, and the grid's length. None where every row stands alone."""
        operations = self._operations
        if not any(operation.margin or isinstance(operation, Map) for operation in operations):
            return None
        last = operations[-1]
        return (last.offset, last.samples) if isinstance(last, Slice) else (0, self.facts.samples)

    @property
    def grid_offset(self) -> int:
        return self._grid[0] if self._grid else 0

    @property
    def runs_user_code(self) -> bool:
        return any(isinstance(step, Mapping) for step in self._all_steps())

    def provenance(self) -> Provenance:
        inputs = [source.name for source in self.walk() if not source.parts]
        return Provenance(inputs, [step.text for step in self._all_steps()])

    def _all_steps(self) -> list[Step]:
        return [step for source in self.walk() if isinstance(source, Chain) for step in source.steps]

    def prepare(self) -> None:
        super().prepare()
        for operation in self._operations:
            operation.prepare()

    def identity(self) -> Any:
        return [self.source.identity(), self.recipe()[0]]

    def recipe(self) -> tuple[Any, list[str]]:
        """The steps as JSON, and the names of any functions whose source could not be read."""
        recipe, unread = [], []
        for step in self.steps:
            if isinstance(step, Mapping):
                code = None if step.version else CodeIdentity(step.function)
                recipe.append(["map", step.margin, code.digest if code else step.version])
                unread += code.without_source if code else []
            else:
                recipe.append([step.text, step.parameters])
        return recipe, unread

    def room(self, rows: int, *, aligned: bool = False) -> int:
        """`aligned` promises a range that is one whole block of the grid, or the last of it."""
        block = min(self.block_rows, self._grid[1]) if self._grid else rows
        computing, longest = 0, block
        for operation in reversed(self._operations):
            computing += operation.room(longest)
            longest = operation.most_rows(longest)
        if self._grid and not aligned:
            longest += -(-rows // self.block_rows) * self.block_rows
            computing += rows_room(self.facts, rows)
        return self.source.room(min(longest, self.source.facts.samples)) + computing

    def read(self, start: int, stop: int, space: Workspace) -> Rows:
        return self.compute(self.load((start, stop), space), space)

    def load(self, span: Span, space: Workspace) -> Loaded:
        windows = [self._windows(block)[0] for block in self._blocks(span)]
        first, last = min(window[0] for window in windows), max(window[1] for window in windows)
        with space.counting(span, shift=self._start):
            return Loaded(span, first, self.source.read(first, last, space))

    def compute(self, loaded: Loaded, space: Workspace) -> Rows:
        (start, stop), blocks = loaded.span, list(self._blocks(loaded.span))
        sync = loaded.rows.sync[start + self._start - loaded.first : stop + self._start - loaded.first]
        if len(blocks) == 1:
            return Rows(self._compute_block(blocks[0], loaded.span, loaded, space), sync)
        whole = cut_rows(self.facts, stop - start, space).samples
        for block in blocks:
            wanted = max(start, block[0]), min(stop, block[1])
            with space.briefly():
                whole[wanted[0] - start : wanted[1] - start] = self._compute_block(block, wanted, loaded, space)
        return Rows(whole, sync)

    def _blocks(self, span: Span) -> Iterator[Span]:
        """In the output's time. After a slice, the first and the last reach beyond the output."""
        if not self._grid:
            yield span
            return
        (offset, length), size = self._grid, self.block_rows
        for start in range((span[0] + offset) // size * size, span[1] + offset, size):
            yield start - offset, min(start + size, length) - offset

    def _windows(self, block: Span) -> list[tuple[int, ...]]:
        """Each operation's window, and last the block itself."""
        windows: list[tuple[int, ...]] = [block]
        for operation in reversed(self._operations):
            windows.insert(0, operation.window((windows[0][0], windows[0][1])))
        return windows

    def _compute_block(self, block: Span, wanted: Span, loaded: Loaded, space: Workspace) -> NDArray[Any]:
        windows, ahead, counted = self._windows(block), self._start, space.counted_within(wanted)
        samples = loaded.rows.samples[windows[0][0] - loaded.first : windows[0][1] - loaded.first]
        for operation, window in zip(self._operations, windows, strict=False):
            ahead -= operation.offset
            samples = operation.run(samples, window, (counted[0] + ahead, counted[1] + ahead), space)
        return samples[wanted[0] - block[0] : wanted[1] - block[0]]
