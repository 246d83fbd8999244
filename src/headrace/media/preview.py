"""Draws one batch of a pipeline: a contact sheet of its images, or the waveforms of its audio, with their labels.

Importing this file imports matplotlib, so callers import it only when they draw.
"""

import functools
import io
import math
import numbers
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps
from matplotlib.axes import Axes
from numpy.typing import NDArray

from headrace.errors import UsageError
from headrace.storage.figures import png_figure
from headrace.storage.urls import refuse_url
from headrace.units import count, printable

UNBATCHED_ROWS = 32  # How many rows of a pipeline with no batches are drawn.
_MOST_IMAGES, _MOST_SOUNDS = 64, 32
_CHANNELS = (1, 3, 4)
_MOST_SOUND_CHANNELS = 8
_KINDS = ("picture", "sound", "plane")  # A plane has two axes, as a grey image or a spectrogram does.
_LEAST_SAMPLES = 64  # A shorter list of numbers is no sound.
_POINTS = 600  # Of a waveform. Each is the least and the greatest of its samples.
_MOST_SIDE_PIXELS = 448
_MOST_LINES, _LETTER_PIXELS = 3, 7
# In pixels: a panel, the space beside and below it, a line of its caption, and the heading of the sheet.
_IMAGE_PANEL, _SOUND_PANEL, _IMAGE_GAPS, _SOUND_GAPS = (176, 176), (320, 80), (12, 10), (50, 30)
_LINE_PIXELS, _HEADING_PIXELS = 14, 40

Row = Mapping[Any, Any]


def checked_path(path: object) -> Path:
    if not isinstance(path, (str, os.PathLike)) or not str(path).lower().endswith(".png"):
        raise UsageError(f'preview draws a PNG file, and got {path!r}. Give a name such as "batch.png".')
    refuse_url(path, "preview", "Give a local path.")
    return Path(path).expanduser()


def draw(path: Path, batches: Sequence[Any], classes: Mapping[str, Sequence[str]]) -> None:
    """Draw batches, each of which is columns or a list of rows. `classes` has the names for each column of labels."""
    if not (rows := [row for batch in batches for row in _rows_of(batch)]):
        raise UsageError("This pipeline gives no rows, so there is nothing to draw.")
    column, is_image = _media_column(rows)
    shown = rows[: _MOST_IMAGES if is_image else _MOST_SOUNDS]
    first = next(row[column] for row in rows if row.get(column) is not None)
    heading = f"{column}: " * isinstance(column, str) + f"{len(shown)} of " * (len(shown) < len(rows))
    heading += count(len(rows), "row")
    if hasattr(first, "shape"):
        heading += f", the first {' x '.join(map(str, first.shape))} {str(first.dtype).removeprefix('torch.')}"
    length, rate = f"{column}_length", f"{column}_rate"  # As `decode_audio` names them.
    panels: list[Callable[[Axes], None]]
    if is_image:
        images = [_pixels(row.get(column)) for row in shown]
        low, high = _range_of([each for each in images if each is not None])
        heading += f", drawn from {low:.3g} (black) to {high:.3g}" * ((low, high) not in ((0, 1), (0, 255)))
        panels = [functools.partial(_draw_image, each, low, high) for each in images]
    else:
        panels = [functools.partial(_draw_sound, row.get(column), row.get(length), row.get(rate)) for row in shown]
        heading += (", in seconds" if rate in rows[0] else ", by sample") + ". Padding is grey" * (length in rows[0])
    captions = [_caption(row, {column, length, rate}, column, classes) for row in shown]
    _sheet(path, heading, panels, captions, is_image=is_image)


