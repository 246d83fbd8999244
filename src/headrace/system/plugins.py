"""The registry of plug-ins: classes that add a format, a source, a step or an output.

A layer marks its protocol with `plugin_kind`, and asks `registered` for the classes that implement it. Installed
packages are imported at the first such question, in whichever process asks it.
"""

import functools
import inspect
from types import ModuleType
from typing import TypeVar

from headrace.errors import UsageError

ENTRY_POINT_GROUP = "headrace.plugins"

Class = TypeVar("Class", bound=type)

_kinds: list[type] = []
_classes: dict[tuple[str, str], type] = {}


def plugin_kind(protocol: Class) -> Class:
    """Mark a class as one whose subclasses may be registered."""
    _kinds.append(protocol)
    return protocol


def register(plugin: Class) -> Class:
    """Make a subclass of one of the protocols in `headrace.extend` known to Headrace. It works as a decorator.

    A class that is defined again, as in a notebook, replaces the earlier one.
    """
    if not isinstance(plugin, type):
        raise UsageError(f"register takes a class, and got {plugin!r}. Pass its class, {type(plugin).__name__}.")
    if not any(kind in plugin.__mro__[1:] for kind in _kinds):
        kinds = ", ".join(sorted(kind.__name__ for kind in _kinds))
        raise UsageError(f"{plugin.__name__} cannot be registered. Make it a subclass of one of these: {kinds}.")
    if inspect.isabstract(plugin):
        missing = ", ".join(sorted(vars(plugin)["__abstractmethods__"]))
        raise UsageError(f"{plugin.__name__} cannot be registered until it defines {missing}.")
    _classes[plugin.__module__, plugin.__qualname__] = plugin
    return plugin


def registered(kind: Class) -> list[Class]:
    """Return the registered subclasses of a protocol, in the order in which they were first registered."""
    _import_installed()
    return [each for each in list(_classes.values()) if kind in each.__mro__]  # type: ignore[misc]


@functools.cache
def _import_installed() -> None:
    from importlib.metadata import entry_points

    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda each: each.name):
        try:
            if not isinstance(entry.load(), ModuleType):
                raise TypeError("an entry point must name a module, which calls headrace.extend.register")
        except Exception as error:
            package = entry.dist.name if entry.dist else entry.name
            raise UsageError(
                f"The plug-in {entry.value} of the package {package} cannot be loaded "
                f"({type(error).__name__}: {error}). Repair or upgrade it, or run: pip uninstall {package}"
            ) from error
