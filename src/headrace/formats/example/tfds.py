"""What a folder of TensorFlow Datasets (TFDS) says of its records: their splits, types and shapes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from headrace.errors import InputError
from headrace.storage.documents import read_json
from headrace.tables.record_format import RecordFormat, format_by_name

_SHARD = re.compile(r"\w+-(?P<split>[\w-]+)\.(tfrecord|array_record)-\d+-of-(?P<count>\d+)")
_NUMBERS = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")


class Declared(NamedTuple):
    """A feature as `features.json` describes it."""

    shape: tuple[int, ...]  # With -1 for a length that varies.
    leaf: pa.DataType | None = None  # None leaves it as it is stored.
    repeats: bool = False  # Whether it lies in a Sequence.
    absent: object = None  # What an optional feature stores for None.

    def type(self, stored: pa.DataType) -> pa.DataType:
        kind = stored if self.leaf is None else self.leaf
        for length in reversed(self.shape):
            kind = pa.list_(kind, length)
        return kind


def declared_beside(path: Path) -> dict[str, Declared]:
    """Return the features that TFDS has described beside one of its shards, or none for any other file."""
    document = read_json(path.with_name("features.json")) if _SHARD.fullmatch(path.name) else None
    try:
        return dict(_declared(document, "", ())) if isinstance(document, dict) else {}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path.with_name('features.json')} is damaged ({error!r}). Copy it again.") from error


def declared_for(name: str, declared: Mapping[str, Declared]) -> Declared | None:
    """Return a stored feature's declaration. TFDS stores a ragged one as several flat lists, below its own name."""
    if name in declared:
        return declared[name]
    owner = declared.get(name.rpartition("/")[0])
    return Declared((-1,), None, True) if owner and owner.shape else None


def _declared(feature: dict[str, Any], name: str, outer: tuple[int, ...]) -> Iterator[tuple[str, Declared]]:
    def below(key: str) -> str:
        return f"{name}/{key}" if name else key

    if "featuresDict" in feature:
        for key, child in feature["featuresDict"].get("features", {}).items():
            yield from _declared(child, below(key), outer)
    elif "sequence" in feature:
        length = int(feature["sequence"].get("length", -1))
        yield from _declared(feature["sequence"]["feature"], name, (*outer, length if length > 0 else -1))
    elif "translation" in feature:
        varies = feature["translation"].get("variableLanguagesPerExample", False)
        for key in ("language", "translation") if varies else feature["translation"].get("languages", ()):
            yield below(key), Declared(outer + (-1,) * varies, pa.string(), bool(outer))
    elif "text" in feature:
        is_optional = feature["text"].get("optional") and not outer
        yield name, Declared(outer, pa.string(), bool(outer), "" if is_optional else None)
    elif "image" in feature or "classLabel" in feature:
        yield name, Declared(outer, None, bool(outer))
    elif "video" in feature:
        yield name, Declared((*outer, -1), None, True)
    elif tensor := feature.get("tensor") or feature.get("boundingBox") or feature.get("audio"):
        yield name, _tensor(tensor, outer)


def _tensor(tensor: dict[str, Any], outer: tuple[int, ...]) -> Declared:
    shape = tuple(max(-1, int(length)) for length in tensor.get("shape", {}).get("dimensions", ()))
    if tensor.get("encoding", "none").lower() != "none" and shape.count(-1) < 2:  # The whole array is one string.
        return Declared(outer, None, bool(outer))
    dtype = np.dtype(tensor["dtype"]) if _NUMBERS.fullmatch(tensor.get("dtype", "")) else None
    absent: object = None
    if tensor.get("optional") and not outer + shape and not (dtype and dtype.kind == "b"):
        absent = b"" if dtype is None else (np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)).min
    return Declared(outer + shape, None if dtype is None else pa.from_numpy_dtype(dtype), bool(outer), absent)


def tfds_splits(files: Sequence[Path], stated: RecordFormat | None) -> dict[str, list[Path]] | None:
    """Return the shards among a folder's files by split, if TFDS wrote it. Refuse several data sets, or a part of one.

    ArrayRecord files that are read as bytes keep the splits of any other files, so those count only as Examples.
    """
    if stated and stated.name not in ("example", "tfrecord"):
        return None
    kind = "-of-" if stated and stated.name == "example" else ".tfrecord-"
    shards = {path: found for path in files if kind in path.name and (found := _SHARD.fullmatch(path.name))}
    folders = sorted({path.parent for path in shards})
    if not folders or not all((folder / "dataset_info.json").is_file() for folder in folders):
        return None
    if any(path.parent not in folders and format_by_name(path) for path in files):
        return None
    if len(folders) > 1:
        raise InputError(
            f"{folders[0]} and {folders[1]} are different data sets, configurations or versions. Name one of them."
        )
    splits: dict[str, list[Path]] = {}
    for path, shard in shards.items():
        splits.setdefault(shard["split"], []).append(path)
    for split, paths in splits.items():
        if len(paths) != (expected := int(shards[paths[0]]["count"])):
            raise InputError(
                f"{folders[0]} has {len(paths):,} shards of the split {split!r}, whose names count {expected:,}. "
                "Restore the others, or read the files that are there with a pattern."
            )
    return splits
