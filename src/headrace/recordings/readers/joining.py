"""Joins recordings end to end, and says where time is lost or repeated at a join."""

import itertools
from collections.abc import Sequence

from headrace.errors import InputError, warn
from headrace.recordings.gap_filling import Filled
from headrace.recordings.source import Concatenation, Relabelled, SignalSource
from headrace.units import count

_BREAK = "Joined although"


def join(parts: Sequence[SignalSource], *, fill: bool = False) -> SignalSource:
    """Return the parts end to end, as the user has listed them. With `fill`, their gaps hold silence.

    Otherwise it warns of files of one run that do not follow on.
    """
    joined = parts[0] if len(parts) == 1 else Concatenation(parts)
    if fill:
        return _filled(joined)
    for earlier, later in itertools.pairwise(parts):
        before, after = _file_at(earlier, -1), _file_at(later, 0)
        if before.clock and after.clock:
            problem, is_one_run = describe_break(before, after), before.clock.run == after.clock.run
        elif before.metadata.start_time is not None and after.metadata.start_time is not None and not after.parts:
            gap = _samples_between(earlier, later)
            problem, is_one_run = describe_gap(gap, earlier.metadata.rate, before.name, after.name), False
        else:
            continue
        if problem:
            joined.notes = [*joined.notes, note := f"{_BREAK} {problem}."]
            if is_one_run:
                warn(note)
    return joined


def is_about_a_gap(note: str) -> bool:
    return note.startswith(_BREAK) or note.endswith("ee its gaps.")


def _filled(source: SignalSource) -> SignalSource:
    _check_one_clock(source)
    if not source.metadata.gaps:
        return source
    filled = Filled(source)
    lengths = [gap.stop - gap.start for gap in source.metadata.gaps]
    filled.notes = [note for note in source.notes if not is_about_a_gap(note)]
    if gaps := [each for each in lengths if each > 0]:
        filled.notes.append(f"Filled {count(len(gaps), 'gap')} with zeros, {sum(gaps):.6g} s in all.")
    if overlaps := [-each for each in lengths if each < 0]:
        filled.notes.append(f"Left out {count(len(overlaps), 'overlap')}, {sum(overlaps):.6g} s in all.")
    return filled


def _check_one_clock(source: SignalSource) -> None:
    """Raise unless the times of all parts can be compared, and every overlap is known to repeat samples."""
    way_out = 'Leave out gaps="zero" (--gaps zero) to join them as they are.'
    pairs = [
        pair for each in source.walk() if isinstance(each, Concatenation) for pair in itertools.pairwise(each.parts)
    ]
    overlaps = sum(gap.stop < gap.start for gap in source.metadata.gaps)
    for earlier, later in pairs:
        before, after = (next(each for each in part.walk() if not each.parts) for part in (earlier, later))
        if before.clock and after.clock and before.clock.run != after.clock.run:
            raise InputError(
                f"{before.name} and {after.name} are from different runs, with no clock in common. {way_out}"
            )
        if before is not after and (timeless := [each for each in (earlier, later) if not _has_clock(each)]):
            raise InputError(f"{timeless[0].name} does not say when it starts, so its gap is unknown. {way_out}")
        if before is after or (before.clock and after.clock):
            overlaps -= _samples_between(earlier, later) < 0
    if overlaps > 0:
        raise InputError(
            f"The clock of {source.name} goes back, and nothing says that the samples there are repeated. {way_out}"
        )


def _has_clock(source: SignalSource) -> bool:
    """Return whether its start time is an acquisition's, and not merely counted from the first sample of an array."""
    described = (each for each in source.walk() if not each.parts or isinstance(each, Relabelled))
    return source.metadata.start_time is not None and any(each.metadata.start_time is not None for each in described)


def _samples_between(earlier: SignalSource, later: SignalSource) -> int:
    return round(
        float(later.metadata.times_at(0) - earlier.metadata.times_at(earlier.metadata.samples)) * earlier.metadata.rate
    )


def _file_at(source: SignalSource, end: int) -> SignalSource:
    """The file that gives its first (0) or last (-1) sample, through joins and steps. A slice is the user's own gap."""
    if isinstance(source, Concatenation):
        return _file_at(source.parts[end], end)
    if len(source.parts) == 1:
        metadata, inner = source.metadata, source.parts[0].metadata
        if abs(metadata.samples - inner.samples * (metadata.rate / inner.rate)) < 1:
            return _file_at(source.parts[0], end)
    return source


def describe_break(before: SignalSource, after: SignalSource) -> str | None:
    """None only where `after` is known to start at the sample after `before` ends."""
    if not before.clock or not after.clock or before.clock.first_sample is None or after.clock.first_sample is None:
        return f"{before.name} and {after.name} do not say whether one follows on from the other"
    if before.clock.run != after.clock.run:
        return f"{before.name} and {after.name} are from different runs"
    gap = after.clock.first_sample - before.clock.first_sample - before.metadata.samples
    gap -= round(sum(each.stop - each.start for each in before.metadata.gaps) * before.metadata.rate)
    return describe_gap(gap, before.metadata.rate, before.name, after.name)


def describe_gap(gap: int, rate: float, before: str, after: str) -> str | None:
    size = f"{count(abs(gap), 'sample')} ({abs(gap) / rate:.6g} s)"
    if gap > 0:
        return f"there is a gap of {size} between {before} and {after}"
    return f"there is an overlap of {size} between {before} and {after}" if gap else None
