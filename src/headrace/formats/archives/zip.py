"""Zips of samples. Each member is compressed alone, so any zip is read in any order."""

import bz2
import contextlib
import io
import lzma
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, cast

from headrace.datasets.sources import IndexedSource
from headrace.errors import InputError
from headrace.formats.archives.samples import IndexedArchive, Member, split_name
from headrace.storage.byte_source import ByteSource
from headrace.tables.record_format import RecordFormat

_HEADER = struct.Struct("<4s22xHH")  # A member's own header ends with the lengths of its name and its extra field.
_MOST_HEADER_BYTES = _HEADER.size + 2 * 0xFFFF
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800


class Zip(RecordFormat):
    name, suffixes = "zip", (".zip",)
    thread_safe = is_archive = True

    def open(self, source: ByteSource) -> IndexedSource:
        return _ZipSamples(source)

    def align(self, sources: Sequence[Any], columns: Sequence[str] | None) -> Sequence[IndexedSource]:
        return IndexedArchive.aligned(sources, columns)


class _ZipSamples(IndexedArchive):
    """A member's place covers its own header, whose length the directory does not tell.

    Its method follows, and the CRCs of its content and of its name, which only that header can confirm.
    """

    def members(self) -> Iterator[Member]:
        with self.source.open() as raw:
            try:
                with io.BufferedReader(cast(Any, raw)) as file, zipfile.ZipFile(file) as archive:
                    listed = sorted(archive.infolist(), key=lambda info: info.header_offset)
                if listed and not 0 <= listed[0].header_offset <= listed[-1].header_offset < self.source.size:
                    raise ValueError("Its directory points outside it")
            except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
                raise InputError(f"{self.source} is cut short, damaged or no zip ({error}). Copy it again.") from None
        for info, end in zip(listed, [*(each.header_offset for each in listed[1:]), self.source.size], strict=False):
            if not (name := _name_of(info)).endswith("/"):
                if split_name(name):
                    self._check(name, info)
                length = min(end - info.header_offset, _MOST_HEADER_BYTES + info.compress_size)
                stored_name = info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8_NAME else "cp437")
                checks = info.compress_type, info.CRC, zlib.crc32(stored_name)
                yield name, (info.header_offset, length, min(info.file_size, 1 << 50), *checks)

    def _check(self, name: str, info: zipfile.ZipInfo) -> None:
        if info.flag_bits & _ENCRYPTED:
            problem = "is encrypted"
        elif stat.S_ISLNK(info.external_attr >> 16):
            problem = "is only a link"
        elif info.compress_type not in _METHODS:
            problem = f"is compressed by method {info.compress_type}, which is none of deflate, bzip2 and LZMA"
        else:
            return
        raise InputError(f"{name} in {self.source} {problem}. Unpack the zip, and pack it again with zip -r.")

    def content(self, name: str, place: Sequence[int], stored: bytes) -> bytes:
        from isal import isal_zlib

        _, _, size, method, *checksums = place
        with contextlib.suppress(struct.error, cast(Any, isal_zlib.error), OSError, lzma.LZMAError):
            _, *lengths = _HEADER.unpack_from(stored)
            packed = memoryview(stored)[_HEADER.size + sum(lengths) :]
            if method == zipfile.ZIP_STORED or not size:
                content = bytes(packed[:size])
            elif method == zipfile.ZIP_DEFLATED:
                content = isal_zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, size)
            elif method == zipfile.ZIP_BZIP2:
                content = bz2.BZ2Decompressor().decompress(packed, size)
            else:  # The five bytes of LZMA's settings are all that a zip keeps of the header of an .lzma file.
                whole = b"".join([packed[4:9], b"\xff" * 8, packed[9:]])
                content = lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(whole, size)
            own_name = stored[_HEADER.size : _HEADER.size + lengths[0]]
            if len(content) == size and [isal_zlib.crc32(content), zlib.crc32(own_name)] == checksums:
                return content
        raise InputError(f"{name} in {self.source} is damaged: it does not match its checksum. Copy the zip again.")


def _name_of(info: zipfile.ZipInfo) -> str:
    """Return a member's name. macOS and Linux store UTF-8 without saying so, and PowerShell stores backslashes."""
    name = info.filename.replace("\\", "/")
    with contextlib.suppress(UnicodeError):
        return name if info.flag_bits & _UTF8_NAME else name.encode("cp437").decode()
    return name
