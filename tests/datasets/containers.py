"""The containers that collate functions return, each as a pair: how to put a value in, and how to get it out."""

import collections
import dataclasses
import types
from collections.abc import Mapping
from typing import NamedTuple


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    name: str
    value: object


@dataclasses.dataclass
class Derived:
    given: dataclasses.InitVar[object]
    value: object = dataclasses.field(init=False)

    def __post_init__(self, given):
        self.value = given


class Pair(NamedTuple):
    name: str
    value: object


class ReadOnly(Mapping):
    def __init__(self, name, value):
        self._members = {name: value}

    def __getitem__(self, name):
        return self._members[name]

    def __iter__(self):
        return iter(self._members)

    def __len__(self):
        return len(self._members)


class Plain:
    def __init__(self, value):
        self.value, self.itself = value, self


RECORDS = {
    "mixed list": (lambda x: ["name", 1, None, x], lambda held: held[3]),
    "nested": (lambda x: {"a": [0.5, ("b", [Frozen("c", x)])]}, lambda held: held["a"][1][1][0].value),
    "frozen dataclass": (lambda x: Frozen("name", x), lambda held: held.value),
    "derived field": (Derived, lambda held: held.value),
    "named tuple": (lambda x: Pair("name", x), lambda held: held.value),
    "namespace": (lambda x: types.SimpleNamespace(value=x), lambda held: held.value),
    "deque": (lambda x: collections.deque([1, x], maxlen=2), lambda held: held[1]),
    "defaultdict": (lambda x: collections.defaultdict(list, value=x), lambda held: held["value"]),
    "UserDict": (lambda x: collections.UserDict(value=x), lambda held: held["value"]),
    "UserList": (lambda x: collections.UserList(["name", x]), lambda held: held[1]),
    "mapping proxy": (lambda x: types.MappingProxyType({"value": x}), lambda held: held["value"]),
    "read-only mapping": (lambda x: ReadOnly("value", x), lambda held: held["value"]),
}
CONTAINERS = RECORDS | {"plain object": (Plain, lambda held: held.value)}
