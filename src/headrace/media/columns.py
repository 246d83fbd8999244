"""Finds the image or the sound in a row, names it for messages, and puts what was decoded in its place."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.datasets.batching import field_of
from headrace.errors import UsageError
from headrace.storage.urls import is_url

TASK_SECONDS = 0.05  # A decoding job's memory is measured, which would cost as much as a job of a few rows.


class DecodeFailure(ValueError):
    """A file that cannot be decoded. It is no `HeadraceError`, so it fails its own row and can be skipped."""

    @classmethod
    def of(cls, row: Any, column: Any, error: Exception) -> "DecodeFailure":
        reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        return cls(f"{_name_of(row, column)} cannot be decoded: {reason}.")


def media_of(row: Any, column: Any, asker: str) -> Any:
    """Return the file's bytes or its `Path`, or else the value as it is. A row may also be the file itself."""
    value = _value_of(row, column, asker)
    if isinstance(value, Mapping) and ("bytes" in value or "path" in value) and "array" not in value:
        value = value.get("path") if value.get("bytes") is None else value["bytes"]
    if isinstance(value, str) and is_url(value):
        raise UsageError(f"{asker} reads bytes and local files, and got the URL {value!r:.100}. Fetch it in a map.")
    if isinstance(value, (str, os.PathLike)):
        return Path(value).expanduser()
    return bytes(value) if isinstance(value, (bytearray, memoryview)) else value


def with_columns(row: Any, columns: dict[Any, Any]) -> Any:
    """Return a copy of the row with these values. A tuple stays a tuple unless it gains a column."""
    if isinstance(row, Mapping):
        return {**row, **columns}
    if not isinstance(row, (tuple, list)):
        return columns
    merged = dict(enumerate(row)) | {at % len(row) if isinstance(at, int) else at: it for at, it in columns.items()}
    return merged if len(merged) > len(row) else getattr(row, "_make", tuple)(merged.values())


def version_of(*settings: object) -> str:
    """Return what stands for a stage with these settings in a write's fingerprint."""
    return hashlib.sha256(repr(settings).encode()).hexdigest()


def _value_of(row: Any, column: Any, asker: str) -> Any:
    return field_of(row, column, asker) if isinstance(row, (Mapping, tuple, list)) else row


def _name_of(row: Any, column: Any) -> str:
    value = _value_of(row, column, "")
    path = value.get("path") if isinstance(value, Mapping) else value
    if isinstance(path, (str, os.PathLike)):
        return os.fspath(path)[:500]
    key = row.get("__key__") if isinstance(row, Mapping) else None
    return f"Column {column!r}" if key is None else f"{key}.{column}"
