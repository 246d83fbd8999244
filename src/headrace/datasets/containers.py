"""Finds arrays or tensors in the containers of a batch, and replaces them in a copy of those containers."""

import collections
import copy
import dataclasses
import enum
import operator
import types
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from typing import Any

_SCALARS = frozenset({str, bytes, int, float, bool, complex, type(None)})
_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum)


def map_leaves(
    value: Any, is_leaf: Callable[[Any], bool], change: Callable[[Any], Any], *, any_object: bool = False
) -> Any:
    """Return `value` with `change` applied to each leaf in it. The containers keep their types, and are not modified.

    Mappings, sequences, sets and records (dataclasses, attrs classes, pydantic models and namespaces) are searched.
    With `any_object`, so are the attributes of every other object.
    """
    if type(value) is list and _SCALARS.issuperset(map(type, value)):  # A column of text, in a third of the time.
        return value
    return _Visit(is_leaf, change, any_object)(value)


class _Visit:
    """One search. It is a class because a recursive closure is a reference cycle, which would keep the batch alive."""

    def __init__(self, is_leaf: Callable[[Any], bool], change: Callable[[Any], Any], any_object: bool) -> None:
        self._is_leaf, self._change, self._any_object = is_leaf, change, any_object
        # Each container is kept beside its result, so that its id is not used again.
        self._seen: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if self._is_leaf(value):
            return self._change(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, value  # A reference back to a container ends here.
            self._seen[id(value)] = value, _rebuilt(value, self, self._any_object)
        return self._seen[id(value)][1]


def _rebuilt(value: Any, visit: Callable[[Any], Any], any_object: bool) -> Any:
    if type(value) is dict:
        return {name: visit(each) for name, each in value.items()}
    if isinstance(value, MutableMapping) or (isinstance(value, Mapping) and not _attributes(value)):
        changed = _changed(value, visit)
        return _with_items(value, changed) if changed else value
    if isinstance(value, (list, tuple, set, frozenset, collections.deque, collections.UserList)):
        if _SCALARS.issuperset(map(type, value)):
            return value
        parts = list(map(visit, value))
        return value if all(map(operator.is_, parts, value)) else _with_elements(value, parts)
    if isinstance(value, _NOT_DATA) or not (any_object or _is_record(value)):
        return value
    if changed := _changed(_attributes(value), visit):
        value = copy.copy(value)
        for name, each in changed.items():
            object.__setattr__(value, name, each)  # A frozen class refuses setattr.
    return value


def _changed(members: Mapping[Any, Any], visit: Callable[[Any], Any]) -> dict[Any, Any]:
    return {name: new for name, old in members.items() if (new := visit(old)) is not old}


def _with_items(mapping: Any, changed: dict[Any, Any]) -> Any:
    if not isinstance(mapping, MutableMapping):
        return type(mapping)({**mapping, **changed})
    result = copy.copy(mapping)
    # A wrapper around a dict would share that dict with its shallow copy.
    for name, each in getattr(result, "__dict__", {}).items():
        if type(each) is dict:
            vars(result)[name] = each.copy()
    for name, each in changed.items():
        result[name] = each
    return result


def _with_elements(sequence: Any, parts: list[Any]) -> Any:
    if not isinstance(sequence, MutableSequence):
        return sequence._make(parts) if hasattr(sequence, "_fields") else type(sequence)(parts)
    result = copy.copy(sequence)
    result.clear()
    result.extend(parts)
    return result


def _is_record(value: Any) -> bool:
    kind = type(value)
    return (
        dataclasses.is_dataclass(kind)
        or isinstance(value, (types.SimpleNamespace, Mapping))
        or hasattr(kind, "__attrs_attrs__")
        or hasattr(kind, "__pydantic_core_schema__")
    )


def _attributes(value: Any) -> dict[str, Any]:
    slots = [
        name
        for kind in type(value).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name, None) for name in slots}}
