"""Gives each thread its own copy of a function, and each process the user's modules as the script left them."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any

from headrace.engine.code import is_library
from headrace.engine.state.snapshot import CACHED, Binding, Snapshot, shown, snapshot_of
from headrace.engine.state.values import CODE, is_constant_type, is_shared
from headrace.transport.pickling import decode, encode, numpy

_loading = threading.local()


class FunctionTemplate:
    """A function's state, pickled once, from which any thread makes a copy. It raises MessageError."""

    def __init__(self, function: Any, snapshot: Snapshot) -> None:
        self._snapshot, self._shared = snapshot, list[Any]()
        pieces, self._buffers, _, self.size = encode(function, False, self._reduce)
        self._pickled = b"".join(pieces)

    def copy(self) -> Any:
        _loading.shared, _loading.namespaces = self._shared, {}
        try:
            buffers = [numpy().array(each, order="C") for each in self._buffers]
            return decode(self._pickled, buffers)
        finally:
            _loading.shared = _loading.namespaces = None

    def still_shared(self) -> str | None:
        """Return a variable that a copy has in common with the original, as one that is reached through a class."""
        ours, theirs = self._snapshot.mutable, snapshot_of(self.copy()).mutable
        return next((shown(ours[key]) for key in theirs if key in ours), None)

    def _reduce(self, value: Any) -> Any:
        snapshot = self._snapshot
        if any(value is each for each in _BUILDERS):
            return NotImplemented
        if isinstance(value, types.FunctionType) and id(value) in snapshot.functions:
            cells = {at: cell for at, cell in enumerate(value.__closure__ or ()) if _is_filled(cell)}
            contents = {at: cell.cell_contents for at, cell in cells.items() if id(cell) not in self._kept(value)}
            state = snapshot.functions[id(value)], contents, value.__defaults__, value.__kwdefaults__, vars(value)
            return _empty_function, (self._share(value),), state, None, None, _fill_function
        if id(value) in snapshot.modules:
            members = {slot.key: slot.value for slot in snapshot.slots if slot.owner is value}
            return _empty_module, (self._share(value),), members, None, None, _update
        if id(value) in snapshot.cached:
            return with_result(value, snapshot)
        if type(value) is CACHED and id(value) in snapshot.mutable:
            return _cached, (self._share(value),), value.__wrapped__, None, None, _fill_cached
        if isinstance(value, (*CODE, CACHED)) or is_constant_type(type(value)) or is_shared(value):
            return _original, (self._share(value),)
        return NotImplemented

    @staticmethod
    def _kept(function: Any) -> set[int]:
        """Return the ids of the cells that are a decorator's own, and not the way to the function that it wraps."""
        inner = getattr(function, "__wrapped__", None)
        if inner is None or function.__globals__ is getattr(inner, "__globals__", None):
            return set()
        cells = function.__closure__ if is_library(function.__code__.co_filename) else ()
        return {id(cell) for cell in cells or () if _is_filled(cell) and cell.cell_contents is not inner}

    def _share(self, value: Any) -> int:
        self._shared.append(value)
        return len(self._shared) - 1


def _is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()


def _original(index: int) -> Any:
    return _loading.shared[index]


def _namespace(original: dict[str, Any]) -> Any:
    """Return the copy of a module's globals that all its functions in this copy have in common."""
    if id(original) not in _loading.namespaces:
        module = _loading.namespaces[id(original)] = types.ModuleType(original.get("__name__", ""))
        vars(module).update(original)
    return _loading.namespaces[id(original)]


def _empty_module(index: int) -> Any:
    return _namespace(vars(_original(index)))


def _update(module: types.ModuleType, members: dict[str, Any]) -> None:
    vars(module).update(members)


def _empty_function(index: int) -> types.FunctionType:
    model = _original(index)
    cells = tuple(
        types.CellType(cell.cell_contents) if _is_filled(cell) else types.CellType() for cell in model.__closure__ or ()
    )
    function = types.FunctionType(model.__code__, vars(_namespace(model.__globals__)), model.__name__, None, cells)
    function.__qualname__, function.__module__ = model.__qualname__, model.__module__
    return function


def _fill_function(function: Any, state: tuple[Any, ...]) -> None:
    used, contents, function.__defaults__, function.__kwdefaults__, attributes = state
    function.__globals__.update(used)
    vars(function).update(attributes)
    for at, value in contents.items():
        function.__closure__[at].cell_contents = value


def _cached(index: int) -> Callable[..., Any]:
    """Return an empty cache like the original. The function behind it is filled in later, as it may call itself."""
    model = _original(index)

    def call(*arguments: Any, **options: Any) -> Any:
        return cached.__wrapped__(*arguments, **options)

    cached = functools.lru_cache(**model.cache_parameters())(call)
    return functools.update_wrapper(cached, model, updated=())


def _fill_cached(cached: Any, inner: Any) -> None:
    cached.__wrapped__ = inner


def with_result(cached: Any, snapshot: Snapshot) -> tuple[Any, ...]:
    """Reduce a cached function of no arguments to one that gives a copy of its result, as the script left that."""
    return _constant, (cached.__module__, cached.__name__, snapshot.cached[id(cached)])


def _constant(module: str, name: str, result: Any) -> Callable[[], Any]:
    cached = functools.cache(lambda: result)
    vars(cached).update(__module__=module, __name__=name, __qualname__=name)
    cached()
    return cached


_BUILDERS = (_original, _empty_module, _update, _empty_function, _fill_function, _cached, _fill_cached, _constant)


def fill(slots: Iterable[Binding]) -> None:
    """Put the script's values into a worker process's own imports of the user's modules."""
    for owner, key, value in slots:
        if isinstance(key, int):
            owner.__closure__[key].cell_contents = value
        elif getattr(owner, "__dict__", {}).get(key, fill) is not value:
            with contextlib.suppress(AttributeError):  # Its class forbids that, so the script has not done it either.
                setattr(owner, key, value)
