"""`records`: a pipeline over tables and record files, read in place."""

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from headrace.api.pipeline import Pipeline
from headrace.api.storage_options import warn_if_unused
from headrace.datasets.logical_plan import LogicalPlan
from headrace.errors import UsageError
from headrace.formats.archives.tar import shard_names
from headrace.formats.concatenated import concatenated
from headrace.formats.discovery import find
from headrace.formats.media_folder.layout import MediaFiles
from headrace.formats.media_folder.source import MediaRecords
from headrace.storage.urls import refuse_url, text_of
from headrace.tables.live import is_dataset, runs_code
from headrace.tables.read_options import ReadOptions
from headrace.tables.record_format import TableFormat
from headrace.tables.source import Records, TransformedRecords


def records(
    source: Any,
    columns: Sequence[str] | None = None,
    *,
    split: str | None = None,
    config: str | None = None,
    format: str | None = None,
    schema: Any = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    header: bool | Sequence[str] | None = None,
    quoted: bool | None = None,
    skip_lines: Sequence[int] | None = None,
    cache: str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Pipeline:
    """Return a pipeline over rows, which are dicts, or from ArrayRecord `bytes`.

    `source` is a file, a folder, a pattern, a list of those, a `pyarrow.Table` or a `datasets.Dataset`. A name may be a
    URL, such as "s3://bucket/reviews/", and `storage_options` go to fsspec. `split` and `config` choose among the files
    of a folder. `cache` is "memory", or a folder for an Arrow copy: either lets any layout be shuffled in full.
    A folder of images or audio gives a row for each file, with the number of its subfolder as `label`.

    The other arguments state what would be guessed. `schema` gives the types of some or all columns. `header` is True,
    False, or the names of the columns of a file that has none. `skip_lines` counts from 1, and -1 is the last line.
    """
    options = ReadOptions.parse(schema, encoding, delimiter, header, quoted, skip_lines)
    if is_dataset(source, "DatasetDict"):
        if split not in source:
            raise UsageError(f"This holds the splits {list(source)}. Choose one of them with split=.")
        source, split = source[split], None
    if columns is not None:
        columns = [columns] if isinstance(columns, str) else list(columns)
        if not columns or not all(isinstance(name, str) for name in columns) or len(set(columns)) < len(columns):
            raise UsageError(f"columns is {columns!r}. Give a list of names, each once, or None for all.")
    if cache is not None and (not isinstance(cache, (str, os.PathLike)) or not os.fspath(cache)):
        raise UsageError(f'cache is {cache!r}. Give "memory", or a folder.')
    if cache is not None:
        refuse_url(cache, "cache=", 'Give "memory", or a local folder.')
    if is_dataset(source) or isinstance(source, (pa.Table, pa.RecordBatch)):
        warn_if_unused(storage_options, ())
        given = {"split": split, "config": config, "format": format, **options.stated()}
        if idle := [name for name, value in given.items() if value is not None]:
            raise UsageError(f"{idle[0]}= is about files, and this is a {type(source).__name__}. Leave it out.")
    if is_dataset(source):
        source = copy.copy(source)  # Its format can be changed in place.
        if runs_code(source, columns):
            if cache is not None:
                raise UsageError("This data set transforms or decodes each row as it is read. Leave out cache=.")
            return Pipeline(LogicalPlan(TransformedRecords(source, columns)))
    elif not isinstance(source, (pa.Table, pa.RecordBatch)):
        names = _names(source)
        warn_if_unused(storage_options, names)
        source = find(names, storage_options, split=split, config=config, format=format, options=options)
        if isinstance(source, MediaFiles):
            if cache is not None:
                raise UsageError(
                    f"A folder of {source.kind} files cannot be cached. Write it to .arrow, and read that."
                )
            return Pipeline(LogicalPlan(MediaRecords(source, columns)))
        if not isinstance(source.format, TableFormat):
            if cache is not None:
                raise UsageError(f"Files of the format {source.format.title} cannot be cached. Leave out cache=.")
            return Pipeline(LogicalPlan(concatenated(source, columns)))
        if source.format.bare and columns:
            raise UsageError(f"An {source.format.title} file holds bytes, and has no columns. Leave out columns=.")
    kept = "memory" if cache == "memory" else None if cache is None else Path(cache).expanduser().absolute()
    return Pipeline(LogicalPlan(Records(source, columns, kept)))


def _names(source: Any) -> list[str | os.PathLike[str]]:
    unordered = isinstance(source, (set, frozenset)) or hasattr(source, "__next__")  # Such as what Path.glob gives.
    names = list(source) if unordered or isinstance(source, (list, tuple)) else [source]
    if not names:
        raise UsageError("records got no files: the list is empty.")
    if not all(isinstance(name, (str, os.PathLike)) for name in names):
        raise UsageError(
            f"records reads paths, a pyarrow.Table or a datasets.Dataset, and got a {type(names[0]).__name__}. "
            "For a data frame, pass pyarrow.table(frame). For anything else with len() and indexing, use items."
        )
    names = [each for name in names for each in (shard_names(name) if isinstance(name, str) else [name])]
    return sorted(names, key=text_of) if unordered else names
