"""WebDataset tars. A plain tar is indexed and read in any order. A compressed one is a stream.

The headers are parsed here because `tarfile` is several times slower, and takes a damaged header or a missing end for
the end of the archive.
"""

import contextlib
import io
import itertools
import os
import posixpath
import re
import tarfile
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np

from headrace.datasets.sources import IndexedSource, StreamSource
from headrace.errors import InputError, UsageError, warn
from headrace.formats.archives.samples import (
    KEY,
    IndexedArchive,
    Member,
    Row,
    SampleIndex,
    columns_among,
    decoded,
    no_samples,
    reading,
    split_name,
)
from headrace.storage.byte_source import ByteSource
from headrace.storage.compression import Unpacking, codec_of
from headrace.tables.record_format import RecordFormat
from headrace.units import format_size

_BLOCK = tarfile.BLOCKSIZE
_ZEROS = bytes(_BLOCK)
_FILES = (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE)
_LINKS = (tarfile.LNKTYPE, tarfile.SYMTYPE)
_BODILESS = (*_LINKS, tarfile.DIRTYPE, tarfile.CHRTYPE, tarfile.BLKTYPE, tarfile.FIFOTYPE)
_PAX = (tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE)
_LONG = {tarfile.GNUTYPE_LONGNAME: b"path", tarfile.GNUTYPE_LONGLINK: b"linkpath"}
_RANGE, _MOST_SHARDS = re.compile(r"\{(\d{1,18})\.\.(\d{1,18})\}"), 1_000_000
_MOST_LINKS = 8  # In a chain.
_MOST_HEADER_BYTES, _MOST_PADDING_BYTES = 16 << 20, 2 << 20
_LOCAL_BUFFER_BYTES, _REMOTE_BUFFER_BYTES, _PIECE_BYTES = 8 << 10, 1 << 20, 256 << 10
_CHUNK_BYTES, _LOOK_BYTES, _MOST_STREAMED_MEMBER_BYTES = 1 << 20, 32 << 20, 1 << 30
_GATHER_BYTES, _MOST_PASSES = 8 << 20, 16  # Scattered members are gathered in one pass for each so many bytes.


class Tar(RecordFormat):
    name, title = "tar", "WebDataset tar"
    suffixes = (".tar", ".tgz", ".tbz2", ".txz", ".tzst")
    unpacks = thread_safe = is_archive = True

    def open(self, source: ByteSource) -> IndexedSource | StreamSource:
        head = source.read(0, _BLOCK)  # A browser may unpack a download and keep its name, so names are not trusted.
        if not _is_header(head) and (codec := codec_of(head)):
            return _StreamedTar(source, codec, [source.size, zlib.crc32(head)])
        return _PlainTar(source)

    def align(self, sources: Sequence[Any], columns: Sequence[str] | None) -> Sequence[IndexedSource | StreamSource]:
        return type(sources[0]).aligned(sources, columns)  # type: ignore[no-any-return]


def shard_names(name: str) -> list[str]:
    """Return the names that WebDataset's "train-{000..127}.tar" stands for. Any other name stands for itself."""
    if not (found := _RANGE.search(name)) or not Tar().has_name(name) or os.path.lexists(name):
        return [name]
    first, last = found.groups()
    if not 0 <= int(last) - int(first) < _MOST_SHARDS:
        raise UsageError(f"{name} has the range {found[0]}. Give one that goes upwards, by less than {_MOST_SHARDS:,}.")
    numbers = (str(number).zfill(len(first)) for number in range(int(first), int(last) + 1))
    return [each for number in numbers for each in shard_names(name[: found.start()] + number + name[found.end() :])]


class _TarEntry(NamedTuple):
    name: str
    offset: int
    size: int
    link: str | None  # The name of the member whose content it has.


def _is_header(block: bytes) -> bool:
    """Return whether a block has a header's checksum. The low half of Adler-32 is one more than the bytes' sum."""
    try:
        stated = int(block[148:156].partition(b"\0")[0], 8) + sum(block[148:156]) - 8 * ord(" ")
    except ValueError:
        return False
    return len(block) == _BLOCK and (zlib.adler32(block) & 0xFFFF) == (stated + 1) % 65521


