"""Reads `metadata.csv`, `metadata.jsonl` and `metadata.parquet`, whose rows name the files of a folder.

As in `datasets`, `file_name` becomes the column `image` or `audio`, and `mask_file_name` becomes `mask`. `file_names`
and `mask_file_names` are lists of files. A name is relative to its table's folder, and may not lead out of that.
"""

import posixpath
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from headrace.datasets.open_budget import OpenBudget
from headrace.errors import InputError, UsageError
from headrace.formats.media_folder.layout import MediaFiles
from headrace.formats.media_folder.listing import below
from headrace.storage.objects.paths import pinned
from headrace.tables.data import RecordData
from headrace.tables.record_format import RecordFiles, TableFormat, format_named
from headrace.tables.rows import ArrowRows

_PATH_BYTES = 200  # For each file of another split, while its rows are being left out.


class FileMetadata(NamedTuple):
    rows: ArrowRows  # In the columns of files, each value is a path below the root.
    file_columns: list[str]


def read_metadata(files: MediaFiles, threads: int, budget: OpenBudget) -> FileMetadata:
    """Return the rows of a split's tables, in their order."""
    paths = tuple(pinned(below(files.root, parts)) for parts in files.metadata)
    if other := next((path for path in paths if path.suffix != paths[0].suffix), None):
        raise InputError(f"{paths[0]} and {other} are different kinds of table. Keep one kind.")
    kind = format_named(paths[0].suffix)
    assert isinstance(kind, TableFormat)
    if idle := [name for name in files.options.stated() if name not in kind.takes]:
        raise UsageError(f"{paths[0]} is read as {kind.title}, for which {idle[0]}= means nothing. Leave it out.")
    data = RecordFiles(kind.with_options(files.options), paths).open(None, threads, budget)
    assert data.schema is not None
    renamed = {field.name: name for field in data.schema if (name := _column_of(field, files.kind))}
    if not renamed:
        raise InputError(
            f"{paths[0]} has no column of text called file_name, which names each row's file. Its columns are "
            f'{data.schema.names}. Rename one, or read the table alone with format="{kind.name}".'
        )
    if clash := next((name for name in renamed.values() if name in data.schema.names), None):
        raise InputError(f"{paths[0]} has a column {clash!r}, and its files would get that name too. Rename it.")
    what, first = f"Reading {paths[0]}", next(iter(renamed))
    budget.need(_PATH_BYTES * sum(len(folder.names) for folder in files.other_splits), what)
    others = {path for folder in files.other_splits for path in folder.paths()}
    batches = []
    for table, batch in _batches(data):
        columns, prefix = dict(zip(batch.schema.names, batch.columns, strict=True)), files.metadata[table][:-1]
        for name in renamed:
            resolved = [_resolved(value, prefix, paths[table]) for value in columns[name].to_pylist()]
            columns[name] = pa.array(resolved, columns[name].type)
        batch = pa.record_batch({renamed.get(name, name): column for name, column in columns.items()})
        if others:
            named = (value[0] if isinstance(value, list) and value else value for value in columns[first].to_pylist())
            batch = batch.filter(pa.array([not (path and path in others) for path in named]))
        budget.hold(batch.get_total_buffer_size(), what)
        batches += [batch] * bool(batch.num_rows)
    schema = pa.schema([(renamed.get(field.name, field.name), field.type) for field in data.schema])
    return FileMetadata(ArrowRows(schema, batches, lambda _: str(paths[0])), list(renamed.values()))


def _batches(data: RecordData) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Yield the rows in batches, each with the number of its table."""
    assert data.blocks
    for block, table in enumerate(data.files):
        for batch in data.blocks.read(block):
            yield table, batch


def _column_of(field: pa.Field, kind: str) -> str | None:
    """Return the column that a column of files' names becomes, or None if it is any other."""
    is_list = pa.types.is_list(field.type) or pa.types.is_large_list(field.type)
    ending = "file_names" if is_list else "file_name"
    if (field.type.value_type if is_list else field.type) not in (pa.string(), pa.large_string()):
        return None
    if (name := str(field.name)) == ending:
        return f"{kind}s" if is_list else kind
    return name.removesuffix(f"_{ending}") if name.endswith(f"_{ending}") else None


def _resolved(name: str | list[str] | None, folder: tuple[str, ...], table: object) -> object:
    if isinstance(name, list):
        return [_resolved(each, folder, table) for each in name]
    if not name:
        return None
    path = posixpath.normpath(name.replace("\\", "/"))
    if "://" in name or path.partition("/")[0] in ("", ".."):
        raise InputError(f"{table} names {name!r}, which is not in its folder. Give paths relative to that folder.")
    return "/".join((*folder, path))
