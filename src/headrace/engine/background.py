"""Runs something beside a block of code, and never beyond it."""

import contextlib
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def in_background(name: str, action: Callable[[threading.Event], None]) -> Iterator[None]:
    """Run `action` on a thread. Its event is set when the block ends, and the block then waits for it to return."""
    stop = threading.Event()
    thread = threading.Thread(target=action, args=(stop,), name=f"headrace-{name}", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
