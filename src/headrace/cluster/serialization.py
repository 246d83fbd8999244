"""Packs a write for a cluster's workers, and makes sure that there it means what it does on the driver.

Functions from the user's own modules travel by name. A worker may have imported those modules before they were edited,
and it never sees what the script has assigned to them.
"""

import contextlib
import hashlib
import importlib
import io
import os
import pickle
import sys
import threading
import types
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import cloudpickle

from headrace.checkpoint.fingerprints.digests import CodeIdentity
from headrace.engine.cluster_protocol import OnWorker
from headrace.engine.code import is_library
from headrace.engine.state.snapshot import Binding, snapshot_of
from headrace.engine.state.values import CODE
from headrace.engine.workers.base import describe
from headrace.engine.workers.thread_context import ThreadContext
from headrace.errors import HeadraceError, UsageError
from headrace.system.bytecode import operations_of
from headrace.system.compat import reduce_code, with_slots

_lent: Counter[str] = Counter()  # Entries of `sys.path`, and how many writes in this process need each.
_lending = threading.Lock()
_as_first_seen: dict[str, str] = {}  # So that a cache which an earlier write has filled is no difference.


class _Noting(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.code: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (types.FunctionType, type)):
            self.code.append(value)
        if isinstance(value, types.CodeType):
            return reduce_code(value)
        return with_slots(value, super().reducer_override(value))


def pack(on_worker: OnWorker) -> bytes:
    pickler = _Noting(file := io.BytesIO())
    try:
        pickler.dump(on_worker)
        pickler.dump((_expectations(list(pickler.code)), ThreadContext.capture().portable()))
    except Exception as error:
        raise UsageError(
            f"The job cannot be sent to the cluster: {describe(error)}. Open files, connections and locks cannot "
            "travel, so make them inside the function, or in a class that each worker builds."
        ) from error
    return file.getvalue()


def unpack(parcel: bytes) -> OnWorker:
    """Rebuild a write on a worker. Call this in the thread that will make the write."""
    unpickler = pickle.Unpickler(io.BytesIO(parcel))
    try:
        on_worker: OnWorker = unpickler.load()
        expected, ambient = unpickler.load()
        ambient.apply()
    except HeadraceError:
        raise
    except Exception as error:
        raise UsageError(
            f"The job cannot be rebuilt on a worker: {describe(error)}. Install there what it imports, or keep your "
            "modules on storage that the workers share."
        ) from error
    _refuse_differences(expected)
    return on_worker


@contextlib.contextmanager
def importing_from(folders: Sequence[str]) -> Iterator[None]:
    """Import for a while from those of the driver's `sys.path` that hold the user's own modules."""
    with _lending:
        own = {each: None for each in folders if not is_library(os.path.join(each, "any.py"))}
        needed = [each for each in own if _lent[each] or each not in sys.path]
        sys.path += [each for each in needed if not _lent[each]]
        _lent.update(needed)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        with _lending:
            _lent.subtract(needed)
            sys.path[:] = [each for each in sys.path if each not in needed or _lent[each]]


def _expectations(code: Sequence[Any]) -> list[Binding]:
    """Return each place in the user's modules that the code can reach, with a description of what it holds here."""
    sent_whole = tuple(f"{name}." for name in cloudpickle.list_registry_pickle_by_value())
    slots = (slot for slot in snapshot_of(code).slots if not _name_of(slot).startswith(sent_whole))
    return [slot._replace(value=_described(slot.value)) for slot in slots]


def _name_of(slot: Binding) -> str:
    owner, key, _ = slot
    if isinstance(owner, types.ModuleType):
        return f"{owner.__name__}.{key}"
    member = "()" if key == "__code__" else f".{owner.__code__.co_freevars[key] if isinstance(key, int) else key}"
    return f"{owner.__module__}.{owner.__qualname__}{member}"


def _described(value: Any) -> str:
    """Return a text that is the same for equal values in any process."""
    if isinstance(value, types.CodeType):
        steps = [(name, _described(operand)) for name, operand in operations_of(value)]
        return hashlib.sha256(repr(steps).encode()).hexdigest()
    if isinstance(value, CODE):  # What is in it has places of its own.
        return str(getattr(value, "__qualname__", value.__name__))
    if type(value) in (type(None), bool, int, float, str):
        return repr(value)
    return f"a {type(value).__name__} with the digest {CodeIdentity(value).digest}"


def _refuse_differences(expected: Sequence[Binding]) -> None:
    for slot in expected:
        owner, key, text = slot
        name = _name_of(slot)
        value = owner.__closure__[key].cell_contents if isinstance(key, int) else getattr(owner, key, None)
        if text == (here := _described(value)):
            _as_first_seen.setdefault(name, here)
        elif name.endswith("()") or text != _as_first_seen.get(name):
            what = f"{name} is {text[:60]} on the driver and {here[:60]} on a worker"
            raise UsageError(
                f"{f'A worker has other code for {name}' if name.endswith('()') else what}, so results would differ. "
                "If you have edited that module, reload it and call client.restart(). Otherwise pass the value as an "
                "argument, or send the module itself, with cloudpickle.register_pickle_by_value(module)."
            )
