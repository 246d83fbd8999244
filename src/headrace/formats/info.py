"""What `headrace info` says of records."""

from collections.abc import Mapping
from typing import Any

from headrace.datasets.sources import IndexedAdapter
from headrace.formats.concatenated import concatenated
from headrace.tables.record_format import RecordFiles, TableFormat, format_named
from headrace.tables.source import Records
from headrace.units import count, format_size, printable


def describe(name: str, files: RecordFiles) -> dict[str, Any]:
    """Return what `info --json` prints."""
    return {
        "name": name,
        "kind": files.format.name,
        "files": len(files.paths),
        "bytes": sum(each.stat().st_size for each in files.paths),
        **(_of_table(files) if isinstance(files.format, TableFormat) else _of_rows(files)),
    }


def _of_table(files: RecordFiles) -> dict[str, object]:
    source = Records(files, None, None)
    data, layout = source.data, source.layout
    return {
        "rows": data.length,
        "columns": {field.name: str(field.type) for field in data.schema} if data.schema and not data.bare else None,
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
        "notes": list(files.notes),
    }


def in_words(entry: dict[str, Any]) -> str:
    rows, shuffle = entry["rows"], "in full, since any record can be read alone"
    if rows is None:
        shuffle = f"through a window, since it is a stream of {count(entry['blocks'], 'split')}"
    elif entry["window"]:
        shuffle = f"by blocks, of which it has {entry['blocks']:,}, in a window of {count(entry['window'], 'record')}"
    each = "" if entry["row_type"] == "dict" else f", each {entry['row_type']}"
    kind = format_named(entry["kind"]).title
    lines = [
        ("kind", f"{kind}, {count(entry['files'], 'file')} of {format_size(entry['bytes'])} in all"),
        ("rows", ("not counted" if rows is None else f"{rows:,}") + each),
        ("shuffled", shuffle),
        *(
            ("" if at else "columns", f"{name}: {type_}")
            for at, (name, type_) in enumerate((entry["columns"] or {}).items())
        ),
        *(("note", note) for note in entry["notes"]),
    ]
    return "\n".join(
        [entry["name"], *(f"  {label:<11}{printable(' '.join(text.splitlines()))}" for label, text in lines)]
    )
