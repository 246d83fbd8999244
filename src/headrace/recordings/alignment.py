"""Maps one stream's clock onto another's, from the pulses that both have recorded.

Pulses are first paired: a few neighbours are matched by their spacing, and that match is grown outwards. The map is
then a straight line through the pairs, or a smooth curve where the clocks wander.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Times = NDArray[np.float64]

USUAL_RATE = 30_000.0  # In Hz. It is assumed of pulses that do not say how they were sampled.
_MOST_DRIFT = 1e-3  # Between two clocks. Crystals differ by a tenth of it at most.
_MOST_WANDER = 2e-5  # Of that drift, over a session.
_LOOSEST_SECONDS = 0.005  # How far from its expected time a pulse may be.
_START_SKEW_SECONDS = 0.1  # Between the first samples of files that are opened together.
_ANCHORS, _NEIGHBOURS, _TRIES = 12, 12, 3
_FEWEST_PAIRS = 5
_AVERAGED_PULSES, _SHORTEST_BEND_SECONDS = 16, 200.0
_MOST_KNOTS = 200
_SOFTENING = 100  # The stiffest curve that fits still cuts corners. One this much softer does not follow noise yet.


class Pulses(NamedTuple):
    """The rising edges of one line."""

    times: Times
    rate: float | None = None  # At which they were sampled.
    file_start: float | None = None  # The time of the first sample of the file that holds them.


class Pairing(NamedTuple):
    """The times of the same pulses on two clocks."""

    source: Times
    target: Times
    possible: int  # How many pairs there could be, in the time that both streams cover.
    beyond: int  # How many of those lie before the first pair or after the last.
    period: float | None = None  # Where the pulses are evenly spaced, and so were paired with their nearest.

    def shift_at(self, time: float) -> float:
        """Return how far the target's clock is ahead at a time of the source's, if its drift is steady."""
        drift, shift = _line(self.source, self.target - self.source)
        return shift + drift * (time - float(self.source.mean()))


@dataclass(frozen=True, eq=False)
class Alignment:
    """A function from times on the source's clock to times on the target's, in seconds."""

    residual: float  # The largest distance, in seconds, between a mapped pulse and its partner.
    pulses: int  # How many were paired.
    drift: float  # How much faster the target's clock runs, as a fraction.
    _source: Times = field(repr=False)
    _shifts: Times = field(repr=False)

    def __call__(self, times: ArrayLike) -> Times:
        seconds = np.asarray(times, np.float64)
        return seconds + _along(seconds, self._source, self._shifts)


def pair(source: Times, target: Times, offset: float) -> Pairing | None:
    """Return the pulses that both saw, or None if they share no pattern. Both are sorted.

    Evenly spaced pulses fit at any whole number of periods, and the fit that is nearest to `offset` is chosen.
    """
    if min(len(source), len(target)) < 2:
        return None
    tolerance = min(_LOOSEST_SECONDS, *(float(np.quantile(np.diff(each), 0.25)) / 4 for each in (source, target)))
    seeds = _seeds(source, target, tolerance, offset)
    pairings = [_grown(source, target, at, partner, tolerance) for at, partner in seeds]
    fewest, chance = min(len(source), len(target)), 2 * tolerance / min(np.diff(it).mean() for it in (source, target))
    if not (pairings := [each for each in pairings if _is_convincing(each, fewest, chance)]):
        return None
    best = max(pairings, key=lambda each: (len(each.source), -_distance(each, offset)))
    if not (period := _period(source, tolerance) or _period(target, tolerance)):
        return _improved(best, source, target, tolerance)
    share = 0.75 * len(best.source) / best.possible
    as_good = [each for each in pairings if len(each.source) >= max(share * each.possible, len(best.source) / 20)]
    longest = [each for each in as_good if not any(_extends(other, each, period) for other in as_good)]
    return min(longest, key=lambda each: _distance(each, offset))._replace(period=period)


def pair_from_start(source: Pulses, target: Pulses) -> Pairing | None:
    """Return the pulses that both saw, on clocks that started together and may have drifted whole periods apart since.

    SpikeGLX opens the files of all streams at one instant. The offset between their starts is taken where the pulses
    bear it out, and where the drift since the clocks started accounts for it.
    """
    nearest = pair(source.times, target.times, 0)
    if not nearest or not nearest.period or source.file_start is None or target.file_start is None:
        return nearest
    offset = target.file_start - source.file_start
    if _distance(nearest, offset) < nearest.period / 2 or not (other := pair(source.times, target.times, offset)):
        return nearest
    is_borne_out = abs(other.shift_at(source.file_start) - offset) < min(_START_SKEW_SECONDS, nearest.period / 4)
    return other if is_borne_out and abs(other.shift_at(0)) < abs(nearest.shift_at(0)) else nearest


def fit(pairing: Pairing, source_rate: float | None, target_rate: float | None) -> Alignment:
    """Return a straight map if that explains the pairs as far as sampling allows, and otherwise a smooth one."""
    times, shifts = pairing.source, pairing.target - pairing.source
    sampling = 0.6 / (source_rate or USUAL_RATE) + 0.6 / (target_rate or USUAL_RATE)
    if len(times) >= _FEWEST_PAIRS:  # A glitch may have taken the place of a missing pulse.
        detrended = shifts - np.polyval(_line(times, shifts), times - times.mean())
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(detrended, 2, "reflect"), 5)
        errors = np.abs(detrended - np.median(windows, axis=1))
        jitter = 1.25 * float(np.quantile(errors, 0.75))  # About its standard deviation.
        kept = errors <= max(2 * sampling, 6 * jitter)
        times, shifts = times[kept], shifts[kept]
        sampling = 4.5 * jitter if jitter > 0.7 * sampling else sampling  # The edges themselves are unsteady.
    ends = times[[0, -1]]
    knots = ends, np.polyval(_line(times, shifts), ends - times.mean())
    if len(times) > _FEWEST_PAIRS and _is_bent(times, shifts - _along(times, *knots), sampling):
        knots = _smooth_curve(times, shifts, sampling)
    residual = float(np.abs(shifts - _along(times, *knots)).max())
    # An edge is seen at the first sample after it, which is on average half a sample late.
    lateness = 0.5 / source_rate - 0.5 / target_rate if source_rate and target_rate else 0
    return Alignment(residual, len(times), float(_line(times, shifts)[0]), knots[0], knots[1] + lateness)


def _nearest(times: Times, wanted: Times) -> NDArray[np.int64]:
    return np.searchsorted((times[1:] + times[:-1]) / 2, wanted).astype(np.int64)


def _seeds(source: Times, target: Times, tolerance: float, offset: float) -> list[tuple[int, int]]:
    """Return pairs of indices at which the next few pulses agree: the best, and those nearest to `offset`."""
    seeds, covered = [], np.flatnonzero((target[0] - offset <= source) & (source <= target[-1] - offset))
    spread = np.linspace(0, max(len(source) - _FEWEST_PAIRS, 0), _ANCHORS).astype(int)
    for at in np.unique([*spread, *covered[:3]]).tolist():
        scores = np.zeros(len(target), np.int64)
        for later in source[at + 1 : at + 1 + _NEIGHBOURS] - source[at]:
            expected = target + later
            scores += np.abs(target[_nearest(target, expected)] - expected) <= tolerance + _MOST_DRIFT * later
        distances = np.abs(target - source[at] - offset)
        seeds += [(at, int(each)) for each in (*np.lexsort((distances, -scores))[:_TRIES], distances.argmin())]
    return list(dict.fromkeys(seeds))


def _grown(source: Times, target: Times, at: int, partner: int, tolerance: float) -> Pairing:
    """Return the pairs that follow from one, taking in twice as many pulses in each round."""
    times, shifts, reach = source[[at]], target[[partner]] - source[at], 1
    loosest = max(float(np.median(np.diff(target))) / 3, tolerance)
    while reach < 2 * len(source):
        near, span, drift = source[max(at - reach, 0) : at + reach + 1], times[-1] - times[0], _line(times, shifts)[0]
        beyond = near - np.clip(near, times[0], times[-1])
        expected = near + np.interp(near, times, shifts) + drift * beyond
        doubt = min(_MOST_DRIFT, _MOST_WANDER + tolerance / span) if span else _MOST_DRIFT
        partners = _nearest(target, expected)
        errors = np.abs(target[partners] - expected)
        close = np.flatnonzero(errors <= np.minimum(tolerance + doubt * np.abs(beyond), loosest))
        close = close[np.argsort(errors[close], kind="stable")]
        close = np.sort(close[np.unique(partners[close], return_index=True)[1]])  # The closest, for each partner.
        times, shifts, reach = near[close], target[partners[close]] - near[close], 2 * reach
    ends, early, late = shifts[[0, -1]], max(source[0], target[0] - shifts[0]), min(source[-1], target[-1] - shifts[-1])

    def fewer_between(start: float, stop: float) -> int:
        limits = np.array([start - tolerance, stop + tolerance])
        return int(min(np.ptp(np.searchsorted(source, limits)), np.ptp(np.searchsorted(target, limits + ends))))

    possible = max(fewer_between(early, late), len(times))
    return Pairing(times, times + shifts, possible, possible - fewer_between(times[0], times[-1]))


def _improved(best: Pairing, source: Times, target: Times, tolerance: float) -> Pairing:
    """Return the best of the pairings a few pulses to either side, since bursts nearly fit when they are shifted."""
    while len(best.source) < 0.99 * best.possible:
        anchors = np.linspace(0, len(best.source) - 1, 5).astype(int)[1:-1]
        pairs = zip(_nearest(source, best.source[anchors]), _nearest(target, best.target[anchors]), strict=True)
        near = [(at, partner + step) for at, partner in pairs for step in (-2, -1, 1, 2)]
        others = [_grown(source, target, at, partner, tolerance) for at, partner in near if 0 <= partner < len(target)]
        if (better := max([best, *others], key=lambda each: len(each.source))) is best:
            break
        best = better
    return best


def _is_convincing(pairing: Pairing, fewest: int, chance: float) -> bool:
    """Return whether it pairs far more pulses than the share `chance`, which any two trains would."""
    found = len(pairing.source)
    is_likely = abs(_line(pairing.source, pairing.target - pairing.source)[0]) <= 2 * _MOST_DRIFT
    is_likely &= found >= min(5 * np.sqrt(chance * pairing.possible) + chance * pairing.possible, 0.9 * fewest)
    return bool(
        is_likely
        and found >= max(min(_FEWEST_PAIRS, fewest - 1), 2)
        and found >= min(0.2 + 1.5 * chance, 0.75) * pairing.possible
    )


def _period(times: Times, tolerance: float) -> float | None:
    """Return the spacing of a steady train, which may lack pulses and have glitches. Return None for any other."""
    intervals = np.diff(times)
    usual = float(np.quantile(intervals, 0.3, method="lower"))
    is_usual = np.abs(intervals - usual) <= tolerance
    period, steady = float(intervals[is_usual].mean()), np.diff(times[1:][is_usual])
    is_on_grid = np.abs(steady - np.round(steady / period) * period) <= tolerance + 1e-4 * steady
    return period if is_usual.mean() >= 0.3 and is_on_grid.all() else None


def _distance(pairing: Pairing, offset: float) -> float:
    return abs(float(pairing.target[0] - pairing.source[0]) - offset)


def _extends(pairing: Pairing, other: Pairing, period: float) -> bool:
    """Return whether it pairs the pulses as the other does, and has more of them."""
    shift = np.interp(other.source[0], pairing.source, pairing.target - pairing.source)
    return len(pairing.source) > len(other.source) and abs(shift - other.target[0] + other.source[0]) < period / 2


def _line(times: Times, shifts: Times) -> tuple[float, float]:
    """Return the slope of the least-squares line, and its height at the mean time."""
    centred = times - times.mean()
    spread = float(np.square(centred).sum())
    return float((centred * (shifts - shifts.mean())).sum()) / spread if spread else 0.0, float(shifts.mean())


def _is_bent(times: Times, errors: Times, sampling: float) -> bool:
    """Return whether the errors of a straight line are more than sampling explains."""
    # A bend of less than a sample shows only in the mean of many pulses. Sampling alone can move that by half.
    is_long = np.ptp(times) >= _SHORTEST_BEND_SECONDS
    means = [abs(each.mean()) for each in np.array_split(errors, min(len(errors) // _AVERAGED_PULSES + 1, 16))]
    return bool(np.abs(errors).max() > sampling or (is_long and max(means) > 0.35 * sampling))


def _smooth_curve(times: Times, shifts: Times, sampling: float) -> tuple[Times, Times]:
    """Return the knots and heights of a penalized spline that explains the pairs, as far as sampling allows."""
    size, trend = min(len(times), _MOST_KNOTS), _line(times, shifts)
    knots, rest = np.linspace(times[0], times[-1], size), shifts - np.polyval(trend, times - times.mean())
    places = np.interp(times, knots, np.arange(size))
    left = np.minimum(places.astype(np.int64), size - 2)
    gram, sums = np.zeros((size, size)), np.zeros(size)
    hats = [(left, left + 1 - places), (left + 1, places - left)]
    for rows, weights in hats:
        np.add.at(sums, rows, weights * rest)
        for columns, others in hats:
            np.add.at(gram, (rows, columns), weights * others)
    bends = np.diff(np.eye(size), 3, axis=0)
    # In this basis both the fit and its penalty are diagonal, so trying a stiffness costs next to nothing.
    root = np.linalg.inv(np.linalg.cholesky(gram + bends.T @ bends))
    shares, directions = np.linalg.eigh(root @ gram @ root.T)
    basis, shares = root.T @ directions, np.clip(shares, 0, 1)

    def solve(stiffness: float) -> Times:
        return np.asarray(basis @ (basis.T @ sums / (shares + stiffness * (1 - shares))))

    for stiffness in np.logspace(11, 1, 21):
        if not _is_bent(times, rest - np.interp(times, knots, solve(stiffness)), sampling):
            break
    heights = solve(stiffness / _SOFTENING)
    return knots, heights + np.polyval(trend, knots - times.mean())


def _along(times: Times, knots: Times, heights: Times) -> Times:
    """Interpolate between the knots, and go on beyond them at the slope of the nearest end."""
    inner = np.clip(times, knots[0], knots[-1])
    span = max(len(knots) // 64, 1)
    early, late = ((heights[b] - heights[a]) / (knots[b] - knots[a]) for a, b in ((0, span), (-1 - span, -1)))
    return np.asarray(np.interp(times, knots, heights) + np.where(times < inner, early, late) * (times - inner))
