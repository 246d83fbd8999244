"""`align`: a function from one stream's times to another's."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Union, Unpack

import numpy as np
from numpy.typing import ArrayLike

from headrace.api.recording import Recording
from headrace.engine.options import RunArguments
from headrace.errors import InputError, UsageError, warn
from headrace.recordings.alignment import Alignment, Pairing, Pulses, fit, pair, pair_from_start
from headrace.recordings.marks import digital_channels, digital_sync
from headrace.units import count

if TYPE_CHECKING:
    import pyarrow

Stream = Union[Recording, "pyarrow.Table", ArrayLike]
_MOST_ANALOGUE_CHANNELS = 32  # More are electrodes, and are not searched for pulses.


def align(source: Stream, target: Stream, *, offset: float | None = None, **options: Unpack[RunArguments]) -> Alignment:
    """Return a function that maps seconds on the clock of `source` to seconds on the clock of `target`.

    Each is a table from `Recording.events`, the times of rising edges, or a recording. Where there are several lines,
    the two that share the most pulses are used. Either stream may lack pulses. Evenly spaced pulses are paired on the
    assumption that the target's clock is `offset` seconds ahead, give or take half their period. By default,
    the clocks are taken to have started together.
    """
    is_number = isinstance(offset, (int, float, np.number)) and not isinstance(offset, bool) and np.isfinite(offset)
    if offset is not None and not is_number:
        raise UsageError(f"offset is {offset!r}. Give the seconds by which the target's clock is roughly ahead.")
    streams = {"source": source, "target": target}
    lines = {name: _digital_pulses(stream, name, options) for name, stream in streams.items()}
    if not (best := _best_pairing(lines["source"], lines["target"], offset)):
        for name, stream in streams.items():
            lines[name] += _analogue_pulses(stream, name, options) if isinstance(stream, Recording) else []
        best = _best_pairing(lines["source"], lines["target"], offset)
    if not best:
        most = [max((len(each.times) for each in found), default=0) for found in lines.values()]
        raise InputError(
            f"The source, with {count(most[0], 'pulse')} on its busiest line, and the target, with {most[1]:,}, share "
            "no pattern of pulses. Check that one sync signal reached both, and that their times are in seconds."
        )
    _warn_of_doubt(*best, offset)
    return fit(best[0], best[1].rate, best[2].rate)


def _best_pairing(
    sources: list[Pulses], targets: list[Pulses], offset: float | None
) -> tuple[Pairing, Pulses, Pulses] | None:
    """Return the pairing with the most pulses. A line counts for less the more of its pulses are left over."""
    found = [
        (pairing, source, target)
        for source in sources
        for target in targets
        if (pairing := pair_from_start(source, target) if offset is None else pair(source.times, target.times, offset))
    ]
    return max(found, key=lambda it: len(it[0].source) ** 2 / max(len(it[1].times), len(it[2].times)), default=None)


def _warn_of_doubt(pairing: Pairing, source: Pulses, target: Pulses, offset: float | None) -> None:
    ahead = float(pairing.target[0] - pairing.source[0])
    errors = [pairing.shift_at(0) if offset is None else ahead - offset]
    if offset is None and source.file_start is not None and target.file_start is not None:
        errors.append(pairing.shift_at(source.file_start) - (target.file_start - source.file_start))
    if (period := pairing.period) and min(map(abs, errors)) > period * (0.4 if period > 0.4 else 0.1):
        warn(
            f"The pulses come every {period:.4g} s, so they cannot say whether the target's clock is {ahead:.4g} s "
            "ahead, as was taken, or whole periods more or less. If you know, pass offset=."
        )
    if pairing.beyond > max(10, pairing.possible / 10):
        warn(
            f"Pulses could be paired only from {pairing.source[0]:,.3f} to {pairing.source[-1]:,.3f} s of the source, "
            f"and {pairing.beyond:,} lie outside that. One stream may have lost samples there. Align its slices."
        )


def _digital_pulses(stream: Any, name: str, options: RunArguments) -> list[Pulses]:
    if isinstance(stream, Recording):
        from headrace.recordings.edges import has_lines

        return list(_pulses(stream.events(**options), name)) if has_lines(stream._chain()) else []
    return list(_pulses(stream, name))


def _analogue_pulses(recording: Recording, name: str, options: RunArguments) -> list[Pulses]:
    metadata = recording._metadata
    channels = np.delete(metadata.channel_ids, digital_channels(metadata))
    ids = [
        *np.delete(metadata.sync_ids, digital_sync(metadata)),
        *(channels if len(channels) <= _MOST_ANALOGUE_CHANNELS else ()),
    ]
    found = [pulses for each in ids for pulses in _pulses(recording.events(str(each), **options), name)]
    # An input with nothing plugged in crosses the middle of its noise every few samples.
    return [each for each in found if np.median(np.diff(each.times)) * (each.rate or metadata.rate) > 10]


def _pulses(given: Any, name: str) -> Iterator[Pulses]:
    """Yield each line that has two pulses or more."""
    columns = getattr(given, "column_names", getattr(given, "columns", ()))
    try:
        times = np.asarray(given["time"] if "time" in columns else given, np.float64)
    except (TypeError, ValueError):
        times = np.empty((0, 0))
    if times.ndim != 1 or not np.isfinite(times).all():
        raise UsageError(f"The {name} must be a recording, a table from events(), or the times of pulses in seconds.")
    lines = np.asarray(given["line"]) if "line" in columns else np.zeros(len(times))
    rising = np.asarray(given["rising"], bool) if "rising" in columns else np.ones(len(times), bool)
    metadata = getattr(getattr(given, "schema", None), "metadata", None) or {}
    rate, file_start = (float(metadata[key]) if key in metadata else None for key in (b"rate", b"file_start"))
    for line in np.unique(lines):
        own = times[(lines == line) & (rising == rising.any())]
        if (np.diff(own) < 0).any() and "time" in columns:
            raise InputError(f"The clock of the {name} goes back, as where runs are joined. Align each run alone.")
        if len(own := np.unique(own)) > 1:
            yield Pulses(own, rate, file_start)
