"""Chooses the part of an image that is kept, and the size that it gets, as torchvision's transforms do."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from headrace.engine.options import one_of, whole_number
from headrace.errors import UsageError

DEFAULT_SCALE, DEFAULT_RATIO = (0.08, 1.0), (3 / 4, 4 / 3)
MOST_SIDE_PIXELS = 65_535
_ATTEMPTS = 10
_DRAWS = 3 + 2 * _ATTEMPTS  # The flip, the two offsets, and each attempt's area and ratio. Results rest on this order.


class Axis(NamedTuple):
    """Along one axis, `length` pixels from `start` are `resized`, and `count` of those are kept from `offset` on."""

    start: int
    length: int
    resized: int
    offset: int
    count: int  # type: ignore[assignment]  # A tuple has a method of that name.
    is_reversed: bool = False

    def mirrored(self, side: int) -> "Axis":
        """Return the axis that gives the same result from the mirror image of a source of `side` pixels."""
        start, length, resized, offset, count, is_reversed = self
        return Axis(side - start - length, length, resized, resized - offset - count, count, not is_reversed)


@dataclass(frozen=True)
class Cropping:
    """The arguments of `decode_image` that decide which pixels are kept. `size` is a height and a width."""

    size: tuple[int, int] | None
    crop: str | None
    flip: bool
    scale: tuple[float, float]
    ratio: tuple[float, float]
    resize: int | None

    @classmethod
    def checked(cls, size: Any, crop: Any, flip: Any, scale: Any, ratio: Any, resize: Any) -> "Cropping":
        one_of(crop, "crop", (None, "random", "center"))
        if size is not None:
            sides = list(size) if isinstance(size, (tuple, list)) else [size, size]
            if len(sides) != 2 or max(whole_number(side, "size", least=1) for side in sides) > MOST_SIDE_PIXELS:
                raise UsageError(f"size is {size!r}. Give a side or (height, width), of at most {MOST_SIDE_PIXELS:,}.")
            size = (int(sides[0]), int(sides[1]))
        elif crop:
            raise UsageError(f'crop="{crop}" needs the size of the result, as in size=224.')
        if crop != "random" and not (scale is None and ratio is None):
            raise UsageError('scale= and ratio= describe a random crop. Pass crop="random", or leave them out.')
        scale, ratio = _range(scale, "scale", DEFAULT_SCALE), _range(ratio, "ratio", DEFAULT_RATIO)
        if resize is not None:
            if crop != "center":
                raise UsageError('resize= is the short side before crop="center". To resize a whole image, pass size=.')
            if not max(size) <= (resize := whole_number(resize, "resize", least=1)) <= MOST_SIDE_PIXELS:
                raise UsageError(f"resize is {resize}. For this size, give {max(size)} to {MOST_SIDE_PIXELS:,}.")
        return cls(size, crop, bool(one_of(flip, "flip", (True, False))), scale, ratio, resize)

    @property
    def is_random(self) -> bool:
        return self.flip or self.crop == "random"

    def axes(self, width: int, height: int, rng: Any) -> tuple[Axis, Axis]:
        """Return what becomes of an upright image's columns, and of its rows."""
        draws: list[float] = rng.random(_DRAWS).tolist() if self.is_random else []
        flips, (rows, columns) = self.flip and draws[0] < 0.5, self.size or (height, width)
        if self.crop == "center":
            wide, high = self._resized(width, height, columns, rows)
            return (
                Axis(0, width, wide, round((wide - columns) / 2), columns, flips),
                Axis(0, height, high, round((high - rows) / 2), rows),
            )
        left, top, wide, high = self._random_box(width, height, draws) if self.crop else (0, 0, width, height)
        return Axis(left, wide, columns, 0, columns, flips), Axis(top, high, rows, 0, rows)

    def _resized(self, width: int, height: int, columns: int, rows: int) -> tuple[int, int]:
        """Return the smallest size of the image's shape that covers the crop, or a square of `resize`."""
        columns, rows = self.resize or columns, self.resize or rows
        if width * rows <= height * columns:
            return columns, columns * height // width
        return rows * width // height, rows

    def _random_box(self, width: int, height: int, draws: Sequence[float]) -> tuple[int, int, int, int]:
        (least, most), (narrowest, widest) = self.scale, self.ratio
        for attempt in range(3, _DRAWS, 2):
            area = width * height * (least + (most - least) * draws[attempt])
            ratio = narrowest * (widest / narrowest) ** draws[attempt + 1]
            wide, high = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < wide <= width and 0 < high <= height:
                return int(draws[1] * (width - wide + 1)), int(draws[2] * (height - high + 1)), wide, high
        wide = max(1, round(height * widest)) if width / height > widest else width
        high = max(1, round(width / narrowest)) if width / height < narrowest else height
        return (width - wide) // 2, (height - high) // 2, wide, high


def _range(value: Any, name: str, default: tuple[float, float]) -> tuple[float, float]:
    if value is None:
        return default
    bounds = list(value) if isinstance(value, (tuple, list)) else []
    are_numbers = len(bounds) == 2 and all(isinstance(each, numbers.Real) for each in bounds)
    if not (are_numbers and 0 < bounds[0] <= bounds[1] < 1e6):
        raise UsageError(
            f"{name} is {value!r}. Give the least and the most, both above zero, as in "
            f"({default[0]:.3g}, {default[1]:.3g})."
        )
    return float(bounds[0]), float(bounds[1])
