"""During a run: follows each item, moves its saved outputs into place, and tells the journal."""

import contextlib
import errno
import os
import shutil
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace.checkpoint.dependencies import refuse_to_resume, refuse_to_share, words_on_state
from headrace.checkpoint.journal import Journal
from headrace.engine.item_paths import paths_in
from headrace.engine.options import Options
from headrace.engine.plan import Chunk, Failure, Task
from headrace.engine.reads import MISSING, WRITTEN, ReadEvent
from headrace.engine.trace import CarriesState, TaskEnded, Trace
from headrace.engine.workers.base import as_path, describe
from headrace.errors import OutputError
from headrace.filesets.dependencies import ItemReads, OwnReads
from headrace.filesets.destinations import OutputPlaces, SameOutput, size_of_output
from headrace.filesets.fingerprint import Stamp
from headrace.filesets.history import ItemHistory, ItemRecord, done_line
from headrace.filesets.saving import StagedOutput, is_folder, remove
from headrace.storage.local import sync_path
from headrace.storage.permissions import inherit_permissions
from headrace.storage.syncing import sync_files

_FULL = (errno.ENOSPC, errno.EDQUOT)


@dataclass
class _Pending:
    key: str
    number: int
    record: ItemRecord | None = None  # From earlier runs.
    stamp: Stamp | None = None
    own: OwnReads | None = None
    outputs: dict[str, int] = field(default_factory=dict)
    replaces: set[str] = field(default_factory=set)  # Those of its outputs in whose place there is something.
    failed: bool = False


