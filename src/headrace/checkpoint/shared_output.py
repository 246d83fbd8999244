"""An output that several machines write: as parts of a job array, or as a cluster's workers."""

import time
from collections.abc import Callable
from typing import Any

from headrace.checkpoint.dependencies import refuse_to_share
from headrace.checkpoint.inputs import InputFiles
from headrace.checkpoint.journal import JobSpec
from headrace.checkpoint.leases import Backoff, Busy, living_owners
from headrace.checkpoint.output import Output
from headrace.checkpoint.sink import Sink
from headrace.engine.cluster_protocol import WorkerShare
from headrace.engine.options import Options
from headrace.engine.parts import WHOLE, Part
from headrace.engine.trace import Trace
from headrace.errors import OutputError


def output_for(sink: Sink[Any], job: JobSpec, options: Options, trace: Trace) -> Output:
    """Return the kind of output that suits this process's role in a write."""
    if options.share:
        return WorkerOutput(sink, job, options, trace, options.share)
    if options.part:
        return PartOutput(sink, job, options, trace, options.part)
    return Output(sink, job, options, trace)


class PartOutput(Output):
    """An output of which this run writes one part. It leases the whole only to begin it and to finish it."""

    def __init__(self, sink: Sink[Any], job: JobSpec, options: Options, trace: Trace, part: Part) -> None:
        super().__init__(sink, job, options, trace)
        self._part = part

    def open(self, then: Callable[[], None] = lambda: None) -> None:
        super().open(then)
        if self._is_open and self.lease and self.lease.owner.brief:
            with self._explaining():
                self.lease.narrow(self._part)

    @property
    def standing(self) -> str:
        part = f"Part {self._part[0]}/{self._part[1]}"
        return f"{part} has ended. {self.path} waits for the other parts{self._words_on_tasks()}."

    def _look(self) -> None:
        try:
            super()._look()
        except OutputError:
            super()._look()  # Another part may have been moving it into place just then.

    def _enter(self) -> bool:
        backoff = Backoff(self._trace, unattended=True)
        while True:
            joining = self._can_join()
            try:
                self._take(self._part if joining else WHOLE, brief=not joining)
            except Busy as busy:
                backoff.wait(busy, whoever=not joining and self._can_join())
                continue
            if not joining:
                return self._enter_whole()
            if self._is_named() and not self._staging.sealed:
                self._check_existing()
                return not self.finished
            self._release()

    def _can_join(self) -> bool:
        """Return whether this job has been begun, and all that its journal lists is there."""
        if not self._is_named() or self._staging.sealed:
            return False
        progress = self._read_progress()
        if progress.done:
            self._refuse_to_resume(progress)
        elif not self._is_current():
            if not living_owners(self._staging.folder, time.time()):
                return False
            # A file that has changed may be one that a living part writes, as its first task will record.
            others = {key: entry for key, entry in progress.reads.items() if key.startswith("variable:")}
            self.dependencies.refuse_if_changed(self._staging.folder, others)
        if progress.stateful:
            raise refuse_to_share(progress.stateful)
        return not progress.done or self.sink.holds(self._staging.files, progress.done)

    def _may_finish(self) -> bool:
        """Return whether this part is the last, and has taken the whole output.

        Every part syncs its journal before it reads the others', so at least one finds them complete.
        """
        backoff = Backoff(self._trace, unattended=True)
        self._journal.close()
        self.sink.close()  # Whoever finishes moves the files, and on NFS none may then be open elsewhere.
        self._release()
        while not self.lease and self._is_complete():
            try:
                self._take(WHOLE, brief=True)
            except Busy as busy:
                backoff.wait(busy, whoever=True)
        if not self.lease:
            if not self._is_named() or self._staging.sealed:
                self._complete_finishing()
                self._check_existing()
            return False
        self._publish_if_sealed()
        self._check_existing()
        if self.finished or not self._is_complete():
            return False
        self.sink.open(self._staging.files, durable=self._options.durable)
        return True


class WorkerOutput(Output):
    """An output on a cluster's worker. The driver has checked it, holds its lease, and will finish it."""

    def __init__(
        self, sink: Sink[Any], job: JobSpec, options: Options, trace: Trace, share: WorkerShare[Options]
    ) -> None:
        super().__init__(sink, job, options, trace)
        self._share = share

    def check(self, inputs: InputFiles, *, whole_folders: bool = True) -> None:
        self.inputs = self.dependencies.inputs = inputs

    def recall(self, name: str) -> Any:
        with self._explaining():
            return self._journal.fitted(name)

    def _listens_to_reads(self) -> bool:
        return True

    def _enter(self) -> bool:
        self._share.check()
        if not (job := self._journal.job()):
            raise OutputError(f"The journal in {self._staging.folder} has gone. Run the job again.")
        self._journalled = job.fingerprint  # A function that came by pickle has no source to digest.
        return True

    def _note_what_code_names(self) -> None:
        """The driver has done so."""

    def _check_lease(self) -> None:
        self._share.check()
