"""What is fitted from excerpts of a recording: which channels are bad, and the matrix that whitens."""

import math
from collections import Counter
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from headrace.errors import InputError
from headrace.recordings import geometry
from headrace.recordings.metadata import FLOAT32, INT16, Metadata

LOWEST_SPIKE_RATE = 2600  # Hz. Up to here, a stream is taken to be LFP.
_ROWS_AT_ONCE = 1024
_NO_VARIANCE = 1e-9  # Of the largest. Below it lie only the rounding errors of float32.
_SILENT = 0.01  # A whitened channel's variance, which should be 1.
_ROUNDING = (5e-5, 2e-4)  # What a quantum is meant to add to the output, and the most that it may, in its own RMS.
_HEADROOM = 4  # How many times as loud as usual a row may be, with its sums still sure to fit int32.
_FLAT = 0.03  # LSB RMS. A filter leaves less than this of a constant, and integers that move at all have more.


class Estimator(Protocol):
    """`measure` runs on several threads at once. Its results go to `add` in the order of time."""

    excerpts: tuple[int, int]  # The fewest and the most.
    rows: int  # Of each.

    def memory(self) -> tuple[int, int]:
        """What it allocates for each excerpt, and what it allocates once."""

    def measure(self, excerpt: NDArray[Any]) -> Any: ...

    def add(self, measured: Any) -> None: ...

    def result(self) -> dict[str, Any]: ...


class Whitening:
    """ZCA: the inverse square root of the covariance, of all channels or of those round each."""

    excerpts, rows = (16, 256), 4096

    def __init__(self, metadata: Metadata, radius: float | None, scale: float) -> None:
        self._metadata, self._radius, self._scale = metadata, radius, scale
        self._count, self._mean, self._scatter = 0, np.zeros(metadata.channels), np.zeros((metadata.channels,) * 2)

    def memory(self) -> tuple[int, int]:
        channels = self._metadata.channels
        return 8 * channels * (2 * _ROWS_AT_ONCE + 2 * channels), 100 * channels**2

    def measure(self, excerpt: NDArray[Any]) -> Any:
        with np.errstate(invalid="ignore"):
            mean, scatter = excerpt.mean(axis=0, dtype=np.float64), np.zeros_like(self._scatter)
            if excerpt.dtype == INT16 and _scatter_in_float32(excerpt, mean, scatter):
                return len(excerpt), mean, scatter
            rows, product = np.empty((_ROWS_AT_ONCE, mean.size)), np.empty_like(scatter)
            for start in range(0, len(excerpt), _ROWS_AT_ONCE):
                centred = rows[: len(excerpt) - start]
                centred[:] = excerpt[start : start + _ROWS_AT_ONCE]
                centred -= mean
                scatter += np.matmul(centred.T, centred, out=product)
        return len(excerpt), mean, scatter

    def add(self, measured: Any) -> None:
        count, mean, scatter = measured
        if not np.isfinite(mean).all():
            raise InputError(
                f"whiten cannot be fitted: channel {self._metadata.channel_ids[np.isfinite(mean).argmin()]} holds NaN "
                "or infinity. Leave it out with select(), or replace it with interpolate_bad_channels()."
            )
        change, share = mean - self._mean, count / (self._count + count)
        self._scatter += scatter + np.outer(change, change) * (self._count * share)
        self._count, self._mean = self._count + count, self._mean + change * share

    def result(self) -> dict[str, Any]:
        covariance, metadata = self._scatter / self._count, self._metadata
        if not covariance.any():
            raise InputError("whiten cannot be fitted: every channel is flat in the excerpts. Try another seed.")
        usual = metadata.channels * float(np.median(covariance.diagonal()))
        if self._radius is None:
            matrix = _inverse_root(covariance, usual)
        else:
            matrix = np.zeros_like(covariance)
            for channel in range(metadata.channels):
                near = np.flatnonzero(geometry.distances(np.asarray(metadata.positions), channel) <= self._radius)
                matrix[near, channel] = _inverse_root(covariance[np.ix_(near, near)], usual)[near == channel][0]
        silent = np.flatnonzero((covariance @ matrix * matrix).sum(axis=0) < _SILENT)
        matrix *= self._scale
        # Eight digits are all that float32 can use, and they drop what differs between builds of LAPACK.
        decimals = 7 - math.floor(math.log10(np.median(matrix.diagonal()[matrix.diagonal() > 0])))
        quantum = None
        if metadata.dtype == INT16 and self._radius is None and (whole := _in_quanta(matrix, covariance, self._scale)):
            quantum, matrix = whole
            decimals = max(decimals, -math.floor(math.log10(quantum)))
        return {
            "quantum": quantum,
            "silent_channels": [metadata.channel_ids[channel] for channel in silent],
            "mean": self._mean.astype(FLOAT32).tolist(),
            "matrix": (matrix.round(decimals) + 0.0).tolist(),
        }


