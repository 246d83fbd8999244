"""mtscomp: a `.cbin` of zlib streams, each the differences of a chunk of samples, indexed by a `.ch` of JSON."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib as zlib  # It inflates twice as fast.
from numpy.typing import NDArray

from headrace.checkpoint.fingerprints.digests import digest, file_identity
from headrace.errors import InputError
from headrace.recordings.metadata import FLOAT32, INT16, MOST_CHANNELS, RATE, UINT16, Metadata, numbered
from headrace.recordings.readers.files import ChunkedTable, FileSource
from headrace.recordings.readers.signal_format import SignalFormat, StreamSegment, companion
from headrace.recordings.sidecar import flat_layout, read_sidecar
from headrace.recordings.signal_source import SignalSource
from headrace.storage.byte_source import ByteReader
from headrace.storage.documents import COUNT, Damaged, Misfit, Rule, one_of, parse_json, read_text, whole

_STRIP = 32  # Channels that are inflated and transposed at a time: a cache line of each row.
_PIECE = 1 << 16  # Compressed bytes that are read at a time.
_BEST_RATIO = 1032  # Of zlib, for any data.
_FLAG = Rule("true or false", lambda it: it in (True, False))
_INDEX = {
    "algorithm": one_of("zlib"),
    "chunk_order": one_of("C", "F"),
    "chunk_bounds": [COUNT],
    "chunk_offsets": [COUNT],
    "n_channels": whole(1, MOST_CHANNELS),
    "sample_rate": RATE,
    "dtype": Rule(
        "a type of number", lambda it: re.fullmatch(r"u?int(8|16|32|64)|float(32|64)|[<>]?[iuf][248]", str(it))
    ),
    "do_time_diff": _FLAG,
    "do_spatial_diff": _FLAG,
}


@dataclass(frozen=True)
class CbinTable(ChunkedTable):
    """The chunks of a `.cbin`, as its `.ch` describes them."""

    rate: float = field(default=0, compare=False)
    starts: Sequence[int] = field(default=(), compare=False)
    offsets: Sequence[int] = field(default=(), compare=False)
    by_channel: bool = True  # Whether a chunk holds one whole channel after another.
    time_differences: bool = True
    channel_differences: bool = False

    @functools.cached_property
    def bounds(self) -> Sequence[int]:
        return self.starts

    @functools.cached_property
    def chunk_rows(self) -> int:
        return max(stop - start for start, stop in itertools.pairwise(self.starts))

    @property
    def scratch(self) -> int:
        return (self.chunk_rows + 32) * min(_STRIP, self.columns) * self.dtype.itemsize + 8 * _PIECE

    def identity(self) -> Any:
        return [
            file_identity(self.path),
            digest([self.starts, self.offsets, self.by_channel, self.time_differences, self.channel_differences]),
        ]

    def decode(self, index: int, into: NDArray[Any]) -> None:
        rows = into[: self.starts[index + 1] - self.starts[index]]
        try:
            with self.file.open() as file:
                stream = _Inflater(file, self.offsets[index], self.offsets[index + 1])
                self._inflate(stream, rows)
                stream.finish()
        except (OSError, ValueError, zlib.error) as error:  # type: ignore[misc]
            raise InputError(
                f"Chunk {index:,} of {self.path}, which starts at sample {self.starts[index]:,}, cannot be read "
                f"({error}). Copy the file and {companion(self.path, '.ch').name} again."
            ) from error

    def prepare(self) -> None:
        self._kernel()

    def _kernel(self) -> Callable[..., Any]:
        from headrace.recordings.readers.running_sums import sum_into_rows

        example = np.empty((1, 1), self.dtype)
        return sum_into_rows.prepare(example, example)

    def _inflate(self, stream: "_Inflater", rows: NDArray[Any]) -> None:
        usual = self.by_channel and self.time_differences and not self.channel_differences
        if self.by_channel:
            # A little longer than a channel, so that they never all fall into one set of the cache.
            strip, kernel = np.empty((min(_STRIP, self.columns), len(rows) + 32), self.dtype), self._kernel()
            for start in range(0, self.columns, _STRIP):
                channels = strip[: self.columns - start, : len(rows)]
                for channel in channels:
                    stream.fill(channel)
                if usual:
                    kernel(channels, rows[:, start : start + _STRIP])
                else:
                    rows[:, start : start + _STRIP] = channels.T
        else:
            stream.fill(rows)
        if self.channel_differences:
            np.cumsum(rows, axis=1, dtype=self.dtype, out=rows)
        if self.time_differences and not usual:
            np.cumsum(rows, axis=0, dtype=self.dtype, out=rows)


class _Inflater:
    """One zlib stream within a file, a piece at a time, so that neither form of a chunk is held a second time."""

    def __init__(self, file: ByteReader, start: int, stop: int) -> None:
        self._file, self._at, self._stop = file, start, stop
        self._zlib, self._piece = zlib.decompressobj(), memoryview(bytearray(_PIECE))

    def fill(self, array: NDArray[Any]) -> None:
        view = array.data.cast("B")
        while view:
            if self._zlib.eof:
                raise ValueError("it holds fewer samples than its .ch says")
            some = self._inflate(min(len(view), _PIECE))
            view[: len(some)] = some
            view = view[len(some) :]

    def finish(self) -> None:
        """Read on to the checksum, and raise if samples are left."""
        while not self._zlib.eof:
            if self._inflate(1):
                raise ValueError("it holds more samples than its .ch says")

    def _inflate(self, most: int) -> bytes:
        packed: bytes | memoryview = self._zlib.unconsumed_tail
        if not packed:
            packed = self._piece[: self._file.read_into(self._piece[: self._stop - self._at], self._at)]
            self._at += len(packed)
        some = self._zlib.decompress(packed, most)
        if not (some or packed):
            raise ValueError("it is cut")
        return some


class CbinFormat(SignalFormat):
    """A `.cbin` with nothing but its `.ch` to describe it."""

    suffixes = (".cbin",)

    def find(self, path: Path) -> list[StreamSegment]:
        return [StreamSegment(path.stem, path, functools.partial(_open, path))]

    def find_in(self, folder: Path, files: Sequence[Path]) -> list[StreamSegment]:
        return super().find_in(folder, [file for file in files if self.matches(file) and not _is_output(file)])


def _is_output(path: Path) -> bool:
    return read_sidecar(flat_layout(path).sidecar) is not None


def _open(path: Path) -> SignalSource:
    table = open_table(path)
    metadata = Metadata(table.rate, table.bounds[-1], table.dtype, numbered(table.columns))
    return FileSource(metadata, table, [companion(path, ".ch")])


def open_table(path: Path) -> CbinTable:
    index = companion(path, ".ch")
    if missing := [each for each in (path, index) if not each.is_file()]:
        raise InputError(f"{missing[0]} is missing. A .cbin can be read only with its .ch: keep the two together.")
    try:
        table = _described_table(path, parse_json(read_text(index), _INDEX))
    except Misfit as misfit:
        raise Damaged(index, misfit, "Restore it from the original.") from None
    if table.dtype not in (INT16, UINT16, FLOAT32):
        raise InputError(f"{path} holds {table.dtype}. Samples are int16, uint16 or float32: convert it with mtscomp.")
    if (size := path.stat().st_size) != table.offsets[-1]:
        raise InputError(
            f"{path} holds {size:,} bytes, and {index.name} says {table.offsets[-1]:,}: it is cut, or the two are "
            "not a pair. Copy both again."
        )
    return table


def _described_table(path: Path, fields: dict[str, Any]) -> CbinTable:
    starts, offsets = fields["chunk_bounds"], fields["chunk_offsets"]
    columns, dtype = fields["n_channels"], np.dtype(fields["dtype"])
    rising = all(a < b for each in (starts, offsets) for a, b in itertools.pairwise(each))
    if not (len(starts) == len(offsets) > 1 and starts[0] == offsets[0] == 0 and rising):
        raise Misfit("its chunk_bounds and chunk_offsets do not rise together from zero")
    for (start, at), (stop, end) in itertools.pairwise(zip(starts, offsets, strict=True)):
        if (stop - start) * columns * dtype.itemsize > _BEST_RATIO * (end - at):
            raise Misfit(f"it puts {stop - start:,} samples of {columns:,} channels in {end - at:,} bytes")
    return CbinTable(
        path,
        columns,
        dtype,
        rate=float(fields["sample_rate"]),
        starts=starts,
        offsets=offsets,
        by_channel=fields["chunk_order"] == "F",
        time_differences=bool(fields["do_time_diff"]),
        channel_differences=bool(fields["do_spatial_diff"]),
    )
