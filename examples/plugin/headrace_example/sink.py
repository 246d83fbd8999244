"""A sink that writes a pipeline's rows to an SQLite database, in a table named `rows`.

    hr.records("corpus/").map(clean).write("corpus.sqlite")
    headrace convert corpus/ corpus.sqlite

Headrace runs the pipeline, resumes it after a kill, shares it among machines, and moves the finished file into place.
The sink only stores groups of rows, and joins them.
"""

import contextlib
import os
import sqlite3
import uuid

import pyarrow as pa

import headrace as hr
from headrace.extend import Sink, Stored, register


@register
class SqliteSink(Sink[pa.Table]):
    """Stores each group of rows as a small database, and then copies them all into one."""

    suffixes = (".sqlite",)

    def write(self, key: str, value: pa.Table) -> None:
        # A key may be written twice, even at once. So each call works under a name of its own, and then renames.
        draft = self.folder / f"draft-{uuid.uuid4().hex}"
        with contextlib.closing(sqlite3.connect(draft)) as database, database:
            database.execute(f"CREATE TABLE rows ({', '.join(map(_declaration, value.schema))})")
            rows = zip(*(column.to_pylist() for column in value.columns), strict=True)
            database.executemany(f"INSERT INTO rows VALUES ({', '.join('?' * value.num_columns)})", rows)
        os.replace(draft, self.folder / f"group-{key}")

    def commit(self, stored: Stored) -> None:
        # Other instances may have written the groups, so the folder says which there are. Keys sort in the rows' order.
        first, *others = sorted(self.folder.glob("group-*"))
        output = self.folder / self.path.name
        output.write_bytes(first.read_bytes())  # This starts afresh, in case an earlier commit was cut off.
        with contextlib.closing(sqlite3.connect(output, isolation_level=None)) as database:
            database.execute("PRAGMA journal_mode = OFF")
            database.execute("PRAGMA synchronous = OFF")  # Headrace syncs the finished file.
            for group in others:
                database.execute("ATTACH ? AS part", [str(group)])
                database.execute("INSERT INTO main.rows SELECT * FROM part.rows")
                database.execute("DETACH part")


def _declaration(column: pa.Field) -> str:
    """Return a column's quoted name and its type in SQL."""
    kinds = {
        "INTEGER": pa.types.is_integer(column.type) or pa.types.is_boolean(column.type),
        "REAL": pa.types.is_floating(column.type),
        "TEXT": pa.types.is_string(column.type) or pa.types.is_large_string(column.type),
        "BLOB": pa.types.is_binary(column.type) or pa.types.is_null(column.type),
    }
    if not any(kinds.values()):
        raise hr.InputError(
            f"SQLite cannot hold the column {column.name!r}, of type {column.type}. Convert it to text or a number."
        )
    name = column.name.replace('"', '""')
    return f'"{name}" {max(kinds, key=kinds.__getitem__)}'
