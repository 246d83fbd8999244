"""Writes rows as a WebDataset tar: a member for each value, whose suffix says how it is decoded."""

import contextlib
import io
import json
import re
import tarfile
from collections.abc import Callable, Iterable, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.formats.archives.samples import DECODERS, KEY, split_name
from headrace.tables.dictionary_types import types_within

_MEDIA = {
    "jpg": rb"\xff\xd8\xff",
    "png": rb"\x89PNG",
    "webp": rb"RIFF....WEBP",
    "wav": rb"RIFF....WAVE",
    "flac": rb"fLaC",
    "ogg": rb"OggS",
    "mp3": rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
}
_USUAL_NAMES = {"image": ("jpg", "png", "webp"), "audio": ("wav", "flac", "ogg", "mp3"), "label": ("cls",)}
_SLICE_ROWS = 256  # So many rows are Python's objects at a time.


class _MemberColumn(NamedTuple):
    """A column, the suffix of its members, and what makes a member's content of a value that is not null."""

    name: str
    suffix: str
    encode: Callable[[pa.Scalar], bytes]


def member_columns(head: pa.Table) -> list[_MemberColumn]:
    """Return how each column is stored, given the output's first rows. Raise if a tar cannot hold the columns."""
    columns: dict[str, _MemberColumn] = {}
    names = {name.lower() for name in head.column_names}
    for field, values in zip(head.schema, head.columns, strict=True):
        if field.name == KEY:
            continue
        own, (kind, encode) = field.name.lower(), _encoding(field, values)
        named = DECODERS.get(last := own.rpartition(".")[2])
        if encode in (_bytes, _file):  # Under a name such as json, bytes are taken as encoded already.
            is_apt = bool(named) or not kind or last in (*_MEDIA, "jpeg")
        else:
            is_apt = named is DECODERS[kind]
        is_usual = kind in _USUAL_NAMES.get(own, ()) and kind not in names
        suffix = own if is_apt else kind if is_usual else f"{own}.{kind}"
        if split_name(f"key.{suffix}") != ("key", suffix) or "\0" in suffix or suffix in columns:
            raise InputError(
                f"The column {field.name!r} cannot be a suffix in a tar, where each must differ in more than case, and "
                "have no slash. Rename it with map."
            )
        columns[suffix] = _MemberColumn(field.name, suffix, encode)
    return [columns[suffix] for suffix in sorted(columns)]


def write_tar(file: BinaryIO, columns: Sequence[_MemberColumn], tables: Iterable[pa.Table], first_row: int) -> None:
    """Write the rows. Without a `__key__` column, each one's key is its number in the output, from `first_row` on."""
    number, size, seen = first_row, 0, set[str]()
    for batch in (batch for table in tables for batch in table.to_batches(_SLICE_ROWS)):
        is_keyed = KEY in batch.schema.names
        keys = batch[KEY].to_pylist() if is_keyed else [f"{number + at:09}" for at in range(len(batch))]
        for key, *values in zip(keys, *(batch[column.name] for column in columns), strict=True):
            members = [(column, value) for column, value in zip(columns, values, strict=True) if value.is_valid]
            if not members:
                raise InputError("A row has only nulls, and so would leave nothing in a tar. Filter it out.")
            if is_keyed:
                _check_key(key, [column.suffix for column, _ in members], seen)
            for column, value in members:
                content, info = column.encode(value), tarfile.TarInfo(f"{key}.{column.suffix}")
                info.size = len(content)
                for part in (info.tobuf(tarfile.PAX_FORMAT, "utf-8"), content, bytes(-info.size % tarfile.BLOCKSIZE)):
                    size += file.write(part)
            number += 1
    end = 2 * tarfile.BLOCKSIZE
    file.write(bytes(end + -(size + end) % tarfile.RECORDSIZE))


def _check_key(key: object, suffixes: Sequence[str], seen: set[str]) -> None:
    text = str(key)
    if not isinstance(key, str | int) or ".." in text.split("/") or "\0" in text:
        problem = "cannot name a file within a tar"
    elif any(split_name(f"{text}.{suffix}") != (text, suffix) for suffix in suffixes):
        problem = "would not be read back: a key ends at the first dot, and hidden files and READMEs are no samples"
    elif text in seen:
        problem = "comes twice in one tar"
    else:
        seen.add(text)
        return
    raise InputError(f"The key {key!r} {problem}. Change it with map, or leave {KEY} out to have the rows numbered.")


