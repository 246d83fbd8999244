"""Opens files as each format's own reader, for tests of what lies below `records`."""

from headrace.datasets.open_budget import OpenBudget
from headrace.formats.arrayrecord.reader import ArrayRecordFiles
from headrace.storage.byte_source import byte_sources
from headrace.tables.record_format import format_by_name, format_named


def open_text(paths, columns, threads, budget=None):
    return format_by_name(paths[0]).open_table(byte_sources(paths), columns, threads, budget or OpenBudget()).blocks


def open_parquet(paths):
    return format_named("parquet").open_table(byte_sources(paths), None, 1, OpenBudget()).blocks


def open_array_record(paths):
    return ArrayRecordFiles(byte_sources(paths))
