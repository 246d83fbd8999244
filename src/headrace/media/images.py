"""The stage behind `decode_image`. Python plans each image's crop, and one call to the kernel makes a whole batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from headrace.datasets.collate import StackedRows
from headrace.datasets.logical_plan import StoredColumn
from headrace.engine.plan import Stage
from headrace.errors import HeadraceError
from headrace.media.columns import TASK_SECONDS, DecodeFailure, media_of, version_of, with_columns
from headrace.media.crops import Axis, Cropping
from headrace.media.image_files import JpegFile, opened, source_of
from headrace.media.kernels.render import ImageTarget, Rendering, prepared, render

_REVISION = 1  # Raise it with any change to the pixels, so that no write resumes across one.
_LEAST_SHRINKING = 3  # A JPEG is decoded at a lower scale only if the filter still shrinks it by so much.
# For each EXIF orientation: whether the stored image is transposed, and its columns and its rows reversed.
_ORIENTATIONS = dict(
    enumerate([(0, 0, 0), (0, 1, 0), (0, 1, 1), (0, 0, 1), (1, 0, 0), (1, 0, 1), (1, 1, 1), (1, 1, 0)], 1)
)


def image_stage(name: str, column: Any, cropping: Cropping, mode: str, layout: str, rng: int) -> Stage:
    """Return the stage. `rng` keys its draws, if it makes any."""
    prepared()
    function = DecodeImage(column, cropping, mode, layout)
    return Stage(
        name,
        function,
        executor="thread",
        builtin=True,
        calls_user=True,  # The files that rows name are then part of a write's identity.
        version=version_of(_REVISION, column, cropping, mode, layout),
        rng=rng if cropping.is_random else None,
        takes_groups=cropping.size is not None,
        array_column=column,
        least_task_seconds=TASK_SECONDS,
        column_types={column: _tensor_type(function.shape(*cropping.size))} if cropping.size else {},
    )


def _tensor_type(shape: tuple[int, ...]) -> StoredColumn:
    """Return a type that `batch` never pads, and that a write stores as tensors."""
    return StoredColumn(pa.field("", pa.fixed_shape_tensor(pa.uint8(), shape)), np.dtype(np.uint8), shape, depth=1)


class DecodeImage:
    """A function from a row to the row with its image as an array."""

    def __init__(self, column: Any, cropping: Cropping, mode: str, layout: str) -> None:
        self._column, self._cropping, self._mode, self._layout = column, cropping, mode, layout
        self._most_pixels = Image.MAX_IMAGE_PIXELS

    def __call__(self, row: Any, rng: Any = None) -> Any:
        try:
            image = self._opened(row)
            columns, rows = self._axes(image, rng)
            pixels = np.empty(self.shape(rows.count, columns.count), np.uint8)
            target = self._target(pixels)
            if not (isinstance(image, JpegFile) and image.is_plain) or render(
                [_by_kernel(image, columns, rows, target)]
            ):
                self._render_pixels(image, columns, rows, target)
        except HeadraceError:
            raise
        except Exception as error:  # Pillow's plug-ins raise many kinds.
            raise DecodeFailure.of(row, self._column, error) from error
        return with_columns(row, {self._column: pixels})

    def of_group(self, rows: Sequence[Any], rngs: Sequence[Any]) -> StackedRows:
        """Return the rows of a batch, whose images are the parts of one array."""
        assert self._cropping.size
        batch = np.empty((len(rows), *self.shape(*self._cropping.size)), np.uint8)
        (address, *steps), plans, renderings = self._target(batch[0]), [], []
        for at, (row, rng) in enumerate(zip(rows, rngs, strict=True)):
            image = self._opened(row)
            plan = (*self._axes(image, rng), ImageTarget(address + at * batch.strides[0], *steps))
            if image.is_plain if isinstance(image, JpegFile) else _is_held_by(row, self._column, image):
                plans.append((image, *plan))
                renderings.append(_by_kernel(image, *plan))
            else:  # At once, so that only one decoded image is held.
                self._render_pixels(image, *plan)
        for at in render(renderings):
            self._render_pixels(*plans[at])
        made = [with_columns(row, {self._column: pixels}) for row, pixels in zip(rows, batch, strict=True)]
        return StackedRows(made, getattr(rows, "stacked", {}) | {self._column: batch})

    def _opened(self, row: Any) -> JpegFile | NDArray[np.uint8]:
        return opened(media_of(row, self._column, "decode_image"), self._mode, self._layout, self._most_pixels)

    def _axes(self, image: JpegFile | NDArray[np.uint8], rng: Any) -> tuple[Axis, Axis]:
        if not isinstance(image, JpegFile):
            return self._cropping.axes(image.shape[1], image.shape[0], rng)
        is_transposed = _ORIENTATIONS[image.orientation][0]
        width, height = (image.height, image.width) if is_transposed else (image.width, image.height)
        return self._cropping.axes(width, height, rng)

    def shape(self, height: int, width: int) -> tuple[int, int, int]:
        return (len(self._mode), height, width) if self._layout == "CHW" else (height, width, len(self._mode))

    def _target(self, pixels: NDArray[np.uint8]) -> ImageTarget:
        steps = dict(zip(self._layout, pixels.strides, strict=True))
        return ImageTarget(pixels.ctypes.data, len(self._mode), steps["H"], steps["W"], steps["C"])

    def _render_pixels(
        self, image: JpegFile | NDArray[np.uint8], columns: Axis, rows: Axis, target: ImageTarget
    ) -> None:
        source, columns, rows, target = _by_kernel(image, columns, rows, target)
        if isinstance(image, JpegFile):
            pixels = image.decoded(self._mode, source.reduction)
            source = source_of(pixels, source.reduction)
        render([(source, columns, rows, target)])


def _is_held_by(row: Any, column: Any, pixels: NDArray[np.uint8]) -> bool:
    return isinstance(row, dict) and isinstance(row[column], np.ndarray) and np.may_share_memory(row[column], pixels)


def _by_kernel(image: JpegFile | NDArray[np.uint8], columns: Axis, rows: Axis, target: ImageTarget) -> Rendering:
    """Return the kernel's job for the upright image's axes, in terms of the pixels as they are stored."""
    if not isinstance(image, JpegFile):
        return source_of(image), columns, rows, target
    is_transposed, reverses_columns, reverses_rows = _ORIENTATIONS[image.orientation]
    if is_transposed:
        columns, rows = rows, columns
        target = target._replace(row_step=target.column_step, column_step=target.row_step)
    columns = columns.mirrored(image.width) if reverses_columns else columns
    rows = rows.mirrored(image.height) if reverses_rows else rows
    most = min(columns.length / columns.resized, rows.length / rows.resized) / _LEAST_SHRINKING
    return image.source(8 if most >= 8 else 4 if most >= 4 else 2 if most >= 2 else 1), columns, rows, target
