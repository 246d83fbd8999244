"""Lets plain `pickle` carry objects that hold lambdas and closures."""

import pickle
from collections.abc import Callable
from typing import Any


def pickled_by_value(make: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    """For `__reduce__`."""
    import cloudpickle

    return _rebuild, (make, cloudpickle.dumps(arguments))


def _rebuild(make: Callable[..., Any], arguments: bytes) -> Any:
    return make(*pickle.loads(arguments))
