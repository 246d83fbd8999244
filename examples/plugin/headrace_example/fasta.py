"""A record format: FASTA, the text format of DNA and protein sequences.

    >P69905 Hemoglobin subunit alpha
    MVLSPADKTNVKAAWGKVGAHAGEYGAEALERMF
    LSFPTTKTYFPHF

With this package installed, `hr.records("proteins/")` gives rows with an `id`, a `description` and a `sequence`. The
code below reads one file. Folders, patterns, URLs, gzip, shuffling, resuming and the command line come from Headrace.
"""

import array
import re
import zlib
from collections.abc import Sequence

import headrace as hr
from headrace.extend import ByteSource, RecordFormat, register

_SCAN_BYTES = 4 << 20
_RECORD_START = re.compile(rb"\n>")


@register
class Fasta(RecordFormat):
    name = "fasta"
    suffixes = (".fasta", ".fa", ".fna", ".faa")

    def open(self, source: ByteSource) -> "FastaRecords":
        return FastaRecords(source)


class FastaRecords:
    """The records of one file, as an `IndexedSource`. One pass finds where each begins, so any can be read alone."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._offsets = array.array("q")  # Where each record begins, and then where the last ends.
        self._checksum = 0
        offset, last_byte = 0, b"\n"
        while piece := source.read(offset, _SCAN_BYTES):
            if not self._offsets and piece.lstrip()[:1] not in (b">", b""):
                raise hr.InputError(f"{source} is not FASTA: its first line does not start with '>'. Leave it out.")
            # A record may begin at the very start of a piece, so the byte before it is searched too.
            self._offsets.extend(offset + match.start() for match in _RECORD_START.finditer(last_byte + piece))
            self._checksum = zlib.crc32(piece, self._checksum)
            offset, last_byte = offset + len(piece), piece[-1:]
        self._offsets.append(offset)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def read(self, indices: Sequence[int]) -> list[dict[str, str]]:
        rows = []
        with self._source.open() as file:
            for index in indices:
                start, stop = self._offsets[index : index + 2]
                file.seek(start)
                rows.append(self._parse(file.read(stop - start), start, stop))
        return rows

    def identity(self) -> list[int]:
        """Return what tells this file from others. It holds no path or time, so that the data may be moved."""
        return [self._offsets[-1], self._checksum]

    def _parse(self, record: bytes, start: int, stop: int) -> dict[str, str]:
        if len(record) != stop - start or not record.startswith(b">"):
            raise hr.InputError(f"{self._source} has changed since it was opened. Call records again.")
        try:
            header, _, body = record[1:].decode().partition("\n")
        except UnicodeDecodeError as error:
            raise hr.InputError(f"{self._source} is not UTF-8 at byte {start + 1 + error.start:,}.") from error
        name, description = [*header.strip().split(maxsplit=1), "", ""][:2]
        return {"id": name, "description": description, "sequence": "".join(body.split())}
