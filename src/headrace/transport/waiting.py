"""Deadlines, and sleeping on a socket until one."""

import selectors
import socket
from time import monotonic

_LONGEST_SLEEP = 86_400.0  # System calls overflow on long timeouts, so a longer wait is several.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


def seconds_until(deadline: float) -> float:
    """How long the next sleep may last. A deadline is a time on the monotonic clock, or infinity."""
    return min(max(deadline - monotonic(), 0.0), _LONGEST_SLEEP)


def wait_for(connection: socket.socket, deadline: float, *, writing: bool = False) -> bool:
    """Whether the socket became ready by the deadline."""
    with _Selector() as selector:
        selector.register(connection, selectors.EVENT_WRITE if writing else selectors.EVENT_READ)
        while not selector.select(seconds_until(deadline)):
            if monotonic() >= deadline:
                return False
    return True
