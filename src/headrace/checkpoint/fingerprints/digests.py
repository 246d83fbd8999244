"""Digests of inputs, parameters and users' code, by which a job recognises its own earlier work.

Code is digested as normalised source and the values that it captures. Comments, layout, docstrings and an upgrade
of Python therefore change nothing; an edit to the function, or to a helper or a constant that it uses, does.
A value is described as pickle would store it, or else by `unpicklable.py`, or else is reported as unidentified.
"""

import collections
import contextlib
import copyreg
import enum
import functools
import hashlib
import importlib
import inspect
import json
import os
import re
import sys
import types
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from headrace.checkpoint.fingerprints import classes, packages, unpicklable
from headrace.checkpoint.fingerprints.named_files import Mentions, open_for_reading
from headrace.checkpoint.fingerprints.read_log import UNSTABLE, file_digest
from headrace.checkpoint.fingerprints.source_text import source_of
from headrace.engine import reads
from headrace.engine.checksums import array_identity
from headrace.engine.code import (
    closure_of,
    globals_used,
    is_library,
    is_library_module,
    is_standard,
    modules_passed_on,
)
from headrace.storage.local import File
from headrace.storage.urls import is_object

if TYPE_CHECKING:
    from headrace.storage.objects.paths import ObjectPath
from headrace.system.bytecode import (
    bytecode_of,
    globals_loaded,
    keys_looked_up,
    names_given_to,
    packages_imported,
    texts_in,
)

_SAMPLES, _SAMPLE_BYTES = 16, 4096
_SCALARS = (bool, int, float, complex, str, PurePath, range, slice, np.dtype)
_VARIABLE = re.compile(r"[A-Z][A-Z0-9_]+")
_CONTAINERS = (list, tuple, set, frozenset, dict)


class _Found(NamedTuple):
    digest: str
    former_digest: str
    unidentified: list[str]
    open_files: list[str]


# What was found before a run in which a function changed its own state, under the digest that it had afterwards.
_before_running: dict[str, _Found] = {}


def digest(value: Any) -> str:
    """Return a stable hex digest of a JSON-serializable value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def file_identity(path: Path) -> list[Any]:
    """Return a file's size, its time of change and samples of its content. Its path is left out: it may be moved."""
    if is_object(path):  # The store's own tag covers all of its content.
        return [path.stat().st_size, (entry := cast("ObjectPath", path).entry()) and entry.version]
    status, content, sample = path.stat(), hashlib.sha256(), bytearray(_SAMPLE_BYTES)
    with File(path) as file:
        for index in range(_SAMPLES):
            offset = max(0, status.st_size - _SAMPLE_BYTES) * index // (_SAMPLES - 1)
            content.update(sample[: file.read_into(sample, offset)])
    return [status.st_size, status.st_mtime_ns, content.hexdigest()]


def note_on_missing_source(name: str) -> str:
    return f"The source of {name} cannot be read, so another Python will take it for a changed function."


def note_on_unidentified(name: str) -> str:
    return (
        f"Headrace cannot tell whether {name} is what it was when the output was written. "
        "Pass overwrite=True to write it again, or give the step a version= that you change when its results change."
    )


