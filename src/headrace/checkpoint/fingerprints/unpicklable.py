"""Describes the values that pickle refuses, by what they show of themselves.

A value that is not understood here is never assumed to be harmless: it is reported as unidentified.
"""

import contextlib
import contextvars
import hashlib
import io
import os
import queue
import re
import struct
import sys
import threading
import types
import weakref
import zlib
from collections.abc import Mapping, MappingView, Sequence
from typing import Any, NamedTuple

# Objects from these packages coordinate a job or tell of it, and hold nothing that results are made from.
_BYSTANDERS = re.compile(
    r"(_thread|threading|_multiprocessing|multiprocessing\.(synchronize|pool)|concurrent\.futures\.(thread|process)|asyncio\.locks"
    r"|filelock|logging|loguru|structlog|tqdm|rich\.(console|progress)|progressbar|alive_progress|ipykernel\.iostream)"
    r"(\.|$)"
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class Description(NamedTuple):
    """What stands for a value that cannot be pickled."""

    state: Any  # Any values, which are described in their turn.
    files: Sequence[str] = ()  # What it reads from. Their content counts, and their paths do not.


def is_bystander(value: Any) -> bool:
    """Return whether a value is a lock, a pool, a logger, a progress bar or a stream that is only written to."""
    if isinstance(value, threading.local):
        return not vars(value)
    if type(value) in (queue.Queue, queue.SimpleQueue):
        return bool(value.empty())
    if value is sys.stdout or value is sys.stderr or value is os.environ:  # Variables count as they are read.
        return True
    if isinstance(value, io.IOBase):
        with contextlib.suppress(ValueError):
            return value.writable() and not value.readable()
    return bool(_BYSTANDERS.match(str(type(value).__module__)))


def describe(value: Any) -> Description | None:
    """Return what stands for a value that cannot be pickled, or None if nothing is known to."""
    for way in (_as_open_file, _as_database, _as_view, _as_python_object, _as_buffer):
        with contextlib.suppress(Exception):  # These call into any library, on objects that may be closed.
            if description := way(value):
                return description
    return None


def describe_archive(value: Any) -> Description | None:
    """Describe a compiled model, such as TorchScript's, by the archive that it saves itself as."""
    import zipfile

    try:
        with zipfile.ZipFile(io.BytesIO(value.save_to_buffer())) as archive:
            members = []
            for member in archive.infolist():
                if "/data/" in member.filename or "/constants/" in member.filename:
                    members.append(f"{member.filename.partition('/')[2]} {member.CRC}")
                elif member.filename.endswith((".py", ".pkl")):  # The rest says where and when it was compiled.
                    lines = re.sub(rb"\.___torch_mangle_\d+", b"", archive.read(member)).split(b"\n")
                    lines.sort(key=lambda line: line if b" : Final[" in line else b"")  # They come in a set's order.
                    members.append(str(zlib.crc32(b"\n".join(lines))))
    except Exception:
        return None
    return Description(sorted(set(members)))


def _as_open_file(value: Any) -> Description | None:
    """Describe a file that is open for reading, or a named part of one, such as an HDF5 dataset."""
    holder = getattr(value, "file", value)
    path = getattr(holder, "filename", None) or holder.name
    read_only = not holder.writable() if isinstance(holder, io.IOBase) else holder.mode in ("r", "rb")
    if not read_only or not os.path.isfile(path := os.fsdecode(path)):
        return None
    if isinstance(holder, io.IOBase):
        if not os.path.samestat(os.fstat(holder.fileno()), os.stat(path)):  # It was replaced after it was opened.
            return None
        return Description([holder.tell(), getattr(holder, "encoding", None)], [path])
    if getattr(value, "is_virtual", False) or getattr(value, "external", None):  # Its data lies in other files.
        return None
    return Description(value.name if value.name != path else None, [path])


def _as_database(value: Any) -> Description | None:
    """Describe an SQLite connection or cursor by its databases."""
    connection = getattr(value, "connection", value)
    if not isinstance(connection, sys.modules["sqlite3"].Connection):
        return None
    if connection is not value and value.description:  # It may be part of the way through the rows of some query.
        return None
    state, files = [connection.row_factory, connection.text_factory], []
    cursor = connection.cursor()
    cursor.row_factory = None
    for _, name, path in cursor.execute("PRAGMA database_list").fetchall():
        if path and not connection.in_transaction:
            files += [each for each in (path, f"{path}-wal") if os.path.exists(each) and os.path.getsize(each)]
        elif cursor.execute(f'PRAGMA "{name}".page_count').fetchone()[0]:
            state += [name, connection.serialize(name=name)]
    return Description(state, files)


def _as_view(value: Any) -> Description | None:
    """Describe one of Python's own views of other values by those values."""
    if isinstance(value, types.MappingProxyType) or (
        isinstance(value, Mapping) and type(value).__module__ == "weakref"
    ):
        return Description(dict(value))
    if isinstance(value, MappingView):
        return Description(list(value))  # type: ignore[call-overload]
    if isinstance(value, weakref.ref):
        return Description(value())
    if isinstance(value, threading.local):
        return Description(vars(value))
    if isinstance(value, contextvars.ContextVar):
        return Description([value.name, value.get()])
    if isinstance(value, struct.Struct):
        return Description(value.format)
    if type(value).__module__ in ("_hashlib", "_blake2"):
        return Description([value.name, value.digest()])
    return None


def _as_python_object(value: Any) -> Description | None:
    """Describe an object by its attributes, if all of its classes are written in Python and it can have no more."""
    for kind in type(value).__mro__[:-1]:
        is_native = kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE
        if is_native or isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType):
            return None
    if hasattr(type(value), "__slots__"):
        return Description(object.__getstate__(value))
    return Description(object.__getattribute__(value, "__dict__"))


def _as_buffer(value: Any) -> Description:
    with memoryview(value) as view:
        content = hashlib.sha256(view if view.c_contiguous else view.tobytes())
        return Description([view.format, view.shape, content.hexdigest()])
