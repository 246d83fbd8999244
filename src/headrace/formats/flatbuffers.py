"""Reads the few fields of Arrow's metadata that pyarrow does not show. That metadata is FlatBuffers."""

import struct
from typing import Any, NamedTuple


class FlatBuffersTable(NamedTuple):
    """A FlatBuffers table. A field is named by its number in the schema. Damage raises `struct.error`."""

    content: bytes
    start: int

    @classmethod
    def root(cls, content: bytes) -> "FlatBuffersTable":
        return cls(content, struct.unpack_from("<I", content)[0])

    def table(self, field: int) -> "FlatBuffersTable | None":
        return None if (at := self._target(field)) is None else FlatBuffersTable(self.content, at)

    def structs(self, field: int, form: str) -> list[tuple[Any, ...]]:
        """Return a vector of structs, each unpacked by the `struct` format."""
        if (at := self._target(field)) is None:
            return []
        size = struct.calcsize(form) * self._number("<I", at)
        return list(struct.iter_unpack(form, self.content[at + 4 : at + 4 + size]))

    def _target(self, field: int) -> int | None:
        fields, slot = self.start - self._number("<i", self.start), 4 + 2 * field
        if slot >= self._number("<H", fields) or not (offset := self._number("<H", fields + slot)):
            return None
        return self.start + offset + self._number("<I", self.start + offset)

    def _number(self, form: str, at: int) -> int:
        return int(struct.unpack_from(form, self.content, at)[0])
