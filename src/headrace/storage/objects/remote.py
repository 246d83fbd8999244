"""One source in object storage: its memory for fetching ahead, and whether it needs a local copy."""

import contextlib
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import cast

from headrace.storage.objects.mirror import Mirror
from headrace.storage.objects.paths import ObjectPath
from headrace.storage.objects.prefetch import ReadAhead
from headrace.storage.objects.ranges import Ranges
from headrace.storage.objects.spans import ByteRange, cut
from headrace.storage.scratch import has_room, scratch_folder
from headrace.units import format_size

PAGE = 1_300_000  # A decoder takes in this much of a column before it gives the first row of it.
_LEAST_ROOM, _FIRST_ROOM, _MOST_ROOM = 2 << 20, 16 << 20, 128 << 20
_CONNECTIONS = 8 << 20  # What their buffers hold.
_PIECE = 1 << 20
_SMALL_RECORD = 256 << 10  # Below this, a request for each record costs more than the record does.
_KEEP = 'records(..., cache="FOLDER") keeps a copy for later runs and other ranks'


def within(spans: Iterable[tuple[Path, int, int]]) -> list[ByteRange]:
    """Damaged metadata may name bytes that an object does not have."""
    clipped = (ByteRange(cast(ObjectPath, path), start, min(stop, path.stat().st_size)) for path, start, stop in spans)
    return [span for span in clipped if 0 <= span.start < span.stop]


class Remote:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.ahead = ReadAhead(_FIRST_ROOM)
        self.ranges = Ranges(self.ahead)
        self.paths = [cast(ObjectPath, path).through(self.ranges) for path in paths]
        self.size = sum(path.stat().st_size for path in self.paths)
        self.name = f"{paths[0]}{f' and {len(paths) - 1:,} more' * (len(paths) > 1)}"
        self.notes: list[str] = []
        self.is_local = False  # Whether the objects have been replaced by files.

    def allow(self, memory: int, *, by_blocks: bool) -> int:
        """Takes its share of a budget, and returns what it will hold."""
        self.ahead.room = min(max(memory // 8, _LEAST_ROOM), _MOST_ROOM)
        return min(self.size, _CONNECTIONS + self.ahead.room * (by_blocks and not self.ranges.mirror))

    @contextlib.contextmanager
    def expecting(self, spans: Sequence[ByteRange]) -> Iterator[None]:
        """They are about to be read, in this order."""
        pieces = [piece for span in spans for piece in cut(span, _PIECE)]
        self.ahead.expect([(piece, at / len(pieces) - 1) for at, piece in enumerate(pieces)], _PIECE)
        try:
            yield
        finally:
            self.ahead.forget(spans)

    def glancing(self, spans: Iterable[tuple[Path, int, int]]) -> contextlib.AbstractContextManager[None]:
        """The first rows of a block are about to be decoded."""
        firsts = [] if self.ranges.mirror else [(path, start, min(stop, start + PAGE)) for path, start, stop in spans]
        return self.expecting(within(firsts))

    def whole(self, paths: Iterable[ObjectPath]) -> list[ByteRange]:
        return [ByteRange(path, 0, path.stat().st_size) for path in paths]

    def download(self, path: ObjectPath, target: Path) -> None:
        with self.expecting(self.whole([path])), path.open() as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy, _PIECE)

    def copy_note(self, cause: str, what: str = "what is read") -> str:
        return (
            f"{self.name}: {cause}, so {what} is kept in a temporary file in {scratch_folder()}, of up to "
            f"{format_size(self.size)}. {_KEEP}."
        )

    def mirror(self, cause: str, least: int) -> str:
        """From now on, unless there is no room for it. Returns the note."""
        if not (self.ranges.mirror or has_room(self.size)):
            return (
                f"{self.name}: {cause}, and {scratch_folder()} has no room for a copy of {format_size(self.size)}, so "
                "it is read in many small requests, which is slow. Set TMPDIR to a larger disk, or use Parquet."
            )
        self.ranges.mirror = self.ranges.mirror or Mirror(self.paths, least)
        return self.copy_note(cause)

    def shuffled(self, record_bytes: float) -> list[str]:
        """Prepares for reads of single records. Returns notes."""
        if record_bytes >= _SMALL_RECORD or self.notes:  # A note says that it has a copy already.
            return []
        return [self.mirror("a full shuffle would take a request for each record", _PIECE)]