class Publisher:
    """Follows each item through a run, moves its outputs from `staging` into place, and tells the journal."""

    def __init__(
        self, places: OutputPlaces, journal: Journal, staging: Path, reads: ItemReads, options: Options
    ) -> None:
        self._staging = staging
        self.done = self.failed = 0
        self.leaves_gaps = False  # Whether the items that it passes over may have changed a function's state.
        self.stateful = False
        self.progress = Trace()  # Of items, where the run's own trace is of tasks.
        self.problem: OutputError | None = None
        self.check: Callable[[], None] = lambda: None  # Raises if the run has lost its claim.
        self._places, self._journal, self._reads, self._options = places, journal, reads, options
        self._fans_out = "piece" in places.template.fields
        self._pending: dict[int, _Pending] = {}
        self._claims: dict[str, int] = {}  # Names that the survey could not foresee, with the items that took them.
        self._others = ItemHistory()
        self._lock = threading.Lock()

    def begin(self, task: Task) -> Chunk:
        places = self._places
        items = [places.items[index] for index in task.selection]
        self._pending |= {int(item): _Pending(places.template.name(item), places.number(item)) for item in items}
        return Chunk(items, list(task.selection))

    def stamp(self, index: int, item: Any) -> Any:
        """Note what an item is, before any stage reads it. If it changes later, the next run sees that."""
        pending, places = self._pending[index], self._places
        with explaining(places.template.text):
            record = pending.record = places.history.get(pending.key)
        pending.stamp = places.stamp(int(index), item, record.outputs if record else ())
        pending.own = OwnReads(item, list(map(os.path.abspath, paths_in(item))), places.is_output)
        if not places.lists_inputs:
            self._meet(pending.own.paths)
        return item

    def see_reads(self, event: ReadEvent) -> None:
        """Journal what a job has read, ahead of the lines that mark its items as done."""
        items = [self._pending[index].own for index in {as_path(key)[0] for key in event.keys}]
        reads, kinds = event.reads, ("file:", "protected:")
        files = {it.partition(":")[2] for it in reads if it.startswith(kinds) and reads[it] not in (WRITTEN, MISSING)}
        self._meet(files.difference(*(item.paths for item in items if item)))  # The guard knows the items' own.
        # What the source reads to make an item shows in the item, which a rerun makes again to compare.
        if stamped := [item for item in items if item]:
            with explaining(self._places.template.text):
                self._reads.add(reads, stamped)

    def see_state(self, event: CarriesState) -> None:
        words, self.stateful = words_on_state(event), True
        with explaining(self._places.template.text):
            self._journal.append([{"stateful": words}], sync=True)
        if self._options.is_shared:
            raise refuse_to_share(words)
        if self.leaves_gaps:
            raise refuse_to_resume(self._places.template.text, words)

    def publish(self, batch: Sequence[StagedOutput]) -> list[None]:
        """Put outputs in place. A batch shares three waits for the disk: for its data, the journal and its names."""
        if not self.problem:
            try:
                with explaining(self._places.template.text):
                    self.check()
                    self._publish(batch)
            except OutputError as error:
                self.problem = error
        if self.problem:
            raise self.problem
        return [None] * len(batch)

    def fail(self, failure: Failure) -> None:
        pending = self._pending[as_path(failure.key)[0]]
        with self._lock:
            self.failed += not pending.failed
            pending.failed = True
        with explaining(self._places.template.text):
            if isinstance(failure.error, OSError) and failure.error.errno in _FULL:
                raise failure.error  # It is no fault of the item, and the rest would fail too.
            item, *piece = as_path(failure.item)
            entry = {"item": item if isinstance(item, int) else str(item), "piece": piece, "stage": failure.stage}
            entry |= {"error": describe(failure.error), "traceback": "".join(traceback.format_exception(failure.error))}
            self._journal.append([{"key": pending.key, "failed": entry}])

    def count_from(self, trace: Trace) -> None:
        """Count the items that a cluster's workers publish. A task's failures are told before its end."""
        failed = set[int]()

        def fail(failure: Failure) -> None:
            failed.add(as_path(failure.key)[0])
            self.done, self.failed = self.done + self.failed - len(failed), len(failed)

        def end(task: TaskEnded) -> None:
            self.done += task.span
            self.progress.emit(task)

        trace.listen(Failure, fail)
        trace.listen(TaskEnded, end)

    def collect(self, task: Task, ended: TaskEnded | None) -> None:
        """Finish a task's items. Only at its end is it known that one has no more pieces, or was filtered out."""
        if ended:
            with explaining(self._places.template.text):
                self._finish([index for index in task.selection if index in self._pending])

    def _meet(self, paths: Iterable[str]) -> None:
        def disown(restored: list[tuple[str, str]]) -> None:
            self.problem = self._places.guard.refusal(restored[0][1])  # While the guard's lock is held.
            self._journal.append([{"key": key, "begun": [name]} for key, name in restored], sync=True)

        try:
            with explaining(self._places.template.text):
                self._places.guard.meet(paths, disown)
        except OutputError as error:
            self.problem = error
            raise

    def _publish(self, batch: Sequence[StagedOutput]) -> None:
        moves, lines, places = [], [], self._places
        for staged in batch:
            pending = self._pending[staged.item]
            for name, source in staged.files.items():
                self._check_place(staged, pending, name)
                moves.append((pending, name, source))
                pending.outputs[name] = size_of_output(source)
            lines.append({"key": pending.key, "begun": list(staged.files)})
        if self._options.durable:
            sync_files([source for _, _, source in moves])
        self._journal.append(lines, sync=True)
        folders = {os.path.dirname(places.path(name)) for _, name, _ in moves}
        for folder in list(folders):
            folders.update(_make(folder))
        for pending, name, source in moves:
            if name in pending.replaces:
                self._replace(pending, name, source)
            else:
                _move(source, places.path(name), durable=self._options.durable)
        for folder in folders if self._options.durable else ():
            sync_path(Path(folder))
        if not self._fans_out:
            self._finish([staged.item for staged in batch])

    def _replace(self, pending: _Pending, name: str, source: str) -> None:
        guard, target = self._places.guard, self._places.path(name)
        with guard.replacing():
            if self.problem:
                raise self.problem
            if guard.was_read(name):  # While the batch was being synced.
                raise guard.refusal(name)
            if not pending.record or not pending.record.outputs.get(name):
                guard.set_aside(pending.key, name, f"{source}-replaced")
            inherit_permissions(source, target)
            _move(source, target, durable=self._options.durable)

    def _check_place(self, staged: StagedOutput, pending: _Pending, name: str) -> None:
        places = self._places
        if self._fans_out or name != staged.name:
            other = self._claims.setdefault(name, staged.item)
            if other != staged.item or name in pending.outputs:
                raise SameOutput(
                    f"Two outputs would both be written to {places.path(name)}. Tell them apart in the template, "
                    "with a separator before {piece} or a folder for each item."
                )
        if os.path.lexists(places.path(name)):
            pending.replaces.add(name)
            record = pending.record
            if self._options.share and not (record and name in record.outputs):
                record = self._record_elsewhere(pending.key, name)
            places.refuse_to_replace(staged.item, name, record, overwrite=self._options.overwrite)

    def _record_elsewhere(self, key: str, name: str) -> ItemRecord | None:
        """Return an item's record with what a worker has begun that has since died, or is doing the same item now."""
        if name not in (self._others.get(key) or ItemRecord()).outputs:
            self._others = ItemHistory.read(self._journal.folder)
        return self._others.get(key)

    def _finish(self, indices: Sequence[int]) -> None:
        ended, lines, places = [self._pending.pop(index) for index in indices], [], self._places
        if self.problem:
            raise self.problem
        self._reads.add_unseen()
        for pending in ended:
            if not pending.failed and (own := pending.own):
                for name in pending.record.outputs if pending.record else ():
                    if name not in pending.outputs and name not in self._claims:
                        self._remove(pending, name)  # It has fewer pieces now, or is filtered out.
                folder, reads = places.folder_of(own.paths), own.log.entries
                lines.append(
                    done_line(
                        pending.key, pending.outputs, pending.stamp, pending.number, folder, reads, self._reads.count
                    )
                )
            # From now on its outputs are in the way of any other, unless that may overwrite them.
            for name in () if self._options.overwrite else pending.outputs:
                self._claims.pop(name, None)
        with places.guard.replacing():
            if self.problem:  # Their outputs may have been taken back, and an input must not count as one of them.
                raise self.problem
            self._journal.append(lines)
        with self._lock:
            self.done += len(lines)
            self.progress.emit(TaskEnded(len(ended)))

    def _remove(self, pending: _Pending, name: str) -> None:
        guard = self._places.guard
        with guard.replacing():
            if not guard.is_input(name, ours=True):
                if pending.record and not pending.record.outputs[name]:
                    guard.set_aside(pending.key, name, str(self._staging / os.urandom(8).hex()))
                remove(self._places.path(name))


def _make(folder: str) -> Iterator[str]:
    """Make a folder, and yield each folder that has gained a name."""
    if not os.path.isdir(folder):
        yield from _make(parent := os.path.dirname(folder))
        os.makedirs(folder, exist_ok=True)
        yield parent


def _move(source: str, target: str, *, durable: bool) -> None:
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno == errno.EXDEV:  # A folder below the root is a link to other storage.
            aside = os.path.join(os.path.dirname(target), f".headrace-{os.urandom(6).hex()}")
            shutil.move(source, aside)
            if durable:
                sync_files([aside])
            _move(aside, target, durable=durable)
        elif os.path.lexists(target) and (is_folder(source) or is_folder(target)):
            # A folder cannot replace in one step. If a kill leaves the old one in staging, the next run clears that.
            aside = f"{source}-old"
            os.replace(target, aside)
            os.replace(source, target)
            remove(aside)
        else:
            raise


@contextlib.contextmanager
def explaining(template: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "Free some space" if error.errno in _FULL else "Check the path, its permissions and its storage"
        raise OutputError(
            f"Cannot write {template}: {error}. {advice}, then run the same job again: it does only what is left."
        ) from error