def _scatter_in_float32(excerpt: NDArray[Any], mean: NDArray[np.float64], scatter: NDArray[np.float64]) -> bool:
    """Twice as fast, and exact while every sum is an integer that float32 holds. False where one might not be."""
    level, centred = mean.round(), excerpt.astype(FLOAT32)
    centred -= level.astype(FLOAT32)
    if np.einsum("tc,tc->c", centred, centred).max() >= 2**24:  # No sum of products exceeds the largest of squares.
        return False
    scatter += centred.T @ centred
    scatter -= np.outer(len(excerpt) * (mean - level), mean - level)
    return True


def _in_quanta(
    matrix: NDArray[np.float64], covariance: NDArray[np.float64], scale: float
) -> tuple[float, NDArray[np.float64]] | None:
    """A round number, and the matrix with int16 multiples of it off the diagonal. None where too much would be lost.

    Each row makes up for the rounding of the later ones, as far as its channel can stand in for theirs. So noise that
    channels share adds no error, and what is left is far below the uncertainty of the fit.
    """
    others, loudness = matrix - np.diag(matrix.diagonal()), math.sqrt(covariance.trace())
    root = np.linalg.cholesky(covariance + np.eye(len(matrix)) * 1e-8 * loudness**2).T
    least = max(scale * _ROUNDING[0] * math.sqrt(12) / np.linalg.norm(root.diagonal()), np.abs(others).max() / 32000)
    power = math.floor(math.log10(least))
    quantum = next(each for digit in (1, 2, 5, 10) if (each := float(f"{digit}e{power}")) >= least)
    counts, error = np.zeros_like(matrix), np.zeros_like(matrix)
    for row in reversed(range(len(matrix))):
        counts[row] = ((others[row] - root[row, row:] @ error[row:] / root[row, row]) / quantum).round()
        counts[row, row] = 0
        error[row] = counts[row] * quantum - others[row]
    is_close = np.square(root @ error).sum(axis=0).max() <= (scale * _ROUNDING[1]) ** 2
    loudest = min(2**31 / max(np.linalg.norm(counts, axis=0).max(), 1), 32767)
    fits = np.abs(counts).max() <= 32767 and _HEADROOM * loudness < loudest
    return (quantum, counts * quantum + np.diag(matrix.diagonal())) if is_close and fits else None


def _inverse_root(covariance: NDArray[np.float64], usual: float) -> NDArray[np.float64]:
    """A direction with no variance, as after a mean reference or an interpolation, gets no weight.

    `usual` is the whole recording's scale, without which a few flat channels would be judged by their own errors.
    """
    variances, directions = np.linalg.eigh(covariance)
    kept = variances > _NO_VARIANCE * max(variances[-1], usual)
    return np.asarray(directions[:, kept] / np.sqrt(variances[kept]) @ directions[:, kept].T)


