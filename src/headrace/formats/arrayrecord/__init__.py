"""ArrayRecord, whose records are bytes. It is read by our own kernels: start at `reader.py`, then `layout.py`."""

from collections.abc import Sequence

from headrace.datasets.open_budget import OpenBudget
from headrace.formats.arrayrecord.layout import SIGNATURE
from headrace.storage.byte_source import ByteSources
from headrace.tables.data import RecordData
from headrace.tables.record_format import TableFormat
from headrace.tables.stores import BytesStore


class ArrayRecord(TableFormat):
    name, title, suffixes, magic = "arrayrecord", "ArrayRecord", (".array_record", ".arrayrecord", ".ar"), (SIGNATURE,)
    bare = True

    def open_table(
        self, sources: ByteSources, columns: Sequence[str] | None, threads: int, budget: OpenBudget
    ) -> RecordData:
        from headrace.formats.arrayrecord.reader import ArrayRecordFiles  # Other formats need not load its kernels.

        files = ArrayRecordFiles(sources)
        store = BytesStore(files.take) if files.random_access else None
        return RecordData(files.length, files.schema, store, files, bare=True, notes=files.notes, sources=files.sources)
