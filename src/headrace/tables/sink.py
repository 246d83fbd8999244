"""The sink for records. Tasks write fragments, and `commit` joins them into the files that were asked for."""

import functools
import re
import threading
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from headrace.checkpoint.sink import Counts, EmptyOutputError, Sink, Stored
from headrace.datasets.arrow import filled_schema, with_filled_nulls
from headrace.datasets.logical_plan import Pack, RowTypes
from headrace.errors import UsageError
from headrace.storage import revalidation
from headrace.storage.local import replace_file, replacing, sync_path
from headrace.tables.encoders import Encoder, for_shard
from headrace.tables.fragments import Fragment
from headrace.tables.joining import Joined
from headrace.tables.sidecar import RecordSidecar, read_sidecar, sidecar_of
from headrace.tables.skipped_rows import distinct

_SHARD, _FRAGMENTS = "{shard}", ".fragments"
_SHARD_BYTES = 512_000_000


def shard_bytes_for(target: Path, asked: int | None) -> int:
    """Return the size of a shard. Refuse what could only have been meant to give shards, and would give one file."""
    if _SHARD in str(target.parent) or target.name.count(_SHARD) > 1:
        raise UsageError(f"{_SHARD} belongs in the file's name, once, as in out/train-{_SHARD}.parquet.")
    if near := re.search(r"\{\s*shard[^{}]*\}", target.name.replace(_SHARD, ""), re.IGNORECASE):
        raise UsageError(f"The name holds {near[0]}. Write {_SHARD} alone: it becomes 00000, 00001 and so on.")
    if asked is not None and _SHARD not in target.name:
        raise UsageError(
            f"{target.name} is one file, so shard_size (--shard-size) has nothing to cut. Put {_SHARD} in the name, "
            f"as in {target.stem}-{_SHARD}{target.suffix}, or leave the size out."
        )
    return _SHARD_BYTES if asked is None else asked


def _in_turn(join: Callable[[int], None], shards: int, _size: int) -> None:
    for number in range(shards):
        join(number)


class RecordSink(Sink[Fragment]):
    """The sink of every pipeline's `write`. Its `encoder` gives the format. With `{shard}`, `path` is the first file.

    `in_parallel` calls a function for each number below a count, and is told the size of all the rows.
    With `packed`, the fragments hold single tokens, and each so many of them become a row.
    """

    fragments = 0  # How many there are to join.
    types = RowTypes()  # For columns that held only nulls.
    sidecar: RecordSidecar | None = None  # As it was last read or written.

    def __init__(
        self,
        target: Path,
        encoder: Encoder,
        shard_bytes: int = _SHARD_BYTES,
        packed: Pack | None = None,
        in_parallel: Callable[[Callable[[int], None], int, int], None] = _in_turn,
    ) -> None:
        self._name, self.packed, self._in_parallel = target.name, packed, in_parallel
        self.encoder, self.shard_bytes = encoder, shard_bytes if _SHARD in target.name else None
        self.path, self.suffix = target.with_name(self._shard_name(0)), target.suffix
        self._pattern = re.compile(re.escape(self._name).replace(re.escape(_SHARD), r"\d{5,}"))
        self._folder, self._durable = Path(), False
        self._unsynced: list[Path] = []
        self._made: list[str] = []
        self._lock = threading.Lock()

    @property
    def names(self) -> Sequence[str]:
        present = revalidation.names(self.path.parent) if self.shard_bytes else []
        others = sorted({*filter(self._pattern.fullmatch, present), *self._made} - {self.path.name})
        return [*others, sidecar_of(self.path).name, self.path.name]

    def has_name(self, name: str) -> bool:
        """Return whether this output may have a file of that name, however many shards it gets."""
        return bool(self._pattern.fullmatch(name)) or name == sidecar_of(self.path).name

    def stored(self) -> Stored | None:
        found = self.sidecar = read_sidecar(self.path)
        # Shards that it does not list are somebody else's.
        return found.stored if found and {*self.names[:-2]} <= {*found.files} else None

    def holds(self, folder: Path, keys: Collection[str]) -> bool:
        return {*keys} <= {*revalidation.names(folder / _FRAGMENTS)}

    def fragment(self, number: int) -> Path:
        return self._folder / _FRAGMENTS / str(number)

    def open(self, folder: Path, *, durable: bool) -> None:
        self._folder, self._durable = folder, durable
        revalidation.make_folder(folder / _FRAGMENTS)

    def write(self, key: str, value: Fragment) -> Counts:
        """Store a fragment. A large one comes several times, each with more rows."""
        rows = value.store(path := self.fragment(int(key)), durable=self._durable)
        if value.ended and not self._durable:
            with self._lock:
                self._unsynced.append(path)
        return {"tokens" if self.packed else "rows": rows, "skipped": len(value.index.skipped)}

    def flush(self) -> None:
        with self._lock:
            paths, self._unsynced = self._unsynced, []
        for path in (*paths, self._folder / _FRAGMENTS):
            sync_path(path)

    def commit(self, stored: Stored) -> None:
        revalidation.names(self._folder / _FRAGMENTS)  # Other machines' fragments may be cached here as missing.
        joined = Joined(revalidation.beside(self.fragment(0), list(map(str, range(self.fragments)))), self.packed)
        skipped = distinct(joined.skipped)
        if skipped and not joined.size and self.path.exists():
            raise EmptyOutputError(
                f"Every row failed, so {self.path} is left as it was. The first was item {skipped[0].item}, in stage "
                f'{skipped[0].stage}: {skipped[0].error}\nWithout on_error="skip", the error shows where.'
            )
        shards = (joined.cut(joined.rows, self.shard_bytes) if self.shard_bytes else None) or [joined.rows]
        self._made, present = (
            [self._shard_name(number) for number in range(len(shards))],
            {*revalidation.names(self._folder)},
        )

        schema = filled_schema(joined.schema, self.types)

        def join(number: int) -> None:
            if self._made[number] not in present:  # Or else an earlier attempt finished it.
                with replacing(self._folder / self._made[number], durable=self._durable) as temporary:
                    groups = map(functools.partial(with_filled_nulls, schema=schema), joined.groups(shards[number]))
                    for_shard(self.encoder, joined, shards[number])(temporary, schema, groups)

        self._in_parallel(join, len(shards), joined.size)
        files = {path.name: path.stat().st_size for path in revalidation.beside(self._folder / _FRAGMENTS, self._made)}
        stored = stored._replace(counts={"rows": len(joined.rows)})
        self.sidecar = RecordSidecar(stored, files, skipped, joined.layout() if skipped else None)
        replace_file(self._folder / sidecar_of(self.path).name, self.sidecar.text(), durable=self._durable)

    def _shard_name(self, number: int) -> str:
        return self._name.replace(_SHARD, f"{number:05}")
