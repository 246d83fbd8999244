"""The stage behind `decode_audio`: libsndfile or a kernel decodes a file or an excerpt, and soxr resamples that."""

import contextlib
import functools
import io
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headrace.engine.plan import Stage
from headrace.errors import HeadraceError, UsageError
from headrace.media.columns import TASK_SECONDS, DecodeFailure, media_of, version_of, with_columns
from headrace.media.kernels import flac
from headrace.media.mp3 import unstated_frames
from headrace.system.extras import need

Samples = NDArray[np.float32]

_REVISION = 1  # Raise it with any change to the samples, so that no write resumes across one.
MOST_VALUES = 1 << 30  # Of one row, before or after resampling. As float32 that is 4 GB.
_BLOCK_VALUES = 1 << 19  # soundfile seeks after each read, which in a FLAC file costs as much as thousands of samples.
_READ_WHOLE_BYTES = 4 << 20  # In a larger FLAC file that a row names, libsndfile seeks.
_INT16_STEP = 2.0**-15
_FILTER_REACH = 128  # Samples at the lower rate, beyond which the resampler's response is below float32's precision.
_MP3_RESERVOIR_FRAMES = 16 * 1152  # After a seek, frames lack the bits that they borrow from earlier ones.
_SHORT_DATA = re.compile(r"^data : (\d+) \(should be (\d+)\)", re.MULTILINE)
_SLACK_BYTES = 4096  # Some programs count the header as samples.
_PLACEHOLDER_BYTES = 0x7FFF0000  # A program that writes to a pipe cannot know the size, and gives one of the largest.
_UNKNOWN_FRAMES = (1 << 63) - 1


class _Sound(NamedTuple):
    frames: int
    rate: int
    channels: int
    read: Callable[[int, int], Iterator[NDArray[Any]]]  # Gives a range of frames in blocks of frames by channels.
    recount: Callable[[], int] | None = None  # Counts the frames by decoding them, where `frames` may be an estimate.


class _EndedEarly(ValueError):
    """A file has fewer frames than it was taken to have."""


def audio_stage(name: str, column: Any, rate: int | None, mono: bool, seconds: float | None, rng: int) -> Stage:
    """Return the stage. `rng` keys its draws, if it makes any."""
    for module in ("soundfile", "soxr"):
        need(module, "audio", "decode_audio")
    flac.prepared()
    return Stage(
        name,
        DecodeAudio(column, rate, mono, seconds),
        executor="thread",
        builtin=True,
        calls_user=True,  # The files that rows name are then part of a write's identity.
        version=version_of(_REVISION, column, rate, mono, seconds),
        rng=None if seconds is None else rng,
        array_column=column,
        least_task_seconds=TASK_SECONDS,
    )


