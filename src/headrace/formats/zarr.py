"""Zarr stores, in format 2 or 3, whose arrays are the columns. `arrays.py` makes the table.

A store is a folder or a zip file. Among a source's files, a folder's first document stands for it, and all its other
files follow that. The zarr library decodes the chunks, which it gets from those files wherever they lie.
"""

import contextlib
import functools
import json
import math
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.datasets.open_budget import OpenBudget
from headrace.errors import HeadraceError, InputError
from headrace.formats.arrays import ArrayBlocks, ArrayChoice, ArrayShape, StoredArray
from headrace.storage.byte_source import ByteSource, ByteSources, SourceRange
from headrace.storage.documents import parse_json
from headrace.storage.objects.paths import pinned
from headrace.storage.objects.retries import StorageError
from headrace.tables.data import RecordData
from headrace.tables.record_format import TableFormat
from headrace.units import count

_DOCUMENTS = ("zarr.json", ".zgroup", ".zarray")
_CHUNK_KEY = re.compile(r"(?:c[./])?([0-9]+)(?:[./][0-9]+)*")
_MOST_NOTES = 8
_FILE_BYTES = 900  # The objects that stand for one file.
_LARGEST_DOCUMENT_BYTES = 16 << 20
_LIBRARY_BYTES = 4 << 20
_ONLY_ARRAY = "data"  # The column of a store that is one array.
_CHUNKS_AT_ONCE = 10  # The library's own default.


class Zarr(TableFormat):
    name, title, suffixes = "zarr", "Zarr", (".zarr.zip",)
    is_archive = True

    def has_name(self, name: str) -> bool:
        return name in _DOCUMENTS or name.lower().endswith(self.suffixes)

    def with_companions(self, paths: Sequence[Path]) -> Sequence[Path]:
        """Return each folder's first document with all its other files, so that a change to any chunk is noticed."""
        files, folders = list[Path](), {path.parent for path in paths if path.name in _DOCUMENTS}
        for path in paths:
            if path.name not in _DOCUMENTS:
                files.append(path)
            elif folders.isdisjoint(path.parent.parents):
                files += [path, *sorted(each for each in _files_in(path.parent) if each != path)]
        return files

    def open_table(
        self, sources: ByteSources, columns: Sequence[str] | None, threads: int, budget: OpenBudget
    ) -> RecordData:
        budget.hold(_FILE_BYTES * len(sources), f"Listing the {len(sources):,} files of {sources[0].path.parent}")
        choice = ArrayChoice(columns)
        tables = [_table(store, choice) for store in _stores(sources)]
        return ArrayBlocks(tables, sources, budget).as_data(choice.notes)


def zarr_stores(folder: Path) -> list[Path]:
    """Return the first document of the store that a folder is, or those of the stores in it if it holds only such."""
    try:
        if document := _document_of(folder):
            return [document]
        inside, documents = list(folder.iterdir()), []
    except OSError:  # The search for other formats words it.
        return []
    for path in inside:
        if not path.name.lower().startswith((".", "_", "readme", "license")):
            if path.suffix != ".zarr" or not (document := _document_of(path)):
                return []
            documents.append(document)
    return sorted(documents)


def _document_of(folder: Path) -> Path | None:
    return next((folder / name for name in _DOCUMENTS if (folder / name).is_file()), None)


def _files_in(folder: Path) -> Iterator[Path]:
    for path in pinned(folder).iterdir():
        yield from _files_in(path) if path.is_dir() else [path]


class _StoreFiles(MutableMapping[str, bytes]):
    """The files of one store, by key. It is a store as zarr 2 takes one, and cannot in fact be changed."""

    def __init__(self, origin: object, files: Mapping[str, Any]) -> None:
        self.origin, self._files, self.blosc_keys = origin, files, set[str]()

    def read(self, key: str, part: slice) -> bytes:
        content = self._fetch(key, part)
        # Blosc trusts the size in its header, and would read past the end of a chunk that is cut.
        if key in self.blosc_keys and (len(content) < 16 or int.from_bytes(content[12:16], "little") != len(content)):
            raise InputError(f"{self.origin} is cut short or damaged, in the chunk {key}. Copy it again.")
        return content

    def spans(self, keys: Sequence[str]) -> list[SourceRange]:
        return [(self._files[key], 0, self._files[key].size) for key in keys]

    def _fetch(self, key: str, part: slice) -> bytes:
        source: ByteSource = self._files[key]
        start, stop, _ = part.indices(source.size)
        return source.read(start, stop - start)

    def __getitem__(self, key: str) -> bytes:
        return self.read(key, slice(None))

    def __contains__(self, key: object) -> bool:
        return key in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __setitem__(self, key: str, value: bytes) -> None:
        raise PermissionError(f"{self.origin} is open for reading.")

    def __delitem__(self, key: str) -> None:
        raise PermissionError(f"{self.origin} is open for reading.")


