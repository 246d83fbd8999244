"""What `headrace info` says of records."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.datasets.sources import IndexedAdapter
from headrace.formats.concatenated import concatenated
from headrace.formats.media_folder.layout import MediaFiles
from headrace.formats.media_folder.listing import file_count
from headrace.formats.media_folder.source import MediaRecords
from headrace.tables.features import MEDIA, classes_in, features_in
from headrace.tables.record_format import RecordFiles, TableFormat, format_named
from headrace.tables.source import Records
from headrace.units import count, format_size, printable

_MEDIA_TITLES = {"imagefolder": "a folder of images", "audiofolder": "a folder of audio"}
_MOST_CLASSES_SHOWN = 8


def describe(name: str, files: RecordFiles | MediaFiles) -> dict[str, Any]:
    """Return what `info --json` prints."""
    if isinstance(files, MediaFiles):
        return {"name": name, **_of_media(MediaRecords(files, None), files)}
    return {
        "name": name,
        "kind": files.format.name,
        "files": len(files.paths),
        "bytes": sum(each.stat().st_size for each in files.paths),
        **(_of_table(files) if isinstance(files.format, TableFormat) else _of_rows(files)),
    }


def _of_media(source: MediaRecords, files: MediaFiles) -> dict[str, object]:
    schema = source.row_types.schema
    counts = np.bincount(source.labels(), minlength=len(files.classes)).tolist() if files.classes else []
    return {
        "kind": f"{files.kind}folder",
        "files": file_count(files.folders),
        "bytes": source.stored_bytes(),
        "rows": source.length,
        "columns": _columns(schema),
        "row_type": "dict",
        "blocks": None,
        "window": None,
        "classes": files.classes or classes_in(schema),
        "class_rows": counts or None,
        "notes": source.notes,
    }


def _columns(schema: pa.Schema) -> dict[str, str]:
    """Return each column's type, which for an image or a sound says so."""
    kinds = {name: feature.get("_type") for name, feature in features_in(schema).items()}
    return {
        field.name: str(field.type) + f", encoded {kinds.get(field.name)}".lower() * (kinds.get(field.name) in MEDIA)
        for field in schema
    }


def _of_table(files: RecordFiles) -> dict[str, object]:
    source = Records(files, None, None)
    data, layout = source.data, source.layout
    return {
        "rows": data.length,
        "columns": _columns(data.schema) if data.schema and not data.bare else None,
        **({"classes": classes} if (classes := classes_in(data.schema)) else {}),
        "row_type": "bytes" if data.bare else data.row_type,
        "blocks": layout and len(layout.counts),
        "window": layout and layout.default_window(),
        "notes": list(data.notes),
    }


def _of_rows(files: RecordFiles) -> dict[str, object]:
    """Describe a plug-in's rows by the first of them. A stream's number of rows is not known."""
    source = concatenated(files, None)
    if isinstance(source, IndexedAdapter):
        rows, splits, first = source.length, None, source.rows()[0] if source.length else {}
    else:
        rows, splits = None, source.length
        first = next((row for split in range(splits) for chunk, _ in source.read(split, None, 0) for row in chunk), {})
    return {
        "rows": rows,
        "columns": {name: type(value).__name__ for name, value in first.items()}
        if isinstance(first, Mapping)
        else None,
        "row_type": "dict" if isinstance(first, Mapping) else type(first).__name__,
        "blocks": splits,
        "window": None,
        "notes": list(source.open(1, sys.maxsize).notes),
    }


def in_words(entry: dict[str, Any]) -> str:
    rows, shuffle = entry["rows"], "in full, since any record can be read alone"
    if rows is None:
        shuffle = f"through a window, since it is a stream of {count(entry['blocks'], 'split')}"
    elif entry["window"]:
        shuffle = f"by blocks, of which it has {entry['blocks']:,}, in a window of {count(entry['window'], 'record')}"
    each = "" if entry["row_type"] == "dict" else f", each {entry['row_type']}"
    kind = _MEDIA_TITLES.get(entry["kind"]) or format_named(entry["kind"]).title
    lines = [
        ("kind", f"{kind}, {count(entry['files'], 'file')} of {format_size(entry['bytes'])} in all"),
        ("rows", ("not counted" if rows is None else f"{rows:,}") + each),
        ("shuffled", shuffle),
        *(
            ("" if at else "columns", f"{name}: {type_}")
            for at, (name, type_) in enumerate((entry["columns"] or {}).items())
        ),
        *([("classes", _classes_in_words(entry["classes"], entry.get("class_rows")))] if entry.get("classes") else ()),
        *(("note", note) for note in entry["notes"]),
    ]
    return "\n".join(
        [entry["name"], *(f"  {label:<11}{printable(' '.join(text.splitlines()))}" for label, text in lines)]
    )


def _classes_in_words(classes: Sequence[str], rows: Sequence[int] | None) -> str:
    shown = [f"{label} is {name}" for label, name in enumerate(classes[:_MOST_CLASSES_SHOWN])]
    names = ", ".join(shown) + ", ..." * (len(classes) > len(shown))
    if not rows:
        return f"{len(classes):,}: {names}"
    fewest = f"{min(rows):,} to " * (min(rows) < max(rows))
    return f"{len(classes):,}, of {fewest}{count(max(rows), 'row')} each: {names}"
