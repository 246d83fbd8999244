"""Headrace: a fast engine for data pipelines."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from headrace._version import __version__
from headrace.errors import (
    BudgetError,
    HeadraceError,
    HeadraceWarning,
    InputError,
    OutputError,
    StageError,
    UsageError,
)

# Loaded on first use, so that `import headrace` costs no NumPy or Numba.
_LAZY: dict[str, str] = {}

__all__ = [
    "BudgetError",
    "HeadraceError",
    "HeadraceWarning",
    "InputError",
    "OutputError",
    "StageError",
    "UsageError",
    "__version__",
]

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'headrace' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(_LAZY[name]), name)
        return value

    def __dir__() -> list[str]:
        return __all__
