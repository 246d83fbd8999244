"""Runs something beside a block of code, and never beyond it."""

import contextlib
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def in_background(name: str, action: Callable[[threading.Event], None]) -> Iterator[None]:
    """`action` gets an event that is set when the block ends. The block then waits for it to return."""
    stop = threading.Event()
    thread = threading.Thread(target=action, args=(stop,), name=f"headrace-{name}", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
