"""Unpacks a gzip, zstd, bzip2 or xz file from its start."""

import lzma
import re
from typing import Any, BinaryIO

from headrace.errors import InputError

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bzip2", ".xz": "xz"}
DECODER_BYTES = {"gzip": 600_000, "zstd": 9_000_000, "bzip2": 5_000_000, "xz": 10_000_000}  # At usual settings.
MAGIC_BYTES = 10
_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # Parallel compressors begin with a frame to skip.
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\0",
}


def codec_of(head: bytes) -> str | None:
    """Return the compression that a file's first bytes show, if any."""
    return next((codec for codec, magic in _MAGIC.items() if re.match(magic, head)), None)


def without_compression(name: str) -> str:
    """Return a file's name without the suffix of its compression."""
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix.lower() in COMPRESSIONS else name


class Unpacking:
    """A reader of what a compressed file holds. A fault is an `InputError` that names `origin`."""

    def __init__(self, file: BinaryIO, codec: str, origin: object) -> None:
        self._file, self._codec, self._origin = file, codec, origin
        self._reader: Any
        if codec == "gzip":
            from isal import igzip

            self._reader = igzip.IGzipFile(fileobj=file, mode="rb")  # type: ignore[no-untyped-call]
        elif codec == "xz":
            self._reader = lzma.LZMAFile(file)  # noqa: SIM115
        else:
            import pyarrow as pa

            self._reader = pa.CompressedInputStream(pa.PythonFile(file, "r"), codec.replace("bzip2", "bz2"))

    def read(self, size: int) -> bytes:
        """Return the next `size` bytes, or fewer only at the end."""
        try:
            data: bytes = self._reader.read(size)
        except (InputError, MemoryError):
            raise
        except Exception as error:
            raise self._fault(error) from error
        if len(data) < size and self._file.read(1 << 16).strip(b"\0"):  # Python's xz stops at what it cannot read.
            raise self._fault(ValueError("more follows its end"))
        return data

    def _fault(self, error: Exception) -> InputError:
        origin, codec, words = self._origin, self._codec, str(error).rstrip(".")
        if isinstance(error, EOFError) or "Truncated" in words:
            return InputError(f"{origin} is cut short: its {codec} data stops midway. Copy it again.")
        if "too much memory" in words:
            return InputError(f"{origin} has a zstd window of over 128 MiB. Unpack it first: zstd -d --long=31")
        return InputError(f"{origin} is damaged: its {codec} data is wrong ({words}). Copy it again.")
