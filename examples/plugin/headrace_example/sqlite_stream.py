"""A stream: the rows of a SQLite table, read in pages of rising row ids.

    table = SqliteTable("reviews.sqlite", "reviews")
    loader = hr.stream(table).shuffle(seed=0, window=10_000).shard().batch(32).loader()

The class says how to cut the table into splits, and how to read on from a place in one. Headrace reads the splits in
parallel within the memory budget, divides them among ranks, shuffles, resumes, and writes them out in parts.
"""

import contextlib
import itertools
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headrace.extend import StreamSource


class SqliteTable(StreamSource):
    """One table of a database, cut into `splits` ranges of row ids. Each row is a dict of its columns."""

    def __init__(self, path: str | os.PathLike[str], table: str, *, splits: int = 16, page_rows: int = 256) -> None:
        # With `files`, a write never replaces the database, and writes and loaders' states notice when it changes.
        self.files = [Path(path).absolute()]
        self._table = '"' + table.replace('"', '""') + '"'
        self._splits, self._page_rows = splits, page_rows

    def splits(self) -> list[tuple[int, int]]:
        """Return the first and the last row id of each split."""
        with self._connect() as database:
            first, last = database.execute(f"select min(rowid), max(rowid) from {self._table}").fetchone()
        if first is None:
            return []
        bounds = sorted({first + (last + 1 - first) * number // self._splits for number in range(self._splits + 1)})
        return [(start, stop - 1) for start, stop in itertools.pairwise(bounds)]

    def read(self, split: tuple[int, int], state: int | None) -> Iterator[tuple[list[dict[str, Any]], int]]:
        """Yield a split's pages. The state is the last row id that was read."""
        first, last = split
        after = first - 1 if state is None else state
        query = f"select rowid, * from {self._table} where rowid > ? and rowid <= ? order by rowid limit ?"
        with self._connect() as database:
            while page := (cursor := database.execute(query, (after, last, self._page_rows))).fetchall():
                names = [column[0] for column in cursor.description[1:]]
                after = page[-1][0]
                yield [dict(zip(names, row[1:], strict=True)) for row in page], after

    def identity(self) -> list[Any]:
        """Return what decides the rows and their splits, beside the content of `files`."""
        return [self._table, self._splits]

    def _connect(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        # Each split has a connection of its own. Its pages are read one at a time, but not always on one thread.
        address = f"{self.files[0].as_uri()}?mode=ro"
        return contextlib.closing(sqlite3.connect(address, uri=True, check_same_thread=False))
