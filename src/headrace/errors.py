"""Every error and warning that Headrace raises on purpose."""

import sys
import warnings


class HeadraceError(Exception):
    """The base of Headrace's errors. The message names the cause and the way out."""


class UsageError(HeadraceError, ValueError):
    """An argument or option that cannot work."""


class InputError(HeadraceError):
    """Input that is missing, damaged or ambiguous."""


class OutputError(HeadraceError):
    """Output that cannot be written, or that must not be replaced."""


class BudgetError(HeadraceError):
    """A memory budget that is too small for the job."""


class StageError(HeadraceError):
    """A stage failed. Its own exception is the `__cause__`."""


class HeadraceWarning(UserWarning):
    """Something that the run survives and that the user should know."""


def warn(text: str) -> None:
    """Give a `HeadraceWarning` that points at the user's own line, however deep the call went."""
    frame, level = sys._getframe(), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in ("headrace", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, HeadraceWarning, stacklevel=level)
