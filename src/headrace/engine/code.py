"""Finds what a user's function refers to: the values that it has captured, its globals, and its own modules'."""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

from headrace.system import bytecode

_SITE, _DEBIAN_SITE = f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}"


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
    code = function.__code__
    modules = [value for value in closure_of(function).values() if isinstance(value, types.ModuleType)]
    for name in sorted(bytecode.globals_loaded(code)):
        if name in function.__globals__:
            yield None, name, function.__globals__[name]
            modules.append(function.__globals__[name])
    attributes = sorted(bytecode.attributes_loaded(code))
    if imports:
        modules += _imported(code, function.__globals__.get("__package__"))
    seen = set()
    for module in modules:
        if isinstance(module, types.ModuleType) and module not in seen and not is_library_module(module):
            seen.add(module)
            for name in attributes:
                if name in vars(module):
                    yield module.__name__, f"{module.__name__}.{name}", vars(module)[name]
                    modules.append(vars(module)[name])


def _imported(code: types.CodeType, package: str | None) -> Iterator[types.ModuleType]:
    for module, level, names in bytecode.imports_in(code):
        with contextlib.suppress(Exception):  # The function will meet the same error, or has a way round it.
            name = importlib.util.resolve_name("." * level + module, package)
            top = importlib.util.find_spec(name.partition(".")[0])
            places = [top.origin or "", *(top.submodule_search_locations or ())] if top else []
            if not any(is_library(place) or place in ("built-in", "frozen") for place in places):
                yield importlib.__import__(name, fromlist=names)


def modules_passed_on(function: types.FunctionType) -> list[types.ModuleType]:
    """Return the user's modules that a function uses whole, as in `getattr(steps, name)` or `run(config)`."""
    scope = function.__globals__ | closure_of(function)
    return list(bytecode.modules_used_whole(function.__code__, scope, lambda module: not is_library_module(module)))


def will_import(function: Any) -> bool:
    """Return whether the function's body imports a package that this process has not loaded."""
    imports = bytecode.imports_in(function.__code__) if isinstance(function, types.FunctionType) else ()
    return any(module.partition(".")[0] not in sys.modules for module, _, _ in imports)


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
