"""What a request can fail with, and trying it again.

Each error is an `OSError` too, so that code which words a file's failure words an object's.
"""

import errno
import os
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from headrace.errors import HeadraceError, InputError
from headrace.units import count

T = TypeVar("T")
FIRST_PAUSE, _LONGEST_PAUSE, _ATTEMPTS = 0.1, 10.0, 8
_jitter = random.SystemRandom()
setbacks: Counter[str] = Counter()  # The requests of this process that were made again, by cause.
_counting = threading.Lock()


class StorageError(InputError, OSError):
    def __str__(self) -> str:
        return f"Cannot use {self.filename}: {self.strerror}."

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.errno, self.strerror, self.filename)


class Absent(StorageError, FileNotFoundError):
    pass


class FailureCause(NamedTuple):
    """Why a request failed. `text` holds a server's or a library's words only with secrets taken out."""

    text: str
    way_out: str = ""
    code: int = errno.EIO
    passing: bool = False  # Whether another attempt may fare better.


class RequestRefused(Exception):
    """A reply that came, and will not do."""

    def __init__(self, cause: FailureCause) -> None:
        self.cause = cause


ABSENT = FailureCause("it does not exist", code=errno.ENOENT)
CHANGED = FailureCause(
    "it has changed or gone since it was opened", "Open it again, once nothing writes to it", errno.ESTALE
)
CUT = FailureCause("the reply was cut short", passing=True)
NO_RANGES = FailureCause("its server does not answer requests for ranges", "Download it", errno.ENOTSUP)


def failure(url: str, cause: FailureCause) -> StorageError:
    kind = Absent if cause.code == errno.ENOENT else StorageError
    return kind(cause.code, ". ".join(filter(None, (cause.text, cause.way_out))), url)


def setbacks_since(earlier: Counter[str]) -> list[str]:
    """Return a note for a report, if there have been any."""
    if not (new := setbacks.copy() - earlier):
        return []
    return [f"Object storage was asked again {count(new.total(), 'time')}, mostly because {new.most_common(1)[0][0]}."]


def retried(request: Callable[[], T], url: str, diagnose: Callable[[Exception], FailureCause]) -> T:
    """Make a request until it works. Pauses double, and are partly random so that machines do not return at once."""
    chosen = os.environ.get("AWS_MAX_ATTEMPTS", "")
    attempts, made = int(chosen) if chosen.isdecimal() else _ATTEMPTS, 0
    while True:
        try:
            return request()
        except HeadraceError:
            raise
        except Exception as error:
            cause = error.cause if isinstance(error, RequestRefused) else diagnose(error)
        # Raised out here, so that the library's error, which may quote a key, is no part of the traceback.
        if not cause.passing:
            raise failure(url, cause)
        if (made := made + 1) >= attempts:
            way_out = cause.way_out or "Check the endpoint and the network, or allow more with AWS_MAX_ATTEMPTS"
            raise failure(url, FailureCause(f"{cause.text}, at the last of {count(made, 'attempt')}", way_out))
        with _counting:
            setbacks[cause.text] += 1
        time.sleep(min(FIRST_PAUSE * 2 ** min(made - 1, 20), _LONGEST_PAUSE) * _jitter.uniform(0.5, 1))
