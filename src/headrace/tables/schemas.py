"""Chooses columns, and finds the schema that all the files of a source fit."""

import contextlib
import difflib
import json
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from headrace.datasets.arrow import plain_type
from headrace.errors import InputError
from headrace.storage.byte_source import ByteSource
from headrace.tables.flat_types import is_list, number_type

_types = pa.types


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
    """The schema that holds the rows of all of a source's files.

    Files may differ in the order of their columns, in lacking some, and by types that widen without loss.
    """

    def __init__(self, columns: Sequence[str] | None, stated: Mapping[str, pa.DataType]) -> None:
        self.schema = pa.schema([])
        self._columns, self._stated = columns, stated
        self._first: ByteSource | None = None
        self._origins: dict[str, ByteSource] = {}  # The first file that has each column, chosen or not.
        self._classes: dict[str, tuple[ByteSource, list[str]]] = {}  # By column, with the first file that names them.
        self._variants: dict[str, pa.Schema] = {}  # The chosen columns as each kind of file has them.

    def add(self, source: ByteSource, schema: pa.Schema, *, has_rows: bool) -> list[int]:
        """Take a file's schema, and return the places of the chosen columns that it has."""
        names = schema.names
        present = None if self._columns is None else [name for name in self._columns if name in names]
        places = chosen(names, present, source)
        own = pa.schema([schema.field(at) for at in places], None if self._columns else schema.metadata)
        if not has_rows:  # Its types may never have been settled, and it may have no columns at all.
            self.schema = own if len(own) and not self._first else self.schema
            return []
        for name, classes in _classes_in(schema).items():
            first, known = self._classes.setdefault(name, (source, classes))
            if name in own.names and any(one != other for one, other in zip(known, classes, strict=False)):
                raise InputError(
                    f"Column {name!r} numbers its classes as {classes[:5]} in {source}, and as {known[:5]} in {first}. "
                    "Read the files separately, and map their numbers to one list."
                )
        if self._first and names != list(self._origins):
            check_alike(source, names, self._origins, self._columns)
        self._origins = {name: self._origins.get(name, source) for name in (*self._origins, *names)}
        if not self._first:
            self.schema, self._first = own, source
        elif not own.equals(self.schema):
            self.schema = self._widened(source, own)
        self._variants.setdefault(str([(field.name, field.type) for field in own]), own)
        return places

    def finish(self, origin: object) -> pa.Schema:
        """Return the schema, once every file has been added."""
        if self._first:
            chosen(list(self._origins), [*(self._columns or ()), *self._stated], origin)
        fields = [self.schema.field(name) for name in self._columns or () if name in self.schema.names]
        fields = [each.with_type(self._stated.get(each.name, each.type)) for each in fields or self.schema]
        self.schema = pa.schema(fields, self.schema.metadata)
        return self.schema

    @property
    def conversions(self) -> int:
        """The most columns of one file that have to be made or converted."""
        wanted = {(field.name, field.type) for field in self.schema}
        variants = ({(field.name, field.type) for field in own} for own in self._variants.values())
        return max((len(wanted - own) for own in variants), default=0)

    def _widened(self, source: ByteSource, own: pa.Schema) -> pa.Schema:
        ours, theirs = ({field.name: field for field in each} for each in (self.schema, own))
        if len(ours) < len(self.schema) or len(theirs) < len(own):
            raise InputError(
                f"The schemas of {source} and {self._first} differ, and one has columns of the same name. Choose "
                "others with columns=, or read the files separately."
            )
        fields = []
        for name, field in (theirs | ours).items():
            if name not in ours or name not in theirs:
                fields.append(field.with_nullable(True))
            elif (kind := self._stated.get(name) or widest(field.type, theirs[name].type)) is None:
                raise InputError(
                    f"The schemas differ: column {name!r} is {theirs[name].type} in {source}, and {field.type} in "
                    f"{self._origins[name]}. Choose its type with schema=, or leave it out with columns=."
                )
            else:
                fields.append(field.with_type(kind).with_nullable(field.nullable or theirs[name].nullable))
        order = list(ours | theirs)
        return pa.schema(sorted(fields, key=lambda field: order.index(field.name)), self.schema.metadata)


