"""During a run: follows each item, moves its saved outputs into place, and tells the journal."""

import contextlib
import errno
import os
import shutil
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace.engine.options import Options
from headrace.engine.plan import Chunk, Failure, Task
from headrace.engine.trace import TaskEnded, Trace
from headrace.engine.workers.base import as_path, describe
from headrace.errors import OutputError
from headrace.filesets.ledger import Ledger, Record
from headrace.filesets.saving import Staged, is_folder, remove
from headrace.filesets.stamps import Stamp
from headrace.filesets.survey import SameOutput, Survey, size_of_output
from headrace.host.permissions import inherit_permissions
from headrace.host.storage import sync_path
from headrace.host.syncing import sync_files

_FULL = (errno.ENOSPC, errno.EDQUOT)


@dataclass
class _Pending:
    key: str
    number: int
    stamp: Stamp | None = None
    outputs: dict[str, int] = field(default_factory=dict)
    failed: bool = False


class Publisher:
    def __init__(self, survey: Survey, ledger: Ledger, options: Options) -> None:
        self.done = self.failed = 0
        self.progress = Trace()  # Of items, where the run's own trace is of tasks.
        self.problem: OutputError | None = None
        self.check: Callable[[], None] = lambda: None  # Raises if the run has lost its claim.
        self._survey, self._ledger, self._options = survey, ledger, options
        self._fans_out = "piece" in survey.template.fields
        self._pending: dict[int, _Pending] = {}
        self._claims: dict[str, int] = {}  # Names that the survey could not foresee, with the items that took them.
        self._others: dict[str, Record] = {}
        self._lock = threading.Lock()

    def begin(self, task: Task) -> Chunk:
        survey = self._survey
        items = [survey.items[index] for index in task.selection]
        self._pending |= {int(item): _Pending(survey.template.name(item), survey.number(item)) for item in items}
        return Chunk(items, list(task.selection))

    def stamp(self, index: int, item: Any) -> Any:
        """Before any stage reads it. If it changes later, the next run sees that."""
        pending = self._pending[index]
        pending.stamp = self._survey.stamp(int(index), item, self._survey.owned.get(pending.key, ()))
        return item

    def publish(self, batch: Sequence[Staged]) -> list[None]:
        """A batch shares the waits for the disk: one for its data, one for the journal, and one for its names."""
        if not self.problem:
            try:
                with explaining(self._survey.template.text):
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
        with explaining(self._survey.template.text):
            if isinstance(failure.error, OSError) and failure.error.errno in _FULL:
                raise failure.error  # It is no fault of the item, and the rest would fail too.
            item, *piece = as_path(failure.item)
            entry = {"item": item if isinstance(item, int) else str(item), "piece": piece, "stage": failure.stage}
            entry |= {"error": describe(failure.error), "traceback": "".join(traceback.format_exception(failure.error))}
            self._ledger.append([{"key": pending.key, "failed": entry}])

    def count_from(self, trace: Trace) -> None:
        """For a cluster's driver, whose workers publish. A task's failures are told before its end."""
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
        """Only at its task's end is it known that an item has no more pieces, or was filtered out."""
        if ended:
            with explaining(self._survey.template.text):
                self._finish([index for index in task.selection if index in self._pending])

    def _publish(self, batch: Sequence[Staged]) -> None:
        moves, lines, survey = [], [], self._survey
        for staged in batch:
            pending = self._pending[staged.item]
            for name, source in staged.files.items():
                self._check_place(staged, pending, name)
                moves.append((source, survey.path(name)))
                pending.outputs[name] = size_of_output(source)
            lines.append({"key": pending.key, "begun": list(staged.files)})
        if self._options.durable:
            sync_files([source for source, _ in moves])
        self._ledger.append(lines, sync=True)
        folders = {os.path.dirname(target) for _, target in moves}
        for folder in list(folders):
            folders.update(_make(folder))
        for source, target in moves:
            inherit_permissions(source, target)
            _move(source, target, durable=self._options.durable)
        for folder in folders if self._options.durable else ():
            sync_path(Path(folder))
        if not self._fans_out:
            self._finish([staged.item for staged in batch])

    def _check_place(self, staged: Staged, pending: _Pending, name: str) -> None:
        survey = self._survey
        if self._fans_out or name != staged.name:
            other = self._claims.setdefault(name, staged.item)
            if other != staged.item or name in pending.outputs:
                raise SameOutput(
                    f"Two outputs would both be written to {survey.path(name)}. Tell them apart in the template, "
                    "with a separator before {piece} or a folder for each item."
                )
        if name not in survey.owned.get(pending.key, ()) and os.path.lexists(survey.path(name)):
            if not self._was_begun_elsewhere(pending.key, name):
                survey.refuse_to_replace(name, overwrite=self._options.overwrite)

    def _was_begun_elsewhere(self, key: str, name: str) -> bool:
        """By a worker that has died since the driver's survey, or that is doing the same item now."""
        if not self._options.share:
            return False
        if name not in self._others.get(key, Record()).outputs:
            self._others = Ledger(self._ledger.folder).records()
        return name in self._others.get(key, Record()).outputs

    def _finish(self, indices: Sequence[int]) -> None:
        ended, lines = [self._pending.pop(index) for index in indices], []
        for pending in ended:
            earlier = self._survey.owned.pop(pending.key, ())
            if not pending.failed:
                for name in earlier:
                    if name not in pending.outputs and name not in self._claims:
                        remove(self._survey.path(name))  # It has fewer pieces now, or is filtered out.
                lines.append(
                    {"key": pending.key, "done": pending.outputs, "stamp": pending.stamp, "number": pending.number}
                )
            # From now on its outputs are in the way of any other, unless that may overwrite them.
            for name in () if self._options.overwrite else pending.outputs:
                self._claims.pop(name, None)
        self._ledger.append(lines)
        with self._lock:
            self.done += len(lines)
            self.progress.emit(TaskEnded(len(ended)))


def _make(folder: str) -> Iterator[str]:
    """Gives each folder that has gained a name."""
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