def _sheet(
    path: Path, heading: str, panels: Sequence[Callable[[Axes], None]], captions: Sequence[list[str]], *, is_image: bool
) -> None:
    (width, height), (beside, under) = (_IMAGE_PANEL, _IMAGE_GAPS) if is_image else (_SOUND_PANEL, _SOUND_GAPS)
    across = min(max(4, math.ceil(math.sqrt(2 * len(panels)))), 8) if is_image else 2 if len(panels) <= 8 else 4
    letters = width // _LETTER_PIXELS
    wrapped = [_wrapped(caption, letters) for caption in captions]
    above = _LINE_PIXELS * max(map(len, wrapped)) + 6
    step = above + height + under
    size = beside + across * (width + beside), _HEADING_PIXELS + math.ceil(len(panels) / across) * step
    with png_figure(path, size) as figure:
        figure.text(beside / size[0], 1 - 12 / size[1], printable(heading), va="top", fontsize=10)
        for at, (panel, lines) in enumerate(zip(panels, wrapped, strict=True)):
            left, top = beside + at % across * (width + beside), _HEADING_PIXELS + at // across * step + above
            axes = figure.add_axes((left / size[0], 1 - (top + height) / size[1], width / size[0], height / size[1]))
            panel(axes)
            axes.set_title("\n".join(lines), fontsize=8, loc="left", pad=3)