def _encoding(field: pa.Field, values: pa.ChunkedArray) -> tuple[str, Callable[[pa.Scalar], bytes]]:
    """Return the suffix that says what a column holds, which is empty for unknown bytes, and its encoder."""
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    named = DECODERS.get(field.name.lower().rpartition(".")[2])
    is_file = pa.types.is_struct(kind) and {each.name for each in kind} == {"bytes", "path"}
    if is_file or _is_binary(kind) or pa.types.is_null(kind):
        encode = _file if is_file else _bytes
        first = next((encode(value) for value in values if value.is_valid), b"")
        return next((name for name, magic in _MEDIA.items() if re.match(magic, first, re.DOTALL)), ""), encode
    if named is not DECODERS["json"] and _is_text(kind):
        return "txt", lambda value: value.as_py().encode()
    if named not in (DECODERS["json"], DECODERS["npy"]) and pa.types.is_integer(kind):
        return "cls", lambda value: b"%d" % value.as_py()
    leaf, depth = getattr(kind, "storage_type", kind), 0
    while hasattr(leaf, "value_field"):
        leaf, depth = leaf.value_type, depth + 1
    is_numeric = pa.types.is_integer(leaf) or pa.types.is_floating(leaf) or pa.types.is_boolean(leaf)
    if is_numeric and named is not DECODERS["json"]:
        are_even = (_array(value) is not None for value in values if value.is_valid)
        if depth == 1 or named is DECODERS["npy"] or (depth and all(are_even)):
            return "npy", lambda value: _npy(value, field.name)
    for each in types_within(kind):
        is_plain = pa.types.is_integer(each) or pa.types.is_floating(each) or pa.types.is_boolean(each)
        if not (
            is_plain
            or _is_text(each)
            or pa.types.is_nested(each)
            or pa.types.is_null(each)
            or pa.types.is_dictionary(each)
        ):
            raise InputError(
                f"The column {field.name!r} holds {each}, which a tar has no form for. Make it text or bytes with map, "
                "or leave it out."
            )
    return "json", _json


def _is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or bool(pa.types.is_fixed_size_binary(kind))


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _bytes(value: pa.Scalar) -> bytes:
    content: bytes = value.as_py()
    return content


def _file(value: pa.Scalar) -> bytes:
    if not value["bytes"].is_valid:
        raise InputError(f"A row only names the file {value['path'].as_py()}. Read its bytes with map first.")
    return _bytes(value["bytes"])


def _json(value: pa.Scalar) -> bytes:
    plain = value.as_py()
    with contextlib.suppress(ValueError):  # An object that is text already is not quoted again.
        if isinstance(plain, str) and isinstance(json.loads(plain), dict | list):
            return plain.encode()
    return json.dumps(plain).encode()


def _npy(value: pa.Scalar, name: str) -> bytes:
    if (array := _array(value)) is None:
        raise InputError(f"The column {name!r} has nulls or uneven lists, which no array holds. Name it {name}.json.")
    np.save(content := io.BytesIO(), array, allow_pickle=False)
    return content.getvalue()


def _array(value: pa.Scalar) -> NDArray[Any] | None:
    """Return a number, a tensor or nested lists of numbers as an array, or None if it has nulls or is uneven."""
    if isinstance(value, pa.FixedShapeTensorScalar):
        return np.asarray(value.to_numpy())
    value = value.value if isinstance(value, pa.ExtensionScalar) else value
    if not hasattr(value, "values"):
        return np.array(value.as_py(), value.type.to_pandas_dtype())
    items, shape = value.values, [len(value)]
    while hasattr(items.type, "value_field") and not items.null_count:
        lengths = items.value_lengths().to_numpy()
        if (lengths != lengths[:1]).any():
            return None
        items, shape = items.flatten(), [*shape, int(lengths.max(initial=0))]
    return None if items.null_count else np.reshape(items.to_numpy(zero_copy_only=False), shape)
