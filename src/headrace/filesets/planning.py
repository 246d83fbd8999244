"""Before a run: finds the items that are left to do, and refuses what must not be written."""

import array
import concurrent.futures
import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from headrace.checkpoint.dependencies import note_on_no_resuming, refuse_to_share, starting_over
from headrace.checkpoint.fingerprints.digests import note_on_unidentified
from headrace.checkpoint.journal import JobSpec, Journal
from headrace.engine.item_paths import paths_in
from headrace.engine.items import is_plain
from headrace.engine.options import Options
from headrace.engine.parts import WHOLE, numbers_in
from headrace.engine.reads import Reads
from headrace.engine.trace import Trace
from headrace.errors import OutputError
from headrace.filesets.dependencies import ItemReads, Staleness
from headrace.filesets.destinations import OutputPlaces, is_in_place
from headrace.filesets.fingerprint import ItemsCode, Stamp, is_same, unidentified_in
from headrace.filesets.history import ItemHistory, ItemLog, ItemRecord, done_line, open_log
from headrace.filesets.input_guard import Namesakes
from headrace.filesets.name_set import NameSet
from headrace.storage import revalidation
from headrace.storage.documents import encoded
from headrace.storage.local import file_system, is_remote
from headrace.units import count

T = TypeVar("T")
_BATCH = 1024
_HELD_BYTES = 1 << 20  # Of lines for the journal. More wait in a file.
_NAMED_STRAYS = 3


class _Look(NamedTuple):
    number: int  # The item's index.
    key: str
    record: ItemRecord | None
    stamp: Stamp | None = None  # As the item is now, where that was needed.
    path: str | None = None  # Of the first file that it names.
    finished: bool = False
    stale: str | None = None  # A sentence on a read that has changed.