def _wrapped(caption: Sequence[str], letters: int) -> list[str]:
    """Return a caption's lines. Where it has few parts, a long one may take several."""
    parts = caption[:_MOST_LINES]
    options: dict[str, Any] = {"max_lines": _MOST_LINES // max(1, len(parts)), "placeholder": "..."}
    return [
        line
        for part in parts
        for line in (textwrap.wrap(part, letters, **options) if options["max_lines"] > 1 else [_cut(part, letters)])
    ]


def _cut(text: str, letters: int) -> str:
    return text if len(text) <= letters else f"{text[: letters - 3]}..."


def _draw_image(pixels: NDArray[Any] | None, low: float, high: float, axes: Axes) -> None:
    axes.set(xticks=[], yticks=[], anchor="NW")
    if pixels is None:
        axes.text(0.5, 0.5, "no image", ha="center", color="#d1261b", transform=axes.transAxes)
        return
    levels = np.clip(np.nan_to_num((pixels.astype(np.float32) - low) / (high - low)), 0, 1)
    axes.imshow(levels, cmap="gray", vmin=0, vmax=1)


def _draw_sound(sound: Any, length: Any, rate: Any, axes: Axes) -> None:
    axes.tick_params(labelsize=7, length=2, pad=1)
    if sound is None or not (samples := np.atleast_2d(_array(sound))).size:
        return
    samples = samples.T if samples.shape[0] > samples.shape[1] else samples
    total, rate = samples.shape[1], float(rate or 1)
    starts = np.arange(0, total, math.ceil(total / _POINTS))
    for channel in samples:
        least, most = np.minimum.reduceat(channel, starts), np.maximum.reduceat(channel, starts)
        axes.plot(np.repeat(starts, 2) / rate, np.column_stack([least, most]).ravel(), linewidth=0.6, alpha=0.85)
    if length is not None and int(length) < total:
        axes.axvspan(int(length) / rate, total / rate, color="#dddddd", linewidth=0)
    peak = float(np.abs(samples[np.isfinite(samples)].astype(np.float32)).max(initial=0)) or 1
    axes.set(xlim=(0, total / rate), ylim=(-1.1 * peak, 1.1 * peak))
    axes.locator_params(nbins=4)


def _rows_of(batch: Any) -> list[Row]:
    """Return a batch's rows as mappings. A tuple's values go by their places."""
    if isinstance(batch, (Mapping, tuple)):
        columns = _as_row(batch)
        columns = {name: each for name, each in columns.items() if isinstance(each, list) or np.ndim(each)}
        rows = max(map(len, columns.values()), default=0)
        return [{name: each[at] for name, each in columns.items() if len(each) == rows} for at in range(rows)]
    return [_as_row(row) for row in batch]


def _as_row(value: Any) -> Row:
    return value if isinstance(value, Mapping) else dict(enumerate(value if isinstance(value, tuple) else [value]))


def _media_column(rows: Sequence[Row]) -> tuple[Any, bool]:
    """Return the column to draw, and whether it holds images. The usual names come first, and then the surer shapes."""
    values = {name: next((row[name] for row in rows if row.get(name) is not None), None) for name in rows[0]}
    kinds = {name: kind for name, value in values.items() if (kind := _kind_of(name, value, rows))}
    if not kinds:
        raise UsageError(
            f"preview draws images or audio, and found neither in the columns {list(values)}. "
            "Call decode_image or decode_audio before it."
        )
    column = min(kinds, key=lambda name: (name not in ("image", "audio"), _KINDS.index(kinds[name])))
    return column, kinds[column] != "sound"


def _kind_of(name: Any, value: Any, rows: Sequence[Row]) -> str | None:
    if not hasattr(value, "shape"):
        return "picture" if any(_pixels(row.get(name)) is not None for row in rows[:4]) else None
    shape, is_float = tuple(value.shape), "float" in str(value.dtype)
    if len(shape) == 3:
        return "picture" if shape[0] in _CHANNELS or shape[2] in _CHANNELS else None
    if (is_float or name == "audio") and (len(shape) == 1 or (len(shape) == 2 and min(shape) <= _MOST_SOUND_CHANNELS)):
        return "sound" if max(shape) >= _LEAST_SAMPLES or name == "audio" else None
    return "plane" if len(shape) == 2 else None


def _pixels(value: Any) -> NDArray[Any] | None:
    """Return an image as (height, width) or (height, width, channels), or None if the value is none."""
    if hasattr(value, "shape"):
        pixels = _array(value)
        if pixels.ndim == 3 and pixels.shape[0] in _CHANNELS and pixels.shape[2] not in _CHANNELS[1:]:
            pixels = pixels.transpose(1, 2, 0)
        stride = max(1, max(pixels.shape) // (2 * _MOST_SIDE_PIXELS))
        pixels = pixels[::stride, ::stride]
        return None if not pixels.size else pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    if isinstance(value, Mapping):
        value = value.get("bytes") or (Path(value["path"]) if isinstance(value.get("path"), str) else None)
    try:
        if isinstance(value, (bytes, Path)):
            with PIL.Image.open(io.BytesIO(value) if isinstance(value, bytes) else value) as image:
                image.draft("RGB", (_MOST_SIDE_PIXELS, _MOST_SIDE_PIXELS))
                value = PIL.ImageOps.exif_transpose(image)
        if not isinstance(value, PIL.Image.Image):
            return None
        value = value.convert("RGB")
        value.thumbnail((_MOST_SIDE_PIXELS, _MOST_SIDE_PIXELS))
        return np.asarray(value)
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError):
        return None


def _array(value: Any) -> NDArray[Any]:
    if hasattr(value, "detach"):  # A tensor, whose type NumPy may lack.
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    return np.asarray(value)


def _range_of(images: Sequence[NDArray[Any]]) -> tuple[float, float]:
    """Return the values that are drawn as black and as white, which for normalised images are their extremes."""
    if all(each.dtype == np.uint8 for each in images):
        return 0, 255
    finite = [each[np.isfinite(each)] for each in images]
    low = min((float(each.min()) for each in finite if each.size), default=0)
    high = max((float(each.max()) for each in finite if each.size), default=1)
    return (0, 1) if low >= 0 and high <= 1 else (low, high if high > low else low + 1)


def _scalar(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value


def _caption(row: Row, left_out: set[Any], column: Any, classes: Mapping[str, Sequence[str]]) -> list[str]:
    """Return a part for each column that is a number or text, with the labels first, and last the file's name."""
    parts = []
    for name in sorted((each for each in row if each not in left_out), key=lambda it: it not in ("label", *classes)):
        value, names = _scalar(row[name]), classes.get(name, ())
        if isinstance(value, numbers.Integral) and 0 <= int(value) < len(names):
            parts.append(f"{names[int(value)]} ({value})")
        elif isinstance(value, (str, numbers.Real)):
            text = f"{value:.4g}" if isinstance(value, float) else str(value)
            parts.append(text if isinstance(value, str) or not isinstance(name, str) else f"{name}: {text}")
    if isinstance(file := row.get(column), Mapping) and isinstance(file.get("path"), str):
        parts.append(os.path.basename(file["path"]))
    return [printable(" ".join(part[:500].split())) for part in parts]
