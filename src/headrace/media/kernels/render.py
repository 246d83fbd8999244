"""Decodes, crops, resizes and flips many images in one call, each straight into its place in the output.

The filter is Pillow's antialiased bilinear one, in float32 and rounded once. A strip of output rows, one for each lane
of a vector, is made by mixing source rows, transposing, mixing what were columns, and transposing back.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from headrace.jit import simd
from headrace.jit.addresses import at
from headrace.jit.compiler import Kernel, inline
from headrace.media.crops import Axis
from headrace.media.kernels import jpeg

_LANES = simd.REGISTER_BYTES // 4
# A reduced JPEG's pixel is the mean of a block, and its weight is the block's sum. Each blurs by a variance of 1/12.
_SHARPENING = 1 / 12


class ImageSource(NamedTuple):
    """Where an image lies in memory, as pixels or as a JPEG file. Steps are in bytes."""

    address: int
    width: int
    height: int
    channels: int
    row_step: int = 0
    plane_step: int = 0  # Zero where a pixel's channels lie side by side.
    file_bytes: int = 0  # Zero for pixels.
    reduction: int = 1  # Each pixel that is given, or is to be decoded, stands for a square of this side.


class ImageTarget(NamedTuple):
    """Where an image goes. Its steps are in bytes, and its rows and columns are those of the source."""

    address: int
    channels: int
    row_step: int
    column_step: int
    channel_step: int


Rendering = tuple[ImageSource, Axis, Axis, ImageTarget]  # The axes are the source's columns, and then its rows.
_COLUMNS = len(ImageSource._fields)
_ROWS = _COLUMNS + len(Axis._fields)
_TARGET = _ROWS + len(Axis._fields)


def render(renderings: Sequence[Rendering]) -> list[int]:
    """Fill every target. Return the places in the list of the JPEG files that were not decoded."""
    if not renderings:
        return []
    kernel, functions = prepared()
    table = np.array([(*source, *x, *y, *target, 0) for source, x, y, target in renderings], np.int64)
    side = max(max(source.width, source.height) for source, *_ in renderings)
    count = max(max(x.count, y.count) for _, x, y, _ in renderings)
    decoded = max((each.width * each.height * each.channels for each, *_ in renderings if each.file_bytes), default=0)
    run = 3 * (max(side, count) + _LANES)
    kernel(
        table,
        functions,
        np.empty(jpeg.STATE_BYTES + decoded, np.uint8),
        np.empty((4, count + 1), np.int64),
        np.empty((2, 2 * side + 8 * count), np.float32),
        _aligned(_LANES, (run // _LANES + 1 | 1) * _LANES),
        _aligned(run + _LANES, _LANES),
        _aligned(3 * count + _LANES, _LANES),
    )
    return [place for place, failed in enumerate(table[:, -1].tolist()) if failed]


@functools.cache
def prepared() -> tuple[Callable[..., Any], Any]:
    """Return the machine code, and the functions of the JPEG library that it calls."""
    whole, real = np.empty((1, 1), np.int64), np.empty((1, 1), np.float32)
    functions = jpeg.library()
    return Kernel(_render).prepare(whole, functions, np.empty(1, np.uint8), whole, *[real] * 4), functions


def _aligned(rows: int, columns: int) -> Any:
    values = np.empty(rows * columns + _LANES, np.float32)
    return values[-values.ctypes.data // 4 % _LANES :][: rows * columns].reshape(rows, columns)


def _render(
    table: Any, functions: Any, scratch: Any, taps: Any, weights: Any, strip: Any, given: Any, made: Any
) -> None:
    for index in range(len(table)):
        job = simd.row_of(table, index)
        address, width, height, channels = job[0], job[1], job[2], job[3]
        row_step, plane_step, file_bytes, reduction = job[4], job[5], job[6], job[7]
        left, right = _weigh(job, _COLUMNS, reduction, taps, 0, simd.row_of(weights, 0))
        top, bottom = _weigh(job, _ROWS, reduction, taps, 2, simd.row_of(weights, 1))
        if file_bytes:
            state, first, decoded = np.int64(scratch.ctypes.data), 0, 0
            pixels, shape = state + jpeg.STATE_BYTES, (-(-width // reduction), -(-height // reduction), channels)
            if len(functions):
                region = (left, right, top, bottom)
                first, decoded = jpeg.decode_region(
                    functions, state, address, file_bytes, reduction, shape, region, pixels
                )
            if not decoded:
                job[table.shape[1] - 1] = 1
                continue
            row_step = decoded * channels
            address = pixels - top * row_step - first * channels
        planes = channels if plane_step else 1
        pixel_step = channels // planes
        run = (right - left) * pixel_step
        channel_step = 0 if channels == 1 else run if plane_step else 1
        origin = address + left * pixel_step - np.int64(scratch.ctypes.data)  # Vectors are loaded relative to an array.
        rows = job[_ROWS + 4]
        for row in range(0, rows, _LANES):
            lanes = min(_LANES, rows - row)
            for lane in range(_LANES):  # Spare lanes repeat a row, since stale subnormal numbers would be slow.
                for plane in range(planes):
                    place = (origin + plane * plane_step, row_step, run)
                    _mix_rows(scratch, place, taps, weights, row + min(lane, lanes - 1), strip, lane, plane * run)
            like = simd.zeros(strip, 1)
            for column in range(0, planes * run, _LANES):
                simd.transpose(strip, 0, column, given, column, 0, like)
            _mix_columns(job, given, (left, pixel_step, channel_step), taps, weights, made)
            for column in range(0, job[_COLUMNS + 4] * job[_TARGET + 1], _LANES):
                simd.transpose(made, column, 0, strip, 0, column, like)
            for lane in range(lanes):
                _write_row(job, simd.row_of(strip, lane), rows - 1 - row - lane if job[_ROWS + 5] else row + lane)


@inline
def _weigh(job: Any, axis: int, reduction: int, taps: Any, into: int, weights: Any) -> tuple[int, int]:
    """Work out an axis's filter, and return the range of source pixels that it reads.

    `taps[into]` gets each output's first source pixel, and `taps[into + 1]` the place where its weights begin.
    """
    start, length, resized, offset, count = job[axis], job[axis + 1], job[axis + 2], job[axis + 3], job[axis + 4]
    scale, shift = length / resized, (0, 0, 1, 0, 2, 0, 0, 0, 3)[reduction]
    support, spread = max(scale, 1.0), min(shift, 1)
    used = last = 0
    for output in range(count):
        centre = start + (offset + output + 0.5) * scale
        low, high = max(start, int(centre - support + 0.5)), min(start + length, int(centre + support + 0.5))
        first = max(start >> shift, (low >> shift) - spread)
        last = min((start + length - 1) >> shift, ((high - 1) >> shift) + spread)
        taps[into, output], taps[into + 1, output] = first, used
        stop, total = used + last - first + 1, 0.0
        for tap in range(used, stop):
            weights[tap] = 0
        for pixel in range(low, high):
            weight = max(0.0, support - abs(pixel + 0.5 - centre))
            weights[used + (pixel >> shift) - first] += weight
            total += weight
        before, share = weights[used], 1 / total
        for tap in range(used, stop):
            here, after = weights[tap], weights[min(tap + 1, stop - 1)]
            weights[tap] = (here + spread * _SHARPENING * (2 * here - before - after)) * share
            before = here
        used = stop
    taps[into + 1, count] = used
    return taps[into, 0], last + 1


@inline
def _mix_rows(source: Any, place: Any, taps: Any, weights: Any, row: int, strip: Any, lane: int, to: int) -> None:
    origin, row_step, run = place
    begin, end, like = taps[3, row], taps[3, row + 1], simd.zeros(strip, 1)
    origin += (taps[2, row] - begin) * row_step
    if run >= 4 * _LANES:
        _mix_run(source, origin, row_step, run, weights, begin, end, strip, lane, to, simd.zeros(strip, 4))
    elif run >= _LANES:
        _mix_run(source, origin, row_step, run, weights, begin, end, strip, lane, to, like)
    else:
        _mix_run(source, origin, row_step, run, weights, begin, end, strip, lane, to, simd.zeros(strip, 0))


@inline
def _mix_run(
    source: Any,
    origin: int,
    step: int,
    run: int,
    weights: Any,
    begin: int,
    end: int,
    strip: Any,
    lane: int,
    to: int,
    zero: Any,
) -> None:
    factors = simd.row_of(weights, 1)
    for each in range(0, run, simd.lanes(zero)):
        column, total = min(each, run - simd.lanes(zero)), zero  # The last vector overlaps, so as not to read too far.
        for tap in range(begin, end):
            total = simd.fma(
                simd.splat(factors[tap], zero), simd.load(source, 0, origin + tap * step + column, zero), total
            )
        simd.store(strip, lane, to + column, total)


@inline
def _is_interleaved(job: Any) -> bool:
    return bool(job[_TARGET + 4] == 1 and job[_TARGET + 3] == job[_TARGET + 1])


@inline
def _mix_columns(job: Any, given: Any, layout: Any, taps: Any, weights: Any, made: Any) -> None:
    left, pixel_step, channel_step = layout
    count, channels, factors = job[_COLUMNS + 4], job[_TARGET + 1], simd.row_of(weights, 0)
    across, apart = (channels, 1) if _is_interleaved(job) else (1, count)
    zero = simd.zeros(given, 1)
    for column in range(count):
        red = green = blue = simd.splat(0.5, zero)  # The conversion to a byte then rounds.
        row = (taps[0, column] - left) * pixel_step
        for tap in range(taps[1, column], taps[1, column + 1]):
            factor = simd.splat(factors[tap], zero)
            red = simd.fma(factor, simd.load(given, row, 0, zero), red)
            green = simd.fma(factor, simd.load(given, row + channel_step, 0, zero), green)
            blue = simd.fma(factor, simd.load(given, row + 2 * channel_step, 0, zero), blue)
            row += pixel_step
        to = (count - 1 - column if job[_COLUMNS + 5] else column) * across
        simd.store(made, to, 0, red)
        if channels == 3:
            simd.store(made, to + apart, 0, green)
            simd.store(made, to + 2 * apart, 0, blue)


@inline
def _write_row(job: Any, values: Any, row: int) -> None:
    count, channels, step = job[_COLUMNS + 4], job[_TARGET + 1], job[_TARGET + 3]
    if _is_interleaved(job):
        count, channels, step = count * channels, 1, 1
    for channel in range(channels):
        target = at(job[_TARGET] + row * job[_TARGET + 2] + channel * job[_TARGET + 4], np.uint8)
        if step == 1:  # The compiler vectorises this loop.
            for column in range(count):
                target[column] = _byte(values[channel * count + column])
        else:
            for column in range(count):
                target[column * step] = _byte(values[channel * count + column])


@inline
def _byte(value: Any) -> Any:
    return np.uint8(min(max(np.int32(value), np.int32(0)), np.int32(255)))