class ItemSurvey:
    """One look over a job's items. Nothing is written until all of them have passed."""

    def __init__(
        self, places: OutputPlaces, journal: Journal, staging: Path, code: ItemsCode, options: Options, trace: Trace
    ) -> None:
        self._staging, self.order = staging, 0  # This run's log is read after those of lower order.
        self.todo = array.array("q")
        self.reused = self.strays = 0  # The latter are outputs of items that the job no longer has.
        self._places, self._journal, self._code, self._options, self._trace = places, journal, code, options, trace
        self._held: Reads = {}  # What the code names, but for outputs.
        self.held: Reads = {}  # The journal's entries for those.
        self._needed: set[ItemLog] = set()  # The logs that still say something.
        self._carried: set[ItemLog] = set()  # Those whose shared reads this run's log has taken over.
        self._stateful, self._moved_up = "", False
        self._gaps, self._reused_from = False, set[ItemLog]()
        self._lines: IO[bytes]  # For the journal.
        self._has_news = False  # Whether any of those is about an item.
        self._namesakes = Namesakes(places.template)
        self.reads = ItemReads(places.is_output, self._keep, code.patterns)

    @property
    def leaves_gaps(self) -> bool:
        """Whether the finished items may have changed a state unseen. See `is_steady_start`."""
        return bool(self.reused) and (self._gaps or self.reused == len(self._reused_from))

    def take(self, indices: Sequence[int]) -> None:
        with tempfile.SpooledTemporaryFile(_HELD_BYTES, dir=str(self._staging)) as self._lines:
            self._take(indices)
        self.reads.store = self._journal.append

    def is_all_current(self, history: ItemHistory) -> bool:
        """Return whether every input file, of other parts too, has its outputs as it now is."""
        places, staleness = self._places, Staleness(history, self._held, self._places.is_output)

        def is_current(index: int) -> bool:
            record = history.get(places.key(index))
            if not record or record.code != self._code.digest or staleness.why(record):
                return False
            if not (stamp := self._stamp(index, record)[0]) or not is_same(stamp, record.stamp):
                return False
            # A cache may still hide what another machine has made. Seeing past it costs a listing.
            return all(
                os.path.lexists(path) or revalidation.exists(Path(path)) for path in map(places.path, record.outputs)
            )

        return places.items.files is None or all(self._each(is_current, places.indices()))

    def _take(self, indices: Sequence[int]) -> None:
        places, journal, options, part = self._places, self._journal, self._options, self._options.part or WHOLE
        history = places.history = ItemHistory.read(journal.folder)
        self.order = history.next_order
        if first := places.leave_out_own_outputs():
            self._trace.note(f"Left out {count(len(places.left_out), 'input')} that this job wrote, such as {first}.")
        items = len(places.keys) + self._see_strays()
        # Parts are cut after those are left out, since a part that starts late sees more of them.
        ours = set(places.left_out)
        numbers = numbers_in(part, len(indices) - sum(index in indices for index in ours))

        def chosen() -> Iterator[int]:
            return itertools.islice((index for index in indices if index not in ours), numbers.start, numbers.stop)

        self._held = {key: seen for key, seen in self._code.reads.items() if not self._is_output(key)}
        self.held = self.reads.hold(self._held)
        self._sort_out(chosen(), reusing=not options.overwrite)
        if options.cluster and self.todo:  # The workers' reads never come here.
            self.held |= self.reads.add_unseen()
        if self._stateful and (self.todo or self._moved_up):
            if options.is_shared:
                raise refuse_to_share(self._stateful)
            self._trace.warn(starting_over(self._stateful))
            self.todo, self.reused = array.array("q"), 0
            self._sort_out(chosen(), reusing=False)
        if name := self._code.unidentified:
            self._trace.note(note_on_no_resuming(name))
        self._check_places()
        self._namesakes.refuse()
        unsharded = len(indices) == len(places.sequence)
        if unsharded and part == WHOLE:
            for log in set(history.logs) - self._needed:
                log.path.unlink(missing_ok=True)
        if items:
            parts = part[1] if options.part and unsharded else None
            job = JobSpec({"code": self._code.digest}, items, template=places.template.rest, parts=parts)
            if journal.job() != job:
                journal.store_job(job, durable=options.durable)
            open_log(journal, self._code.digest, self.order, durable=options.durable)
            if self.todo or self._has_news:
                self._lines.seek(0)
                for text in iter(functools.partial(self._lines.read, _HELD_BYTES), b""):
                    journal.append_encoded(text)
                journal.sync()
            if self.todo and self._has_news:  # Some outputs have become this job's own.
                history.close()
                places.history = ItemHistory.read(journal.folder)

    def _see_strays(self) -> int:
        """Tell of the outputs of items that the job no longer has. Return how many of those items count as done."""
        places, names, done, outdated = self._places, list[str](), 0, False
        for key, record in places.history.items(without=places.keys):
            self._needed.update(record.logs)
            done += record.code == self._code.digest
            if record.failures:  # It is asked no more.
                self._keep([{"key": key}])
            for name in record.outputs:
                if os.path.lexists(places.path(name)):
                    self.strays, outdated = self.strays + 1, outdated or record.code != self._code.digest
                    names = sorted([*names, name])[:_NAMED_STRAYS]
        if self.strays:
            more = f" and {self.strays - len(names):,} more" * (self.strays > len(names))
            (self._trace.warn if outdated else self._trace.note)(
                f"{places.template.root} holds {count(self.strays, 'output')} of items that this job no longer has"
                f"{', from other code' * outdated}: {', '.join(names)}{more}. Delete what you do not want to keep."
            )
        return done

    def _sort_out(self, indices: Iterable[int], *, reusing: bool) -> None:
        places, code = self._places, self._code.digest
        staleness, other_code, lost, stale = Staleness(places.history, self._held, places.is_output), False, False, ""
        looking = functools.partial(self._look, staleness if reusing else None)
        for look in self._each(looking, indices) if places.history else ():
            if not (record := look.record):
                self.todo.append(look.number)
                continue
            self._needed.update(record.logs)
            if look.stamp and look.path and self._is_from_elsewhere(record, look.path):
                self._namesakes.see(min(record.outputs), record.folder or "", record.stamp, look.path, look.stamp)
            if look.finished:
                self._reuse(look, record, staleness)
                continue
            self.todo.append(look.number)
            other_code, lost = other_code or record.code not in (None, code), lost or record.lost
            stale = stale or look.stale or ""
            places.refuse_if_added_to(record)
            if record.code == code or (record.code and not reusing):  # Or it would look finished after a kill.
                self._keep([{"key": look.key}])
        self.todo.extend(indices)
        if other_code and reusing:
            self._trace.note(
                "Finished items are done again, because a stage's code, or a value that it reads, has changed. "
                "version= on a stage stands in for both."
            )
        if stale:
            self._trace.note(f"{stale} The items that rest on it are done again. version= passes over such changes.")
        if lost:
            self._trace.note("Items that were never synced, from before a restart or a move, are done again.")

    def _look(self, staleness: Staleness | None, index: int) -> _Look:
        places = self._places
        look = _Look(index, key := places.key(index), record := places.history.get(key))
        if not record or not record.stamp or self._options.overwrite:
            return look
        stamp, path = self._stamp(index, record)
        look = look._replace(stamp=stamp, path=path)
        if not staleness or not stamp or record.code != self._code.digest or not is_same(stamp, record.stamp):
            return look
        if stale := staleness.why(record):
            return look._replace(stale=stale)
        return look._replace(finished=is_in_place(places.template.root, record))

    def _reuse(self, look: _Look, record: ItemRecord, staleness: Staleness) -> None:
        places, log, stamp = self._places, record.logs[0], look.stamp or []
        if name := self._code.unidentified or unidentified_in(stamp):
            raise OutputError(f"{places.template.text} has outputs from an earlier run. {note_on_unidentified(name)}")
        self.reused += 1
        self._gaps |= bool(self.todo) or not log.watched
        self._reused_from.add(log)
        self._stateful = self._stateful or log.stateful
        self._moved_up |= record.number != places.number(look.number)
        folder = places.folder_of([look.path] if look.path else [])
        if stamp == record.stamp and folder == record.folder:
            return
        # It was moved or copied. Next time it need not be sampled.
        if log not in self._carried:
            self._carried.add(log)
            self._keep([{"stateful": log.stateful}] * bool(log.stateful))
            for entries in staleness.holding(log):
                self.reads.carry(entries)
        number = places.number(look.number)
        self._keep([done_line(look.key, record.outputs, stamp, number, folder, record.reads, self.reads.count)])

    def _is_from_elsewhere(self, record: ItemRecord, path: str) -> bool:
        """Return whether an item's outputs are those of a file in a folder other than its own."""
        places = self._places
        if not record.folder or record.folder == places.folder_of([path]):
            return False
        if not any(os.path.lexists(places.path(name)) for name in record.outputs):
            return False
        return "index" not in places.template.fields or record.folder not in places.input_folders

    def _stamp(self, index: int, record: ItemRecord) -> tuple[Stamp | None, str | None]:
        """Return an item's stamp, and the first path in it."""
        try:
            item = self._places.sequence[index]
            return self._places.stamp(index, item, record.outputs, record.stamp), next(paths_in(item), None)
        except Exception:  # It will fail again in the run, which names it.
            return None, None

    def _each(self, function: Callable[[int], T], indices: Iterable[int]) -> Iterator[T]:
        """Yield a function's results, from threads where each look at a file waits for a server."""
        places = self._places
        where = [places.template.root, *([places.items.files.text(0)] if places.items.files else ())]
        if not is_plain(places.sequence) or not any(is_remote(file_system(Path(place))) for place in where):
            yield from map(function, indices)
            return
        with concurrent.futures.ThreadPoolExecutor(32, "headrace-survey") as pool:
            while batch := list(itertools.islice(indices, _BATCH)):
                yield from pool.map(function, batch)

    def _check_places(self) -> None:
        """Refuse what is in the way, from one listing for each folder instead of a look for each output."""
        places = self._places

        @functools.lru_cache(256)
        def names_in(folder: str) -> NameSet:
            try:
                with os.scandir(places.path(folder)) as entries:
                    return NameSet(entry.name for entry in entries)
            except FileNotFoundError:
                return NameSet()

        for index in self.todo if len(names_in("")) > 1 else ():  # The journal is always there.
            name = places.template.name(places.items[index], (0,))
            folder, file = os.path.split(name)
            if file in names_in(folder):
                record = places.history.get(key := places.key(index))
                places.refuse_to_replace(index, name, record, overwrite=self._options.overwrite)
                if not record or name not in record.outputs:  # So that the job resumes without `overwrite`.
                    self._keep([{"key": key, "begun": [name]}])

    def _is_output(self, key: str) -> bool:
        return key.startswith("file:") and self._places.is_output(os.path.abspath(key.removeprefix("file:")))

    def _keep(self, lines: list[dict[str, Any]]) -> None:
        for line in lines:
            self._has_news |= "key" in line
            self._lines.write(encoded(line) + b"\n")
