"""Lets plain `pickle` carry objects that hold lambdas and closures."""

import pickle
from collections.abc import Callable
from typing import Any

from headrace.errors import UsageError


def pickled_by_value(make: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    """For `__reduce__`."""
    import cloudpickle

    return _load, (make, cloudpickle.dumps(arguments))


def _load(make: Callable[..., Any], arguments: bytes) -> Any:
    return make(*pickle.loads(arguments))


def _rebuild(make: type, arguments: bytes) -> object:
    """Open a pickle of version 0.1, which names this function."""
    from headrace.api.released_pickles import load_recording

    if make.__name__ != "Recording":
        raise UsageError("Headrace 0.1 pickled this pipeline. Build it again: its loaders' saved states still load.")
    return load_recording(arguments)
