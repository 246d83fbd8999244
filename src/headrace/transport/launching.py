"""Finds out what multiprocessing is handing to a child, which it has no hook to tell.

A parent that kept its copy of an end would hide the child's death from the peer. So an end must know that it is an
argument of a forked Process, and when a spawned one has got its descriptors. Both are read from the stack.
"""

import functools
import gc
import io
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

_MOST_OBJECTS = 100_000
_NOT_PASSED = (type, types.ModuleType, types.FrameType, str, bytes, int, float)


def _launch_variables() -> dict[str, Any]:
    """The local variables of multiprocessing's `Popen._launch`, if it is among the nearest callers."""
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__", "").startswith("multiprocessing."):
            if frame.f_code.co_name == "_launch":
                return dict(frame.f_locals)
            if frame.f_code.co_name == "_bootstrap":  # Beyond it is the launch of this process itself.
                break
        frame = frame.f_back
    return {}


def passed_to_fork(kind: type) -> list[Any] | None:
    """The objects of a kind that the Process now being forked refers to, or None if this is some other fork."""
    process = _launch_variables().get("process_obj")
    if process is None:
        return None
    found, seen, queue = [], {id(process)}, [process]
    for obj in queue:
        if issubclass(type(obj), kind):
            found.append(obj)
            continue
        # A function brings what it has captured, but not every global of its module.
        is_function = type(obj) is types.FunctionType
        referents = [obj.__closure__, obj.__defaults__] if is_function else gc.get_referents(obj)
        for referent in referents[: _MOST_OBJECTS // 10]:
            if len(queue) < _MOST_OBJECTS and id(referent) not in seen and not issubclass(type(referent), _NOT_PASSED):
                seen.add(id(referent))
                queue.append(referent)
    return found


def after_spawn() -> Callable[[Callable[[], None]], object] | None:
    """While a Process is being pickled: a way to have something called once the child has its descriptors."""
    context = sys.modules.get("multiprocessing.context")
    popen = context.get_spawning_popen() if context else None
    if popen is None:
        return None
    # The buffer that holds the pickle lives exactly as long as the launch.
    buffers = [value for value in _launch_variables().values() if isinstance(value, io.BytesIO)]
    return functools.partial(weakref.finalize, buffers[0] if buffers else popen)
