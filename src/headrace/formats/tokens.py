"""Files of tokens, which are read where they lie. A row is a document, in the column `input_ids`.

    Megatron    x.bin holds the tokens, and x.idx their type and where each document starts
    datatrove   x.ds holds the tokens, and x.ds.index where each document ends. With no index, x.ds is flat, and
                x.ds.metadata has the size of a token
    flat        x.bin or x.npy holds tokens alone, with llm.c's header, NumPy's, or none

A flat file has its separators among its tokens, and no index. Its rows are runs of 4,096 tokens.
"""

import copy
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.datasets.open_budget import OpenBudget
from headrace.errors import InputError
from headrace.storage.byte_source import ByteSource, ByteSources
from headrace.storage.npy_header import HEADER_BYTES, read_header
from headrace.tables.data import RecordData
from headrace.tables.flat_types import is_list, number_type
from headrace.tables.mapping import mapping_of
from headrace.tables.read_options import TOKEN_COLUMN
from headrace.tables.record_format import TableFormat
from headrace.tables.rows import ArrowRows
from headrace.tables.schemas import chosen

_MEGATRON = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # The magic, the version, the type, sequences, and document boundaries.
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLMC_TYPES = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}
_LLMC_HEADER_BYTES = 1024
_NUMPY = b"\x93NUMPY"
_METADATA = ".ds.metadata"
_FLAT_ROW_TOKENS = 4096

Documents = tuple[NDArray[Any], NDArray[np.int64]]  # The tokens, and the offsets at which rows start and end.


class Tokens(TableFormat):
    name, title, suffixes = "tokens", "tokens", (".bin", ".idx", ".ds")
    takes = ("schema",)
    column = ""
    """What `pack` has called the one column."""

    def with_companions(self, paths: Sequence[Path]) -> Sequence[Path]:
        """Return each file of tokens, followed by its index or else its metadata, if it has either."""
        data = dict.fromkeys(path.with_suffix(".bin") if path.suffix == ".idx" else path for path in paths)
        if gone := [path for path in data if not path.exists()]:
            raise InputError(f"{gone[0]} is missing, and its .idx file holds no tokens. Restore it.")
        return [each for path in data for each in (path, _companion_of(path)) if each]

    def as_tokens(self, paths: Sequence[Path], column: object) -> tuple[TableFormat, bool]:
        named = copy.copy(self)
        named.column = str(column)
        return named, not any(map(_is_index, paths))

    def open_table(
        self, sources: ByteSources, columns: Sequence[str] | None, threads: int, budget: OpenBudget
    ) -> RecordData:
        if not (mapping := mapping_of(sources)).complete:
            sources.note_copy("tokens are read in place", "all of it")
            mapping.fill(sources.whole())
        contents = {}
        for source in sources:
            with mapping.opening(source) as buffer:
                contents[source.path] = np.frombuffer(buffer, np.uint8)
        name, kind = next(iter(self.options.types.items()), (TOKEN_COLUMN, None))
        name = self.column or name
        chosen([name], columns, sources)
        stated = kind and number_type(kind.value_type if is_list(kind) else kind)
        files = [each for each in sources if not _is_index(each.path) and not each.path.name.endswith(_METADATA)]
        documents = list[Documents]()
        for source in files:
            content, index = contents[source.path], contents.get(_index_of(source.path))
            if index is None:
                tokens, offsets = _flat(source, content, _type_in(contents.get(_metadata_of(source.path))) or stated)
            else:
                tokens, offsets = (_datatrove if source.path.suffix == ".ds" else _megatron)(source, content, index)
            budget.hold(offsets.nbytes, f"Indexing the documents of {source}")
            documents.append((tokens, offsets))
        first = next((at for at, (tokens, _) in enumerate(documents) if len(tokens)), 0)  # An empty file has no type.
        dtype, batches = documents[first][0].dtype, []
        for source, (tokens, offsets) in zip(files, documents, strict=True):
            if len(tokens) and tokens.dtype != dtype:
                raise InputError(f"{source} holds {tokens.dtype} tokens, unlike {files[first]}. Read them with mix.")
            batches.append(pa.record_batch({name: _lists(tokens.view(dtype), offsets)}))
        rows = ArrowRows(batches[0].schema, batches, lambda chunk: str(files[chunk]))
        return RecordData.of_rows(rows, mapping, sources)


def _index_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.index") if path.suffix == ".ds" else path.with_suffix(".idx")


def _metadata_of(path: Path) -> Path:
    return path.with_suffix(_METADATA)


def _companion_of(path: Path) -> Path | None:
    candidates = [_index_of(path), *[_metadata_of(path)] * (path.suffix == ".ds")]
    return next((each for each in candidates if each.exists()), None)


