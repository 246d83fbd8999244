"""The source for an iterable, or a function that returns one: a stream of one split, read in the caller's thread.

It resumes by the iterable's own `state_dict` where there is one, and else by passing over the rows that were consumed.
Either way it checks that the last of those is the row that it was, so a resume is exact or it is refused.
"""

import contextlib
import copy
import functools
import itertools
import json
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from headrace.checkpoint.fingerprints.digests import CodeIdentity
from headrace.datasets.content_digests import of_value
from headrace.datasets.sources import StreamAdapter, StreamSource
from headrace.engine.sizes import size_of
from headrace.engine.state.values import unaliased
from headrace.errors import InputError, UsageError

_CHUNK_ROWS, _CHUNK_BYTES, _CHUNK_SECONDS = 256, 1 << 20, 0.005
_STATEFUL_CHUNK_ROWS = 8  # A resume reads up to two chunks again.
_END = object()

Origin = Iterable[Any] | Callable[[], Iterable[Any]]
Chunks = Generator[tuple[list[Any], dict[str, Any]], None, None]


class IterableSource(StreamAdapter):
    """An `IterableStream` as a plan's source. A write knows it by its code, as it does a function."""

    is_users_code = True

    def __init__(self, origin: Origin) -> None:
        super().__init__(stream := IterableStream(origin))
        self.origin, self._name = origin, repr(stream)

    def __repr__(self) -> str:
        return self._name

    def identity(self) -> object:
        return CodeIdentity(self.origin).digest


class IterableStream(StreamSource):
    """An iterable as a stream. A state counts its rows, and holds a digest of the last and the iterable's own state."""

    def __init__(self, origin: Origin) -> None:
        self._origin, self._epoch, self._was_read = origin, 0, False

    def __repr__(self) -> str:
        return f"stream({getattr(self._origin, '__name__', type(self._origin).__name__)})"

    def splits(self) -> list[None]:
        return [None]

    def identity(self) -> str:
        return "iterable"  # Its rows are checked as it resumes.

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def read(self, split: None, state: Any) -> Chunks:
        # An own state may be inexact, as that of a shuffled Hugging Face data set is. Then rows are passed over.
        for own in [state["own"], None] if state and state["own"] else [None]:
            iterable = self._iterable()
            with contextlib.ExitStack() as unless_finished:
                if _is_stateful(iterable):  # The next epoch must not go on from midway.
                    unless_finished.callback(iterable.load_state_dict, copy.deepcopy(iterable.state_dict()))
                rows = _resumed(iterable, state, own) if state else iter(iterable)
                if rows is not None:
                    yield from _in_chunks(iterable, rows, state["rows"] if state else 0)
                    unless_finished.pop_all()
                    return
        raise InputError(
            f"{self!r} cannot be resumed, because its row {state['rows'] - 1:,} is not the one that it was. It must "
            "give the same rows each time: seed it, or leave what is random to shuffle and map."
        )

    def _iterable(self) -> Any:
        """Return the iterable, after telling it the epoch if it has a `set_epoch`."""
        if isinstance(self._origin, Iterator) and self._was_read:
            raise UsageError(
                f"{self!r} is an iterator, which can be read only once. To read it again, pass hr.stream the function "
                "that makes it."
            )
        self._was_read = True
        iterable: Any = self._origin if isinstance(self._origin, Iterable) else self._origin()
        if not hasattr(iterable, "__iter__"):
            raise UsageError(f"The function of {self!r} must return an iterable, and returned {iterable!r:.80}.")
        if isinstance(iterable, getattr(sys.modules.get("datasets"), "IterableDataset", ())):
            iterable = copy.deepcopy(iterable)  # It keeps a loaded state for all later loops of that epoch.
        if hasattr(iterable, "set_epoch"):
            iterable.set_epoch(self._epoch)
        return iterable


def _resumed(iterable: Any, state: dict[str, Any], own: dict[str, Any] | None) -> Iterator[Any] | None:
    """Return the rows after `state`, or None if the last one before it is not what it was."""
    passed = 0
    if own and _is_stateful(iterable):
        iterable.load_state_dict(copy.deepcopy(own["state"]))
        passed = own["rows"]
    rows: Iterator[Any] = iter(iterable)
    last = next(itertools.islice(rows, state["rows"] - passed - 1, None), _END)
    return rows if last is not _END and of_value(last) == state["last"] else None


def _in_chunks(iterable: Any, rows: Iterator[Any], given: int) -> Chunks:
    """Yield the rows in chunks that are small in bytes and in time. The rows before a failure are yielded first."""
    # A generator may fill one object again and again.
    draw, most = unaliased(functools.partial(next, rows, _END), (id(_END),), fans_out=False), 1
    is_stateful, ended, problem = _is_stateful(iterable), False, None
    while not ended and not problem:
        chunk, deadline = list[Any](), time.perf_counter() + _CHUNK_SECONDS
        own = _own_state(iterable, given) if is_stateful and given else None
        try:
            while len(chunk) < most and not (ended := (row := draw()) is _END):
                chunk.append(row)
                if time.perf_counter() > deadline:
                    break
        except Exception as error:
            problem = error
        if chunk:
            given += len(chunk)
            fitting = max(1, _CHUNK_BYTES // (size_of(chunk[-1]) or 1))
            most = min(2 * most, fitting, _STATEFUL_CHUNK_ROWS if is_stateful else _CHUNK_ROWS)
            yield chunk, {"rows": given, "last": of_value(chunk[-1]), "own": own}
    if problem:
        raise problem


def _own_state(iterable: Any, rows: int) -> dict[str, Any] | None:
    """Return an iterable's own state after so many rows, or None if JSON would change it, as it does a tuple."""
    state = iterable.state_dict()
    with contextlib.suppress(TypeError, ValueError):
        if (stored := json.loads(json.dumps(state))) == state:
            return {"state": stored, "rows": rows}
    return None


def _is_stateful(iterable: object) -> bool:
    return hasattr(iterable, "state_dict") and hasattr(iterable, "load_state_dict")