class DecodeAudio:
    """A function from a row to the row with its sound as an array, and with that array's length and rate."""

    def __init__(self, column: Any, rate: int | None, mono: bool, seconds: float | None) -> None:
        self._column, self._rate, self._mono, self._seconds = column, rate, mono, seconds

    def __call__(self, row: Any, rng: Any = None) -> Any:
        try:
            with self._opened(row) as sound:
                place = rng.random() if rng else 0.0
                try:
                    samples, length = self._decoded(sound, place)
                except _EndedEarly:
                    if not sound.recount:
                        raise
                    samples, length = self._decoded(sound._replace(frames=sound.recount()), place)
        except HeadraceError:
            raise
        except Exception as error:
            raise DecodeFailure.of(row, self._column, error) from error
        column, rate = self._column, self._rate or sound.rate
        return with_columns(row, {column: samples, f"{column}_length": length, f"{column}_rate": rate})

    @contextlib.contextmanager
    def _opened(self, row: Any) -> Iterator[_Sound]:
        import soundfile

        media = media_of(row, self._column, "decode_audio")
        if not isinstance(media, (bytes, Path)):
            yield self._of_array(media, row)
            return
        try:
            # By its descriptor, a file is known by its content and not by its suffix.
            with (
                media.open("rb") if isinstance(media, Path) else io.BytesIO(media) as file,
                soundfile.SoundFile(file.fileno() if isinstance(media, Path) else file, closefd=False) as opened,
            ):
                if opened.format == "MP3" and (whole := _if_underestimated(media, opened)):
                    with soundfile.SoundFile(whole[0]) as padded:
                        yield _of_file(padded, None)._replace(frames=whole[1])
                else:
                    yield _of_file(opened, _for_kernel(media) if opened.format == "FLAC" else None)
        except soundfile.LibsndfileError as error:  # Its own message names the object that it read from.
            raise ValueError(f"{error.error_string} It must be a whole WAV, FLAC, MP3 or Ogg file") from error

    def _of_array(self, value: Any, row: Any) -> _Sound:
        if value is None:
            raise ValueError("it is null")
        fields = value if isinstance(value, Mapping) else row if isinstance(row, Mapping) else {}
        array = np.asarray(value["array"] if isinstance(value, Mapping) else value)
        if array.dtype.kind != "f" or array.ndim not in (1, 2) or (array.ndim == 2 and not 0 < len(array) <= 64):
            raise ValueError(
                f"it holds {array.dtype} in the shape {array.shape}. Give a file's bytes, a path, or floats in the "
                "shape (samples,) or (channels, samples)"
            )
        in_tar = f"{str(self._column).removesuffix('.npy')}_rate.cls"
        if not (rate := fields.get(f"{self._column}_rate") or fields.get("sampling_rate") or fields.get(in_tar)):
            raise UsageError(
                f'Column {self._column!r} holds samples of an unknown rate. Add a column "{self._column}_rate".'
            )
        frames, length = np.atleast_2d(array).T, fields.get(f"{self._column}_length")
        if isinstance(length, (int, np.integer)) and not frames[length:].any():  # Or it is stale, or in other units.
            frames = frames[:length]
        return _Sound(len(frames), int(rate), frames.shape[1], lambda start, stop: iter([frames[start:stop]]))

    def _decoded(self, sound: _Sound, place: float) -> tuple[Samples, int]:
        """Return the samples, and how many of them are not padding. An excerpt is a slice of what the whole gives."""
        if sound.frames == _UNKNOWN_FRAMES:
            raise ValueError("its length is not known, as when a file was cut short or written to a pipe")
        rate = self._rate or sound.rate
        total = (2 * sound.frames * rate + sound.rate) // (2 * sound.rate)
        wanted = total if self._seconds is None else max(1, round(self._seconds * rate))
        first, length = int(place * (total - wanted + 1)) if total > wanted else 0, min(wanted, total)
        start, stop, skipped = first, first + length, 0
        if rate != sound.rate:
            # Decoding begins on a frame that both rates have, so that the samples fall on the whole file's grid.
            common, reach = math.gcd(rate, sound.rate), math.ceil(_FILTER_REACH * max(1, rate / sound.rate))
            periods = max(0, first - reach) // (rate // common)
            start, skipped = periods * (sound.rate // common), first - periods * (rate // common)
            stop = min(sound.frames, -(-(first + length + reach) * sound.rate // rate) + 1)
        if (values := max(stop - start, wanted) * sound.channels) > MOST_VALUES:
            raise ValueError(
                f"it comes to {values:,} values, and the limit is {MOST_VALUES:,}. Take less with seconds="
            )
        samples, at = np.zeros((1 if self._mono else sound.channels, wanted), np.float32), -skipped
        blocks = map(_mixed_down if self._mono else _as_float32, sound.read(start, stop))
        for block in blocks if rate == sound.rate else _resampled(blocks, sound.rate, rate, len(samples)):
            kept = block[max(0, -at) : max(0, length - at)]
            samples[:, max(0, at) : max(0, at) + len(kept)] = kept.T
            at += len(block)
        return samples[0] if self._mono else samples, length


def _if_underestimated(media: bytes | Path, opened: Any) -> tuple[io.BytesIO, int] | None:
    """Return an MP3 with its true length, if libsndfile would stop short. Zeros after it raise the estimate."""
    with media.open("rb") if isinstance(media, Path) else io.BytesIO(media) as file:
        if (frames := unstated_frames(file, opened.samplerate) or 0) <= opened.frames:
            return None
        size = file.tell()
        file.seek(0)
        return io.BytesIO(file.read().ljust(size * frames // max(1, opened.frames) + _SLACK_BYTES, b"\0")), frames


def _for_kernel(media: bytes | Path) -> flac.FlacFile | None:
    if isinstance(media, Path):
        return flac.FlacFile.of(media.read_bytes()) if media.stat().st_size <= _READ_WHOLE_BYTES else None
    return flac.FlacFile.of(media)


def _of_file(file: Any, for_kernel: flac.FlacFile | None) -> _Sound:
    # libsndfile reads what there is of a WAV file that was cut short, and says so only in its log.
    sizes = _SHORT_DATA.search(file.extra_info)
    if sizes and int(sizes[2]) + _SLACK_BYTES < int(sizes[1]) < _PLACEHOLDER_BYTES:
        raise ValueError(f"it is cut short, with {int(sizes[2]):,} of its {int(sizes[1]):,} bytes of samples")
    count = functools.partial(_counted, file) if file.format == "MP3" else None
    return _Sound(file.frames, file.samplerate, file.channels, functools.partial(_blocks, file, for_kernel), count)


def _counted(file: Any) -> int:
    file.seek(0)
    return sum(iter(lambda: len(file.read(_BLOCK_VALUES // file.channels, "float32")), 0))


def _blocks(file: Any, for_kernel: flac.FlacFile | None, start: int, stop: int) -> Iterator[NDArray[Any]]:
    while for_kernel and start < stop:
        if (samples := for_kernel.read(start, min(stop, start + _BLOCK_VALUES // file.channels))) is None:
            break
        yield samples
        start += len(samples)
    if start == stop:
        return
    at = max(0, start - _MP3_RESERVOIR_FRAMES) if file.format == "MP3" else start
    dtype = "int16" if file.subtype == "PCM_16" else "float32"  # NumPy converts sooner than libsndfile does.
    if not file.seekable():  # As GSM is not.
        at = 0
    elif at != file.tell():
        file.seek(at)
    # The seek that follows each read would cost an MP3 the bits that its next frames borrow.
    most = stop if file.format == "MP3" else _BLOCK_VALUES // file.channels
    while at < stop:
        block = file.read(min(stop - at, most), dtype, always_2d=True)
        if not len(block):
            raise _EndedEarly(f"it ends after {at:,} of its {file.frames:,} samples")
        yield block[max(0, start - at) :]
        at += len(block)


def _as_float32(block: NDArray[Any]) -> Samples:
    if block.dtype == np.int16:
        return np.multiply(block, _INT16_STEP, dtype=np.float32)  # type: ignore[no-any-return]
    return np.ascontiguousarray(block, np.float32)


def _mixed_down(block: NDArray[Any]) -> Samples:
    """Return the mean of the channels. NumPy's own `mean` takes longer along so short an axis than decoding does."""
    if block.shape[1] == 1:
        return _as_float32(block)
    total: Samples = np.add(block[:, :1], block[:, 1:2], dtype=np.float32)
    for channel in range(2, block.shape[1]):
        total += block[:, channel : channel + 1]
    total /= block.shape[1] / _INT16_STEP if block.dtype == np.int16 else block.shape[1]
    return total


def _resampled(blocks: Iterator[Samples], given: int, rate: int, channels: int) -> Iterator[Samples]:
    import soxr

    stream = soxr.ResampleStream(given, rate, channels)
    yield from map(stream.resample_chunk, blocks)
    yield stream.resample_chunk(np.empty((0, channels), np.float32), last=True)
