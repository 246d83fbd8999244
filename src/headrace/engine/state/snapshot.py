"""Finds the variables that a function can reach, and digests them to tell whether they have changed.

A value's state is what pickling it would store. One that cannot be pickled is opaque: nothing is known of it.
"""

import contextlib
import copyreg
import functools
import importlib
import importlib.util
import itertools
import pickle
import sys
import time
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from isal.isal_zlib import crc32

from headrace.engine.code import closure_of, is_library, is_library_module
from headrace.engine.state import draws
from headrace.engine.state.values import (
    ATOMS,
    CODE,
    array_type,
    is_constant_type,
    is_immutable,
    is_shared,
    tensor_type,
)
from headrace.system import compat
from headrace.system.bytecode import Names, names_in

Digests = Mapping[str, int | None]  # By variable. None stands for one that is gone.

_LONG = 1000  # Entries in a container, from which comparing it with a copy is much faster than digesting it.
_SAMPLED_ELEMENTS = 1 << 14
_MUTATORS = frozenset(
    [
        "add",
        "append",
        "appendleft",
        "clear",
        "discard",
        "extend",
        "insert",
        "pop",
        "popleft",
        "remove",
        "setdefault",
        "update",
    ]
)
CACHED = type(functools.cache(abs))


class Binding(NamedTuple):
    """A place in a module, a class or a function, which a fresh process would fill by importing it."""

    owner: Any
    key: str | int  # An attribute, or the index of a function's cell.
    value: Any


@dataclass
class Snapshot:
    digests: dict[str, int] = field(default_factory=dict)
    mutable: dict[int, str] = field(default_factory=dict)  # The id of each object that could change, and its variable.
    bindings: set[int] = field(default_factory=set)  # A number for each variable that its code names.
    slots: list[Binding] = field(default_factory=list)
    functions: dict[int, dict[str, Any]] = field(default_factory=dict)  # The globals that each uses, by its id.
    modules: set[int] = field(default_factory=set)  # The ids of the user's modules that it reaches.
    cached: dict[int, Any] = field(default_factory=dict)  # What a cached function of no arguments has made, by its id.
    opaque: str | None = None  # The first variable that cannot be pickled, with the type to blame.
    rebinds: str | None = None  # A variable that its code assigns to, which no copy could keep private.
    fills: str | None = None  # A container whose changing methods its code names.
    written: set[int] = field(
        default_factory=set
    )  # The ids of the objects that its code plainly changes, or may unseen.
    draws: bool = False  # Whether its code names a global random generator.
    hashes: bool = False  # Whether it goes by `hash` or by a set's order, which differ from process to process.
    walks_a_set: bool = False  # Whether it goes by the order of a set that it has captured, which a copy may lose.
    held: list[Any] = field(default_factory=list)  # So that no id above is used again.

    @property
    def may_change(self) -> bool:
        return bool(self.mutable or self.rebinds or self.opaque)

    def overlaps(self, other: "Snapshot") -> bool:
        """Return whether one of the two functions could change what the other reads."""
        rebound = (self.rebinds or other.rebinds) and not self.bindings.isdisjoint(other.bindings)
        return bool(rebound) or not self.mutable.keys().isdisjoint(other.mutable)