class CodeIdentity:
    """What a function, or any other value, is: its code and all that it captures.

    `former_digest` is the digest in outputs of version 0.1, which depended on the version of Python. It differs from
    `digest` only where that made a difference, and stands for the same job.
    """

    def __init__(self, function: Any) -> None:
        self._function, self._walk = function, (walk := _DigestWalk(function))
        self.without_source = walk.without_source  # Functions that had to be digested as bytecode.
        self._has_run = walk.digest in _before_running
        if self._has_run:
            self._found = found = _before_running[walk.digest]
        else:
            former = _DigestWalk(function, portable=False).digest if walk.was_ported else walk.digest
            self._found = found = _Found(walk.digest, former, walk.unidentified, walk.open_files)
        self.unidentified = found.unidentified  # Values that may differ while the digest stays the same.
        unseen = sorted(open_for_reading()) if found.unidentified else []  # Such a value may hold any of them.
        self.open_files = [Path(path) for path in (*found.open_files, *walk.mapped_files, *unseen)]
        contents = [file_digest(path) for path in found.open_files]
        self.digest, self.former_digest = (digest([each, contents]) if contents else each for each in found[:2])

    @functools.cached_property
    def files(self) -> list[Path]:
        """Return the existing files that it names or has open."""
        named = (key.removeprefix("file:") for key, seen in self.reads.items() if key.startswith("file:"))
        return [*self.open_files, *(Path(name) for name in named if os.path.isfile(name))]

    @functools.cached_property
    def reads(self) -> reads.Reads:
        """Return the files, variables and packages that it names, as they are now, for a `ReadLog`."""
        return self._walk.mentions.files() | self._environment()

    @property
    def patterns(self) -> list[str]:
        """Glob patterns for the names that it puts together, which compiled code may open out of sight."""
        return self._walk.mentions.patterns()

    def settle(self) -> None:
        """Call this after a run, so that what the function did to its own state is not taken for a change."""
        if (after := _DigestWalk(self._function).digest) != self._found.digest:
            _before_running[after] = self._found

    def _environment(self) -> dict[str, str]:
        """Return the variables and the packages that it rests on, and whatever it may have read and kept."""
        walk = self._walk
        found = {f"variable:{name}": reads.variable_digest(name) for name in walk.variables}
        for module in {name.partition(".")[0] for name in walk.modules}:
            if packages.is_users_package(module):
                found[f"package:{module}"] = packages.package_digest(module)
        module, functions = _definition_of(self._function)
        if packages.is_installed(module):
            stale = any(os.path.isfile(each.co_filename) and not source_of(each) for each in functions)
            found[f"package:{module}"] = UNSTABLE if stale else packages.package_digest(module)
        for code in walk.codes if self._has_run or walk.has_cache else ():  # It need not read those a second time.
            found |= reads.read_once_by(code)
        return found


class _ModuleName:
    """Stands for a module whose contents do not count."""

    def __init__(self, name: str) -> None:
        self.__name__ = name


