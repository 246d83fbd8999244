"""Says which values are safe to share, and copies the items and results that would otherwise alias."""

import collections
import contextlib
import copy
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, cast

from headrace.engine.code import is_library_module
from headrace.engine.sizes import size_of

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, object, type(...)})
CODE = (types.FunctionType, type, types.ModuleType)

_CONSTANT_TYPES = {
    "builtins": "slice property",
    "datetime": "date time timedelta tzinfo",
    "decimal": "Decimal",
    "enum": "Enum",
    "fractions": "Fraction",
    "numpy": "dtype generic ufunc",
    "operator": "attrgetter itemgetter",
    "pathlib": "PurePath",
    "re": "Pattern",
    "struct": "Struct",
    "torch": "device dtype",
    "types": "CodeType GenericAlias MethodDescriptorType UnionType WrapperDescriptorType",
    "uuid": "UUID",
}
# These are made to be shared, and what changes inside them is no part of a result.
_SHARED_TYPES = {
    "logging": "Logger LoggerAdapter",
    "numba.core.dispatcher": "Dispatcher",
    "os": "_Environ",
    "pyarrow": "Array ChunkedArray DataType RecordBatch Schema Table",
    "rich.progress": "Progress",
    "threading": "Barrier Event Semaphore local",
    "tqdm": "tqdm",
}
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_LARGE_BYTES = 1 << 20
_UNSHARED = 2  # The references to a value that only its container holds, as `_references` counts them.


def _is_listed(kind: type, table: dict[str, str]) -> bool:
    """Return whether the type is in the table. No library is imported to find out."""
    known = (getattr(sys.modules.get(module), name, ()) for module in table for name in table[module].split())
    return issubclass(kind, tuple(known))


def by_type(test: Callable[[type], bool]) -> Callable[[type], bool]:
    """Cache the answers of a test of a type."""
    return functools.lru_cache(maxsize=1024)(test)


@by_type
def is_constant_type(kind: type) -> bool:
    return kind in ATOMS or _is_listed(kind, _CONSTANT_TYPES)


@by_type
def _is_shared_type(kind: type) -> bool:
    return kind in _LOCKS or _is_listed(kind, _SHARED_TYPES) or str(kind.__module__).startswith("headrace.")


def is_shared(value: Any) -> bool:
    """Return whether all threads may use this one object, which is then neither copied nor watched."""
    if _is_shared_type(type(value)) or value is sys.stdout or value is sys.stderr or is_global_generator(value):
        return True
    if isinstance(value, array_type()):
        return not value.dtype.hasobject and (_is_read_only(value) or _is_mapped(value))
    if isinstance(value, CODE) or not callable(value):
        return False
    module, name = sys.modules.get(str(getattr(value, "__module__", ""))), getattr(value, "__name__", None)
    return isinstance(name, str) and is_library_module(module) and getattr(module, name, None) is value


def is_global_generator(value: Any) -> bool:
    """Return whether it is what `random`, `numpy.random` or torch draws from by default."""
    if type(value).__name__ not in ("Random", "RandomState", "Generator"):
        return False
    draws = (getattr(sys.modules.get(name), "random", None) for name in ("random", "numpy.random"))
    owners = (getattr(draw, "__self__", None) for draw in draws)
    return any(value is each for each in (*owners, getattr(sys.modules.get("torch"), "default_generator", None)))


def is_immutable(value: Any) -> bool:
    """Return whether nothing can change it. Code counts as immutable, since its variables are judged one by one."""
    kind = type(value)
    if is_constant_type(kind) or isinstance(value, CODE) or is_shared(value):
        return True
    if isinstance(value, (tuple, frozenset)) and not getattr(value, "__dict__", None):
        return ATOMS.issuperset(map(type, value)) or all(map(is_immutable, value))
    if isinstance(value, (types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType)):
        return is_immutable(value.__self__)
    if isinstance(value, functools.partial):
        return is_immutable((value.func, *value.args, *value.keywords.values()))
    if getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
        return all(is_immutable(getattr(value, name, None)) for name in value.__dataclass_fields__)
    return False


def is_compared_by_identity(value: Any) -> bool:
    return inspect.getattr_static(type(value), "__eq__") is vars(object)["__eq__"]


def array_type() -> Any:
    return getattr(sys.modules.get("numpy"), "ndarray", ())


def tensor_type() -> Any:
    return getattr(sys.modules.get("torch"), "Tensor", ())


def _whole(array: Any) -> Any:
    while isinstance(array.base, array_type()):
        array = array.base
    return array


def _is_read_only(array: Any) -> bool:
    return not array.flags.writeable and not _whole(array).flags.writeable


def _is_mapped(array: Any) -> bool:
    """Return whether writes to it go to a file, which all workers share as they do any other."""
    return getattr(_whole(array), "mode", None) in ("r+", "w+")


def copies_of(values: Sequence[Any], keep: Container[int] = ()) -> Sequence[Any]:
    """Return values that a function may change without changing these. Objects whose id is in `keep` stay."""
    if isinstance(values, (range, str, bytes)):
        return values
    if isinstance(values, array_type()) and not values.dtype.hasobject:
        return cast(Sequence[Any], _copy(values))
    try:
        return values if ATOMS.issuperset(map(type, values)) else [_copy(value, keep) for value in values]
    except RecursionError:  # A container holds itself.
        return [_deep_copy(value) for value in values]


