"""A recording that has been found and not yet opened, and the choice among several."""

import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from headrace.errors import InputError
from headrace.recordings.readers.joining import describe_break
from headrace.recordings.source import Concatenation, SignalSource
from headrace.storage.documents import Damaged

Segment = int | Literal["all"] | None
_LISTED = 12
_HEADERLESS = (
    "Restore it from the original, or give the data file with rate= and channels= (--rate, --channels) to read the "
    "samples without it."
)


class Candidate(NamedTuple):
    stream: str
    data: Path
    open: Callable[[], SignalSource]
    is_default: bool = False  # The electrodes of a file whose other streams are only its inputs.


class DamagedMetadata(Damaged):
    """The samples may still be readable as a headerless file."""

    path: Path

    def __init__(self, path: Path, problem: object, way_out: str = _HEADERLESS) -> None:
        super().__init__(path, problem, way_out)


def natural_order(text: object) -> list[str | int]:
    """So that t2 comes before t10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", str(text)))]


def by_stream(candidates: Sequence[Candidate]) -> dict[str, list[Candidate]]:
    """Each stream's segments, in order."""
    streams: dict[str, list[Candidate]] = {}
    for candidate in sorted(candidates, key=lambda each: (natural_order(each.stream), natural_order(each.data))):
        streams.setdefault(candidate.stream, []).append(candidate)
    return streams


def matching_streams(names: Sequence[str], wanted: str | None) -> list[str]:
    """By the whole name, else by its end ("ap" for "imec0.ap"), else by any part."""
    if wanted is None:
        return list(names)
    part = re.escape(wanted)
    for pattern in (f"^{part}$", f"[^a-z0-9]{part}$", part):
        if found := [name for name in names if re.search(pattern, name, re.IGNORECASE)]:
            return found
    # SpikeInterface puts the record node before an Open Ephys stream, even where there is only one.
    return [name for name in names if wanted.endswith(f"#{name}")]


def choose_stream(candidates: Sequence[Candidate], where: Path, stream: str | None) -> list[Candidate]:
    """Its segments, in order."""
    streams = by_stream(candidates)
    defaults = [name for name, segments in streams.items() if stream is None and segments[0].is_default]
    names = defaults or matching_streams(list(streams), stream)
    if not names:
        raise InputError(f"{where} has no stream {stream!r}. It has: {', '.join(streams)}.")
    if len(names) > 1:
        raise InputError(
            f"{where} holds {len(names)} streams{f' that match {stream!r}' if stream else ''}: {', '.join(names)}. "
            f'Choose one, as in stream="{names[0]}" (--stream "{names[0]}").'
        )
    return streams[names[0]]


def open_segments(segments: Sequence[Candidate], where: Path, segment: Segment) -> SignalSource:
    """With no `segment`, several are joined only where each is known to follow on from the last."""
    if (only := only_segment(segments, segment)) is not None:
        return only.open()
    if isinstance(segment, int):
        raise InputError(
            f"{where} has no segment {segment} of {segments[0].stream}. It has:{_listing(segments, where)}"
        )
    heading = f"{where} holds {len(segments)} segments of {segments[0].stream}"
    try:
        parts = [each.open() for each in segments]
        joined = Concatenation(parts)
    except InputError as error:
        raise InputError(
            f"{heading}. {error}\nChoose one, as in segment=0 (--segment 0):{_listing(segments, where)}"
        ) from error
    breaks = [problem for pair in itertools.pairwise(parts) if (problem := describe_break(*pair))]
    timed = breaks if all(part.clock for part in parts) else []
    if breaks and segment is None:
        why = f", and {'; '.join(timed[:_LISTED])}{'; ...' * (len(timed) > _LISTED)}" if timed else ""
        raise InputError(
            f'{heading}{why}. Choose one, as in segment=0 (--segment 0), or join them as they are with segment="all" '
            f"(--segment all):{_listing(segments, where)}"
        )
    joined.notes = [*joined.notes, *(f"Joined although {problem}." for problem in timed)]
    return joined


def only_segment(segments: Sequence[Candidate], segment: Segment) -> Candidate | None:
    if isinstance(segment, int):
        return segments[segment] if segment < len(segments) else None
    return segments[0] if len(segments) == 1 else None


def _listing(segments: Sequence[Candidate], where: Path) -> str:
    lines = (f"\n  {index}: {_within(each.data, where)}" for index, each in enumerate(segments[:_LISTED]))
    return "".join(lines) + "\n  ..." * (len(segments) > _LISTED)


def _within(path: Path, folder: Path) -> Path:
    return path.relative_to(folder) if path.is_relative_to(folder) and path != folder else Path(path.name)
