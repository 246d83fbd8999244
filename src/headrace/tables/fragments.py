"""A fragment is the file that holds one task's rows until the output is joined.

    piece | piece | ... | index | the index's length, in 8 bytes

A piece is an LZ4 Arrow stream of a few megabytes, with types of its own. The index is JSON.
"""

import base64
import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa
from isal.isal_zlib import crc32

from headrace.datasets.nodes import State
from headrace.errors import OutputError
from headrace.storage.byte_source import ByteSource
from headrace.storage.documents import COUNT, Format
from headrace.storage.local import File
from headrace.storage.scratch import scratch_folder
from headrace.storage.urls import is_object
from headrace.tables.rows_to_arrow import joined, widened
from headrace.tables.skipped_rows import SKIP_SHAPE, Skip

_SHAPE = {"schema": str, "pieces": [[COUNT]], "before": object, "after": object, "skipped?": [SKIP_SHAPE]}
FORMAT = Format("headrace-fragment", 1, _SHAPE)
_LENGTH, _TAIL = 8, 1 << 14


class FragmentPiece(NamedTuple):
    """One run of rows in a fragment's file."""

    offset: int
    length: int
    rows: int
    size: int  # In memory.
    checksum: int


class FragmentIndex(NamedTuple):
    """What the end of a fragment's file says of its content."""

    schema: pa.Schema  # Wide enough for all the pieces. It is empty where nothing tells the columns.
    pieces: list[FragmentPiece]
    before: State  # The stream's, where each fragment goes on from the one before.
    after: State
    skipped: Sequence[Skip] = ()


class Fragment:
    """The rows of one task, as they are made. It holds only those added since it was last stored."""

    def __init__(self, schema: pa.Schema, before: State) -> None:
        self.index, self.ended = FragmentIndex(schema, [], before, None), False
        self.nbytes = 0
        self._tables: list[pa.Table] = []
        self._attempt = os.urandom(6).hex()
        self._waiting: IO[bytes] | None = None

    def add(self, table: pa.Table, size: int = 0) -> int:
        """Add rows, and return their size in memory, which is measured unless it is given."""
        self._tables.append(table)
        self.index = self.index._replace(schema=widened(self.index.schema, table.schema))
        self.nbytes += (size := size or sum(map(pa.ipc.get_record_batch_size, table.to_batches())))
        return size

    def end(self, after: State, skipped: Sequence[Skip]) -> None:
        self.index, self.ended = self.index._replace(after=after, skipped=skipped), True

    def store(self, path: Path, *, durable: bool) -> int:
        """Store the rows that it holds, and return how many. The file gets its name once the fragment has ended."""
        pieces, rows, parts = self.index.pieces, 0, []
        offset = pieces[-1].offset + pieces[-1].length if pieces else 0
        if self._tables:
            table = joined(self._tables) if len(self._tables) > 1 else self._tables[0]
            parts.append(_encoded(table))
            pieces.append(FragmentPiece(offset, parts[0].size, rows := table.num_rows, self.nbytes, crc32(parts[0])))
            self._tables, self.nbytes = [], 0
        if self.ended:
            skipped = [skip._asdict() for skip in self.index.skipped]
            index = FORMAT.encode(self.index._asdict() | {"schema": schema_text(self.index.schema), "skipped": skipped})
            parts.append(index + len(index).to_bytes(_LENGTH, "little"))
        if is_object(path):
            self._upload(path, parts)
            return rows
        with File(temporary := path.with_name(f".{path.name}.{self._attempt}"), write=True, read=False) as file:
            for part in parts:
                file.write_at(part, offset)
                offset += len(part)
            if durable and self.ended:
                file.sync()
        if self.ended:
            os.replace(temporary, path)
        return rows

    def _upload(self, path: Path, parts: list[Any]) -> None:
        """An object cannot grow, so the pieces of a large fragment wait in a local file until it has ended."""
        if self.ended and not self._waiting:
            path.write_bytes(b"".join(parts))
            return
        if not self._waiting:
            self._waiting = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
            weakref.finalize(self, self._waiting.close)
        self._waiting.writelines(parts)
        if self.ended:
            with self._waiting, path.open("wb") as target:
                self._waiting.seek(0)
                shutil.copyfileobj(self._waiting, target)


def read_index(path: Path) -> FragmentIndex:
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _TAIL))
        tail = file.read()
        if len(tail) < (length := int.from_bytes(tail[-_LENGTH:], "little") + _LENGTH) <= size:
            file.seek(size - length)
            tail = file.read()
    if not (fields := FORMAT.recall(path, tail[-length:-_LENGTH])):
        raise damaged(path, "its index cannot be read")
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(fields["schema"])))
    pieces, skipped = (
        [FragmentPiece(*piece) for piece in fields["pieces"]],
        list(map(Skip.from_json, fields.get("skipped", ()))),
    )
    return FragmentIndex(schema, pieces, fields["before"], fields["after"], skipped)


def schema_text(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


def read_piece(source: ByteSource, piece: FragmentPiece) -> pa.Table:
    content = pa.allocate_buffer(piece.length)
    length = source.read_into(content, piece.offset)
    if crc32(content[:length]) != piece.checksum:
        raise damaged(source.path, f"its rows at byte {piece.offset:,} fail their checksum")
    return pa.ipc.open_stream(content, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


def damaged(path: Path, why: str) -> OutputError:
    return OutputError(f"{path} cannot be used: {why}. Run the job again, with overwrite=True (--overwrite).")


def _encoded(table: pa.Table) -> pa.Buffer:
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue()