class BadChannels:
    """IBL's method, on each shank: by likeness to the shank's median, and by power near Nyquist. Excerpts vote."""

    excerpts, rows = (11, 41), 8192

    def __init__(self, metadata: Metadata, *, integers: bool) -> None:
        self._flat = _FLAT if integers else 0
        self._metadata, self._lines = metadata, geometry.along_shanks(metadata)
        self._gains = np.ones(metadata.channels) if metadata.gains is None else np.abs(metadata.gains)
        self._measured: list[Any] = []
        size = max(int(metadata.rate / 100), 16)  # Welch's segments, of 10 ms.
        bins, times = np.arange(int(0.4 * size) + 1, size // 2 + 1)[:, None], np.arange(size)
        window = np.sin(np.pi * times / size) ** 2
        density = np.where(2 * bins == size, 1, 2) / (metadata.rate * (window**2).sum() * bins.size)
        waves = np.sqrt(density) * window * np.exp(2j * np.pi * bins * times / size)
        self._waves = np.concatenate([waves.real, waves.imag]).astype(FLOAT32)

    def memory(self) -> tuple[int, int]:
        return 4 * self._metadata.channels * (self.rows + 2 * _ROWS_AT_ONCE + len(self._waves)), 0

    def measure(self, excerpt: NDArray[Any]) -> Any:
        size = self._waves.shape[1]
        if len(excerpt) < size:
            return None  # What is left over at an end.
        with np.errstate(invalid="ignore"):
            level = excerpt.mean(axis=0, dtype=np.float64)
            signal = excerpt - level.astype(FLOAT32)
            signal[:, ~np.isfinite(level)] = 0
            flat = np.einsum("tc,tc->c", signal, signal) < len(signal) * self._flat**2
            signal *= self._gains.astype(FLOAT32)
        starts = range(0, len(signal) - size + 1, size - size // 2)
        power = sum(np.square(self._waves @ signal[at : at + size]).sum(axis=0) for at in starts) / len(starts)
        power = np.where(flat | (power <= 1e-6 * _usual(np.asarray(power))), 0, power)
        likeness = np.ones(self._metadata.channels)
        for line in self._live_lines(power):
            common = _medians(signal, line)
            if energy := float(common @ common):
                likeness[line] = (common @ signal)[line] / energy
        return len(excerpt), likeness, power

    def add(self, measured: Any) -> None:
        if measured:
            self._measured.append(measured)

    def result(self) -> dict[str, Any]:
        if not self._measured:
            raise InputError(
                f"{self._metadata.samples} samples are too few to find bad channels in. Name them with bad=."
            )
        longest = max(rows for rows, _, _ in self._measured)
        whole = [each[1:] for each in self._measured if 2 * each[0] > longest]
        power = np.median([power for _, power in whole], axis=0)
        limit = 0.02 if self._metadata.rate > LOWEST_SPIKE_RATE else 1.4  # µV²/Hz.
        if relative := bool(self._metadata.gains is None or 3 * np.sum(power > limit) > np.count_nonzero(power)):
            limit = 4 * _usual(power)
        votes = zip(*(self._labels(likeness, power, limit) for likeness, power in whole), strict=True)
        labels = [Counter(sorted(each, key="good".__ne__)).most_common(1)[0][0] for each in votes]
        bad = {name: label for name, label in zip(self._metadata.channel_ids, labels, strict=True) if label != "good"}
        return {"bad_channels": bad, "noise_limit": float(f"{limit:.3g}"), "noise_limit_is_relative": relative}

    def _labels(self, likeness: NDArray[Any], power: NDArray[Any], limit: float) -> list[str]:
        labels = np.full(likeness.size, "good", "U5")
        labels[power == 0] = "dead"
        for line in self._live_lines(power):
            trend = np.array([np.median(likeness[line[max(at - 5, 0) : at + 6]]) for at in range(line.size)])
            labels[line[likeness[line] - trend < -0.5]] = "dead"
            labels[line[(likeness[line] - trend > 1) | (power[line] > limit)]] = "noise"
            labels[line[np.flatnonzero(trend >= 0.25).max(initial=-1) + 1 :]] = "out"
        return list(map(str, labels))

    def _live_lines(self, power: NDArray[Any]) -> list[NDArray[np.int64]]:
        """Flat channels have no say in what is usual, or a half-wired headstage would make the good ones look bad."""
        return [live for line in self._lines if (live := line[power[line] > 0]).size]


def _usual(power: NDArray[Any]) -> float:
    return float(np.median(power[power > 0])) if power.any() else 0.0


def _medians(signal: NDArray[np.float32], line: NDArray[np.int64]) -> NDArray[np.float32]:
    """Of each row, less their mean. Sorting is several times faster than `np.median`."""
    medians = np.empty(len(signal), FLOAT32)
    for start in range(0, len(signal), _ROWS_AT_ONCE):
        ranked = np.take(signal[start : start + _ROWS_AT_ONCE], line, axis=1)
        ranked.sort(axis=1)
        medians[start : start + _ROWS_AT_ONCE] = (ranked[:, (line.size - 1) // 2] + ranked[:, line.size // 2]) / 2
    return np.asarray(medians - medians.mean())
