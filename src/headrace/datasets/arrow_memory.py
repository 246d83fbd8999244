"""Keeps Arrow's allocator from holding memory that a tight budget cannot spare.

Arrow's usual one is faster than the system's, but keeps tens of megabytes for each thread, and half as much again as
is in use. The choice belongs to the whole process, so it lasts only as long as a run needs it.
"""

import sys
import weakref
from typing import Any

from headrace.system.process import release_freed_memory

_AMPLE, _SMALL = 2_000_000_000, 200_000_000


class _Lean:
    """While one exists, Arrow allocates from the system. Buffers remember their allocator, so they may outlive it."""

    def __init__(self, arrow: Any) -> None:
        self.crowded = False  # Whether Arrow needs much of some run's budget.
        self.usual = usual = arrow.default_memory_pool()
        arrow.set_memory_pool(arrow.system_memory_pool())
        usual.release_unused()
        weakref.finalize(self, arrow.set_memory_pool, usual)


_shared: "weakref.WeakValueDictionary[None, _Lean]" = weakref.WeakValueDictionary()


def lean_if_tight(budget: int, held: int = 0) -> object:
    """Keep the result for as long as the run lives. `held` is what Arrow is known to need of the budget."""
    if "pyarrow" not in sys.modules or budget >= max(_AMPLE, 3 * held):
        return None
    lean = _shared.get(None) or _shared.setdefault(None, _Lean(sys.modules["pyarrow"]))
    lean.crowded |= budget < max(_SMALL, 3 * held)
    return lean


def usual_pool() -> Any:
    """Return Arrow's own allocator while the system's stands in for it, and otherwise None.

    It is for work that frees thousands of large buffers between small lasting ones. glibc would reuse none of them.
    """
    return lean.usual if (lean := _shared.get(None)) else None


def after_decoding() -> None:
    """glibc seldom reuses the aligned buffers that a decoder frees, and they would come to more than the rows."""
    if (lean := _shared.get(None)) and lean.crowded:
        release_freed_memory()