def _pax_fields(body: bytes) -> dict[bytes, bytes]:
    """Return the records of a pax header, each of which is "LENGTH name=value" and a newline."""
    fields, at = {}, 0
    while at < len(body) and body[at]:
        space = body.index(b" ", at)
        if (end := at + int(body[at:space])) <= space:
            raise ValueError("A pax record is shorter than its own length.")
        name, _, fields[name] = body[space + 1 : end - 1].partition(b"=")
        at = end
    return fields


def _entries(read: Callable[[int, int], bytes], source: ByteSource) -> Iterator[_TarEntry]:
    """Yield the files and links. `read(offset, size)` only ever goes forward. Tars that were joined by cat are one."""
    at, zeros, stated = 0, 0, dict[bytes, bytes]()
    while len(block := read(at, _BLOCK)) == _BLOCK:
        at += _BLOCK
        if block == _ZEROS:
            if (zeros := zeros + _BLOCK) > _MOST_PADDING_BYTES:
                raise InputError(
                    f"{source} has only zeros from byte {at - zeros:,} on, so it is incomplete. Copy it again."
                )
            continue
        zeros, kind = 0, block[156:157]
        try:
            if not _is_header(block):
                raise ValueError
            is_binary = block[124] == 0x80  # GNU's form for 8 GiB and more.
            size = int.from_bytes(block[125:136]) if is_binary else int(block[124:136].partition(b"\0")[0] or b"0", 8)
            is_extension = kind in _PAX or kind in _LONG
            size = 0 if kind in _BODILESS else size if is_extension else int(stated.get(b"size", size))
            if size < 0 or (is_extension and size > _MOST_HEADER_BYTES):
                raise ValueError
            if is_extension and len(body := read(at, size)) == size:
                stated |= _pax_fields(body) if kind in _PAX else {_LONG[kind]: body.partition(b"\0")[0]}
        except ValueError:
            problem = (
                "is no tar file" if at == _BLOCK else f"is damaged at byte {at - _BLOCK:,}, where a header should be"
            )
            raise InputError(f"{source} {problem}. Copy or make it again.") from None
        if not is_extension:
            if entry := _entry(block, stated, at, size, source):
                yield entry
            stated = {}
        at += size + -size % _BLOCK
    if not zeros:
        raise _cut_short(source)


def _entry(block: bytes, stated: dict[bytes, bytes], at: int, size: int, source: ByteSource) -> _TarEntry | None:
    """Return the file or link that a header describes, with what the headers before it have stated."""
    kind, path = block[156:157], block[:100].partition(b"\0")[0]
    if block[345] and block[257:263] == b"ustar\0":  # GNU's own format keeps times there.
        path = block[345:500].partition(b"\0")[0] + b"/" + path
    name = (stated.get(b"path") or path).decode(errors="backslashreplace")
    if kind == tarfile.GNUTYPE_SPARSE or b"GNU.sparse.major" in stated or b"GNU.sparse.size" in stated:
        raise InputError(f"{source} holds {name} as a sparse file. Pack it again without --sparse (-S).")
    if kind in _LINKS:
        link = (stated.get(b"linkpath") or block[157:257].partition(b"\0")[0]).decode(errors="backslashreplace")
        return _TarEntry(
            name, at, 0, posixpath.join(posixpath.dirname(name), link) if kind == tarfile.SYMTYPE else link
        )
    return _TarEntry(name, at, size, None) if kind in _FILES else None


def _members(entries: Callable[[], Iterator[_TarEntry]], source: ByteSource) -> Iterator[Member]:
    """Yield each entry with its place, which for a link is that of its target. Links take a second pass."""
    named: dict[str, _TarEntry] = {}
    for entry in entries():
        target: _TarEntry | None = entry
        if entry.link is not None and split_name(entry.name):
            named = named or {posixpath.normpath(each.name): each for each in entries()}
            for _ in range(_MOST_LINKS):
                target = named.get(posixpath.normpath(target.link)) if target and target.link else target
            if not target or target.link is not None:
                raise InputError(
                    f"{source} holds {entry.name} only as a link to {entry.link}, which is no file in it. Pack it "
                    "again with tar --dereference (-h)."
                )
        assert target
        yield entry.name, (target.offset, target.size, target.size)


