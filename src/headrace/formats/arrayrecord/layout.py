"""The format's constants, the tables that the kernels share, and the ways in which a file can be damaged.

    signature | chunk | chunk | ... | index (one chunk) | padding | postscript (the last 64 KiB)

A chunk is a header and data, each with a checksum. At every multiple of 64 KiB a block header interrupts it.
The data of a plain chunk is a codec's letter, the records' sizes and the records' bytes.
"""

import struct
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError

Bytes = NDArray[np.uint8]
Integers = NDArray[np.int64]
Table = NDArray[np.void]

SIGNATURE = bytes.fromhex(
    "83af70d10d884a3f 0000000000000000 4000000000000000 91bac23c9287e1a9"
    "0000000000000000 e19f13c0e9b1c372 7300000000000000 0000000000000000"
)
MAGIC = 0x71930E704FDAE05E
BLOCK = 1 << 16
BLOCK_HEADER = 24
CHUNK_HEADER = 40
# A header's checksum, the data's size and checksum, kind and records, and decoded size; then the data's codec.
HEAD = struct.Struct("<qQqQQB")
PLAIN, TRANSPOSED = b"rt"
UNCOMPRESSED, BROTLI, SNAPPY, ZSTD = b"\0bsz"
LONGEST_VARINT = 10
LARGEST = 1 << 40  # Of any length that a file states, so that sums of lengths cannot overflow.
ANY = -1
STAMP = 8  # Bytes of the index's checksum, which tell whether a file is still the same.


def _table(*names: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.int64) for name in names], align=True)


FILE = _table(
    "start",  # The number of its first record, among all files.
    "stop",
    "first_chunk",  # Where its chunks' positions begin, among all files.
    "group",  # Records in each chunk but the last.
    "mean",  # The decoded bytes of a chunk.
    "largest",
    "transposed",
    "name",  # Where its path begins, among all paths.
    "stamp_at",
    "stamp",
)
CHUNK = _table(
    "file",
    "position",
    "span",  # The bytes up to the next chunk.
    "record",  # The number of its first record in its file.
    "count",  # Its records, or ANY before it has been read.
    "largest",  # The most that it may decode to.
    "rows_start",  # Its part of the list of wanted rows.
    "rows_stop",
    "at",  # Where it lies in memory.
    "fetched",
    "codec",  # From here on, they are known once it has been verified.
    "sizes_at",
    "sizes_stored",
    "sizes_decoded",
    "values_at",
    "values_stored",
    "values_decoded",
)

SOUND, BAD_BLOCK, BAD_HEADER, BAD_DATA, BAD_KIND, BAD_LENGTH, BAD_CODEC, BAD_STREAM, BAD_SIZES, BAD_INDEX = range(10)
_FAULTS = {
    BAD_BLOCK: "has a block header that fails its checksum",
    BAD_HEADER: "has a header that fails its checksum",
    BAD_DATA: "fails its checksum",
    BAD_KIND: "is not of the kind that belongs there",
    BAD_LENGTH: "states a length that does not fit the file",
    BAD_CODEC: "names a compression other than zstd, brotli and snappy",
    BAD_STREAM: "does not decompress to the size that it states",
    BAD_SIZES: "has record sizes that do not add up",
    BAD_INDEX: "does not describe the file",
}


class Fault(Exception):
    """Damage in a known chunk. Whoever knows the file turns it into an error for the user."""

    def __init__(self, kind: int, chunk: np.void) -> None:
        self.kind, self.chunk = kind, chunk

    def in_records(self, path: Path) -> InputError:
        first, last = int(self.chunk["record"]), int(self.chunk["record"] + self.chunk["count"] - 1)
        records = f"record {first:,}" if first == last else f"records {first:,} to {last:,}"
        return self.in_part(path, f"the chunk with {records}")

    def in_part(self, path: Path, part: str) -> InputError:
        return InputError(
            f"{path} is damaged: {part}, at byte {int(self.chunk['position']):,}, {_FAULTS[self.kind]}. "
            "Copy the file again, or write it anew."
        )


def one_chunk(**fields: int) -> Table:
    chunks = np.zeros(1, CHUNK)
    for name, value in fields.items():
        chunks[name] = value
    return chunks


def unreadable(path: Path, error: OSError) -> InputError:
    return InputError(f"{path} cannot be read: {error.strerror or error}.")
