"""What a rule gives back."""

from typing import NamedTuple


class RuleFinding(NamedTuple):
    share: float  # Of the stretch, that the cause explains.
    decisive: bool  # Whether that is enough for a verdict.
    where: str | None
    evidence: str
    advice: str
    speedup: float | None = None  # Of the stretch, if the advice is taken.


def without(share: float, saved: float = 1.0) -> float:
    """The speed-up from saving that part of a share of the time. Something else always turns up, so it has a cap."""
    return 1 / (1 - min(share * saved, 0.95))


def percent(share: float) -> str:
    return f"{min(share, 1):.0%}"
