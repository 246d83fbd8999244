"""Finds what a user's function refers to: the values that it has captured, its globals, and its own modules'."""

import contextlib
import dis
import functools
import hashlib
import importlib
import importlib.util
import itertools
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

_SCALARS = (type(None), bool, int, float, complex, str, bytes, PurePath)
_LOAD_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_SITE, _DEBIAN_SITE = f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}"


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """With those of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from instructions(constant)


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    captured = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            captured[name] = cell.cell_contents
    return captured


def globals_used(function: types.FunctionType, *, imports: bool) -> Iterator[tuple[str | None, str, Any]]:
    """Each as its module (None for the function's own), a name and the value. `helpers.sub.scale` is followed.

    With `imports`, so are the user's modules that the function imports in its body, which imports them.
    """
    steps = [step for step in instructions(function.__code__) if step.opname != "EXTENDED_ARG"]
    modules = [value for value in closure_of(function).values() if isinstance(value, types.ModuleType)]
    for name in sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}):
        if name in function.__globals__:
            yield None, name, function.__globals__[name]
            modules.append(function.__globals__[name])
    attributes = sorted({step.argval for step in steps if step.opname in (*_LOAD_ATTRIBUTE, "IMPORT_FROM")})
    if imports:
        modules += _imported(steps, function.__globals__.get("__package__"))
    seen = set()
    for module in modules:
        if isinstance(module, types.ModuleType) and module not in seen and not is_library_module(module):
            seen.add(module)
            for name in attributes:
                if name in vars(module):
                    yield module.__name__, f"{module.__name__}.{name}", vars(module)[name]
                    modules.append(vars(module)[name])


def _imported(steps: list[dis.Instruction], package: str | None) -> Iterator[types.ModuleType]:
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with contextlib.suppress(Exception):  # The function will meet the same error, or has a way round it.
                name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                top = importlib.util.find_spec(name.partition(".")[0])
                places = [top.origin or "", *(top.submodule_search_locations or ())] if top else []
                if not any(is_library(place) or place in ("built-in", "frozen") for place in places):
                    yield importlib.__import__(name, fromlist=names.argval or ())


def modules_passed_on(function: types.FunctionType) -> list[types.ModuleType]:
    """Return the user's modules that a function uses whole, as in `getattr(steps, name)` or `run(config)`."""
    scope, whole, value = function.__globals__ | closure_of(function), list[types.ModuleType](), None
    for step in instructions(function.__code__):
        if step.opname in ("EXTENDED_ARG", "PUSH_NULL"):
            continue
        module = value if isinstance(value, types.ModuleType) and not is_library_module(value) else None
        if module and step.opname in _LOAD_ATTRIBUTE and step.argval != "__dict__":
            value = vars(module).get(step.argval)
            continue
        if module and step.opname != "STORE_ATTR":
            whole.append(module)
        value = scope.get(step.argval) if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") else None
    return whole


def names_given_to(code: types.CodeType, *readers: str) -> Iterator[Any]:
    """Yield the constant that each use of a name is first given, such as "A" in `environ.get("A")`, or else None."""
    steps = [step for step in instructions(code) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    steps = [step for step in steps if not (step.opname in _LOAD_ATTRIBUTE and step.argval == "get")]
    for step, following in itertools.pairwise(steps):
        if step.opname in ("LOAD_GLOBAL", *_LOAD_ATTRIBUTE) and step.argval in readers:
            yield following.argval if following.opname in ("LOAD_CONST", "LOAD_SMALL_INT") else None


def keys_looked_up(code: types.CodeType) -> Iterator[str]:
    """Yield the texts that a function looks up in any mapping, as in `values["A"]` or `values.get("A")`."""
    steps = list(instructions(code))
    for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "LOAD_CONST" and isinstance(step.argval, str):
            if before.argval == "get" or after.opname == "BINARY_SUBSCR" or after.argrepr == "[]":
                yield step.argval


def packages_imported(code: types.CodeType) -> set[str]:
    """Return the top-level names of the modules that a function imports in its body."""
    return {step.argval.partition(".")[0] for step in instructions(code) if step.opname == "IMPORT_NAME"} - {""}


def will_import(function: Any) -> bool:
    """Whether its body imports a package that this process has not loaded."""
    steps = instructions(function.__code__) if isinstance(function, types.FunctionType) else ()
    return any(step.opname == "IMPORT_NAME" and step.argval.partition(".")[0] not in sys.modules for step in steps)


def is_library_module(module: types.ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    return module.__name__ in sys.builtin_module_names or is_library(getattr(module, "__file__", None) or "")


def is_library(file: str) -> bool:
    return file.startswith(_library_roots()) or _SITE in file or _DEBIAN_SITE in file


@functools.lru_cache(maxsize=4096)
def is_standard(file: str) -> bool:
    """Return whether a source file belongs to Python itself."""
    return file.startswith((_library_roots()[0], "<frozen")) and _SITE not in file and _DEBIAN_SITE not in file


@functools.cache
def _library_roots() -> tuple[str, ...]:
    paths, ours = sysconfig.get_paths(), os.path.dirname(os.path.dirname(__file__))
    return (*(root + os.sep for root in (paths["stdlib"], paths["purelib"], paths["platlib"], ours)), "<frozen")


def settings_used(*functions: Any, with_code: bool = False) -> dict[str, str]:
    """The plain values in the user's importable modules that the functions read.

    A worker process imports those modules afresh, so it does not see what was assigned to them since.
    `with_code` adds the bytecode of each function that they call there, under a name that ends in "()".
    """
    settings, seen, queue = {}, set[int](), list(functions)
    classes, attributes = list[type](), set[str]()
    for each in queue:
        if id(each) in seen or len(seen) > 2000 + len(functions):
            continue
        seen.add(id(each))
        if isinstance(each, functools.partial):
            queue += [each.func, *each.args, *each.keywords.values()]
        elif isinstance(each, types.MethodType):
            queue += [each.__func__, each.__self__]
        elif isinstance(each, type):
            if not is_library_module(sys.modules.get(each.__module__)):
                queue += [*each.__bases__, *filter(callable, map(_unwrapped, vars(each).values()))]
                classes += [] if _travels_by_value(each) else [each]
        elif not isinstance(each, types.FunctionType):
            queue.append(type(each))
        elif not is_library(each.__code__.co_filename):
            queue += closure_of(each).values()
            by_value = _travels_by_value(each)
            attributes.update(step.argval for step in instructions(each.__code__) if step.opname in _LOAD_ATTRIBUTE)
            if with_code and not by_value:
                settings[f"{each.__module__}.{each.__qualname__}()"] = _bytecode(each)
            for module, name, value in globals_used(each, imports=False):
                queue.append(value)
                if (module or not by_value) and (text := _plain(value)):
                    settings[name if module else f"{each.__module__}.{name}"] = text
    for kind in classes:
        for name in attributes.intersection(vars(kind)):
            if not name.startswith("__") and (text := _plain(vars(kind)[name])):
                settings[f"{kind.__module__}.{kind.__qualname__}.{name}"] = text
    return settings


def _travels_by_value(code: type | types.FunctionType) -> bool:
    """Its globals or its attributes then travel with it."""
    return code.__module__ == "__main__" or "<" in code.__qualname__


def _unwrapped(member: Any) -> Any:
    if isinstance(member, (staticmethod, classmethod)):
        return member.__func__
    return member.fget if isinstance(member, property) else member


def _bytecode(function: types.FunctionType) -> str:
    steps = [(step.opname, _plain(step.argval)) for step in instructions(function.__code__)]
    defaults = _plain(function.__defaults__), _plain(function.__kwdefaults__)
    return hashlib.sha256(repr((steps, defaults)).encode()).hexdigest()


def _plain(value: Any, depth: int = 3) -> str | None:
    """Its text, if it is a number, a string, an array, or a small collection or record of them."""
    if isinstance(value, _SCALARS):
        return repr(value[:200] if isinstance(value, (str, bytes)) else value)
    kind, np = type(value), sys.modules.get("numpy")
    if np and issubclass(kind, (np.ndarray, np.generic)) and value.dtype.kind in "biufc":
        return f"{value.shape} {value.flat[:: max(1, value.size // 100)].tolist()}"
    if isinstance(value, (set, frozenset)):
        return f"{{{', '.join(sorted(_plain(part, 0) or '...' for part in value)[:100])}}}"
    is_record = hasattr(kind, "__dataclass_fields__") or kind.__name__ in ("Namespace", "SimpleNamespace")
    if is_record or not (isinstance(value, (dict, list, tuple)) or is_library_module(sys.modules.get(kind.__module__))):
        value = getattr(value, "__dict__", None)
    if not depth or not isinstance(value, (dict, list, tuple)):
        return None
    parts = itertools.islice(value.items() if isinstance(value, dict) else value, 100)
    return f"[{', '.join(_plain(part, depth - 1) or '...' for part in parts)}]"
