"""The operation that multiplies each row by a matrix: in floats, or in integers where the fit has allowed for that."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.recordings.kernels.mixing import integers, products
from headrace.recordings.kernels.mixing.products import GROUP, ROWS_AT_ONCE
from headrace.recordings.metadata import FLOAT32
from headrace.recordings.spatial_operations import Shape, Spatial, packed

_ROWS = 8 * ROWS_AT_ONCE
_REALS, _INDICES = np.empty((1, 0), FLOAT32), np.empty((1, 0), np.int64)


class Mix(Spatial):
    kernel = products.mix
    _blank = (_REALS, _INDICES[0], _INDICES, _REALS)

    def _tabulate(self, found: dict[str, Any]) -> tuple[Any, ...]:
        spare = self._padded(GROUP) - self.metadata.channels
        matrix = np.pad(np.asarray(found["matrix"], FLOAT32), ((0, 0), (0, spare)))
        return np.pad(np.asarray(found["mean"], FLOAT32), (0, spare))[None], *_banded(matrix)

    def _scratch(self, rows: int) -> list[Shape]:
        return [(_ROWS, self._padded(GROUP)), (ROWS_AT_ONCE, GROUP)]


class MixIntegers(Mix):
    """For int16 input. Only the fit can say which kernel will run, so both are made ready, with room for either."""

    def prepare(self) -> None:
        blocks, real = (np.empty((1, 1), self.source), np.empty((1, 1), self.target)), np.empty((1, 2), FLOAT32)
        in_floats = self.kernel.prepare(*blocks, (0, 0), *self._blank, real, real)
        tables = (0.0, 0.0, *self._blank[:3], real.view(np.int32))
        in_integers = integers.mix_integers.prepare(*blocks, (0, 0), *tables, real, real, *_views(real), real[0])
        self._compiled = _either(in_floats, in_integers)

    def _tabulate(self, found: dict[str, Any]) -> tuple[Any, ...]:
        if not (quantum := found.get("quantum")):
            return super()._tabulate(found)
        spare = self._padded(GROUP) - self.metadata.channels
        matrix, mean = np.pad(np.asarray(found["matrix"]), (0, spare)), np.pad(np.asarray(found["mean"]), (0, spare))
        level, diagonal = mean.round(), matrix.diagonal()
        bias = sum(row * change for row, change in zip(matrix, level - mean, strict=True))  # In a fixed order.
        counts = ((matrix - np.diag(diagonal)) / quantum).round().astype(np.int32)
        # By Cauchy and Schwarz, no sum is larger than the length of its row times that of its column.
        longest = max(1, int(np.square(counts, dtype=np.int64).sum(axis=0).max()))
        loudest = 0.99 * min(2**62 / longest, 32767**2)
        terms = np.array([level, diagonal, bias], FLOAT32)
        return float(quantum), loudest, terms, *_banded(counts[0::2] & 0xFFFF | counts[1::2] << 16)

    def _scratch(self, rows: int) -> list[Shape]:
        return [*super()._scratch(rows), (_ROWS, self._padded(GROUP) // 2), (_ROWS,)]


def _either(in_floats: Callable[..., int], in_integers: Callable[..., int]) -> Callable[..., int]:
    def run(source: Any, target: Any, counted: Any, *rest: Any) -> int:
        *arguments, narrow, energies = rest
        if isinstance(arguments[0], float):
            return in_integers(source, target, counted, *arguments, *_views(narrow), energies)
        return in_floats(source, target, counted, *arguments)

    return run


def _views(narrow: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    return narrow.view(np.int16), narrow.view(np.int32)


def _banded(matrix: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    """For each group of columns, the rows that are not all zero there: their bounds, their indices and their values."""
    groups = np.split(matrix, matrix.shape[1] // GROUP, axis=1)
    used = [np.flatnonzero(group.any(axis=1)) for group in groups]
    bounds, inputs = packed(used)
    return bounds, inputs[None], _on_a_cache_line(np.concatenate([it[at] for it, at in zip(groups, used, strict=True)]))


def _on_a_cache_line(array: NDArray[Any]) -> NDArray[Any]:
    spare = np.empty(array.nbytes + 64, np.uint8)
    moved: NDArray[Any] = np.ndarray(array.shape, array.dtype, spare, -spare.ctypes.data % 64)
    moved[:] = array
    return moved