def _cut_short(source: ByteSource) -> InputError:
    return InputError(f"{source} is cut short: it stops before the mark that ends a tar. Copy or make it again.")


class _PlainTar(IndexedArchive):
    def members(self) -> Iterator[Member]:
        return _members(self._list, self.source)

    def _list(self) -> Iterator[_TarEntry]:
        end, ahead = self.source.size, _LOCAL_BUFFER_BYTES if self.source.local_path else _REMOTE_BUFFER_BYTES
        with self.source.open() as raw, io.BufferedReader(cast(Any, raw), ahead) as file:

            def read(offset: int, size: int) -> bytes:
                file.seek(min(offset, end))
                return file.read(size)

            yield from _entries(read, self.source)


class _Unpacked:
    """Reads ranges of what a compressed file holds, each at or after the end of the one before."""

    def __init__(self, source: ByteSource, codec: str, stack: contextlib.ExitStack) -> None:
        stack.enter_context(reading(source))
        size = _PIECE_BYTES if source.local_path else 2 * _REMOTE_BUFFER_BYTES
        file = stack.enter_context(io.BufferedReader(cast(Any, stack.enter_context(source.open())), size))
        self._source, self._unpacking = source, Unpacking(cast(BinaryIO, file), codec, source)
        self._piece, self._start = b"", 0

    def read(self, offset: int, size: int) -> bytes:
        at = offset - self._start
        while at >= len(self._piece) and self._next_piece():
            at = offset - self._start
        parts = [self._piece[at : at + size]]
        while (missing := offset + size - self._start - len(self._piece)) > 0 and self._next_piece():
            parts.append(self._piece[:missing])
        return b"".join(parts)

    def content(self, name: str, offset: int, size: int) -> bytes:
        if size > _MOST_STREAMED_MEMBER_BYTES:
            raise InputError(
                f"{name} in {self._source} has {format_size(size)}, and a member of a compressed tar may have "
                f"{format_size(_MOST_STREAMED_MEMBER_BYTES)}. Unpack it."
            )
        if len(content := self.read(offset, size)) < size:
            raise _cut_short(self._source)
        return content

    def _next_piece(self) -> bool:
        if piece := self._unpacking.read(_PIECE_BYTES):
            self._start, self._piece = self._start + len(self._piece), piece
        return bool(piece)


