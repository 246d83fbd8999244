"""The check on `storage_options=` that every call which takes it shares."""

import os
from collections.abc import Iterable

from headrace.errors import warn
from headrace.storage.urls import is_url


def warn_if_unused(storage_options: object, places: Iterable[object]) -> None:
    if storage_options and not any(isinstance(place, (str, os.PathLike)) and is_url(place) for place in places):
        warn("storage_options has no effect, since this call names no URL. Each read and each write takes its own.")
