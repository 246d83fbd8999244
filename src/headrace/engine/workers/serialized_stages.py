"""A run's stages, each pickled once for all its worker processes."""

import contextlib
import dataclasses
import functools
import os
import pickle
import threading
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from headrace.engine.plan import Stage
from headrace.engine.state.copies import fill, with_result
from headrace.engine.state.snapshot import Binding, Snapshot, snapshot_of
from headrace.engine.state.values import CODE, is_shared
from headrace.engine.workers.base import Unplaceable, describe
from headrace.engine.workers.mapped import MappedArrays
from headrace.engine.workers.routes import Routes
from headrace.engine.workers.thread_context import ThreadContext
from headrace.transport.errors import MessageError
from headrace.transport.pickling import Buffer, encode, sendable


class Parcel(NamedTuple):
    stage: int
    pickled: bytes
    buffers: Sequence[Any]  # The function's large arrays, which are not copied until they are sent.
    size: int
    ambient: ThreadContext
    generation: int = 0

    def open(self) -> Stage:
        """Return the stage, and make this process's modules and settings what they were in the script."""
        loaded: tuple[Stage, list[Binding]] = pickle.loads(self.pickled, buffers=self.buffers)
        stage, slots = loaded
        fill(slots)
        self.ambient.apply()
        return stage


class SerializedStages:
    def __init__(self, stages: Sequence[Stage], ambient: ThreadContext, *, repeats: bool) -> None:
        self.stages, self._ambient = stages, dataclasses.replace(ambient, context=None)
        self.routes = Routes(stages)
        self.generations: dict[int, int] = {}  # A parcel of another is made anew.
        self._parcels: dict[int, Parcel] = {}
        self._checksums: dict[int, list[int]] | None = {} if repeats else None
        self._lock = threading.Lock()

    def parcel(self, stage: int) -> Parcel:
        with self._lock:
            generation = self.generations.get(stage, 0)
            if stage not in self._parcels or self._parcels[stage].generation != generation:
                pickled, buffers, size = self._encoded(stage)
                if self._checksums is not None:
                    self._checksums[stage] = _checksums_of(pickled, buffers)
                self._parcels[stage] = Parcel(
                    stage, pickled, [*map(sendable, buffers)], size, self._ambient, generation
                )
            return self._parcels[stage]

    def is_outdated(self, stage: int) -> bool:
        """Return whether it has been pickled, and anything that it reads has changed since."""
        with self._lock:
            if not self._checksums or stage not in self._checksums:
                return False
            try:
                pickled, buffers, _ = self._encoded(stage)
            except Unplaceable:
                return True
            return _checksums_of(pickled, buffers) != self._checksums[stage]

    def _encoded(self, index: int) -> tuple[bytes, Sequence[Buffer], int]:
        stage = self.stages[index]
        try:
            found = Snapshot() if stage.builtin else snapshot_of(_users_part(stage.function))
            slots = found.slots
            if stage.executor == "process" or stage.gpus or stage.timeout:
                slots = [*filter(_can_travel, slots)]  # It must go, so each worker keeps those that its import makes.
            pieces, buffers, _, size = encode((stage, slots), True, functools.partial(_reduced, found, MappedArrays()))
        except MessageError as error:
            why = f"its function cannot be pickled ({describe(error.__cause__ or error)})"
            raise Unplaceable(index, why) from error
        return b"".join(pieces), buffers, size


def _reduced(found: Snapshot, arrays: MappedArrays, value: Any) -> Any:
    return with_result(value, found) if id(value) in found.cached else arrays(value)


def _users_part(function: Any) -> Any:
    """Return the function, or, if it is an object of ours such as a recording's chain, the code that it holds."""
    if not is_shared(function):
        return function
    code, arrays = list[Any](), MappedArrays()

    def note(value: Any) -> Any:
        if isinstance(value, CODE):
            code.append(value)
        return arrays(value)

    encode(function, True, note)
    return code


def _can_travel(slot: Binding) -> bool:
    with contextlib.suppress(MessageError):
        return bool(encode(slot, True, MappedArrays()))
    return False


def _checksums_of(pickled: bytes, buffers: Sequence[Buffer]) -> list[int]:
    def of(buffer: Buffer) -> int:
        if isinstance(buffer, memoryview):
            return zlib.crc32(buffer)
        from headrace.engine.checksums import array_identity  # It imports NumPy.

        return int(array_identity(buffer)[-1])

    surroundings = hash((frozenset(os.environ.items()), os.stat(".").st_ino))  # Which a worker inherits.
    return [surroundings, zlib.crc32(pickled), *map(of, buffers)]
