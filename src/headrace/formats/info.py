"""What `headrace info` says of records."""

from pathlib import Path
from typing import Any

from headrace.formats.discovery import find
from headrace.tables.record_format import format_named
from headrace.tables.source import Records
from headrace.units import count, format_size, printable


def describe(path: Path) -> dict[str, Any]:
    found = find([path])
    source = Records(found, None, None)
    data, layout = source.data, source.layout
    tabular = data.schema is not None and not data.bare
    return {
        "name": path.name,
        "kind": found.format.name,
        "files": len(found.paths),
        "bytes": sum(each.stat().st_size for each in found.paths),
        "rows": data.length,
        "columns": {field.name: str(field.type) for field in data.schema} if data.schema and tabular else None,
        "row_type": "bytes" if data.bare else data.row_type,
        "blocks": layout and len(layout.counts),
        "window": layout and layout.default_window(),
        "notes": list(data.notes),
    }


def in_words(entry: dict[str, Any]) -> str:
    shuffle = "in full, since any record can be read alone"
    if entry["window"]:
        shuffle = f"by blocks, of which it has {entry['blocks']:,}, in a window of {count(entry['window'], 'record')}"
    kind = format_named(entry["kind"]).title
    lines = [
        ("kind", f"{kind}, {count(entry['files'], 'file')} of {format_size(entry['bytes'])} in all"),
        ("rows", f"{entry['rows']:,}" + ("" if entry["row_type"] == "dict" else f", each {entry['row_type']}")),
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
