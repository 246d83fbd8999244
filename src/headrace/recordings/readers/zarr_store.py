"""Zarr, in format 2 or 3: its arrays as tables of samples, and the recordings that SpikeInterface saves in it.

Plain Blosc, which SpikeInterface writes by default, is decoded straight into place. The zarr library decodes the rest.
Reading needs no SpikeInterface.
"""

import contextlib
import functools
import json
import math
import os
import re
import struct
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.checkpoint.fingerprints.digests import digest, file_identity
from headrace.errors import InputError
from headrace.recordings.codecs import Codec
from headrace.recordings.metadata import MOST_CHANNELS, RATE, Metadata, nearest_sample_type, numbered
from headrace.recordings.readers.files import ChunkedTable, FileSource
from headrace.recordings.readers.labels import labelled
from headrace.recordings.readers.signal_format import SignalFormat, StreamSegment
from headrace.recordings.signal_source import SignalSource
from headrace.recordings.source import SignalNode
from headrace.recordings.timing import clock_fields
from headrace.storage.documents import LARGEST, LARGEST_OURS, Misfit, checked, parse_json, read_text, whole
from headrace.storage.objects.retries import StorageError
from headrace.units import count, format_size

LARGEST_CHUNK = 1 << 31  # Blosc's own limit.
MOST_CHUNKS = 5_000_000  # At one for each second, two months.
METADATA = ("zarr.json", ".zgroup", ".zarray", ".zattrs", ".zmetadata")
_CHUNK_NAME = re.compile(r"(c\.)?[0-9]+(\.[0-9]+)?")
MOST_SEGMENTS = 100_000


