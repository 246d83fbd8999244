"""Parquet, which is decoded a row group at a time. `blocks.py` reads the rows, and `footers.py` keeps the footers."""

from collections.abc import Sequence

from headrace.datasets.open_budget import OpenBudget
from headrace.storage.byte_source import ByteSources
from headrace.tables.data import RecordData
from headrace.tables.record_format import TableFormat


class Parquet(TableFormat):
    name, title, suffixes, magic = "parquet", "Parquet", (".parquet", ".pq", ".parq"), (b"PAR1",)
    takes = ("schema",)

    def open_table(
        self, sources: ByteSources, columns: Sequence[str] | None, threads: int, budget: OpenBudget
    ) -> RecordData:
        from headrace.formats.parquet.blocks import ParquetBlocks  # Other formats need not wait for pyarrow.parquet.

        blocks = ParquetBlocks(sources, columns, self.options.types, budget)
        return RecordData.of_blocks(blocks, sources, blocks.files)