class Watch:
    """Tells how a function's variables differ from a baseline."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self._long: dict[int, tuple[Any, Any, int]] = {}
        self.latest = self._look()
        self.seconds = 0.0  # What the last look cost. The first fills caches, and so says little.
        self._baseline = dict(self.latest.digests)
        self.drift: Digests = {}

    def look(self) -> Digests:
        """Return the digest of each variable that differs from the baseline."""
        started = time.thread_time()
        self.latest = self._look()
        self.seconds = time.thread_time() - started
        now, then = self.latest.digests, self._baseline
        self.drift = {name: now.get(name) for name in {**now, **then} if now.get(name) != then.get(name)}
        return self.drift

    def rebase(self) -> None:
        self._baseline, self.drift = dict(self.latest.digests), {}

    def _look(self) -> Snapshot:
        return _Walk(self._long).of(self.function)


def snapshot_of(function: Any) -> Snapshot:
    return _Walk({}).of(function)


def share_state(functions: Sequence[Any]) -> bool:
    """Return whether any of the functions could change what another reads."""
    snapshots = map(snapshot_of, functions) if len(functions) > 1 else ()
    return any(one.overlaps(other) for one, other in itertools.combinations(snapshots, 2))


def shown(variable: str) -> str:
    """Return a variable's name as the user's code spells it."""
    return variable.partition("#")[0]


class _Checksum:
    def __init__(self) -> None:
        self.value = 0

    def write(self, data: Any) -> None:
        self.value = crc32(data, self.value)


class _Digester(pickle.Pickler):
    """A pickler whose output is only digested, so code and shared objects are stood in for by their names."""

    walk: "_Walk"
    variable: str
    seen: dict[int, int]

    def reducer_override(self, value: Any) -> Any:
        if value is str:
            return NotImplemented
        kind, found = type(value), self.walk.found
        if isinstance(value, CODE) or kind is CACHED:
            self.walk.meet(value)
            return str, (getattr(value, "__qualname__", value.__name__),)
        if is_shared(value):
            return str, (kind.__name__,)
        if constant := is_constant_type(kind):
            with contextlib.suppress(Exception):
                return _reduced(value)
            return str, (kind.__name__,)
        if id(value) in self.seen:
            return str, (self.seen[id(value)],)
        self.seen[id(value)] = len(self.seen)
        found.held.append(value)
        if not (constant or is_immutable(value)):
            found.mutable.setdefault(id(value), self.variable)
            found.draws |= draws.suggests_draws(kind)
        try:
            return _reduced(value)
        except Exception:
            found.opaque = found.opaque or f"{shown(self.variable)} ({_described(value)})"
            found.written.add(id(value))
            return str, (kind.__name__,)


def _reduced(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, array_type()) and not value.dtype.hasobject:
        return str, (value.shape, str(value.dtype), _checksum_of(value), getattr(value, "_mask", None))
    if isinstance(value, tensor_type()):
        return str, _tensor_state(value)
    if kind in (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items())):
        return str, (dict(getattr(value, "mapping", value)),)
    if kind is types.MethodType:
        return str, (value.__func__, value.__self__)
    reduced = copyreg.dispatch_table[kind](value) if kind in copyreg.dispatch_table else value.__reduce_ex__(5)
    if isinstance(reduced, str):
        return str, (reduced,)
    return str, (*reduced[:3], *(list(part) for part in reduced[3:5] if part is not None))


def _checksum_of(array: Any) -> int:
    array = array.view(array_type())
    if not (array.flags.c_contiguous or array.flags.f_contiguous):
        return functools.reduce(lambda total, row: crc32(row.tobytes(), total), _slabs(array), 0)
    return crc32(array.ravel("K").view("u1").data) if array.nbytes else 0


def _slabs(array: Any) -> Iterator[Any]:
    step = max(1, (1 << 20) // max(1, array[:1].nbytes))
    return (array[start : start + step] for start in range(0, len(array), step))


def _tensor_state(tensor: Any) -> tuple[Any, ...]:
    """Return torch's count of changes in place, and a sample of the values for those made through NumPy."""
    torch, sample = sys.modules["torch"], 0
    with contextlib.suppress(Exception):  # It is on a device, sparse, quantized or not yet initialised.
        flat = tensor.detach().view(-1) if tensor.is_contiguous() else tensor.detach().reshape(-1)
        if flat.is_cpu:
            sample = crc32(flat[:: len(flat) // _SAMPLED_ELEMENTS + 1].contiguous().view(torch.uint8).numpy().data)
    gradient = tensor.grad if tensor.is_leaf else None
    return str(tensor.dtype), compat.tensor_version(tensor), sample, gradient


def _described(value: Any) -> str:
    name = getattr(value, "name", None) if hasattr(value, "fileno") else None
    return f"the open file {name}" if isinstance(name, str) else f"a {type(value).__name__}"


class _Walk:
    def __init__(self, long: dict[int, tuple[Any, Any, int]]) -> None:
        self.found, self._long = Snapshot(), long
        self._met: set[int] = set()
        self._functions: list[Any] = []
        self._namespaces: list[Any] = []  # The user's classes and modules.
        self._attributes: set[str] = set()
        self._sets, self._iterated = (
            set[str](),
            set[str](),
        )  # Names of sets, and of what the code loops over.
        self._taken: set[tuple[int, str]] = set()
        self._digested: dict[int, int] = {}

    def of(self, function: Any) -> Snapshot:
        self._add("self", function)
        while self._functions or self._add_members():
            if self._functions:
                self._add_function(self._functions.pop())
        for key in self._long.keys() - self._digested.keys():
            del self._long[key]
        self.found.walks_a_set = not self._sets.isdisjoint(self._iterated)
        self.found.hashes |= self.found.walks_a_set or "set" in self._iterated
        return self.found

    def meet(self, code: Any) -> None:
        if id(code) in self._met:
            return
        self._met.add(id(code))
        self.found.held.append(code)
        if isinstance(code, type):
            if not is_library_module(sys.modules.get(code.__module__)):
                self._namespaces.append(code)
                for base in code.__bases__:
                    self.meet(base)
        elif not isinstance(code, types.ModuleType):
            self._functions.append(code)
        elif not is_library_module(code) and (hasattr(code, "__file__") or hasattr(code, "__path__")):
            self._namespaces.append(code)
            self.found.modules.add(id(code))

    def _add(self, name: str, value: Any, depth: int = 3) -> None:
        """Add a variable. The parts of a partial, a method or a plain object are variables of their own."""
        found, kind = self.found, type(value)
        if kind in (set, frozenset) and not isinstance(next(iter(value), 0), int):
            self._sets.add(name.rpartition(".")[2])
        if kind is functools.partial:
            self._add(name, value.func, depth)
            for key, part in (*((name, each) for each in value.args), *value.keywords.items()):
                self._add(key, part, depth)
            return
        if kind is types.MethodType:
            self._add(name, value.__func__)
            self._add(name, value.__self__, depth)
            return
        if id(value) in self._digested or kind in ATOMS:
            digest = self._digested.get(id(value)) or self._digest(name, value)
        else:
            found.held.append(value)
            if not is_immutable(value):
                found.mutable.setdefault(id(value), name)
            self._digested[id(value)] = 1
            if depth and _is_plain_object(value):
                self.meet(kind)
                found.draws |= draws.suggests_draws(kind)
                for key, part in list(vars(value).items()):
                    self._add(f"{kind.__name__ if name == 'self' else name}.{key}", part, depth - 1)
                return
            digest = self._digested[id(value)] = self._digest_of_long(value) or self._digest(name, value)
        name = kind.__name__ if name == "self" else name
        spellings = (name if number == 1 else f"{name}#{number}" for number in itertools.count(1))
        found.digests[next(each for each in spellings if each not in found.digests)] = digest

    def _digest(self, name: str, value: Any) -> int:
        for fast in (True, False):  # Without a memo it is faster and ignores identity, but cannot follow a cycle.
            digester = _Digester(checksum := _Checksum(), 5)
            digester.walk, digester.seen, digester.fast = self, {}, fast
            digester.variable = type(value).__name__ if name == "self" else name
            with contextlib.suppress(Exception):
                digester.dump(value)
                return checksum.value
        self.found.opaque = self.found.opaque or f"{name} ({_described(value)})"
        return 0

    def _digest_of_long(self, value: Any) -> int | None:
        """Digest a long container of constants once, and after that compare it with a shallow copy."""
        if type(value) not in (list, dict, set, tuple, frozenset) or len(value) < _LONG:
            return None
        known = self._long.get(id(value))
        with contextlib.suppress(Exception):  # An entry has been replaced by one that cannot be compared.
            if known and known[0] is value and (known[1] is value or known[1] == value):
                return known[2]
        parts = [*value, *value.values()] if type(value) is dict else value
        while not all(map(is_constant_type, kinds := set(map(type, parts)))):
            if not all(is_constant_type(kind) or kind is tuple for kind in kinds):
                return None
            parts = list(itertools.chain.from_iterable(each for each in parts if type(each) is tuple))
        self._long[id(value)] = value, type(value)(value), (digest := self._digest("", value))
        return digest

    def _add_function(self, function: Any) -> None:
        found = self.found
        if type(function) is CACHED:
            if not is_library_module(sys.modules.get(function.__module__)):
                self._add_cached(function)
            return
        code, cells = function.__code__, closure_of(function)
        if is_library(code.co_filename):
            # A library's own variables are its own affair, but a decorator's wrapper leads on to the user's code.
            if hasattr(function, "__wrapped__"):
                cells = {name: value for name, value in cells.items() if value is function.__wrapped__}
            if cells and "<locals>" in code.co_qualname:
                found.functions[id(function)] = {}
                for name, value in cells.items():
                    self._add(name, value)
            return
        names = names_in(code)
        used = found.functions[id(function)] = {
            name: function.__globals__[name] for name in names.globals if name in function.__globals__
        }
        found.bindings.update(id(cell) for cell in function.__closure__ or ())
        found.bindings.update(hash((id(function.__globals__), name)) for name in used)
        attributes = {name: value for name, value in vars(function).items() if not name.startswith("__")}
        parameters = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
        for name, value in (*cells.items(), *used.items(), *(defaults | (function.__kwdefaults__ or {})).items()):
            self._add(name, value)
        for name, value in attributes.items():
            self._add(f"{function.__name__}.{name}", value)
        if is_importable(function):
            module = sys.modules.get(function.__globals__.get("__name__", ""))
            found.slots += [Binding(module, name, value) for name, value in used.items() if module]
            found.slots += [Binding(function, code.co_freevars.index(name), value) for name, value in cells.items()]
            parts = {name: getattr(function, name) for name in ("__code__", "__defaults__", "__kwdefaults__")}
            found.slots += [Binding(function, name, value) for name, value in (parts | attributes).items() if value]
        self._attributes |= names.attributes | {"*"} if "getattr" in names.globals else names.attributes
        self._read_code(function, names, cells | used | self._imported(function, names))

    def _add_cached(self, function: Any) -> None:
        """Add a cached function. Where it takes no arguments, what it has made is a variable too."""
        found, inner = self.found, function.__wrapped__
        found.mutable.setdefault(id(function), name := f"{function.__name__}()")
        self._add(function.__name__, inner)
        if function.cache_info().currsize == 1 and getattr(getattr(inner, "__code__", None), "co_argcount", 1) == 0:
            if not snapshot_of(made := function()).opaque:  # Otherwise each worker makes its own.
                self._add(name, made)
                found.cached[id(function)] = made

    def _imported(self, function: types.FunctionType, names: Names) -> dict[str, Any]:
        """Return what the function's own import statements give, from the modules that are loaded already."""
        given: dict[str, Any] = {}
        for name, level, members in names.imports:
            with contextlib.suppress(ImportError, TypeError):
                name = importlib.util.resolve_name("." * level + name, function.__globals__.get("__package__"))
            if module := sys.modules.get(name):
                self.meet(module)
                given |= {member: vars(module).get(member) for member in members}
                given |= {} if members else {(top := name.partition(".")[0]): sys.modules.get(top)}
            self.found.draws |= draws.imports_generator(name, members, names.attributes)
        return given

    def _read_code(self, function: types.FunctionType, names: Names, scope: dict[str, Any]) -> None:
        found = self.found
        found.hashes |= "hash" in names.globals and "hash" not in scope and function.__name__ != "__hash__"
        self._iterated |= names.iterated
        found.draws |= draws.names_a_draw(names.attributes)
        found.rebinds = found.rebinds or min(names.rebound, default=None)
        if "setattr" in names.globals:
            found.mutable.setdefault(id(function), "setattr")
        for chain in names.modified:
            if chain[:1] == ("cls",) or "__class__" in chain or (not chain and "type" in names.globals):
                found.rebinds = found.rebinds or "its class"
            elif isinstance(_resolved(chain, scope), CODE):
                found.rebinds = found.rebinds or ".".join(chain)
        for chain in names.chains:
            found.draws |= draws.is_draw(_resolved(chain, scope))
            if chain[-1] in _MUTATORS and isinstance(_resolved(chain[:-1], scope), (list, dict, set)):
                found.fills = found.fills or ".".join(chain[:-1])
                found.written.add(id(_resolved(chain[:-1], scope)))
        found.written.update(id(scope[name]) for name in names.written & scope.keys())

    def _add_members(self) -> bool:
        """Add the attributes of classes and modules that the code found so far may use. Say whether there were any."""
        before = len(self._taken)
        for owner in self._namespaces:
            for name, value in list(vars(owner).items()):
                if (id(owner), name) not in self._taken and self._may_use(owner, name, value):
                    self._taken.add((id(owner), name))
                    self._add_member(owner, name, value)
        return len(self._taken) > before

    def _may_use(self, owner: Any, name: str, value: Any) -> bool:
        if isinstance(owner, type) and isinstance(value, (types.FunctionType, staticmethod, classmethod, property)):
            code = getattr(value, "__code__", None)
            return not code or not ("__create_fn__" in code.co_qualname or code.co_filename.startswith("<attrs"))
        if name.startswith("__") or isinstance(value, owner if isinstance(owner, type) else ()):  # An Enum's member.
            return False
        if isinstance(owner, type) and hasattr(type(value), "__get__") and type(value) is not CACHED:
            return isinstance(value, functools.cached_property)
        return name in self._attributes or ("*" in self._attributes and not name.startswith("_"))

    def _add_member(self, owner: Any, name: str, value: Any) -> None:
        if isinstance(value, (staticmethod, classmethod, property, functools.cached_property)):
            for part in ("__func__", "fget", "fset", "func"):
                self._add(f"{owner.__name__}.{name}", getattr(value, part, None))
            return
        self._add(f"{owner.__name__}.{name}", value)
        if not isinstance(value, CODE):
            self.found.bindings.add(hash((id(vars(owner) if isinstance(owner, types.ModuleType) else owner), name)))
        if isinstance(owner, types.ModuleType) or is_importable(owner):
            self.found.slots.append(Binding(owner, name, value))


def is_importable(code: Any) -> bool:
    """Return whether another process finds a function or a class by its name, and so is not sent its variables."""
    module = sys.modules.get(code.__module__) if code.__module__ != "__main__" else None
    with contextlib.suppress(AttributeError):
        return functools.reduce(getattr, code.__qualname__.split("."), module) is code
    return False


def _is_plain_object(value: Any) -> bool:
    """Return whether all its state is in its `__dict__`."""
    kind: Any = type(value)
    if not hasattr(value, "__dict__") or is_constant_type(kind) or isinstance(value, CODE) or is_shared(value):
        return False
    hooks = ("__reduce_ex__", "__reduce__", "__getstate__")
    bases = (base for base in kind.__mro__[:-1] if not base.__flags__ & 1 << 9 or vars(base).get("__slots__"))
    if any(bases) or kind in copyreg.dispatch_table or kind.__basicsize__ > _Checksum.__basicsize__:
        return False
    return all(getattr(kind, name) is getattr(object, name) for name in hooks)


def _resolved(chain: tuple[str, ...], scope: dict[str, Any]) -> Any:
    """Return what a dotted name stands for, as far as modules lead, without running any of the user's code."""
    value = scope.get(chain[0]) if chain else None
    for name in chain[1:]:
        if isinstance(value, types.ModuleType) and name not in vars(value):
            value = sys.modules.get(f"{value.__name__}.{name}")
        else:
            value = vars(value).get(name) if isinstance(value, (types.ModuleType, type)) else None
    return value