def _type_in(metadata: NDArray[np.uint8] | None) -> np.dtype[Any] | None:
    """Return the type that datatrove's metadata gives. Its first line is the tokenizer's name, `|`, and the size."""
    size = b"" if metadata is None else metadata.tobytes().partition(b"\n")[0].rpartition(b"|")[2].strip()
    return np.dtype(f"<u{size.decode()}") if size in (b"2", b"4") else None


def _is_index(path: Path) -> bool:
    return path.suffix in (".idx", ".index")


def _lists(tokens: NDArray[Any], offsets: NDArray[np.int64]) -> pa.Array:
    values = pa.Array.from_buffers(pa.from_numpy_dtype(tokens.dtype), len(tokens), [None, pa.py_buffer(tokens)])
    buffers = [None, pa.py_buffer(offsets)]
    return pa.Array.from_buffers(pa.large_list(values.type), len(offsets) - 1, buffers, children=[values])


def _megatron(source: ByteSource, content: NDArray[np.uint8], index: NDArray[np.uint8]) -> Documents:
    def damaged(why: str) -> InputError:
        return InputError(f"{_index_of(source.path)} does not describe {source.name}: {why}. Copy both again.")

    head = index[: _MEGATRON_HEADER.size].tobytes().ljust(_MEGATRON_HEADER.size, b"\0")
    magic, version, code, sequences, boundaries = _MEGATRON_HEADER.unpack(head)
    if (magic, version) != (_MEGATRON, 1) or code not in _MEGATRON_TYPES:
        raise damaged("it is not version 1 of Megatron's mmap index, for whole numbers")
    if len(index) < (at := _MEGATRON_HEADER.size) + 12 * sequences + 8 * boundaries:
        raise damaged("it is cut short")
    dtype = np.dtype(_MEGATRON_TYPES[code])
    lengths = np.frombuffer(index, "<i4", sequences, at)
    pointers = np.frombuffer(index, "<i8", sequences, at + 4 * sequences)
    firsts = np.frombuffer(index, "<i8", boundaries, at + 12 * sequences)
    offsets = np.zeros(sequences + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    if lengths.min(initial=0) < 0 or (offsets[:-1] * dtype.itemsize != pointers).any():
        raise damaged("its sequences do not follow each other")
    if offsets[-1] * dtype.itemsize != len(content):
        raise damaged(f"it counts {offsets[-1]:,} {dtype.name} tokens, and there are {len(content):,} bytes")
    if boundaries > 1:  # A document may be several sequences, one for each sentence.
        if firsts[0] or firsts[-1] > sequences or (np.diff(firsts) < 0).any():
            raise damaged("its documents are out of order")
        offsets = offsets[firsts if firsts[-1] == sequences else np.append(firsts, sequences)]
    return content.view(dtype), offsets


def _datatrove(source: ByteSource, content: NDArray[np.uint8], index: NDArray[np.uint8]) -> Documents:
    offsets = np.append(0, np.frombuffer(index, "<i8", len(index) // 8))
    width = next((width for width in (2, 4) if width * offsets[-1] == len(content)), None)
    if not width or len(index) % 8 or (np.diff(offsets) < 0).any():
        raise InputError(f"{_index_of(source.path)} does not describe {source.name}. Copy both again.")
    return content.view(f"<u{width}"), offsets


def _flat(source: ByteSource, content: NDArray[np.uint8], stated: np.dtype[Any] | None) -> Documents:
    head = content[:HEADER_BYTES].tobytes()
    if head.startswith(_NUMPY):
        header = read_header(head, len(content), source)
        if header.dtype.kind not in "iu" or not header.dtype.isnative or header.fortran or len(header.shape) > 2:
            raise InputError(f"{source} holds {header.dtype} of shape {header.shape}, not tokens in a row.")
        tokens = header.array(content).reshape(-1)
    elif code := _LLMC_TYPES.get(head[:8]):
        (length,), dtype = struct.unpack("<i", head[8:12].ljust(4, b"\0")), np.dtype(code)
        if _LLMC_HEADER_BYTES + length * dtype.itemsize != len(content):
            raise InputError(f"{source} is cut short or damaged: its header counts {length:,} tokens. Copy it again.")
        tokens = content[_LLMC_HEADER_BYTES:].view(dtype)
    elif stated is None or stated.kind not in "iu":
        raise InputError(
            f"{source} has no header and no index, so nothing tells the type of its tokens. State it, as with "
            'schema="uint16" (--schema uint16). For a recording, use hr.recording.'
        )
    elif len(content) % stated.itemsize:
        raise InputError(f"{source} holds {len(content):,} bytes, which is not a whole number of {stated} tokens.")
    else:
        tokens = content.view(stated)
    return tokens, np.append(np.arange(0, len(tokens), _FLAT_ROW_TOKENS), len(tokens))
