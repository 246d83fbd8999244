"""Finds what a user's function refers to: the values that it has captured, its globals, and its own modules'."""

import contextlib
import dis
import functools
import importlib
import importlib.util
import itertools
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

_LOAD_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_SITE, _DEBIAN_SITE = f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}"


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of the code, and of the functions and comprehensions inside it."""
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
    """Yield each global as its module (None for the function's own), its name and its value, through dotted names.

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
    """Return whether the function's body imports a package that this process has not loaded."""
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
