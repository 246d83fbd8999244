"""Tracks what an output rests on besides its fingerprint: what the user's code reads, and the state that it keeps."""

import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

from headrace.checkpoint.existing import OVERWRITE, differences
from headrace.checkpoint.fingerprints.digests import note_on_unidentified
from headrace.checkpoint.fingerprints.read_log import UNSTABLE, ReadLog, UnseenReads, changed_since, merged_reads
from headrace.checkpoint.inputs import InputFiles, tree_of
from headrace.checkpoint.journal import JobSpec
from headrace.checkpoint.sink import Fingerprint
from headrace.engine.parts import Part, numbers_in
from headrace.engine.plan import Stage
from headrace.engine.reads import WRITTEN, ReadEvent, Reads
from headrace.engine.trace import CarriesState, Trace
from headrace.errors import OutputError, UsageError
from headrace.storage.urls import is_object

Clock = Callable[[], float]  # Gives the time at which some work was stored, in seconds. It is seldom needed.

_INPUT = "The input"
_STATE_IS_HARMLESS = "If no result depends on that, as with a cache, give the step a version="


class Dependencies:
    """Notes what one run of a job reads, and judges whether earlier work is still that job's.

    `is_output` is given an absolute path, and says whether the job itself writes there.
    """

    def __init__(self, job: JobSpec, is_output: Callable[[str], bool]) -> None:
        self.inputs = InputFiles()  # The fingerprint covers these.
        self.stateful = ""  # Words on a stage that has carried state from item to item.
        self._job, self._is_output = job, is_output
        self._unstored: list[Reads] = []
        self._holding: Reads = {}  # Entries of earlier runs that were found unchanged.
        self._unseen = UnseenReads((), is_output)
        self._lock = threading.Lock()

    @property
    def outputs_read(self) -> Collection[str]:
        """The files that the code has read in this run, and that the job would replace."""
        return self._log.outputs_read if "_log" in vars(self) else ()

    def begin(self, outputs_are_ours: Callable[[], bool], trace: Trace) -> None:
        """Note the files that the code names, as the run starts.

        Settings often hold the output's own path. That makes it an input only where Headrace did not write it.
        """
        self._unseen = UnseenReads((each for code in self._job.code for each in code.patterns), self._is_output)
        for code in self._job.code:
            for name in code.unidentified[:1]:
                trace.note(note_on_no_resuming(name))
            others = {key: seen for key, seen in code.reads.items() if not self._is_output(_path_of(key))}
            self._add(others if len(others) == len(code.reads) or outputs_are_ours() else code.reads)

    def see_reads(self, event: ReadEvent) -> None:
        self._unseen.see(event.reads)
        self._add(event.reads)

    def add_unseen(self) -> None:
        """Note the files that compiled code may have read. Call this before tasks are journalled."""
        self._unseen.settle(self._add)

    def inherit(self, entries: Mapping[str, str]) -> None:
        """Take over the reads of an earlier run whose results are kept."""
        with self._lock:
            self._unstored.append(dict(entries))

    def take(self) -> Reads:
        """Return the entries that have come since the last call, for the journal."""
        with self._lock:
            unstored, self._unstored = self._unstored, []
        return merged_reads(unstored)

    def for_sidecar(self, entries: Mapping[str, str], trace: Trace) -> Reads:
        """Return a finished job's reads without what varies between runs: file status, and files that it only wrote."""
        if varied := min((key for key, entry in entries.items() if entry == UNSTABLE), default=None):
            trace.note(
                f"{varied.partition(':')[2]}, which the job's code uses, was not the same for all of its tasks. "
                "If the results depend on it, write the output again."
            )
        named = {key for code in self._job.code for key in code.reads}
        return {key: entry.partition("@")[0] for key, entry in entries.items() if entry != WRITTEN or key in named}

    def settle(self) -> None:
        """After a run, keep what the code did to its own caches from counting as a change."""
        for code in self._job.code:
            code.settle()

    def differences(self, other: Fingerprint, stored_at: Clock | None = None) -> str:
        """Return words on how a fingerprint differs from the job's, or none. `stored_at` lets them name a file."""
        changed = "" if other == self._job.former else differences(self._job.fingerprint, other)
        newer = self._newer_input(stored_at()) if stored_at and changed.startswith("its input") else None
        return f"{changed} ({newer} is newer)" if newer else changed

    def outdated(self, fingerprint: Fingerprint, entries: Mapping[str, str], stored_at: Clock) -> str | None:
        """Return a sentence on what has changed since work was stored under one of the job's fingerprints, or None."""
        # A former fingerprint may not cover the input files, whose times must then vouch for them.
        if fingerprint.get("input") != self._job.fingerprint.get("input"):
            if newer := self._newer_input(stored_at()):
                return f"{_INPUT} {newer} has changed."
        # So must those of the files that the code names, where an earlier Headrace logged none.
        for key, seen in (each for code in self._job.code for each in code.reads.items() if each[0] not in entries):
            if not self._is_output(_path_of(key)) and (why := changed_since({key: seen}, stored_at())):
                if not any(not is_object(path) and os.path.abspath(path) == _path_of(key) for path in self.inputs):
                    return why
        return self._changed(entries)

    def refuse_if_changed(self, work: Path, entries: Mapping[str, str]) -> None:
        if why := self._changed(entries):
            raise _out_of_date(work, why)

    def refuse_if_outdated(
        self, work: Path, fingerprint: Fingerprint, entries: Mapping[str, str], stored_at: Clock
    ) -> None:
        if why := self.outdated(fingerprint, entries, stored_at):
            raise _out_of_date(work, why)

    def refuse_if_unidentified(self, work: Path, done: Iterable[int], part: Part | None) -> None:
        """Raise if this run would pass over tasks of its own. The parts of a first write meet only each other's."""
        name = next((name for code in self._job.code for name in code.unidentified), None)
        if name and (not part or any(map(numbers_in(part, self._job.tasks or 1).__contains__, done))):
            raise OutputError(f"{work} is from an earlier run. {note_on_unidentified(name)}")

    def _changed(self, entries: Mapping[str, str]) -> str | None:
        log = ReadLog(is_output=self._is_output)
        log.load(unchecked := {key: entry for key, entry in entries.items() if self._holding.get(key) != entry})
        if not (sentence := log.changed()):
            self._holding |= unchecked
        return sentence

    def _newer_input(self, seconds: float) -> Path | None:
        """Return an input that has been written, replaced or moved since a time."""
        for path in self.inputs:
            if not is_object(path) and os.path.exists(path):
                files = [Path(path, name) for name, _, _ in tree_of(str(path))] if path.is_dir() else [path]
                for file in files:
                    if os.path.isfile(file) and file.stat().st_ctime > seconds and not self._is_output(str(file)):
                        return file
        return None

    @functools.cached_property
    def _log(self) -> ReadLog:
        return ReadLog(self.inputs.local_names(), self._is_output)

    def _add(self, reads: Reads) -> None:
        # Within the lock, so that no task that shares a read can be journalled before the read is.
        with self._lock:
            if reads and (new := self._log.add(reads)):
                self._unstored.append(new)