def _classes_in(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the names of the classes of each column that `datasets` has stored as a `ClassLabel`."""
    stored = (schema.metadata or {}).get(b"huggingface", b"")
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        features = json.loads(stored)["info"]["features"] if b"ClassLabel" in stored else {}
        labels = {name: each for name, each in features.items() if isinstance(each, dict) and "names" in each}
        return {name: list(each["names"]) for name, each in labels.items() if each.get("_type") == "ClassLabel"}
    return {}


def check_alike(
    file: object, names: Sequence[str], origins: Mapping[str, object], columns: Sequence[str] | None
) -> None:
    """Refuse a file that seems to be another table, or to spell a column differently, rather than to lack a column.

    `origins` has the first file with each of the earlier files' columns.
    """
    if names and origins and origins.keys().isdisjoint(names):
        raise InputError(
            f"{file} has the columns {list(names[:8])}, none of which {next(iter(origins.values()))} has. "
            "Leave it out, or read the files separately."
        )
    lacking = {_folded(name): name for name in origins.keys() - set(names)}
    for name in names:
        if name not in origins and (other := lacking.get(_folded(name))):
            if columns is None or name in columns or other in columns:
                raise InputError(
                    f"{file} has the column {name!r} where {origins[other]} has {other!r}. Give them one name, or "
                    "read the files separately."
                )


def _folded(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name.casefold())


def widest(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """Return a type that holds the values of both with the same meaning, or None if there is none."""
    if first == second or _types.is_null(second):
        return first
    if _types.is_null(first):
        return second
    if _types.is_dictionary(first) or _types.is_dictionary(second):
        return widest(*(each.value_type if _types.is_dictionary(each) else each for each in (first, second)))
    if _types.is_struct(first) and _types.is_struct(second):
        ours, theirs = ({field.name: field.type for field in each} for each in (first, second))
        kinds = {name: widest(kind, ours.get(name, kind)) for name, kind in (ours | theirs).items()}
        return None if None in kinds.values() else pa.struct(kinds)
    if is_list(first) and is_list(second):
        inner, large = widest(first.value_type, second.value_type), any(map(_types.is_large_list, (first, second)))
        return inner and (pa.large_list if large else pa.list_)(inner)
    if (one := number_type(first)) is not None and (other := number_type(second)) is not None:
        common = np.promote_types(one, other)
        integers = _types.is_integer(first) and _types.is_integer(second)
        return pa.int64() if integers and common.kind == "f" else pa.from_numpy_dtype(common)  # A cast checks the rest.
    if plain_type(first) == plain_type(second) in (pa.string(), pa.binary()):
        return pa.large_string() if plain_type(first) == pa.string() else pa.large_binary()
    families = (_types.is_timestamp, _types.is_duration, _types.is_time, _types.is_date, _types.is_decimal)
    if any(test(first) and test(second) for test in families):
        with contextlib.suppress(pa.ArrowException):  # Time zones may differ.
            both = [pa.schema([("", first)]), pa.schema([("", second)])]
            return pa.unify_schemas(both, promote_options="permissive")[0].type
    return None


def conformed(batch: pa.RecordBatch, schema: pa.Schema, origin: object) -> pa.RecordBatch:
    """Return a batch with the schema's columns and types. A column that it lacks is null."""
    if batch.schema.names == schema.names and batch.schema.types == schema.types:
        return batch
    columns, names = [], set(batch.schema.names)
    for field in schema:
        column = batch.column(field.name) if field.name in names else pa.nulls(batch.num_rows, field.type)
        try:
            columns.append(column if column.type == field.type else _cast(column, field.type))
        except pa.ArrowException as error:
            raise InputError(
                f"{origin}: column {field.name!r} is {column.type}, and cannot be read as {field.type} ({error}). "
                "Choose its type with schema=, or leave it out with columns=."
            ) from error
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _cast(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Cast a column, with the checks that Arrow leaves out: a float that overflows, and a number that is no truth."""
    import pyarrow.compute as pc

    before, after = column, (converted := column.cast(kind))
    while is_list(before.type) and is_list(after.type):
        before, after = before.flatten(), after.flatten()
    if number_type(before.type) is not None and _types.is_boolean(after.type):
        if pc.any(pc.not_equal(after.cast(before.type), before)).as_py():
            raise pa.ArrowInvalid("it holds other numbers than 0 and 1")
    elif number_type(before.type) is not None and _types.is_floating(after.type):
        old, new = (np.isinf(each.to_numpy(zero_copy_only=False)) for each in (before, after))
        if (new > old).any():
            raise pa.ArrowInvalid("a number is too large")
    return converted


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
