"""Finalizers that may run while the interpreter is being taken apart."""

import sys
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def quiet_at_exit(finalizer: Callable[[T], None]) -> Callable[[T], None]:
    """At exit, the globals that it needs may already be None. The system then frees what it could not."""
    exiting = sys.is_finalizing

    def quietly(owner: T) -> None:
        try:
            finalizer(owner)
        except Exception:
            if not exiting():
                raise

    return quietly
