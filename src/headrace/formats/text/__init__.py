"""CSV, TSV, JSON and plain text, also compressed.

A file is cut into pieces of whole records. `uncounted.py` reads those in order as they come. For anything else, one
pass (`scanning.py`) makes an index of the pieces and learns their types, and `blocks.py` then reads any of them; start
there. `delimited.py`, `json_lines.py` and `plain.py` know the three syntaxes.
"""

from collections.abc import Sequence
from dataclasses import replace

from headrace.datasets.open_budget import OpenBudget
from headrace.formats.text.blocks import MOST_THREADS, open_text
from headrace.formats.text.index import Syntax
from headrace.formats.text.scanning import Reading
from headrace.formats.text.uncounted import open_uncounted
from headrace.storage.byte_source import ByteSources
from headrace.storage.compression import without_compression
from headrace.tables.blocks import UncountedBlocks
from headrace.tables.data import RecordData
from headrace.tables.record_format import TableFormat


class _Text(TableFormat):
    name: Syntax
    takes: tuple[str, ...] = ("schema", "encoding")

    def has_name(self, name: str) -> bool:
        return without_compression(name).lower().endswith(self.suffixes)

    def open_table(
        self, sources: ByteSources, columns: Sequence[str] | None, threads: int, budget: OpenBudget
    ) -> RecordData:
        blocks = open_text(Reading(self.name, self.options), sources, columns, threads, budget)
        return replace(RecordData.of_blocks(blocks, sources, blocks.files), notes=blocks.notes)

    def open_uncounted(
        self, sources: ByteSources, columns: Sequence[str] | None, threads: int, budget: OpenBudget
    ) -> UncountedBlocks | None:
        return open_uncounted(Reading(self.name, self.options), sources, columns, min(threads, MOST_THREADS), budget)


class JsonLines(_Text):
    name, title, suffixes = "jsonl", "JSON", (".jsonl", ".ndjson", ".json")
    takes = ("schema", "encoding", "skip_lines")


class Csv(_Text):
    name, title, suffixes = "csv", "CSV", (".csv", ".tsv", ".tab")
    takes = ("schema", "encoding", "delimiter", "header", "quoted", "skip_lines")


class PlainText(_Text):
    name, title, suffixes = "text", "plain text", (".txt", ".text")