class _ZippedStoreFiles(_StoreFiles):
    def __init__(self, source: ByteSource) -> None:
        self._source = source  # It owns the copy of an object.
        with _naming_faults(source, "its list of files"):
            self._zip = zipfile.ZipFile(source.local_copy())
        names = [name for name in self._zip.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        documents = (name for name in names if name.rpartition("/")[2] in _DOCUMENTS)
        first = min(documents, key=lambda name: name.count("/"), default="")
        root = first[: first.rfind("/") + 1]  # The folder itself may have been zipped.
        super().__init__(source, {name.removeprefix(root): name for name in names if name.startswith(root)})

    def spans(self, keys: Sequence[str]) -> list[SourceRange]:
        return []

    def _fetch(self, key: str, part: slice) -> bytes:
        start, stop, _ = part.indices(self._zip.getinfo(self._files[key]).file_size)
        with self._zip.open(self._files[key]) as member:
            member.seek(start)
            return member.read(stop - start)


def _stores(sources: ByteSources) -> list[_StoreFiles]:
    stores, root, files = list[_StoreFiles](), tuple[str, ...](), dict[str, ByteSource]()
    for source in sources:
        parts = source.path.parts
        if not (root and parts[: len(root)] == root and "/".join(parts[len(root) :]) not in files):
            if source.name not in _DOCUMENTS:
                stores.append(_ZippedStoreFiles(source))
                continue
            root, files = parts[:-1], {}
            stores.append(_StoreFiles(source.path.parent, files))
        files["/".join(parts[len(root) :])] = source
    return stores


@contextlib.contextmanager
def _naming_faults(origin: object, place: str) -> Iterator[None]:
    try:
        yield
    except (HeadraceError, StorageError, MemoryError):
        raise
    except Exception as error:  # The library has many errors, and its codecs have more.
        raise InputError(
            f"{origin} cannot be read as Zarr, in {place} ({type(error).__name__}: {error}). If it is cut short or "
            "damaged, copy it again. If it needs a codec of another package, install that."
        ) from error


def _table(files: _StoreFiles, choice: ArrayChoice) -> Sequence[StoredArray]:
    documents, listed = {}, {}
    for key in [key for key in files if key.rpartition("/")[2] in (".zarray", "zarr.json")]:
        with _naming_faults(files.origin, key):
            document = parse_json(files.read(key, slice(_LARGEST_DOCUMENT_BYTES)).decode())
            if key.endswith(".zarray") or document["node_type"] == "array":
                documents[name := key.rpartition("/")[0] or _ONLY_ARRAY] = key, document
                listed[name] = ArrayShape(tuple(map(int, document["shape"])), np.dtype("u1"))
    arrays = {name: _opened(files, *documents[name]) for name in choice.stated or listed if name in listed}
    listed |= {name: ArrayShape(array.shape, np.dtype(array.dtype)) for name, array in arrays.items()}
    table = [_ZarrArray(files, name, arrays[name], *documents[name]) for name in choice.among(listed, files.origin)]
    for array in table:
        if array.absent > 0 and len(choice.notes) < _MOST_NOTES:
            choice.notes.append(
                f"In {files.origin}, {array.name!r} has no file for {count(array.absent, 'chunk')}, which Zarr reads "
                "as the fill value. If the store is a copy, check that it is whole."
            )
    return table


def _codecs(document: Mapping[str, Any]) -> str:
    return json.dumps([document.get(each) for each in ("filters", "compressor", "codecs")])


def _opened(files: _StoreFiles, key: str, document: Mapping[str, Any]) -> Any:
    """Return the library's array for a document."""
    import zarr

    is_old = zarr.__version__.startswith("2.")
    if is_old and key.endswith("zarr.json"):
        raise InputError(f"{files.origin} is in Zarr's format 3. Install zarr 3, in place of {zarr.__version__}.")
    if "pickle" in _codecs(document):
        raise InputError(f"{files.origin} has pickles in {key}, which could run any code. Leave it out with columns=.")
    with _naming_faults(files.origin, key), warnings.catch_warnings():
        # It warns that other implementations may not read this store, which is no matter for a reader.
        warnings.filterwarnings("ignore", message=".*(Zarr|zarr).*(specification|component)")
        store: Any = files if is_old else _store_class()(files)
        return zarr.open_array(store=store, path=key.rpartition("/")[0], mode="r")


@functools.cache
def _store_class() -> Any:
    """Return the class that shows a store's files to zarr 3, which is slow to import."""
    from zarr.storage import MemoryStore

    class ByteSourceStore(MemoryStore):
        def __init__(self, files: _StoreFiles) -> None:
            super().__init__(read_only=True)
            self.files = files

        async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
            if key not in self.files:
                return None
            if hasattr(byte_range, "suffix"):
                part = slice(-byte_range.suffix, None)
            else:
                part = slice(
                    getattr(byte_range, "start", getattr(byte_range, "offset", 0)), getattr(byte_range, "end", None)
                )
            import asyncio

            return prototype.buffer.from_bytes(await asyncio.to_thread(self.files.read, key, part))

    return ByteSourceStore


class _ZarrArray(StoredArray):
    def __init__(self, files: _StoreFiles, name: str, array: Any, key: str, document: Mapping[str, Any]) -> None:
        codecs, shards, prefix = _codecs(document), getattr(array, "shards", None), key[: key.rfind("/") + 1]
        varying = pa.string() if "vlen-utf8" in codecs else pa.binary() if "vlen-bytes" in codecs else None
        super().__init__(files.origin, name, ArrayShape(array.shape, np.dtype(array.dtype)), varying)
        self._files, self._array, self.chunk_rows = files, array, array.chunks[0]
        self._bands: dict[int, list[str]] = {}  # The keys of the chunks or shards that have each first index.
        for own in files:
            if own.startswith(prefix) and (found := _CHUNK_KEY.fullmatch(own, len(prefix))):
                self._bands.setdefault(int(found[1]), []).append(own)
        grid = (-(-length // each) for length, each in zip(self.shape, shards or array.chunks, strict=True))
        self.absent = math.prod(grid) - sum(map(len, self._bands.values()))
        last = document["codecs"][-1] if "codecs" in document else document.get("compressor") or {}
        if isinstance(last, dict) and last.get("name", last.get("id")) in ("blosc", "numcodecs.blosc"):
            files.blosc_keys.update(*self._bands.values())
        self._bands = {} if shards else self._bands  # Only parts of a shard are read at a time.
        size = math.prod(array.chunks) * self.dtype.itemsize
        across = math.prod(-(-length // each) for length, each in zip(self.shape[1:], array.chunks[1:], strict=True))
        # Each chunk that is under way is held as it was stored, and after each codec. A shard's are gathered first.
        copies = 3 * min(across + 1, _CHUNKS_AT_ONCE) + (2 * across if shards else 0)
        self.chunk_bytes = copies * size + _LIBRARY_BYTES
        if varying is not None and self.shape[0]:
            starts = {0, (self.shape[0] - 1) // 2, self.shape[0] - 1}
            firsts = sorted({start - start % self.chunk_rows for start in starts})
            self.weigh(value for first in firsts for value in self.read(first, first + self.chunk_rows).flat)

    def spans(self, start: int, stop: int) -> list[SourceRange]:
        bands = range(-(-start // self.chunk_rows), -(-stop // self.chunk_rows))
        return self._files.spans([key for band in bands for key in self._bands.get(band, ())])

    def read(self, start: int, stop: int) -> NDArray[Any]:
        with _naming_faults(self.origin, f"rows {start:,} to {stop:,} of {self.name!r}"):
            return np.asarray(self._array[start:stop])
