"""Tells the parts of a class that the user wrote from those that Python generates, anew in each of its versions."""

import contextlib
import dataclasses
import enum
import functools
import inspect
import re
import types
from typing import Any

from headrace.engine.code import is_library

# Where libraries such as pydantic, attrs and msgspec keep what a class's body declares.
_DECLARATIONS = re.compile(r"__(?!dataclass|protocol)\w+_(fields|attrs|defaults)__")


def members_of(kind: type) -> dict[str, Any]:
    """Return the attributes and methods of a class that can bear on results."""
    return {
        name: member
        for name, member in vars(kind).items()
        if not name.startswith(("__", "_abc"))
        or name in ("__init__", "__call__")
        or _DECLARATIONS.fullmatch(name)
        or _is_users(member)
    }


@functools.lru_cache(maxsize=256)
def has_users_methods(kind: type) -> bool:
    """Return whether the user wrote any method of a class or of its bases."""
    return any(_is_users(member) for base in kind.__mro__ for member in vars(base).values())


def _is_users(member: Any) -> bool:
    """Return whether a method was written by the user, unlike those that dataclasses, enums and named tuples add."""
    function: Any = member.fget if isinstance(member, property) else member
    with contextlib.suppress(Exception):
        function = inspect.unwrap(function)
    if not isinstance(function, types.FunctionType) or function.__name__.startswith("__annotate"):
        return False
    code = function.__code__
    is_made = code.co_filename == "<string>" and code.co_qualname.startswith(("__create_fn__", "<lambda>"))
    return not is_made and not is_library(code.co_filename)


def declared_by(kind: type) -> Any:
    """Return the fields or the members from which Python has generated parts of a class, or None if it has not."""
    if issubclass(kind, enum.Enum):
        members = kind.__members__.items()
        return {name: (each.value, {k: v for k, v in vars(each).items() if k[0] != "_"}) for name, each in members}
    if dataclasses.is_dataclass(kind):
        fields = [
            (f.name, f.init, f.kw_only, f.compare, f.default, f.default_factory) for f in dataclasses.fields(kind)
        ]
        return [[each for each in field if each is not dataclasses.MISSING] for field in fields]
    if issubclass(kind, tuple) and "_fields" in vars(kind):
        return vars(kind)["_fields"], vars(kind).get("_field_defaults")
    return None


def is_generated(kind: type, name: str, member: Any) -> bool:
    """Return whether Python has generated a member from what its class declares."""
    if _is_users(member):
        return False
    if issubclass(kind, enum.Enum):
        return name in kind.__members__ or name[0] == name[-1] == "_"
    if issubclass(kind, tuple):
        return name.startswith("_") or name in vars(kind).get("_fields", ())
    return name == "__init__" and inspect.isfunction(member) and member.__code__.co_qualname.startswith("__create_fn__")