class _DigestWalk:
    """One pass over all that a value refers to. Without `portable`, it describes values as version 0.1 did."""

    def __init__(self, root: Any, *, portable: bool = True) -> None:
        self.without_source: list[str] = []
        self.unidentified: list[str] = []
        self.open_files: list[str] = []
        self.mapped_files: list[str] = []
        self.mentions = Mentions()
        self.variables: set[str] = set()
        self.modules: set[str] = set()
        self.codes: list[types.CodeType] = []
        self.has_cache = self.was_ported = False
        self._portable = portable
        self._seen: dict[int, tuple[int, Any]] = {}
        self._trail: list[Any] = []  # The variable and the attributes that lead to the present value.
        try:
            self.digest = digest(self._of(root))
        except RecursionError:
            self.unidentified.append(f"{self._trail[0] if self._trail else 'a value'} (nested too deeply)")
            self.digest = digest("nested too deeply")

    def _ports(self) -> bool:
        """Return whether to describe the present value in the way that all versions of Python agree on."""
        self.was_ported = True
        return self._portable

    def _of(self, value: Any) -> Any:
        if (kind := type(value)) is types.FunctionType:
            kind = type(value := reads.unhooked(value))
        if kind is str:
            if "." in value or "/" in value or (len(self._trail) == 1 and value is not self._trail[0]):  # Or a folder.
                self.mentions.add(value, self._trail)
            return repr(value)
        if value is None or kind is int or kind is float:
            return repr(value)
        if issubclass(kind, _SCALARS) and (kind is bool or not _adds_to_base(value)):
            if isinstance(value, PurePath):
                self.mentions.add(value, self._trail)
            return repr(value)
        if issubclass(kind, (bytes, bytearray)) and not _adds_to_base(value):
            return hashlib.sha256(value).hexdigest()
        if "numpy.ma" in sys.modules and issubclass(kind, np.ma.MaskedArray):
            return ["masked", self._of(value.data), self._of(value.mask)]
        if issubclass(kind, (np.ndarray, np.generic)) and not value.dtype.hasobject:
            return self._array(value)
        if kind is _ModuleName or (issubclass(kind, types.ModuleType) and _is_foreign(value.__name__)):
            self.modules.add(value.__name__)
            return value.__name__
        if id(value) in self._seen:
            return ["again", self._seen[id(value)][0]]
        self._seen[id(value)] = (len(self._seen), value)  # Kept alive, so that its id is not reused.
        trail, depth = self._trail, len(self._trail)
        try:
            return [kind.__qualname__, self._contents(value)]
        except (RecursionError, MemoryError):
            raise
        except Exception:  # Looking at an object runs its class's code, which may do anything.
            self._trail = trail
            del trail[depth:]
            return [kind.__qualname__, self._unpicklable(value)]
        finally:
            if not issubclass(kind, (type, types.FunctionType, types.ModuleType)):
                del self._seen[id(value)]  # Whether equal data is shared is an accident.

    def _array(self, value: Any) -> Any:
        described = array_identity(np.asarray(value))
        if isinstance(value, np.memmap):
            self.mapped_files += [os.fspath(value.filename)] if value.filename else []
        elif getattr(value, "__dict__", None) and id(value) not in self._seen:  # Such as a quantity's unit.
            self._seen[id(value)] = (len(self._seen), value)
            described.append(self._of(vars(value)))
        if value.dtype.names and self._ports():
            described.append(str(value.dtype))
        return described

    def _contents(self, value: Any) -> Any:
        if isinstance(value, _CONTAINERS):
            members = self._members(value)
            return members if type(value) in _CONTAINERS else self._subclassed(value, members)
        if isinstance(value, functools.partial):
            return self._of((value.func, value.args, value.keywords))
        if isinstance(value, types.MethodType):
            return self._of((value.__func__, value.__self__))
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.ModuleType):  # Nothing shows which parts of it are used.
            return self._of({name: each for name, each in sorted(vars(value).items()) if not name.startswith("__")})
        if isinstance(value, types.GetSetDescriptorType):
            return self._of(type(value))
        if isinstance(value, property):
            return self._of((value.fget, value.fset) if value.fset else value.fget)
        if isinstance(value, functools.cached_property) and self._ports():
            return self._of(value.func)
        if isinstance(value, enum.Enum) and (isinstance(value, _SCALARS) or self._ports()):
            return self._of((type(value), value.name, value.value))
        if unpicklable.is_bystander(value) and (self._ports() or not _reduced(value)):
            return self._of(type(value))
        wrapped = _attribute(value, "py_func") or _attribute(value, "__wrapped__")
        if callable(wrapped) and is_library_module(sys.modules.get(type(value).__module__)):
            self.has_cache |= hasattr(value, "cache_info") and bool(value.cache_info().currsize)
            return self._of(wrapped)  # Compiled or cached: the wrapper's own state is not part of the result.
        if isinstance(value, (types.BuiltinFunctionType, np.ufunc)):
            owner = getattr(value, "__self__", None)
            if isinstance(owner, types.ModuleType):
                owner = _ModuleName("io" if owner.__name__ == "_io" else owner.__name__)  # As Python 3.11 calls it.
            return [value.__name__, self._of(owner)]
        if callable(_attribute(value, "numpy")) and _attribute(value, "detach"):
            as_list = "bfloat" in str(value.dtype) and not self._ports()
            return self._of(value.detach().cpu().tolist() if as_list else _tensor_values(value))
        return self._object(value)

    def _members(self, value: Iterable[Any]) -> list[Any]:
        if isinstance(value, dict):
            return self._named(value)
        if not isinstance(value, (set, frozenset)):
            return [self._of(item) for item in value]
        members, known = [], len(self._seen)
        for item in value:
            members.append(digest(self._of(item)))
            while len(self._seen) > known and self._ports():  # Or the first to come would stand for its class.
                self._seen.popitem()
        return sorted(members)

    def _named(self, values: dict[Any, Any]) -> list[Any]:
        pairs, trail, names = [], self._trail, self.mentions.count
        for key, item in values.items():
            trail.append(key)
            pairs.append([self._of(key), self._of(item)])
            trail.pop()
        if self.mentions.count > names:
            self.mentions.add_table(values.keys())
        return pairs

    def _subclassed(self, value: Any, members: list[Any]) -> Any:
        """Add to a container's members whatever else its class holds: attributes, methods, or a default."""
        kind: Any = type(value)
        attributes = object.__getstate__(value)
        if isinstance(attributes, dict) and _is_foreign(kind.__module__) and all(name[0] == "_" for name in attributes):
            attributes = self._ports() and attributes  # A library's own notes, such as a state dict's `_metadata`.
        default = value.default_factory if isinstance(value, collections.defaultdict) else None
        state = [default, attributes or None, kind if classes.has_users_methods(kind) else None]
        if hasattr(kind, "_fields") and self._ports():
            state.append(kind._fields)
        return members if all(each is None for each in state) else [members, self._of(state)]

    def _object(self, value: Any) -> Any:
        if hasattr(type(value), "_headrace_description"):  # A pipeline or a recording, whose pickle omits its files.
            state, files = value._headrace_description()
            self.open_files += [str(file) for file in files if not is_object(file)]
            return self._of(state)
        if hasattr(type(value), "save_to_buffer") and (description := unpicklable.describe_archive(value)):
            return self._of(description.state)
        if isinstance(reduced := _reduced(value), str):
            return reduced if is_library_module(sys.modules.get(type(value).__module__)) else self._unpicklable(value)
        if not reduced:
            return self._unpicklable(value)
        items = [list(part) for part in reduced[3:5] if part is not None]
        with self.mentions.within(value):
            return self._of((type(value), reduced[1:3], items))

    def _unpicklable(self, value: Any) -> Any:
        if not (description := unpicklable.describe(value)):
            kind = type(value)
            name = ".".join(each.lstrip(".") for each in self._trail if isinstance(each, str)) or "a value"
            self.unidentified.append(f"{name} (of type {kind.__module__}.{kind.__qualname__})")
            return self._of(kind)
        self.open_files += description.files
        return self._of((type(value), description.state))

    def _class(self, kind: type) -> Any:
        module = sys.modules.get(kind.__module__)
        # A class that was made by a call, as by `make_dataclass`, takes the name of the module that made it.
        is_made = kind.__module__ in ("types", "abc") and all(kind is not each for each in vars(module).values())
        if not is_made and (is_library_module(module) or (_is_foreign(kind.__module__) and self._ports())):
            self.modules.add(kind.__module__)
            return kind.__qualname__
        members = classes.members_of(kind)
        if (declared := classes.declared_by(kind)) is not None and self._ports():
            members = {name: each for name, each in members.items() if not classes.is_generated(kind, name, each)}
            members["<declared>"] = declared
        if not is_library_module(sys.modules.get(type(kind).__module__)) and self._ports():
            members["<metaclass>"] = type(kind)
        return self._of((members, kind.__bases__))

    def _function(self, function: types.FunctionType) -> Any:
        code, captured = function.__code__, closure_of(function)
        if is_standard(code.co_filename) and self._ports():
            if hasattr(function, "__wrapped__"):  # Such as by `contextmanager` or `singledispatch`.
                return self._of((code.co_name, function.__wrapped__, dict(getattr(function, "registry", {}))))
            return [function.__globals__["__name__"].partition(".")[0], function.__name__, self._of(captured)]
        if str(function.__globals__.get("__name__")).startswith("headrace.") and not captured and self._ports():
            return ["headrace", function.__qualname__]  # An upgrade of Headrace is no change of the job.
        if is_library(code.co_filename):  # Its own source counts, since the package may be the user's. No deeper.
            self.modules.add(function.__globals__.get("__name__", ""))
            return [function.__qualname__, self._source(code), self._of(captured)]
        captured |= {name: value for _, name, value in globals_used(function, imports=True)}
        captured |= {f".{name}": value for name, value in vars(function).items() if not name.startswith("_")}
        if (source := self._source(code)) is None:
            if not code.co_qualname.startswith("__create_fn__"):  # A dataclass's methods are generated.
                self.without_source.append(function.__name__)
            source = bytecode_of(code)
        trail, self._trail = self._trail, []
        # Of a module, only the names that the function uses count, and those are among its variables.
        captured |= {name: _ModuleName(each.__name__) for name, each in captured.items() if inspect.ismodule(each)}
        described = self._of((captured, function.__defaults__, function.__kwdefaults__))
        if more := self._reached_by(function):
            described = [described, self._of(more)]
        self._trail = trail
        return [source, described]

    def _source(self, code: types.CodeType) -> str | None:
        if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR) and not self._ports():
            return None
        source = source_of(code)
        if source and "<f-string>" in source and not self._ports():
            return source_of(code, portable=False)
        return source

    def _reached_by(self, function: types.FunctionType) -> dict[str, Any]:
        """Note what a function's body names, and return the values that it reaches other than through variables."""
        code = function.__code__
        self.codes.append(code)
        self.modules |= packages_imported(code)
        self.mentions.add_code(code)
        names = list(names_given_to(code, "environ", "getenv"))
        if None in names:  # It may copy them all, or go through them, and then pick some.
            names += [f"{each}*" for each in names_given_to(code, "startswith") if _VARIABLE.fullmatch(str(each))]
            names += [each for each in keys_looked_up(code) if _VARIABLE.fullmatch(each)]
        self.variables.update(name for name in names if isinstance(name, str) and not reads.is_placement(name))
        if "globals" in globals_loaded(code):
            self.unidentified.append(f"what {function.__name__} looks up in globals()")
        more: dict[str, Any] = {
            module.__name__: module for module in modules_passed_on(function) if not _is_foreign(module.__name__)
        }
        more |= {name: each for name, each in vars(function).items() if name[0] == "_" and not name.endswith("__")}
        for name in names_given_to(code, "import_module", "__import__"):
            if not isinstance(name, str) or name.startswith("."):
                self.unidentified.append(f"what {function.__name__} imports by name")
            elif not _is_foreign(name):
                with contextlib.suppress(Exception):  # The function will meet the same error, or has a way round it.
                    more[name] = importlib.import_module(name)
        for index in names_given_to(code, "argv") if any(text == "sys" for text, _ in texts_in(code)) else ():
            more[f"sys.argv[{index}]"] = sys.argv[index:][:1] if isinstance(index, int) else sys.argv[1:]
        return more


