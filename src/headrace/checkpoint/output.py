"""One output through its life: whether it may be written, resuming it, recording its progress, and finishing it."""

import contextlib
import errno
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from headrace.checkpoint.dependencies import (
    Dependencies,
    is_steady_start,
    refuse_to_resume,
    refuse_to_share,
    starting_over,
    words_on_state,
)
from headrace.checkpoint.existing import OVERWRITE, finished_there, is_own_path, refuse_inputs
from headrace.checkpoint.inputs import InputFiles
from headrace.checkpoint.journal import JobSpec, Journal
from headrace.checkpoint.leases import Backoff, Busy, Lease
from headrace.checkpoint.object_staging import ObjectStaging
from headrace.checkpoint.progress import Progress, read_progress, record_tasks, undo_tasks
from headrace.checkpoint.sink import Counts, EmptyOutputError, Sink, Stored
from headrace.checkpoint.staging import Staging
from headrace.engine.options import Options
from headrace.engine.parts import WHOLE, Part
from headrace.engine.reads import ReadEvent
from headrace.engine.trace import CarriesState, Trace
from headrace.errors import InputError, OutputError
from headrace.storage import revalidation
from headrace.storage.local import modified_at, path_resolver, sync_path
from headrace.storage.objects.retries import StorageError
from headrace.storage.urls import is_object
from headrace.units import count, format_size


