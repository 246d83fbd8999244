"""`map`: calls the user's function on each block."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike, NDArray

from headrace.engine.options import whole_number
from headrace.engine.state.unordered import UnorderedFunction
from headrace.engine.workers.thread_context import draw_seeds
from headrace.errors import UsageError
from headrace.recordings.metadata import FLOAT32, Metadata
from headrace.recordings.steps.base import ApplyOperation, Block, SignalStep

if TYPE_CHECKING:
    from headrace.recordings.fusion import OperationBuilder


class MapBlocks(SignalStep):
    """Calls a function that keeps a block's shape. A `version` stands in for its code in the job's fingerprint."""

    name, runs_user_code = "map", True

    def __init__(
        self, metadata: Metadata, function: Callable[[Block], ArrayLike], margin: int, version: object
    ) -> None:
        if not callable(function) or isinstance(function, type):
            raise UsageError(f"map needs a function of one array, and got {function!r}.")
        super().__init__(replace(metadata, noise_size=None))  # The function may scale the samples.
        self.function, self.margin = function, whole_number(margin, "margin")
        self._version = None if version is None else str(version)
        self.code = None if self._version else function
        called = getattr(function, "__name__", type(function).__name__)
        self.text = f"map({called}{f', margin={self.margin}' * bool(self.margin)})"

    def apply(self, block: Block, start: int) -> ArrayLike:
        return self.function(block)

    def lower(self, builder: "OperationBuilder") -> None:
        builder.unrounded_block()
        builder.append(_CallFunction(self))

    def identity(self, code_digest: str | None) -> list[object]:
        return ["map", self.margin, self._version or code_digest]


class _CallFunction(ApplyOperation):
    """The operation that calls a user's function, which need not be safe to call from several threads."""

    def __init__(self, step: MapBlocks) -> None:
        super().__init__(step, step.metadata.channels)
        self._function = UnorderedFunction(step.function, draw_seeds())

    def _call(self, block: NDArray[Any], window: tuple[int, ...]) -> NDArray[Any]:
        return self._function(lambda: block.astype(FLOAT32, order="C"), window[2])  # The function may keep the copy.