def _is_foreign(module: str) -> bool:
    """Return whether a module is Python's or a library's, even a compiled or a namespace one that has no file."""
    if is_library_module(loaded := sys.modules.get(module)):
        return True
    top = str(module).partition(".")[0]
    return not getattr(loaded, "__file__", None) and (top in sys.stdlib_module_names or packages.is_installed(top))


def _tensor_values(tensor: Any) -> Any:
    """Return what a torch tensor holds, in NumPy's types."""
    with contextlib.suppress(TypeError, RuntimeError):
        return tensor.numpy(force=True)
    if "sparse" in str(tensor.layout):
        entries = tensor.detach().to_sparse_coo().coalesce()
        return [tuple(tensor.shape), entries.indices(), entries.values()]
    return [str(tensor.dtype), tensor.dequantize() if tensor.is_quantized else tensor.detach().float()]


def _attribute(value: Any, name: str) -> Any:
    try:
        return getattr(value, name, None)
    except Exception:  # A `__getattr__` that looks in a dict raises KeyError.
        return None


def _reduced(value: Any) -> Any:
    """Return what pickle would store for a value, or None if it would refuse."""
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        return reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        return None


def _adds_to_base(value: Any) -> bool:
    """Return whether a number, a text or a path is of a user's class that has attributes or methods of its own."""
    kind: Any = type(value)
    if is_library_module(sys.modules.get(kind.__module__)):
        return False
    return classes.has_users_methods(kind) or (not isinstance(value, enum.Enum) and bool(_attribute(value, "__dict__")))


def _definition_of(stage: Any) -> tuple[str, list[types.CodeType]]:
    """Return the module that defines a stage, and the code in it that the stage starts from."""
    while isinstance(stage, (functools.partial, types.MethodType)):
        stage = stage.func if isinstance(stage, functools.partial) else stage.__func__
    if isinstance(stage, types.BuiltinMethodType) and not stage.__module__:
        stage = type(stage.__self__)
    if not (inspect.isroutine(stage) or isinstance(stage, type) or _attribute(stage, "__wrapped__")):
        stage = type(stage) if callable(stage) else None
    members = vars(stage).values() if isinstance(stage, type) else [stage]
    codes = [member.__code__ for member in members if isinstance(member, types.FunctionType)]
    return str(_attribute(stage, "__module__")), codes
