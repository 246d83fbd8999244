"""Tracks what an output rests on besides its fingerprint: what the user's code reads, and the state that it keeps."""

import functools
import os
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

from headrace.engine.fingerprint import CodeIdentity
from headrace.engine.read_log import ReadLog, changed_since
from headrace.engine.reads import Read, Reads
from headrace.engine.trace import CarriesState, Trace
from headrace.errors import UsageError
from headrace.host.objects.urls import is_object

WAY_OUT = (
    "Pass overwrite=True (--overwrite) to write it again. For later runs to pass over such a change, also give the "
    "step a version=."
)
_STATE_IS_HARMLESS = "If no result depends on that, as with a cache, give the step a version="


class Dependencies:
    """The reads of one run of a write, and the test of whether those of earlier runs still hold.

    `is_output` is given an absolute path, and says whether the job itself writes there.
    """

    def __init__(self, code: Sequence[CodeIdentity], is_output: Callable[[str], bool]) -> None:
        self.inputs: Collection[Path] = ()  # The fingerprint covers these.
        self.stateful = ""  # Words on a stage that has carried state from item to item.
        self._code, self._is_output = code, is_output
        self._unstored: list[Reads] = []
        self._holding: Reads = {}  # Entries of earlier runs that were found unchanged.
        self._lock = threading.Lock()

    @property
    def unidentified(self) -> str | None:
        """The name of a value that the code uses, and that no digest covers."""
        return next((name for code in self._code for name in code.unidentified), None)

    @property
    def outputs_read(self) -> Collection[str]:
        """The files that the code has read in this run, and that the job would replace."""
        return self._log.outputs_read if "_log" in vars(self) else ()

    def watch(self, trace: Trace) -> None:
        """Record what the code reads. Call it before any run on this trace is built."""
        trace.listen(Read, lambda event: self._add(event.reads))

    def see_state(self, event: CarriesState, *, shared: bool) -> None:
        """Note a stage that carries state. That is an error where machines share the work."""
        self.stateful = self.stateful or words_on_state(event)
        if shared:
            raise refuse_to_share(self.stateful)

    def begin(self, outputs_are_ours: Callable[[], bool]) -> None:
        """Note the files that the code holds, as the run starts.

        Settings often hold the output's own path. That makes it an input only where Headrace did not write it.
        """
        for code in self._code:
            others = {key: seen for key, seen in code.reads.items() if self._counts(key)}
            self._add(others if len(others) == len(code.reads) or outputs_are_ours() else code.reads)

    def inherit(self, entries: Mapping[str, str]) -> None:
        """Take over the reads of an earlier run whose results are kept."""
        with self._lock:
            self._unstored.append(dict(entries))

    def take(self) -> Reads:
        """Return the entries that have come since the last call, for the journal."""
        with self._lock:
            unstored, self._unstored = self._unstored, []
        return merged(unstored)

    def settle(self) -> None:
        """After a run, keep what the code did to its own caches from counting as a change."""
        for code in self._code:
            code.settle()

    def changed(self, entries: Mapping[str, str], stored_at: Callable[[], float]) -> str | None:
        """Return a sentence that names a stored read which no longer holds, or None if all do."""
        unlogged = {key: seen for code in self._code for key, seen in code.reads.items() if key not in entries}
        if why := unlogged and changed_since({k: v for k, v in unlogged.items() if self._counts(k)}, stored_at()):
            return why
        if not (unchecked := {key: seen for key, seen in entries.items() if self._holding.get(key) != seen}):
            return None
        log = ReadLog(is_output=self._is_output)
        log.load(unchecked)
        if not (sentence := log.changed()):
            self._holding |= unchecked
        return sentence

    def newer_input(self, seconds: float) -> Path | None:
        """Return an input file that has been written, replaced or moved since a time."""
        for path in self.inputs:
            if not is_object(path) and path.is_file() and path.stat().st_ctime > seconds:
                return path
        return None

    def _counts(self, key: str) -> bool:
        return not self._is_output(os.path.abspath(key.partition(":")[2]))

    @functools.cached_property
    def _log(self) -> ReadLog:
        return ReadLog([path for path in self.inputs if not is_object(path)], self._is_output)

    def _add(self, reads: Reads) -> None:
        # Within the lock, so that no task that shares a read can be journalled before the read is.
        with self._lock:
            if reads and (new := self._log.add(reads)):
                self._unstored.append(new)


def merged(parts: Iterable[Mapping[str, str]]) -> Reads:
    """Return the entries of several runs as one. What they saw differently will match nothing."""
    log = ReadLog()
    for entries in parts:
        log.load(entries)
    return log.entries


def words_on_state(event: CarriesState) -> str:
    return f"stage {event.name} carries {event.variable} from item to item"


def starting_over(stateful: str) -> str:
    return f"The job starts from its first item, because {stateful}. {_STATE_IS_HARMLESS}, and it can then resume."


def refuse_to_share(stateful: str) -> UsageError:
    return UsageError(
        f"This job cannot be shared among machines, because {stateful}. Leave out part= and cluster=. "
        f"{_STATE_IS_HARMLESS} instead."
    )