@dataclass(frozen=True)
class ZarrTable(ChunkedTable):
    """An array in chunks of one shape, which are decoded a row of chunks at a time."""

    rows: int = 0
    chunk_shape: tuple[int, int] = (1, 1)
    absent: int = field(default=0, kw_only=True)  # Chunks that have no file.

    def __post_init__(self) -> None:
        size = self.chunk_rows * max(self.columns, self.chunk_shape[1]) * self.dtype.itemsize
        if size > LARGEST_CHUNK or (chunks := _count((self.rows, self.columns), self.chunk_shape)) > MOST_CHUNKS:
            has = f"{format_size(size)} in a row of chunks" if size > LARGEST_CHUNK else f"{chunks:,} chunks"
            raise InputError(
                f"{self.path} has {has}, and the most is {MOST_CHUNKS:,} chunks, and {format_size(LARGEST_CHUNK)} in "
                "a row of them. Restore its metadata, or save it again in chunks of about a second."
            )

    @property
    def name(self) -> str:
        return self.path.parent.name

    @functools.cached_property
    def bounds(self) -> Sequence[int]:
        return [*range(0, self.rows, self.chunk_rows), self.rows]

    @property
    def chunk_rows(self) -> int:
        return self.chunk_shape[0]

    def identity(self) -> Any:
        files = sorted(path for path in self.path.rglob("*") if path.is_file() and path.name != ".DS_Store")
        states = [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, files)]
        return [digest(states), *(file_identity(path) for path in files[:: len(files) // 4 + 1])]

    def decode(self, index: int, into: NDArray[Any]) -> None:
        for column, start in enumerate(range(0, self.columns, self.chunk_shape[1])):
            try:
                self._decode_piece(index, column, into[:, start : start + self.chunk_shape[1]])
            except (MemoryError, StorageError):
                raise
            except Exception as error:  # Each codec fails in its own way.
                raise InputError(
                    f"Chunk {index:,} of {self.path}, which starts at sample {self.bounds[index]:,}, cannot be read "
                    f"({error}). Copy it again, or write it again."
                ) from error

    def _decode_piece(self, index: int, column: int, into: NDArray[Any]) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class BloscTable(ZarrTable):
    """An array under Blosc and nothing else, whose chunks are decoded straight into place."""

    key: str = "c.{}.{}"  # A chunk's file.
    fill_value: float | None = None  # For an absent chunk. None where every chunk must be there.

    @property
    def scratch(self) -> int:
        size = self.chunk_shape[0] * self.chunk_shape[1] * self.dtype.itemsize
        return size * (1 if self.chunk_shape[1] == self.columns else 2) + 4_000_000  # With Blosc's own blocks.

    def prepare(self) -> None:
        import numcodecs.blosc  # noqa: F401

    def _decode_piece(self, index: int, column: int, into: NDArray[Any]) -> None:
        try:
            with (self.path / self.key.format(index, column)).open("rb") as file:
                packed = file.read()
        except FileNotFoundError:
            if self.fill_value is None or not self.path.is_dir():
                raise
            into[:] = self.fill_value
            return
        whole = into if self.chunk_shape[1] == self.columns else np.empty(self.chunk_shape, self.dtype)
        decode_blosc(packed, whole)
        if whole is not into:
            into[:] = whole[:, : into.shape[1]]


def decode_blosc(packed: bytes, into: NDArray[Any]) -> NDArray[Any]:
    from numcodecs import blosc

    # Blosc trusts the sizes in its header, and would read past the end of a file that is cut.
    if len(packed) < 16 or struct.unpack_from("<4xI4xI", packed) != (into.nbytes, len(packed)):
        raise ValueError("its size is wrong")
    blosc.decompress(packed, into)
    return into


@dataclass(frozen=True)
class CodecTable(ZarrTable):
    """An output of ours whose codec is not Blosc. It is read in either format, whichever zarr library is installed."""

    key: str = "c.{}.{}"
    codec: Codec = field(kw_only=True, compare=False)

    @property
    def scratch(self) -> int:
        return 5 * self.chunk_rows * self.columns * self.dtype.itemsize + 10_000_000

    def prepare(self) -> None:
        self.codec.load()

    def _decode_piece(self, index: int, column: int, into: NDArray[Any]) -> None:
        decoded = self.codec.load().decode((self.path / self.key.format(index, column)).read_bytes())
        into[:] = np.frombuffer(decoded, self.dtype).reshape(self.chunk_shape)


@dataclass(frozen=True)
class _LibraryTable(ZarrTable):
    """An array that the zarr library decodes."""

    array: Any = field(default=None, compare=False)

    @property
    def scratch(self) -> int:
        # The compressed form, a result for each codec in turn, and the array that the library returns.
        return 5 * self.chunk_shape[0] * self.chunk_shape[1] * int(self.array.dtype.itemsize) + 4_000_000

    def _decode_piece(self, index: int, column: int, into: NDArray[Any]) -> None:
        (start, stop), first = self.bounds[index : index + 2], column * self.chunk_shape[1]
        into[: stop - start] = self.array[start:stop, first : first + into.shape[1]]


@contextlib.contextmanager
def reading_metadata(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            # They say that other implementations may not read this store, which is no matter for a reader.
            warnings.filterwarnings("ignore", message=".*(Zarr|zarr).*(specification|component)")
            warnings.filterwarnings("ignore", message="Multi-threading is supported for wavpack")
            yield
    except InputError:
        raise
    except Exception as error:  # It has many errors, and its codecs have more.
        codec = "codec" in f"{type(error).__name__} {error}".lower()
        advice = "Install the package that has its codec, such as wavpack-numcodecs." if codec else "Copy it again."
        raise InputError(f"{path} cannot be opened as Zarr ({type(error).__name__}: {error}). {advice}") from error


def check_metadata(folder: Path) -> None:
    """Check a group's or an array's documents before the library reads them, since it has no limits."""
    for path in filter(Path.exists, (folder / name for name in METADATA)):
        document = parse_json(read_text(path, LARGEST_OURS))
        if path.name == ".zarray" and '"pickle"' in json.dumps(document):
            raise ValueError(f"{folder.name} holds pickles, which could run any code")


def open_node(path: Path) -> Any:
    """Return the group or the array at `path`, through zarr 2 or zarr 3."""
    import zarr

    if zarr.__version__.startswith("2.") and (path / "zarr.json").exists():
        raise InputError(
            f"{path} is in Zarr's format 3, which the installed zarr {zarr.__version__} cannot read. Open it in an "
            "environment with zarr 3, and so with SpikeInterface 0.106 or none."
        )
    return zarr.open(str(path.absolute()), mode="r")


def refuse_absent_chunks(source: SignalNode) -> None:
    """Raise if the source reads a store that lacks chunks. Zarr cannot tell a blank chunk from one that is lost."""
    stored = (chunks.source for each in source.walk() for chunks in each.tables)
    for table in (each.table for each in stored if isinstance(each, FileSource)):
        if isinstance(table, ZarrTable) and table.absent:
            raise InputError(
                f"{table.path} lacks {count(table.absent, 'chunk')} of samples. If it is a copy or a download, or its "
                "writing was cut short, make it again. Zarr may also leave out chunks that hold only zeros: if the "
                'recording has such stretches, read them as zeros with gaps="zero" (--gaps zero).'
            )


def _count(shape: Sequence[int], chunk: Sequence[int]) -> int:
    return math.prod(-(-length // each) for length, each in zip(shape, chunk, strict=True))


def open_table(path: Path) -> tuple[ZarrTable, list[str]]:
    """Return the table of the array at `path`, and what there is to warn of."""
    with reading_metadata(path):
        check_metadata(path)
        array = open_node(path)
        if array.ndim != 2 or array.dtype.kind not in "iuf" or not 0 < array.shape[1] <= MOST_CHANNELS:
            raise ValueError(f"it holds {array.dtype} of shape {array.shape}, and not samples by channels")
        if min(array.chunks) < 1 or max(*array.shape, *array.chunks) >= 1 << 63:
            raise ValueError(f"its shape is {array.shape}, in chunks of {array.chunks}")
        files = _count(array.shape, getattr(array, "shards", None) or array.chunks)
        # The library's own count goes through every chunk that the shape has room for.
        present = (name for _, _, names in os.walk(path, followlinks=True) for name in names)
        absent = max(files - sum(bool(_CHUNK_NAME.fullmatch(name)) for name in present), 0)
    (rows, columns), (dtype, notes) = array.shape, nearest_sample_type(array.dtype, path.parent.name)
    fill = array.fill_value or 0
    if absent:
        notes.append(f"{absent:,} of the {files:,} chunks of {path} are absent, and are read as {fill}.")
    shape = array.chunks[0], array.chunks[1]
    if dtype == array.dtype and (key := _plain_blosc_key(path, array)):
        blank = float(fill) if absent else None
        return BloscTable(path, columns, dtype, 0, rows, shape, key, blank, absent=absent), notes
    return _LibraryTable(path, columns, dtype, 0, rows, shape, array, absent=absent), notes


def _plain_blosc_key(path: Path, array: Any) -> str | None:
    """Return the pattern of the chunks' names if each is rows of samples under Blosc and nothing else."""
    if not (path / "zarr.json").exists():  # The two libraries present format 2 differently.
        described = parse_json(read_text(path / ".zarray", LARGEST_OURS))
        is_blosc = (described.get("compressor") or {}).get("id") == "blosc"
        is_plain = is_blosc and described["order"] == "C" and not described.get("filters")
        return ("{}/{}" if described.get("dimension_separator") == "/" else "{}.{}") if is_plain else None
    codecs = [codec.to_dict() for codec in array.metadata.codecs]
    is_plain = (
        [codec.get("name") for codec in codecs] in (["bytes", "blosc"], ["bytes", "numcodecs.blosc"])
        and codecs[0].get("configuration") == {"endian": "little"}
        and not array.metadata.storage_transformers
    )
    return array.metadata.encode_chunk_key((111, 222)).replace("111", "{}").replace("222", "{}") if is_plain else None


def is_store(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray"))


class SpikeInterfaceZarrFormat(SignalFormat):
    """A recording that SpikeInterface has saved as Zarr."""

    def find(self, path: Path) -> list[StreamSegment]:
        return _segments(path) if is_store(path) else []

    def find_in(self, folder: Path, files: Sequence[Path]) -> list[StreamSegment]:
        stores = (file for file in files if file.suffix == ".zarr" and (file / "traces_seg0").exists())
        return [each for store in stores for each in self.find(store)]


def _segments(path: Path) -> list[StreamSegment]:
    import zarr

    with reading_metadata(path):
        for folder in (path, *path.glob("*/"), *path.glob("properties/*/")):
            check_metadata(folder)
        root = open_node(path)
        if not isinstance(root, zarr.Group) or not {"sampling_frequency", "num_segments"} <= root.attrs.keys():
            raise InputError(
                f"{path} is Zarr, and not a recording as SpikeInterface saves one: it lacks the attribute "
                "sampling_frequency or num_segments. Give the recording's own .zarr folder."
            )
        shape = {"num_segments": whole(1, MOST_SEGMENTS), "sampling_frequency": RATE}
        segments = range(checked(dict(root.attrs), shape)["num_segments"])
    return [
        StreamSegment(path.name, path / f"traces_seg{index}", functools.partial(_open, path, root, index))
        for index in segments
    ]


def _open(path: Path, root: Any, segment: int) -> SignalSource:
    table, notes = open_table(path / f"traces_seg{segment}")
    with reading_metadata(path):
        attributes, start = root.attrs, _small(root["t_starts"])[segment] if "t_starts" in root else np.nan
        metadata = Metadata(
            float(attributes["sampling_frequency"]),
            table.rows,
            table.dtype,
            numbered(table.columns),
            start_time=float(start) if np.isfinite(start) else None,
        )
        if f"times_seg{segment}" in root:
            times = root[f"times_seg{segment}"]
            if times.shape != (table.rows,) or times.chunks[0] * times.dtype.itemsize > LARGEST_CHUNK:
                raise Misfit(f"its {times.path} has the shape {times.shape}, in chunks of {times.chunks}")
            metadata = replace(metadata, **clock_fields(LazyTimes(times), metadata.rate))  # type: ignore[arg-type]
        names = sorted(each.name for each in (path / "properties").glob("[!.]*") if each.name != "contact_vector")
        names = [name for name in names if is_store(path / "properties" / name)]
        properties = {name: _small(root["properties"][name]) for name in names}
        ids = np.array(_small(root["channel_ids"]).tolist())
        if ids.shape != (table.columns,):
            raise ValueError(f"it has {ids.size} channel ids for {table.columns} channels")
        metadata, lost = labelled(metadata, ids, properties, attributes.get("annotations") or {}, _probes(attributes))
    return FileSource(metadata, table, [path], notes + lost)


class LazyTimes:
    """A stored vector of times, with the length and the indexing that `clock_fields` needs."""

    def __init__(self, array: Any) -> None:
        self._array, self.dtype = array, array.dtype

    def __len__(self) -> int:
        return int(self._array.shape[0])

    def __getitem__(self, index: Any) -> Any:
        return self._array[index]


def _small(array: Any) -> Any:
    """Return all of an array that has a value for each channel or segment."""
    size = math.prod(map(max, array.shape, array.chunks)) * array.dtype.itemsize
    if size > LARGEST or array.shape[0] > MOST_SEGMENTS or array.nchunks > MOST_CHANNELS:
        raise Misfit(f"its {array.path} has the shape {array.shape}, in chunks of {array.chunks}")
    return array[:]


def _probes(attributes: Any) -> Any:
    from probeinterface import ProbeGroup

    described = attributes.get("probegroup") or attributes.get("probe")  # The second is its name before 0.105.
    return ProbeGroup.from_dict(described) if described else None
