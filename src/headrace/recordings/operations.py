"""What a block of samples passes through. Steps are lowered to operations, each a kernel's call or a user's code."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.recordings.metadata import FLOAT32, Metadata
from headrace.recordings.windows import Span
from headrace.recordings.workspace import Workspace, room

if TYPE_CHECKING:
    from headrace.jit.compiler import Kernel

Shape = tuple[int, ...]
NO_INTEGERS, NO_REALS = np.empty(0, np.int64), np.empty(0, FLOAT32)


class HeldBlock(NamedTuple):
    """The form in which a block reaches an operation."""

    dtype: np.dtype[Any]
    may_overwrite: bool  # Whether it is this task's alone.


class Operation:
    """One computation on a block, by default row by row. Spans and `counted` are in the time of its own output."""

    offset = 0  # Added to a time of its output, it gives the same time of its input.
    margin = 0  # The most rows that it needs beyond either end of its output, away from the recording's ends.
    needs_grid = False  # Whether its result may depend on where a block starts, even with no margin.

    def window(self, span: Span) -> tuple[int, ...]:
        """Return the span of input that it needs, followed by whatever else `run` wants to know."""
        return span

    def most_rows(self, rows: int) -> int:
        """Return the length of the longest window for that many rows of output."""
        return rows

    def room(self, rows: int) -> int:
        """Return the workspace that it takes for that many rows of output."""
        return 0

    def allocated_bytes(self, rows: int) -> int | None:
        """Return what it allocates outside the workspace for that many rows. None has the engine measure it."""
        return 0

    def prepare(self) -> None:
        """Compile its kernel, or load it."""

    def run(self, block: NDArray[Any], window: tuple[int, ...], counted: Span, space: Workspace) -> NDArray[Any]:
        """Return its output for a window of input. Samples that it clips within `counted` are added to `space`."""
        raise NotImplementedError


class WatchingOperation(Operation):
    """An operation that also looks at the chain's input, and blanks some rows."""

    def run_beside(
        self, raw: NDArray[Any], block: NDArray[Any], window: tuple[int, ...], counted: Span, space: Workspace
    ) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Return what `run` would, and which of its rows are blanked. `raw` is the same window of the input."""
        raise NotImplementedError


class RoundingOperation(Operation):
    """An operation that can round as it stores. Fusion changes its `target` where that saves a pass."""

    def __init__(self, held: HeldBlock) -> None:
        self.source, self._may_overwrite = held
        self.target: np.dtype[Any] = FLOAT32

    @property
    def in_place(self) -> bool:
        return self._may_overwrite and self.source == self.target


class KernelOperation(RoundingOperation):
    """One call of a kernel that takes the source, the target, the counted rows, `_arguments`, and zeroed scratch.

    Only `_tabulate` may depend on statistics, which `known` returns once there are any. So the memory, the grid and
    the machine code are all settled before they are fitted.
    """

    kernel: ClassVar["Kernel"]
    _tables: tuple[object, ...] = ()  # Until there are statistics, these need only have the right types.

    def __init__(self, metadata: Metadata, held: HeldBlock, known: Callable[[], object] | None = None) -> None:
        super().__init__(held)
        self.metadata, self._known = metadata, known
        self._tabulated: object = None  # The statistics that the tables were made of.
        self._compiled: Callable[..., int]

    def _tabulate(self) -> tuple[object, ...]:
        raise NotImplementedError

    def _arguments(self, window: tuple[int, ...]) -> tuple[object, ...]:
        if self._known and (known := self._known()) is not None and known is not self._tabulated:
            self._tables = self._tabulate()
            self._tabulated = known
        return self._tables

    def _scratch(self, rows: int) -> list[Shape]:
        """Return the shapes of the float32 arrays that the kernel works in."""
        return []

    def _padded(self, multiple: int) -> int:
        return -(-self.metadata.channels // multiple) * multiple

    def most_rows(self, rows: int) -> int:
        # With no margin it may run ahead of a slice, and so on more rows than its metadata has.
        return min(rows + 2 * self.margin, self.metadata.samples) if self.margin else rows

    def room(self, rows: int) -> int:
        output = 0 if self.in_place else room((rows, self.metadata.channels), self.target)
        return output + sum(room(shape, FLOAT32) for shape in self._scratch(rows))

    def prepare(self) -> None:
        blocks = np.empty((1, 1), self.source), np.empty((1, 1), self.target)
        scratch = (np.empty(shape, FLOAT32) for shape in self._scratch(1))
        self._compiled = self.kernel.prepare(*blocks, (0, 0), *self._arguments(self.window((0, 1))), *scratch)

    def run(self, block: NDArray[Any], window: tuple[int, ...], counted: Span, space: Workspace) -> NDArray[Any]:
        return self._run(block, window, counted, space, self._arguments(window))

    def _run(
        self, block: NDArray[Any], window: tuple[int, ...], counted: Span, space: Workspace, arguments: Sequence[object]
    ) -> NDArray[Any]:
        assert (block.shape[1], block.dtype) == (self.metadata.channels, self.source)
        assert not self._known or self._tabulated is not None, "the chain has not been fitted"
        start, stop = window[-2:]
        shape = (stop - start, self.metadata.channels)
        target = block[start - window[0] : stop - window[0]] if self.in_place else space.cut(shape, self.target)
        with space.briefly():
            scratch = [space.cut(each, FLOAT32) for each in self._scratch(stop - start)]
            for array in scratch:
                array.fill(0)
            counted = (counted[0] - start, counted[1] - start)
            space.clipped += self._compiled(block, target, counted, *arguments, *scratch)
        return target


def packed(lists: Sequence[NDArray[Any]]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return where each list starts and ends, and all of them end to end."""
    return np.cumsum([0, *map(len, lists)]).astype(np.int64), np.concatenate([NO_INTEGERS, *lists]).astype(np.int64)
