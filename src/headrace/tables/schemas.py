"""Chooses columns, and checks that all the files of a source have the same."""

import contextlib
import difflib
from collections.abc import Iterator, Sequence

import pyarrow as pa

from headrace.errors import InputError
from headrace.storage.byte_source import ByteSource


def chosen(names: Sequence[str], columns: Sequence[str] | None, origin: object) -> list[int]:
    """Return the places of `columns` among `names`."""
    for column in columns or ():
        if column not in names:
            guess = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(column, names, 1))
            raise InputError(f"{origin} has no column {column!r}.{guess} Its columns are {list(names)}.")
        if names.count(column) > 1:
            raise InputError(f"{origin} has {names.count(column)} columns named {column!r}. Leave that one out.")
    return list(range(len(names))) if columns is None else [names.index(column) for column in columns]


class CommonSchema:
    """The schema that files share. They may differ in the order of their columns, and in those not read."""

    def __init__(self, columns: Sequence[str] | None) -> None:
        self.schema = pa.schema([])
        self._columns = columns
        self._first: ByteSource | None = None

    def places(self, source: ByteSource, schema: pa.Schema, *, has_rows: bool) -> list[int]:
        """Check a file's schema, and return the places of the common columns in it."""
        if not has_rows:  # Its types may never have been settled, and it may have no columns at all.
            if not self._first and len(schema):
                self.schema = pa.schema([schema.field(at) for at in chosen(schema.names, self._columns, source)])
            return []
        if not self._first:
            places, self._first = chosen(schema.names, self._columns, source), source
            self.schema = pa.schema([schema.field(at) for at in places], schema.metadata if not self._columns else None)
            return places
        names = self.schema.names
        if self._columns is None and sorted(schema.names) != sorted(names):
            raise InputError(
                f"The schemas differ: {source} has the columns {schema.names}, and {self._first} has {names}. "
                "Choose the ones that they share with columns=, or read the files separately."
            )
        places = chosen(schema.names, None if schema.names == names else names, source)
        for column, (ours, at) in enumerate(zip(self.schema, places, strict=True)):
            if (theirs := schema.field(at)).type != ours.type:
                raise InputError(
                    f"The schemas differ: column {ours.name!r} is {theirs.type} in {source}, and {ours.type} in "
                    f"{self._first}. Leave it out with columns=, or read the files separately."
                )
            if theirs.nullable and not ours.nullable:
                self.schema = self.schema.set(column, ours.with_nullable(True))
        return places


@contextlib.contextmanager
def reading(source: ByteSource, place: str) -> Iterator[None]:
    """Turn whatever pyarrow raises within the block into an error that names the file and the place."""
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, OverflowError, MemoryError) as error:
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"Cannot read {source}: {error.strerror}.") from error
        raise InputError(
            f"{source} is cut short or damaged, in {place}: {str(error).strip().rstrip('.')}. Copy or make it again."
        ) from error
