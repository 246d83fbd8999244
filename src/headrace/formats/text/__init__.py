"""JSON Lines, CSV and TSV, plain or gzipped.

One pass (`scanning.py`) cuts each file into pieces of whole records and learns their types. `blocks.py` then reads the
pieces as blocks of rows, and is the file to start at. `json_lines.py` and `delimited.py` know the two syntaxes.
"""

from collections.abc import Sequence
from dataclasses import replace

from headrace.datasets.open_budget import OpenBudget
from headrace.formats.text.blocks import open_text
from headrace.formats.text.scanning import Syntax
from headrace.storage.byte_source import ByteSources
from headrace.tables.data import RecordData
from headrace.tables.record_format import TableFormat


class _Text(TableFormat):
    name: Syntax

    def has_name(self, name: str) -> bool:
        return name.lower().removesuffix(".gz").endswith(self.suffixes)

    def open_table(
        self, sources: ByteSources, columns: Sequence[str] | None, threads: int, budget: OpenBudget
    ) -> RecordData:
        blocks = open_text(self.name, sources, columns, threads, budget)
        return replace(RecordData.of_blocks(blocks, sources), notes=blocks.notes)


class JsonLines(_Text):
    name, title, suffixes = "jsonl", "JSON Lines", (".jsonl", ".ndjson", ".json")


class Csv(_Text):
    name, title, suffixes = "csv", "CSV", (".csv", ".tsv", ".tab")