class _StreamedTar:
    """The samples of a compressed tar, as one split. A state is the number of samples that have been read.

    Samples are given as they pass, for as long as each has every suffix. One that does not may have its other members
    anywhere, so the rest of the file is then read by its index.
    """

    def __init__(self, source: ByteSource, codec: str, identity: object) -> None:
        self._source, self._codec, self._identity = source, codec, identity
        self._suffixes: set[str] | None = None  # Those that a sample is expected to have.
        self._columns, self._is_chosen = list[str](), False

    @staticmethod
    def aligned(tars: Sequence["_StreamedTar"], columns: Sequence[str] | None) -> Sequence["_StreamedTar"]:
        """Give all the tars the chosen columns, or else the suffixes in the first 32 MiB of them."""
        suffixes, keys, room, left_out = set[str](), set[str](), _LOOK_BYTES, ""
        for tar in tars:
            with contextlib.closing(tar._list()) as entries:
                used = 0
                for entry in entries:
                    if parts := split_name(entry.name):
                        if used > room and parts[0] not in keys:
                            break
                        keys.add(parts[0])
                        suffixes.add(parts[1])
                    else:
                        left_out = entry.name
                    used = entry.offset + entry.size
            if (room := room - max(used, _CHUNK_BYTES)) <= 0:
                break
        if left_out and not keys:
            raise no_samples(tars[0]._source, left_out)
        if room <= 0 and (unseen := sorted({*(columns or ())} - {KEY, *suffixes})):
            warn(
                f"The first samples of {tars[0]._source} have {sorted(suffixes)}, and no {unseen[0]!r}, "
                "so that column is None in them."
            )
            suffixes.update(unseen)
        shared = columns_among(suffixes, len(keys) if room > 0 else _LOOK_BYTES, columns, tars[0]._source)
        for tar in tars:
            tar._suffixes, tar._columns, tar._is_chosen = suffixes, shared, columns is not None
        return tars

    def splits(self) -> list[None]:
        return [None]

    def identity(self) -> object:
        return self._identity

    def read(self, split: None, state: int | None) -> Iterator[tuple[list[Row], int]]:
        if self._suffixes is None:
            self.aligned([self], None)
        done = yield from self._as_they_pass(state or 0)
        if done is not None:
            yield from self._by_index(max(done, state or 0))

    def _list(self) -> Generator[_TarEntry, None, None]:
        with contextlib.ExitStack() as stack:
            yield from _entries(_Unpacked(self._source, self._codec, stack).read, self._source)

    def _as_they_pass(self, start: int) -> Generator[tuple[list[Row], int], None, int | None]:
        """Yield the samples from `start` on. Return the number of the first that is irregular, if there is one."""
        assert self._suffixes is not None
        rows, done, size, blank = list[Row](), 0, 0, dict.fromkeys([KEY, *self._columns])
        row, lacking, is_regular = blank, set[str](), True
        with contextlib.ExitStack() as stack:
            file = _Unpacked(self._source, self._codec, stack)
            for entry in _entries(file.read, self._source):
                if not (parts := split_name(entry.name)):
                    continue
                key, suffix = parts
                if not lacking:
                    row, lacking = {**blank, KEY: key}, set(self._suffixes)
                if not (is_regular := key == row[KEY] and suffix in lacking and entry.link is None):
                    break
                lacking.remove(suffix)
                if done >= start and suffix in blank:
                    row[suffix] = decoded(file.content(entry.name, entry.offset, entry.size), key, suffix, self._source)
                    size += entry.size + _BLOCK
                if not lacking:
                    rows += [row] * (done >= start)
                    done += 1
                    if size >= _CHUNK_BYTES or len(rows) * _BLOCK >= _CHUNK_BYTES:
                        yield rows, done
                        rows, size = [], 0
        if rows:
            yield rows, done
        return None if is_regular and not lacking else done

    def _by_index(self, start: int) -> Iterator[tuple[list[Row], int]]:
        index = SampleIndex.kept(self._source, lambda: _members(self._list, self._source))
        if not self._is_chosen and (late := sorted({*index.suffixes} - {*self._columns})):
            raise InputError(
                f"{self._source} has members that end in .{late[0]}, which the first samples lack. Compressed tars "
                f"take their columns from those, so name them all: columns={[KEY, *self._columns, *late]}."
            )
        bounds = self._chunk_bounds(index)
        with contextlib.ExitStack() as stack:
            file, reached = _Unpacked(self._source, self._codec, stack), 0

            def fetch(members: list[Member]) -> Iterator[bytes]:
                nonlocal file, reached
                if members and members[0][1][0] < reached:
                    stack.close()
                    file = _Unpacked(self._source, self._codec, stack)
                for (offset, size, _), same in itertools.groupby(members, lambda member: member[1]):
                    names, reached = [name for name, _ in same], offset + size
                    yield from [file.content(names[0], offset, size)] * len(names)

            for first, stop in itertools.pairwise(bounds):
                if stop > start:
                    yield index.rows(range(max(first, start), stop), self._columns, fetch, self._source), stop

    def _chunk_bounds(self, index: SampleIndex) -> list[int]:
        """Cut the samples into chunks that few passes over the file can read, or refuse the file."""
        offsets, sizes = index.places[:, :, 0], np.cumsum(index.places[:, :, 1].sum(axis=1) + _BLOCK)
        firsts, lasts = np.where(offsets < 0, 1 << 62, offsets).min(axis=1), offsets.max(axis=1)
        for size in (_CHUNK_BYTES, _GATHER_BYTES):
            starts = np.flatnonzero(np.diff(sizes // size, prepend=-1))
            passes = 1 + np.sum(np.minimum.reduceat(firsts, starts)[1:] <= np.maximum.reduceat(lasts, starts)[:-1])
            if passes <= (1 if size == _CHUNK_BYTES else _MOST_PASSES):
                return [*starts.tolist(), len(sizes)]
        raise InputError(
            f"In {self._source} the files of one sample, such as {index.key(int(np.argmax(lasts - firsts)))!r}, lie "
            "far apart, and a compressed tar can only be read in order. Decompress it to a plain .tar, or pack it "
            "again with tar --sort=name --dereference --hard-dereference."
        )
