"""Reads and writes the features that `datasets` keeps in a schema: the columns of media, and the names of classes."""

import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

MEDIA = ("Image", "Audio")
ENCODED_FILE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
_KEY = b"huggingface"


def features_in(schema: pa.Schema | None) -> dict[str, dict[str, Any]]:
    """Return the features of a schema's columns. Another program wrote them, so whatever is malformed is left out."""
    if schema is None:
        return {}
    try:
        features = json.loads(schema.metadata[_KEY])["info"]["features"]
        return {name: each for name, each in features.items() if isinstance(each, dict) and name in schema.names}
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
        return {}


def with_features(schema: pa.Schema, features: Mapping[str, object]) -> pa.Schema:
    """Return the schema with the features of those of its columns that have one."""
    own = {name: feature for name, feature in features.items() if name in schema.names}
    return schema.with_metadata({_KEY: json.dumps({"info": {"features": own}})})


def classes_by_column(schema: pa.Schema | None) -> dict[str, list[str]]:
    """Return the names of the classes of each column of labels."""
    labels = {
        name: each.get("names") for name, each in features_in(schema).items() if each.get("_type") == "ClassLabel"
    }
    return {column: list(map(str, names)) for column, names in labels.items() if isinstance(names, list)}


def classes_in(schema: pa.Schema | None) -> list[str] | None:
    """Return the names of the classes of the column `label`, or else of the only column of labels."""
    found = classes_by_column(schema)
    return found.get("label") or (found.popitem()[1] if len(found) == 1 else None)
