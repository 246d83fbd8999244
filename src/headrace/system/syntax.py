"""Calls into Python's parser that other threads cannot spoil."""

import gc
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_ATTEMPTS = 5


def parse_safely(parse: Callable[[], T]) -> T:
    """Call a function that ends in `ast.parse`, so that other threads cannot spoil it. It must be safe to call again.

    Some releases of Python 3.11 and 3.12 count a tree's depth in one variable for all threads. A garbage collection
    within one parse may let another begin, and the first then fails. So it is made again, with collection off.
    """
    attempts = 0
    while True:
        held_off = attempts > 0 and gc.isenabled()
        attempts += 1
        try:
            if held_off:
                gc.disable()
            return parse()
        except SystemError as error:
            if "recursion depth mismatch" not in str(error) or attempts == _ATTEMPTS:
                raise
        finally:
            if held_off:
                gc.enable()
