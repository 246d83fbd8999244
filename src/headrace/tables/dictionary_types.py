"""Changes the dictionary types within a schema, for where rows with different dictionaries come together."""

from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa


def types_within(kind: pa.DataType) -> Iterator[pa.DataType]:
    yield kind
    if isinstance(kind, pa.BaseExtensionType):
        yield from types_within(kind.storage_type)
    elif pa.types.is_dictionary(kind):
        yield from types_within(kind.value_type)
    else:
        for index in range(kind.num_fields):
            yield from types_within(kind.field(index).type)


def has_dictionary(kind: pa.DataType) -> bool:
    return any(map(pa.types.is_dictionary, types_within(kind)))


def with_wide_dictionaries(schema: pa.Schema) -> pa.Schema:
    """Return the schema with 32-bit indices or wider. pandas gives each file the narrowest that will do."""

    def widened(kind: pa.DataType) -> pa.DataType:
        return pa.dictionary(pa.int32(), kind.value_type, kind.ordered) if kind.index_type.bit_width < 32 else kind

    return _changed_schema(schema, widened)


def without_dictionaries(schema: pa.Schema) -> pa.Schema:
    return _changed_schema(schema, lambda kind: kind.value_type)


def batch_of(arrays: Sequence[pa.Array], schema: pa.Schema) -> pa.RecordBatch:
    """Return a batch with that schema, except where padding or wider indices have changed a type."""
    for index, array in enumerate(arrays):
        if array.type != schema.field(index).type:
            schema = schema.set(index, schema.field(index).with_type(array.type))
    return pa.RecordBatch.from_arrays(list(arrays), schema=schema)


def _changed_schema(schema: pa.Schema, change: Callable[[pa.DataType], pa.DataType]) -> pa.Schema:
    def changed(field: pa.Field) -> pa.Field:
        kind = field.type
        if pa.types.is_dictionary(kind):
            kind = change(kind)
        elif not has_dictionary(kind):
            return field
        elif pa.types.is_struct(kind):
            kind = pa.struct(map(changed, kind))
        elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
            kind = (pa.list_ if pa.types.is_list(kind) else pa.large_list)(changed(kind.value_field))
        return field.with_type(kind)

    return pa.schema(map(changed, schema), schema.metadata)