class Output:
    """An output that one run writes, under a lease on all of it. `shared_output.py` has the other kinds."""

    def __init__(self, sink: Sink[Any], job: JobSpec, options: Options, trace: Trace) -> None:
        self.sink, self.path = sink, sink.path
        self.done: dict[str, Counts] = {}
        self.numbers: dict[str, int] = {}  # Each task's place among this output's, where they can be listed.
        self.inputs = InputFiles()
        self.finished: Stored | None = None
        self.lease: Lease | None = None
        self.under_way = False  # Whether all the run's outputs are begun, so that it can resume without `overwrite`.
        self._job, self._options, self._trace = job, options, trace
        self._staging = ObjectStaging(sink.path) if is_object(sink.path) else Staging(sink.path)
        self._journal = Journal(self._staging.folder)
        self._unsynced = False
        self._lock, self._recording = threading.Lock(), threading.Lock()
        self._written: dict[str, dict[str, int]] = {}  # By tasks that are still running.
        self._unrecorded: dict[str, Counts] = {}
        self._kept: dict[str, object] = {}
        self._journalled = job.fingerprint  # The journal's name for this job, which may be its former one.
        self._finished_at = functools.partial(modified_at, self.path)
        self._reopening = self._is_open = self._is_delegated = False
        self._leaves_gaps = False  # Whether the tasks that it passes over may have changed a function's state.
        self.dependencies = Dependencies(job, functools.partial(is_own_path, sink, path_resolver()))
        if self._listens_to_reads():
            trace.listen(ReadEvent, self.dependencies.see_reads)
            trace.listen(CarriesState, self._see_state)

    def check(self, inputs: InputFiles, *, whole_folders: bool = True) -> None:
        """Raise unless it is finished or may be written. It changes nothing, except to complete a cut-off finish.

        With `whole_folders`, the output may not lie in an input that is a folder.
        """
        self.inputs, self.dependencies.inputs, staging = inputs, inputs, self._staging
        with self._explaining():
            refuse_inputs(self.sink, staging.folder, inputs, whole_folders=whole_folders)
            if held := [file for code in self._job.code for file in code.open_files]:
                refuse_inputs(self.sink, staging.folder, held, whole_folders=False)
            self._look()
            if stored := self.finished:
                self.dependencies.refuse_if_outdated(self.path, stored.fingerprint, stored.reads, self._finished_at)
                self.dependencies.refuse_if_unidentified(self.path, range(self._job.tasks or 1), self._options.part)

    def is_reusable(self, stored: Stored) -> bool:
        """Return whether a finished output is this job's, whole and up to date."""
        if stored.damage or self.dependencies.differences(stored.fingerprint):
            return False
        return not self.dependencies.outdated(stored.fingerprint, stored.reads, self._finished_at)

    def reopen(self) -> None:
        """Have the finished output written again. It stays until the new one is finished."""
        self.finished, self._reopening = None, True

    def undo(self, keys: Sequence[str]) -> None:
        """Have these tasks of the open output done again."""
        with self._explaining():
            undo_tasks(self._journal, keys, [self.numbers[key] for key in keys])
        for key in keys:
            self.done.pop(key, None)

    def recall(self, name: str) -> Any:
        """Return what an earlier attempt at this job gave to `keep`, or None."""
        with self._explaining():
            is_ours = not self._options.overwrite and self._is_named() and self._is_current()
            return self._journal.fitted(name) if is_ours else None

    def keep(self, name: str, value: object) -> None:
        """Have JSON that was fitted before the run stored in the journal, when the output is opened."""
        self._kept[name] = value

    def open(self, then: Callable[[], None] = lambda: None) -> None:
        """Take the lease, and resume or begin. `then` is called before a run that has begun it lets other parts in."""
        options, staging = self._options, self._staging
        with self._explaining():
            if not self._enter():
                return
            self._reopening = False
            parts = options.part[1] if options.part else None
            self._journal.open(self._journalled, durable=options.durable, parts=parts)
            self._note_what_code_names()
            record_tasks(self._journal, {}, reads=self.dependencies.take(), stateful=self.dependencies.stateful)
            for name, value in self._kept.items():
                self._journal.keep_fitted(name, value)
            staging.make_files()
            self.sink.open(staging.files, durable=options.durable)
            if options.durable:
                for folder in (staging.files, staging.folder, self.path.parent):
                    sync_path(folder)
            then()
            self._is_open = True
            self._leaves_gaps |= not is_steady_start([self.numbers.get(key, -1) for key in self.done])

    def delegate(self) -> None:
        """Prepare the open output for a cluster's workers to write. What they read never comes here."""
        self._is_delegated = True
        self.dependencies.add_unseen()
        if reads := self.dependencies.take():
            with self._recording, self._explaining():
                record_tasks(self._journal, {}, reads=reads)

    def write(self, key: str, value: object) -> None:
        if self.finished or key in self.done:
            return
        self._refuse_if_read()
        with self._explaining():
            self._check_lease()  # After a long item, the folder may be another job's.
            counts = self.sink.write(key, value) or {}
        with self._lock:
            totals = self._written.setdefault(key, {})
            totals.update({name: totals.get(name, 0) + amount for name, amount in counts.items() if amount})

    def task_ended(self, key: str, *, failed: bool) -> None:
        with self._lock:
            counts = self._written.pop(key, {})
            if not failed and not self.finished and key not in self.done:
                self._unrecorded[key] = counts

    def checkpoint(self) -> None:
        """Journal the tasks that have ended, once their bytes are durable. If syncing fails, they never are."""
        with self._recording, self._explaining():
            with self._lock:
                tasks, self._unrecorded = self._unrecorded, {}
            if self.lease:
                self.lease.check()
            if tasks:
                if self._options.durable:
                    self.sink.flush()
                self.dependencies.add_unseen()
                numbers = [self.numbers[key] for key in tasks if key in self.numbers]
                record_tasks(self._journal, tasks, numbers, reads=self.dependencies.take())
                self.done.update(tasks)

    def finish(self) -> None:
        """Commit the sink and move the output into place, unless other parts are still to come."""
        if self.finished:
            return
        options, staging = self._options, self._staging
        self._refuse_if_read()
        with self._explaining():
            if not self._may_finish():
                return
            stored, durable = Stored(self._job.fingerprint, self.counts), options.durable
            if self._job.code:
                reads = self.dependencies.for_sidecar(read_progress(self._journal, self._journalled).reads, self._trace)
                stored = stored._replace(reads=reads, stateful=self.dependencies.stateful)
            began = staging.time(self._journal.attempt)
            try:
                self.sink.commit(stored)
            except EmptyOutputError:
                self._discard()
                raise
            self.sink.close()
            self._journal.close()
            if durable:
                staging.sync_files(synced_before=0 if self._unsynced else began - 2)
            self._check_existing()  # Something may have been put in its place meanwhile.
            assert self.lease
            self.lease.check()
            staging.seal(self.sink.names, durable=durable)
            staging.publish(durable=durable)
            self._release()
        self.finished = stored

    def close(self) -> None:
        """Keep unfinished work for the next run, unless there is none."""
        try:
            if self.finished or not self.dependencies.stateful:
                self.dependencies.settle()
            with self._explaining():
                self.sink.close()
                self._journal.close()
        finally:
            with contextlib.suppress(OSError, InputError):
                if (
                    self.lease
                    and self.lease.owner.part == WHOLE
                    and not self._staging.sealed
                    and (self.dependencies.outputs_read or not self._holds_work())
                    and revalidation.exists(self.lease.path)  # Otherwise the folder may be another run's by now.
                ):
                    (self._staging.clear_files if self._permits_replacing() else self._staging.clear)()
            with contextlib.suppress(OSError):
                self._release()

    @property
    def counts(self) -> Counts:
        if self.finished:
            return self.finished.counts
        totals: Counter[str] = Counter()
        for counts in self.done.values():
            totals.update(counts)
        return dict(totals)

    @property
    def standing(self) -> str:
        """A sentence for a run that has not finished it."""
        return f"{self.path} is not finished{self._words_on_tasks()}."

    def _words_on_tasks(self) -> str:
        tasks = len(self.numbers)
        return f", with {len(self.done):,} of {count(tasks, 'task')} done" if tasks else ""

    def _listens_to_reads(self) -> bool:
        return bool(self._job.code) or self._options.overwrite

    def _look(self) -> None:
        staging = self._staging
        staging.check_is_ours()
        self._journal.job()  # A later Headrace's folder is refused before anything in it is touched.
        if staging.sealed:
            self._complete_finishing()
        self._check_existing()
        if self.finished and staging.is_left_over():
            with contextlib.suppress(OSError):  # It may be on storage that is now read-only.
                self._complete_finishing()

    def _complete_finishing(self) -> None:
        """Wait for a run that is moving the output into place. If that was killed, do the rest."""
        backoff = Backoff(self._trace, unattended=self._options.is_shared)
        while not self.lease:
            try:
                self._take(WHOLE, brief=True)
            except Busy as busy:
                if not self._staging.sealed:
                    return
                backoff.wait(busy)
        try:
            self._publish_if_sealed()
            if self._staging.is_left_over():
                self._staging.clear()
        finally:
            self._release()

    def _enter(self) -> bool:
        """Take the lease, and resume or begin. Return False if another run has finished the output meanwhile."""
        backoff = Backoff(self._trace, unattended=self._options.is_shared)
        while not self.lease:
            try:
                self._take(WHOLE, brief=False)
            except Busy as busy:
                backoff.wait(busy)
        return self._enter_whole()

    def _enter_whole(self) -> bool:
        self._publish_if_sealed()
        self._check_existing()
        if not self.finished:
            self._resume_or_begin()
            self._check_space()
        return not self.finished

    def _note_what_code_names(self) -> None:
        self.dependencies.begin(outputs_are_ours=lambda: bool(self.sink.stored()), trace=self._trace)

    def _check_lease(self) -> None:
        if self.lease:
            self.lease.check()

    def _may_finish(self) -> bool:
        if self._is_delegated and not self._is_complete():
            raise OutputError(f"The workers' journals in {self._staging.folder} lack some tasks. Run the job again.")
        return True

    def _take(self, part: Part, *, brief: bool) -> None:
        self.lease = Lease(self._staging.folder, self._journal.attempt, part, self.path, brief=brief)

    def _release(self) -> None:
        lease, self.lease = self.lease, None
        if lease:
            lease.release()
            with contextlib.suppress(OSError):  # Only if it is empty.
                self._staging.folder.rmdir()

    def _publish_if_sealed(self) -> None:
        if self._staging.sealed:
            self._staging.publish(durable=self._options.durable)

    def _is_named(self) -> bool:
        job = self._journal.job()
        if job is None or self.dependencies.differences(job.fingerprint):
            return False
        self._journalled = job.fingerprint
        return True

    def _is_current(self) -> bool:
        """Return whether what this job's journal lists as read is unchanged."""
        reads = read_progress(self._journal, self._journalled).reads if self._job.code else {}
        return not self.dependencies.outdated(self._journalled, reads, self._journal.began_at)

    def _see_state(self, event: CarriesState) -> None:
        words = self.dependencies.stateful = self.dependencies.stateful or words_on_state(event)
        if self._is_open:
            with self._recording, self._explaining():
                record_tasks(self._journal, {}, stateful=words)
        if self._options.is_shared:
            raise refuse_to_share(words)
        if self._leaves_gaps:
            raise refuse_to_resume(self.path, words)

    def _refuse_if_read(self) -> None:
        if read := min(self.dependencies.outputs_read, default=None):
            raise OutputError(f"Writing {self.path} would replace the input {read}. Choose another output.")

    def _refuse_to_resume(self, progress: Progress) -> None:
        folder = self._staging.folder
        self.dependencies.refuse_if_outdated(folder, self._journalled, progress.reads, self._journal.began_at)
        self.dependencies.refuse_if_unidentified(folder, progress.numbers, self._options.part)

    def _discard(self) -> None:
        self.sink.close()
        self._journal.close()
        self._staging.clear()

    def _is_complete(self) -> bool:
        return self._read_progress().done.keys() >= self.numbers.keys()

    def _read_progress(self) -> Progress:
        progress = read_progress(self._journal, self._journalled)
        self.done, self._unsynced = progress.done, progress.unsynced
        return progress

    def _check_existing(self) -> None:
        job, overwrite = self._journal.job(), self._options.overwrite
        is_ours = job and not self.dependencies.differences(job.fingerprint)
        replacing = bool(job and is_ours and job.replaces == self._staging.present(self.sink.names))
        told = functools.partial(self.dependencies.differences, stored_at=self._finished_at)
        found = finished_there(self.sink, told, overwrite=overwrite, replacing=replacing)
        self.finished = None if self._reopening else found

    def _holds_work(self) -> bool:
        progress = (job := self._journal.job()) and read_progress(self._journal, job.fingerprint)
        return bool(progress and (progress.done or progress.lost))

    def _permits_replacing(self) -> bool:
        """Return whether the journal is what lets the next run replace an old output."""
        job = self._journal.job()
        permitted = not self.dependencies.outputs_read and (self.under_way or not self._options.overwrite)
        return bool(job and job.replaces and permitted)

    def _resume_or_begin(self) -> None:
        staging, earlier = self._staging, None if self._options.overwrite else self._journal.job()
        if earlier:
            progress = read_progress(self._journal, earlier.fingerprint)
            if (
                changed := self.dependencies.differences(earlier.fingerprint, self._journal.began_at)
            ) and progress.done:
                raise OutputError(
                    f"{staging.folder} holds unfinished work from another job: {changed}. "
                    f"Run that job again to finish it, or pass {OVERWRITE} to discard it."
                )
            self._journalled = earlier.fingerprint
            if progress.done and progress.stateful:
                if self._options.is_shared:
                    raise refuse_to_share(progress.stateful)
                self._trace.warn(starting_over(progress.stateful))
                progress.done.clear()
            elif progress.done:
                self._refuse_to_resume(progress)
            if progress.lost:
                self._trace.note(
                    f"Redoing {count(progress.lost, 'task')} never synced, from before a restart or a move."
                )
            if progress.done and self.sink.holds(staging.files, progress.done):
                self.done, self._unsynced = progress.done, progress.unsynced
                self._leaves_gaps = progress.unwatched
                return
            if progress.done:
                self._trace.warn(f"Files are missing from {staging.folder}, so the job starts again.")
        self.done, job = {}, self._job._replace(replaces=staging.present(self.sink.names))
        self._journalled = job.fingerprint
        self._journal.begin(job, durable=self._options.durable, clear=staging.clear_files)

    def _check_space(self) -> None:
        if (room := self._staging.bytes_free()) is None or self.sink.size[1] <= room:
            return
        held = self._staging.bytes_held()
        least, most = (size - held for size in self.sink.size)
        free = f"{format_size(room)} is free in {self.path.parent}"
        if least > room:
            old = " The old output is kept until the new one is finished; removing it helps." * self.path.exists()
            raise OutputError(
                f"Not enough space: {self.path.name} needs {'at least ' * (least < most)}{format_size(least)}"
                f"{' more' * bool(held)}, and {free}. Free some, or write elsewhere.{old}"
            )
        if most > room:
            self._trace.warn(f"Space may run out: {self.path.name} can need up to {format_size(most)}, and {free}.")

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            advice = "Free some space" if full else "Check the path, its permissions and its storage"
            then = "Then" if isinstance(error, StorageError) else f"{advice}, then"  # It has a way out of its own.
            raise OutputError(
                f"Cannot write {self.path}: {error.strerror or error}. {then} run the same job again"
                f"{', without overwrite' * (self._options.overwrite and self.under_way)}: it does only what is left."
            ) from error
