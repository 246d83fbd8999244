"""Moves a job's large results into the channel one by one, as they are made.

Each is then copied while it is still in the processor's cache, and the next is made in the same memory.
"""

from collections.abc import Mapping
from typing import Any

from headrace.engine.plan import Stage
from headrace.engine.workers.base import Outcome
from headrace.transport.channel import Sender
from headrace.transport.errors import MessageError
from headrace.transport.forwarding import is_visiting
from headrace.transport.pickling import Buffer, decode, encode, numpy

_LARGE = 1 << 20


class _Offloaded:
    """A value that is already in the channel. It unpickles as that value."""

    def __init__(self, pickled: bytes, buffers: list[Any]) -> None:
        self._arguments = pickled, buffers

    def __reduce__(self) -> tuple[Any, ...]:
        return decode, self._arguments


class Offloader:
    def __init__(self, stages: Mapping[int, Stage], sender: Sender) -> None:
        self._stages, self._sender = stages, sender
        self._large: dict[range, bool] = {}  # Whether the last job in those stages had such results.
        self._not_arrays: set[range] = set()  # Their pickles would only be copied once more.

    def suits(self, stages: range, values: int) -> bool:
        """Return False where results may be forwarded arrays, or where a function takes many values at once."""
        if values < 2 or not self._large.get(stages) or stages in self._not_arrays or is_visiting():
            return False
        return not self._sender.fallback_reason and all(self._stages[index].kind == "map" for index in stages)

    def learn(self, stages: range, outcome: Outcome) -> None:
        self._large[stages] = any(timing.largest >= _LARGE for timing in outcome.timings[-1:])

    def offload(self, stages: range, value: Any) -> Any:
        """Return what to send in the value's place."""
        try:
            pieces, buffers, length, size = encode(value, True)
        except MessageError:  # Sending it will say why.
            return value
        if length > max(size, _LARGE) // 4:
            self._not_arrays.add(stages)
        return _Offloaded(b"".join(pieces), [self._copy(buffer) for buffer in buffers])

    def _copy(self, buffer: Buffer) -> Any:
        array = numpy().asarray(buffer)
        copy = self._sender.empty(array.shape, array.dtype)
        copy[...] = array
        return copy