def _out_of_date(work: Path, why: str) -> OutputError:
    hint = " For later runs to pass over such a change, also give it a version=." * (not why.startswith(_INPUT))
    return OutputError(f"{work} is out of date. {why} Pass {OVERWRITE} to write it again.{hint}")


def _path_of(key: str) -> str:
    return os.path.abspath(key.partition(":")[2])


def with_version(stage: Stage, version: str | int) -> Stage:
    """Return a stage whose code a whole write's version stands for, along with any version of its own."""
    return dataclasses.replace(stage, version=f"{version} {stage.version or ''}")


def note_on_no_resuming(unidentified: str) -> str:
    return (
        f"Headrace cannot identify {unidentified}, so this job can neither resume nor be found finished. "
        "Give the step a version= before a long run."
    )


def words_on_state(event: CarriesState) -> str:
    return f"stage {event.name} carries {event.variable} from item to item"


def is_steady_start(done: Collection[int]) -> bool:
    """Return whether a run may pass over these tasks even if a function then proves to carry state.

    They must be the first ones. Two or more of those have shown that the state did not change before their end.
    """
    return not done or (len(done) > 1 and min(done) == 0 and max(done) == len(done) - 1)


def refuse_to_resume(output: object, stateful: str) -> OutputError:
    return OutputError(f"{output} cannot be resumed, because {stateful}. Run the job again, and it starts afresh.")


def starting_over(stateful: str) -> str:
    return f"The job starts from its first item, because {stateful}. {_STATE_IS_HARMLESS}, and it can then resume."


def refuse_to_share(stateful: str) -> UsageError:
    return UsageError(
        f"This job cannot be shared among machines, because {stateful}. Leave out part= and cluster=. "
        f"{_STATE_IS_HARMLESS} instead."
    )
