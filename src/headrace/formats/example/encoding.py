"""Serializes the rows of an Arrow batch as `tf.train.Example` messages, and refuses what those would change."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from headrace.errors import UsageError
from headrace.formats.example import kernels
from headrace.tables.flat_types import is_list, is_permuted
from headrace.units import format_size

_types = pa.types
_LARGEST_MESSAGE_BYTES = (1 << 31) - 1  # Protocol buffers' own limit.
_STRINGS = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())


class _FeatureColumn(NamedTuple):
    """One feature of every row, as `kernels.put_entries` takes it."""

    name: NDArray[np.uint8]
    kind: int
    offsets: NDArray[np.int64]
    valid: NDArray[np.bool_]
    numbers: NDArray[np.int64]
    content: NDArray[Any]

    def put(self, places: NDArray[np.int64], *, write: bool) -> None:
        values = self.kind, self.offsets, self.valid, self.numbers, self.content.ctypes.data
        kernels.put_entries(self.name.ctypes.data, len(self.name), *values, places, int(write))


def encode_examples(batch: pa.RecordBatch, before: int, after: int) -> tuple[NDArray[np.uint8], Any, Any]:
    """Return the rows as messages, with so many bytes left free round each, and the addresses of each one's ends."""
    columns = [leaf for pair in zip(batch.schema.names, batch.columns, strict=True) for leaf in _leaves(*pair)]
    names = [name for name, _ in columns]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise UsageError(f"Two columns would both be the feature {twice!r} of a tf.train.Example. Rename one.")
    features = [feature for name, array in columns if (feature := _feature(name, array))]
    entries = np.zeros(batch.num_rows, np.int64)
    for feature in features:
        feature.put(entries, write=False)
    kernels.start_messages(lengths := entries.copy(), entries, 0)
    if lengths.max(initial=0) > _LARGEST_MESSAGE_BYTES:
        raise UsageError(
            f"A row takes {format_size(lengths.max())}, and a tf.train.Example holds up to 2 GiB. Write Arrow instead."
        )
    encoded = np.empty(int((sizes := lengths + before + after).sum()), np.uint8)
    starts = encoded.ctypes.data + np.cumsum(sizes) - sizes + before
    kernels.start_messages(places := starts.copy(), entries, 1)
    for feature in features:
        feature.put(places, write=True)
    return encoded, starts, places


def _leaves(name: str, array: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """Yield the column, or the fields of a struct under the names that TFDS would give them."""
    if _types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from _leaves(f"{name}/{field.name}", child)
    else:
        yield name, array


def _feature(name: str, array: pa.Array) -> _FeatureColumn | None:
    def refusal(what: str, advice: str) -> UsageError:
        return UsageError(
            f"Column {name!r} holds {what}, which a tf.train.Example cannot hold without loss. {advice}, or write "
            "Parquet or Arrow."
        )

    stored = array.type
    if isinstance(stored, pa.FixedShapeTensorType) and len(stored.shape) == 1 and not is_permuted(stored):
        array = array.storage
    array = _plain(array)
    valid, values = np.array(array.is_valid()), array.drop_null()
    counts = valid
    if is_list(array.type):
        counts, values = pc.list_value_length(array).fill_null(0).to_numpy(), _plain(array.flatten())
        if values.null_count:
            raise refusal("lists with None in them", "Replace those with a value")
    numbers, content = np.empty(0, np.int64), np.empty(0, np.uint8)
    if _types.is_null(values.type):
        if not valid.any():
            return None
        raise refusal("only empty lists, of no known type", "Give them a type, as an empty NumPy array has")
    if _types.is_integer(values.type) or _types.is_boolean(values.type):
        kind, exact = kernels.INTEGERS, values.to_numpy(zero_copy_only=False)
        if (numbers := exact.astype(np.int64)).min(initial=0) < 0 and exact.dtype == np.uint64:
            raise refusal(f"numbers past int64, such as {exact.max()}", "Store such numbers as text")
    elif _types.is_floating(values.type):
        with np.errstate(over="ignore"):
            kind, content = kernels.FLOATS, (exact := values.to_numpy()).astype(np.float32)
        if (changed := (content != exact) & ~np.isnan(exact)).any():
            raise refusal(f"float64 values such as {exact[changed][0]}", "Round them with numpy.float32 first")
    elif values.type == pa.large_binary() or _types.is_fixed_size_binary(values.type):
        kind, values = kernels.BYTES, values.cast(pa.large_binary())
        if len(values):
            numbers = np.frombuffer(values.buffers()[1], np.int64)[values.offset :][: len(values) + 1].copy()
            content = np.frombuffer(values.buffers()[2] or b"", np.uint8)
    else:
        raise refusal(f"values of type {stored}", "Make them numbers, text, bytes or flat lists of those")
    offsets = np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])
    return _FeatureColumn(np.frombuffer(name.encode(), np.uint8), kind, offsets, valid, numbers, content)


def _plain(array: pa.Array) -> pa.Array:
    array = array.dictionary_decode() if _types.is_dictionary(array.type) else array
    return array.cast(pa.large_binary()) if array.type in _STRINGS else array
