"""Tables that are already open: pyarrow's, and Hugging Face data sets as their own indexing shows them."""

import copy
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace.errors import InputError
from headrace.system import compat
from headrace.tables.features import MEDIA
from headrace.tables.formatted import with_columns
from headrace.tables.rows import ArrowRows
from headrace.tables.schemas import chosen


def is_dataset(source: Any, kind: str = "Dataset") -> bool:
    datasets = sys.modules.get("datasets")
    return isinstance(source, getattr(datasets, kind, ()))


def files_of(source: Any) -> list[Path]:
    return [Path(each["filename"]) for each in source.cache_files] if is_dataset(source) else []


def open_live(source: Any, columns: Sequence[str] | None) -> ArrowRows:
    table, order, name = source, None, f"The {type(source).__name__}"
    if is_dataset(source):
        # Its table knows nothing of shuffle, select or filter, and its files know nothing of renaming.
        table, columns = source.data.table, columns or _shown(source)
        order = compat.dataset_row_order(source)
    table = table.select(chosen(table.schema.names, columns, name))
    batches = [batch for batch in (table.to_batches() if isinstance(table, pa.Table) else [table]) if batch.num_rows]
    try:
        for batch in batches:
            batch.validate()
    except pa.ArrowException as error:
        raise InputError(f"{name} is damaged: {error}") from error
    return ArrowRows(table.schema, batches, lambda _: name, order)


def _shown(dataset: Any) -> list[str]:
    shown = None if dataset.format["output_all_columns"] else dataset.format["columns"]
    return [name for name in dataset.column_names if shown is None or name in shown]


def runs_code(dataset: Any, columns: Sequence[str] | None) -> bool:
    """Return whether its rows come from a transform, or from decoding images or sound."""
    if dataset.format["type"] == "custom":
        return True
    return not compat.decoded_columns(dataset).isdisjoint(columns or _shown(dataset))


def with_encoded(dataset: Any, column: Any) -> Any:
    """Return the data set with a column of images or sound as its stored files, or None if only it can read them."""
    if dataset.format["type"] == "custom" or column not in compat.decoded_columns(dataset) or not len(dataset):
        return None
    if type(feature := dataset.features[column]).__name__ not in MEDIA:
        return None
    for chunk in dataset.data.table[column].chunks:  # A path may be a URL, or lead into an archive.
        unread = chunk.field("path").filter(chunk.field("bytes").is_null())
        if pc.any(pc.match_substring(unread, "://")).as_py():
            return None
    (feature := copy.copy(feature)).decode = False
    encoded, shown = dataset.cast_column(column, feature), dataset.format
    if shown["type"] is None:
        return encoded
    formatted = [name for name in shown["columns"] if name != column]
    hidden = [name for name in dataset.column_names if name not in _shown(dataset)]
    encoded = encoded.with_format(None).remove_columns(hidden)
    return encoded.with_format(shown["type"], formatted, output_all_columns=True, **shown["format_kwargs"])


class Transformed:
    """A data set that has to be read through its own indexing.

    A transform may depend on the rows that it is given together, as padding does. So it gets one row, or one whole
    batch, and never as many as happen to suit a task.
    """

    def __init__(self, dataset: Any, columns: Sequence[str] | None) -> None:
        if dataset.format["type"] != "custom":
            columns = columns or _shown(dataset)
            chosen(dataset.column_names, columns, "The Dataset")
            dataset = with_columns(dataset, columns)
        self._dataset, self._columns = dataset, columns

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        return self._chosen(self._dataset[index])

    def _headrace_batch(self, indices: list[int]) -> list[Any]:
        return [self._chosen(row) for row in self._dataset.__getitems__(indices)]

    def _chosen(self, row: Mapping[str, Any]) -> Any:
        if self._columns is None:
            return row
        chosen(list(row), self._columns, "A row from the Dataset's transform")
        return {name: row[name] for name in self._columns}