def _copy(value: Any, keep: Container[int] = ()) -> Any:
    kind = type(value)
    if kind is dict:
        return {key: each if type(each) in ATOMS else _copy(each, keep) for key, each in value.items()}
    if kind is list or kind is tuple:
        return kind(value if ATOMS.issuperset(map(type, value)) else [_copy(each, keep) for each in value])
    if isinstance(value, array_type()) and not value.dtype.hasobject:
        return value if _is_read_only(value) else value.copy("K")
    if isinstance(value, tensor_type()):
        return value.clone()
    if callable(value) or id(value) in keep or is_immutable(value):
        return value
    return _deep_copy(value)


def _deep_copy(value: Any) -> Any:
    with contextlib.suppress(Exception):  # An open file, say, has no copy, and goes on as it is.
        return copy.deepcopy(value)
    return value


def unaliased(function: Callable[..., Any], keep: Container[int], *, fans_out: bool) -> Callable[..., Any]:
    """Wrap a function so that its results hold nothing that it could change later, or has given for another item."""

    def call(*arguments: Any) -> Any:
        box = [function(*arguments)]
        if type(box[0]) not in ATOMS:
            _Detacher(arguments, keep).detach(box)
        return box[0]

    def call_for_pieces(*arguments: Any) -> Iterable[Any]:
        box, detacher = [function(*arguments)], _Detacher(arguments, keep)
        if type(box[0]) in (list, tuple):
            detacher.detach(box)
            return list(box[0])
        return one_by_one(box, detacher)

    def one_by_one(box: list[Any], detacher: _Detacher) -> Iterator[Any]:
        for piece in box.pop():
            box.append(piece)
            if type(piece) not in ATOMS:
                del piece
                detacher.detach(box)
            yield box.pop()

    return call_for_pieces if fans_out else call


class _Detacher:
    """Copies the parts of one item's results that something else refers to. A part that was made anew is left alone."""

    def __init__(self, given: tuple[Any, ...], keep: Container[int]) -> None:
        self._given, self._keep = given, keep
        self._unclaimed: set[int] | None = None
        self._large: dict[int, tuple[Any, Any]] = {}

    def detach(self, box: Any, depth: int = 8) -> None:
        """Replace such parts within a list or a dict that nothing else refers to."""
        is_dict = isinstance(box, dict)
        values = box.values() if is_dict else box
        if not depth or ATOMS.issuperset(map(type, values)):
            return
        for key, references in zip(list(box) if is_dict else range(len(box)), _references(values), strict=True):
            if type(value := box[key]) not in ATOMS:
                box[key] = self._copied(value) if references > _UNSHARED else self._own(value, depth - 1)

    def _own(self, value: Any, depth: int) -> Any:
        if isinstance(value, (list, dict)):
            self.detach(value, depth)
        elif isinstance(value, tuple):
            counts = _references(value)
            parts = [
                each if type(each) in ATOMS else self._copied(each) if count > _UNSHARED else self._own(each, depth)
                for each, count in zip(value, counts, strict=True)
            ]
            return tuple(parts) if type(value) is tuple else getattr(value, "_make", lambda _: value)(parts)
        elif isinstance(value, array_type()):
            if value.base is not None and (value.base.__class__ is not array_type() or _has_shared_base(value)):
                return self._copied(value)
        elif isinstance(value, tensor_type()):
            return self._copied(value) if value.is_cpu else value  # Nothing tells who else has its storage.
        elif _is_record(type(value)) and not callable(value):
            self.detach(getattr(value, "__dict__", {}), depth)
        return value

    def _copied(self, value: Any) -> Any:
        if is_constant_type(type(value)) or self._claim(value):
            return value
        if isinstance(value, array_type()) and value.base is not None and self._is_given(_whole(value)):
            if value.size == _whole(value).size and self._claim(_whole(value)):  # It is the input in another shape.
                return value
        if (known := self._large.get(id(value))) and _is_unchanged(value, known[1]):
            return known[1]  # A copy for each piece would multiply the item's memory.
        made = _copy(value, self._keep)
        if size_of(made) >= _LARGE_BYTES:
            self._large[id(value)] = value, made
        return made

    def _is_given(self, value: Any) -> bool:
        if self._unclaimed is None:
            self._unclaimed = set(_ids_within(self._given, 3))
        return id(value) in self._unclaimed

    def _claim(self, value: Any) -> bool:
        """Return True the first time that a part of the item itself is handed on, which needs no copy."""
        if given := self._is_given(value):
            assert self._unclaimed is not None
            self._unclaimed.remove(id(value))
        return given


def _references(values: Iterable[Any]) -> list[int]:
    return list(map(sys.getrefcount, values))


def _has_shared_base(array: Any) -> bool:
    # One reference is the view's, and one the list's here.
    return bool(array.base.base is not None or _references([array.base])[0] > _UNSHARED + 1)


def _ids_within(values: Iterable[Any], depth: int) -> Iterable[int]:
    for value in values:
        if type(value) not in ATOMS:
            yield id(value)
            parts = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
            if depth and not ATOMS.issuperset(map(type, parts)):
                yield from _ids_within(parts, depth - 1)


@by_type
def _is_record(kind: type) -> bool:
    """Return whether an instance's attributes are the user's data, and not a library's workings."""
    library = is_library_module(sys.modules.get(kind.__module__))
    return not library or issubclass(kind, (types.SimpleNamespace, collections.UserDict))


def _is_unchanged(value: Any, earlier: Any) -> bool:
    with contextlib.suppress(Exception):
        if isinstance(value, (array_type(), tensor_type())):
            return bool(value.shape == earlier.shape and ((value == earlier) | (value != value)).all())
        return is_compared_by_identity(value) or bool(value == earlier)
    return False
