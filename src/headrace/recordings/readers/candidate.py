"""A recording that has been found and not yet opened, and the choice among several."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from headrace.errors import InputError
from headrace.recordings.source import Source

_LISTED = 12


class Candidate(NamedTuple):
    stream: str
    data: Path
    open: Callable[[], Source]


class DamagedMetadata(InputError):
    """The samples may still be readable as a headerless file."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(path, problem)
        self.path, self.problem = path, problem

    def __str__(self) -> str:
        return (
            f"{self.path} is damaged: {self.problem}. Restore it from the original, or give the data file with "
            "rate= and channels= (--rate, --channels) to read the samples without it."
        )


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


def choose(candidates: Sequence[Candidate], where: Path, stream: str | None, segment: int | None) -> Candidate:
    streams = by_stream(candidates)
    names = matching_streams(list(streams), stream)
    if not names:
        raise InputError(f"{where} has no stream {stream!r}. It has: {', '.join(streams)}.")
    if len(names) > 1:
        raise InputError(
            f"{where} holds {len(names)} streams{f' that match {stream!r}' if stream else ''}: {', '.join(names)}. "
            f'Choose one, as in stream="{names[0]}" (--stream "{names[0]}").'
        )
    segments = streams[names[0]]
    if segment is None and len(segments) == 1:
        return segments[0]
    if segment is not None and segment < len(segments):
        return segments[segment]
    listed = "".join(f"\n  {index}: {_within(each.data, where)}" for index, each in enumerate(segments[:_LISTED]))
    problem = f"holds {len(segments)} segments" if segment is None else f"has no segment {segment}"
    raise InputError(
        f"{where} {problem} of {names[0]}. Choose one, as in segment=0 (--segment 0), or give several files "
        f"to join them:{listed}" + "\n  ..." * (len(segments) > _LISTED)
    )


def _within(path: Path, folder: Path) -> Path:
    return path.relative_to(folder) if path.is_relative_to(folder) and path != folder else Path(path.name)
