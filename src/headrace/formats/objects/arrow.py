"""Arrow, which is read in place, and so from a local copy.

Of a plain file, only the batches and columns that are read are ever fetched. A stream has no index, and a compressed
file must be decoded to be measured, so those are fetched whole.
"""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import pyarrow as pa

from headrace.datasets.open_budget import OpenBudget
from headrace.datasets.permutation import Indices
from headrace.errors import InputError
from headrace.formats.flatbuffers import FlatBuffersTable
from headrace.formats.ipc import IpcBlocks, open_ipc
from headrace.formats.mapped import Maps
from headrace.storage.objects.mirror import Mirror
from headrace.storage.objects.paths import ObjectPath
from headrace.storage.objects.remote import Remote
from headrace.storage.objects.retries import StorageError
from headrace.storage.objects.spans import ByteRange
from headrace.tables.rows import ArrowRows, Selection

_MAGIC = b"ARROW1"
_END = 4 + len(_MAGIC)  # The footer's length, and the magic again.
_DICTIONARIES, _BATCHES = 2, 3  # The footer's fields.
_AHEAD = 8 << 20


def open_arrow(remote: Remote, columns: Sequence[str] | None, budget: OpenBudget) -> ArrowRows | IpcBlocks:
    remote.ranges.mirror = mirror = Mirror(remote.paths)
    maps, held = _MirrorMaps(mirror), budget.held
    try:
        mirror.fill(_metadata(remote.paths, mirror))
        if isinstance(rows := open_ipc(remote.paths, columns, maps, budget), ArrowRows):
            fetching = _FetchingRows(rows, remote.paths, mirror)
            remote.notes.append(remote.copy_note("Arrow is read in place"))
            return fetching
    except StorageError:
        raise
    except (InputError, ValueError, struct.error):
        pass  # With all its bytes, it either opens or gives the true cause.
    mirror.fill(remote.whole(remote.paths))
    remote.notes.append(remote.copy_note("an Arrow stream or compressed file cannot be read by ranges", "all of it"))
    budget.held = held
    return open_ipc(remote.paths, columns, maps, budget)


class _MirrorMaps(Maps):
    def __init__(self, mirror: Mirror) -> None:
        super().__init__()
        self._mirror = mirror

    @contextlib.contextmanager
    def opening(self, path: Path) -> Iterator[pa.Buffer]:
        yield pa.py_buffer(self._mirror.view(cast(ObjectPath, path)))


class _FetchingRows(ArrowRows):
    """Its batches lie in the mirror, and are zeros until a row of theirs is selected."""

    def __init__(self, rows: ArrowRows, paths: Sequence[ObjectPath], mirror: Mirror) -> None:
        super().__init__(rows.schema, rows.batches, rows.origin)
        self._mirror = mirror
        self._files = sorted((pa.py_buffer(mirror.view(path)).address, path) for path in set(paths))
        self._addresses = np.array([address for address, _ in self._files], np.uint64)
        self._sizes_of = [
            sum(span.stop - span.start for span in self._spans(chunk)) for chunk in range(len(self.batches))
        ]
        self._missing = np.ones(len(self.batches), bool)

    def select(self, rows: Indices) -> Selection:
        chunks = np.unique(np.searchsorted(self.starts[1:-1], rows, side="right"))
        if len(rows) and (wanted := chunks[self._missing[chunks]].tolist()):
            if chunks[-1] - chunks[0] < len(chunks):  # They are read in order, so the next ones come too.
                room = _AHEAD
                while wanted[-1] + 1 < len(self.batches) and (room := room - self._sizes_of[wanted[-1] + 1]) > 0:
                    wanted.append(wanted[-1] + 1)
            self._mirror.fill(span for chunk in wanted for span in self._spans(chunk))
            self._missing[wanted] = False
        return super().select(rows)

    def _spans(self, chunk: int) -> Iterator[ByteRange]:
        for buffer in (each for column in self.batches[chunk].columns for each in column.buffers() if each):
            address, path = self._files[self._addresses.searchsorted(np.uint64(buffer.address), side="right") - 1]
            if not 0 <= (start := buffer.address - address) <= path.stat().st_size - buffer.size:
                raise ValueError("a buffer was decoded, and does not lie in the file")
            yield ByteRange(path, start, start + buffer.size)


def _metadata(paths: Sequence[ObjectPath], mirror: Mirror) -> list[ByteRange]:
    """Fetches the footers. They list the dictionaries, and the header of each batch."""
    views, spans = {path: mirror.view(path) for path in paths}, list[ByteRange]()
    mirror.fill(ByteRange(path, at, at + _END) for path, view in views.items() for at in (0, max(0, len(view) - _END)))
    if any(bytes(view[: len(_MAGIC)]) != _MAGIC for view in views.values()):
        raise ValueError("a stream has no footer")
    footers = {path: len(view) - _END - struct.unpack_from("<I", view, -_END)[0] for path, view in views.items()}
    mirror.fill(ByteRange(path, max(0, start), len(views[path])) for path, start in footers.items())
    for path, start in footers.items():
        footer = bytes(views[path][start:])
        spans += [ByteRange(path, at, at + header + body) for at, header, body in _blocks(footer, _DICTIONARIES)]
        spans += [ByteRange(path, at, at + header) for at, header, _ in _blocks(footer, _BATCHES)]
    if not all(0 <= start <= stop <= len(views[path]) for path, start, stop in spans):
        raise ValueError("a footer is damaged")
    return spans


def _blocks(footer: bytes, field: int) -> list[tuple[int, ...]]:
    """Return, for each message that the footer lists there, its offset and the sizes of its two parts."""
    return FlatBuffersTable.root(footer).structs(field, "<qi4xq")
