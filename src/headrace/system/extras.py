"""Imports optional libraries, and names the command that installs one that is missing."""

from importlib import import_module
from typing import Any

from headrace.errors import UsageError


def need(module: str, extra: str, purpose: str) -> Any:
    """Import an optional library, or raise an error that says what `purpose` needs and which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UsageError(
            f"{purpose} needs {module.partition('.')[0]}, which cannot be imported ({error}). "
            f'In Headrace\'s folder, run: pip install ".[{extra}]"'
        ) from error
