"""Digests of inputs, parameters and users' code, by which a job recognises its own earlier work.

Code is digested as normalised source and the values that it captures. Comments, layout, docstrings and an upgrade
of Python therefore change nothing; an edit to the function, or to a helper or a constant that it uses, does.
"""

import ast
import functools
import hashlib
import json
import linecache
import sys
import types
import zlib
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from headrace.engine.code import closure_of, globals_used, instructions, is_library, is_library_module
from headrace.errors import UsageError
from headrace.host.objects.urls import is_object
from headrace.host.storage import File
from headrace.host.syntax import undisturbed

_SAMPLES, _SAMPLE_BYTES = 16, 4096


def digest(value: Any) -> str:
    """Of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def file_identity(path: Path) -> list[Any]:
    """Its size, its time of change and samples of its content. Not its path: a file may be moved."""
    if is_object(path):  # The store's own tag covers all of its content.
        return [path.stat().st_size, (entry := path.entry()) and entry.version]
    status, content, sample = path.stat(), hashlib.sha256(), bytearray(_SAMPLE_BYTES)
    with File(path) as file:
        for index in range(_SAMPLES):
            offset = max(0, status.st_size - _SAMPLE_BYTES) * index // (_SAMPLES - 1)
            content.update(sample[: file.read_into(sample, offset)])
    return [status.st_size, status.st_mtime_ns, content.hexdigest()]


def array_identity(array: np.ndarray[Any, Any]) -> list[Any]:
    """A checksum of all of it, taken in slabs so that no copy of the whole is made."""
    rows, checksum = np.atleast_1d(array), 0
    step = max(1, (1 << 20) // max(1, rows[:1].nbytes))
    for start in range(0, len(rows), step):
        checksum = zlib.crc32(
            np.ascontiguousarray(rows[start : start + step]).reshape(-1).view(np.uint8).data, checksum
        )
    return [array.shape, array.dtype.str, checksum]


def note_on_missing_source(name: str) -> str:
    return f"The source of {name} cannot be read, so another Python will take it for a changed function."


def note_on_unidentified(name: str) -> str:
    return (
        f"Headrace cannot tell whether {name} is what it was when the output was written. "
        "Pass overwrite=True to write it again, or give the step a version= that you change when its results change."
    )


class CodeIdentity:
    def __init__(self, function: Any) -> None:
        self.unidentified: list[str] = []
        self.reads: dict[str, str] = {}
        self.without_source: list[str] = []  # Functions that had to be digested as bytecode.
        self._seen: dict[int, tuple[int, Any]] = {}
        try:
            self.digest = digest(self._of(function))
        except RecursionError:
            raise UsageError("The function captures data that is nested too deeply. Name it with version=.") from None
        self.former_digest = self.digest

    def settle(self) -> None:
        """Call after a run, so that what the function did to its own state is not taken for a change."""

    def _of(self, value: Any) -> Any:
        if value is None or isinstance(value, (bool, int, float, complex, str, PurePath, range, slice, np.dtype)):
            return repr(value)
        if isinstance(value, (bytes, bytearray)):
            return hashlib.sha256(value).hexdigest()
        if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):
            return ["masked", self._of(value.data), self._of(value.mask)]
        if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
            return array_identity(np.asarray(value))
        if isinstance(value, types.ModuleType):
            return value.__name__
        if id(value) in self._seen:
            return ["again", self._seen[id(value)][0]]
        self._seen[id(value)] = (len(self._seen), value)  # Kept alive, so that its id is not reused.
        try:
            return [type(value).__qualname__, self._contents(value)]
        finally:
            if not isinstance(value, (type, types.FunctionType)):  # Whether equal data is shared is an accident.
                del self._seen[id(value)]

    def _contents(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._of(item) for item in value]
        if isinstance(value, (set, frozenset)):
            return sorted(digest(self._of(item)) for item in value)
        if isinstance(value, dict):
            return [[self._of(key), self._of(item)] for key, item in value.items()]
        if isinstance(value, functools.partial):
            return self._of((value.func, value.args, value.keywords))
        if isinstance(value, types.MethodType):
            return self._of((value.__func__, value.__self__))
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, property):
            return self._of(value.fget)
        wrapped = getattr(value, "py_func", None) or getattr(value, "__wrapped__", None)
        if wrapped and is_library_module(sys.modules.get(type(value).__module__)):
            return self._of(wrapped)  # Compiled or cached: the wrapper's own state is not part of the result.
        if isinstance(value, (types.BuiltinFunctionType, np.ufunc)):
            return [value.__name__, self._of(getattr(value, "__self__", None))]
        if callable(getattr(value, "numpy", None)) and hasattr(value, "detach"):
            return self._of(value.detach().cpu().tolist() if "bfloat" in str(value.dtype) else value.numpy(force=True))
        try:
            state = value.__reduce_ex__(4)
        except Exception:  # A lock, a file or a connection: its state says nothing of results.
            return self._of(type(value))
        if isinstance(state, str):
            return state
        items = [list(part) for part in state[3:5] if part is not None]
        return self._of((type(value), state[1:3], items))

    def _class(self, kind: type) -> Any:
        if is_library_module(sys.modules.get(kind.__module__)):
            return kind.__qualname__
        members = {
            name: member
            for name, member in vars(kind).items()
            if not name.startswith(("__", "_abc")) or name in ("__init__", "__call__") or _is_users(member)
        }
        return self._of((members, kind.__bases__))

    def _function(self, function: types.FunctionType) -> Any:
        code, captured = function.__code__, closure_of(function)
        if is_library(code.co_filename):  # Its own source counts, since the package may be the user's. No deeper.
            return [function.__qualname__, _normalised_source(code), self._of(captured)]
        captured |= {name: value for _, name, value in globals_used(function, imports=True)}
        captured |= {f".{name}": value for name, value in vars(function).items() if not name.startswith("_")}
        source = _normalised_source(code)
        if source is None:
            if not code.co_filename.startswith("<string>") or code.co_name != "__init__":  # A dataclass's is generated.
                self.without_source.append(function.__name__)
            source = repr([(each.opname, _constant(each.argval)) for each in instructions(code)])
        return [source, self._of((captured, function.__defaults__, function.__kwdefaults__))]


def _is_users(member: Any) -> bool:
    """A special method that was written, unlike those that dataclasses, enums and named tuples add."""
    function = member.__func__ if isinstance(member, (staticmethod, classmethod)) else member
    if not isinstance(function, types.FunctionType) or function.__name__.startswith("__annotate"):
        return False
    return function.__code__.co_filename != "<string>" and not is_library(function.__code__.co_filename)


def _constant(value: Any) -> Any:
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    return value.co_name if isinstance(value, types.CodeType) else value


def _normalised_source(code: types.CodeType) -> str | None:
    try:
        tree = undisturbed(lambda: ast.parse("".join(linecache.getlines(code.co_filename))))
    except SyntaxError:
        return None
    places = [(line, column) for line, _, column, end in code.co_positions() if line and column is not None and end]
    candidates = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda) and code.co_name == "<lambda>" and node.lineno == code.co_firstlineno:
            body = node.body  # Several lambdas may share a line. Ours is the innermost that holds our instructions.
            first, last = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
            candidates.append((sum(first <= place < last for place in places), first, node))
        elif isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            if min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)]) == code.co_firstlineno:
                node.name, node.body = "_", node.body[ast.get_docstring(node) is not None :] or [ast.Pass()]
                return ast.unparse(node)
    return ast.unparse(max(candidates, key=lambda found: found[:2])[2]) if candidates else None
