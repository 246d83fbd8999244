"""Shows what a job would do to two seconds of a recording, without running it."""

import io
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.engine.options import Options
from headrace.errors import OutputError, UsageError
from headrace.recordings import geometry, reading
from headrace.recordings.chain import Chain
from headrace.recordings.plots import SIGNED, SIZES, Axis, Box, Sheet
from headrace.storage.local import replace_file
from headrace.units import count, format_seconds

_SECONDS, _FEWEST_SAMPLES = 2.0, 16
_COLUMNS = 640  # Of the overview. The detail has as many of the output's samples.
_CHANNELS_AT_ONCE = 16
_COLOURS = {"Before": "#777777", "After": "#1f5fa8", "dead": "#000000", "noise": "#d1261b", "out": "#d98e04"}
_LEFT, _STRIDE, _WIDTH = 150, 1600, 1280


class _Stretch:
    """What is drawn of one recording. Each channel's own level is taken out."""

    def __init__(
        self, chain: Chain, start: int, stop: int, order: NDArray[np.int64], options: Options, factor: int
    ) -> None:
        """`factor` is how many of its samples become one of the output's."""
        metadata, samples = chain.metadata, reading.read(chain, start, stop, options)
        self.rate, self.start, self.stop = metadata.rate, start / metadata.rate, stop / metadata.rate
        self.unit = "uV" if metadata.gains is not None else "units"
        self.segment, self._detailed = min(2048 * factor, len(samples)), _COLUMNS * factor
        parts = []
        for first in range(0, order.size, _CHANNELS_AT_ONCE):
            chosen = order[first : first + _CHANNELS_AT_ONCE]
            signal = np.nan_to_num(samples[:, chosen].T.astype(np.float64, order="C"), posinf=0, neginf=0)
            signal -= signal.mean(axis=1, keepdims=True)
            parts.append(self._summarise(signal if metadata.gains is None else signal * metadata.gains[chosen, None]))
        self.sizes, self.detail, self.noise, spectra = (np.concatenate(each) for each in zip(*parts, strict=True))
        self.spectrum, self.frequencies = np.median(spectra, axis=0), np.fft.rfftfreq(self.segment, 1 / self.rate)[1:]

    def _summarise(self, signal: NDArray[np.float64]) -> tuple[NDArray[Any], ...]:
        """`signal` is (channels, samples)."""
        samples = signal.shape[1]
        edges = np.unique(np.arange(_COLUMNS + 1) * samples // _COLUMNS)
        sizes = np.sqrt(np.add.reduceat(signal**2, edges[:-1], axis=1) / np.diff(edges))
        window = np.sin(np.pi * np.arange(self.segment) / self.segment) ** 2
        segments = signal[:, : samples - samples % self.segment].reshape(len(signal), -1, self.segment)
        power = (np.abs(np.fft.rfft(segments * window)[..., 1:]) ** 2).mean(axis=1) * 2 / self.rate / (window @ window)
        noise = np.median(np.abs(signal - np.median(signal, axis=1, keepdims=True)), axis=1) / 0.6745
        return sizes, signal[:, : self._detailed].astype(np.float32), noise, power


def write_preview(before: Chain, after: Chain, path: Path, options: Options) -> None:
    """`before` has the same channels and times as `after`, perhaps at a higher rate."""
    metadata = after.metadata
    if path.suffix.lower() != ".png":
        raise UsageError(f"A preview is a PNG file. End its name, {path.name}, in .png.")
    if path.exists() and any(path.samefile(file) for file in after.files if file.exists()):
        raise OutputError(f"The preview would replace the input {path}. Choose another name.")
    if metadata.samples < _FEWEST_SAMPLES:
        raise UsageError(f"A preview needs {_FEWEST_SAMPLES} samples, and this recording has {metadata.samples}.")
    length = min(max(round(_SECONDS * metadata.rate), _FEWEST_SAMPLES), metadata.samples)
    start, order = (metadata.samples - length) // 2, np.concatenate(geometry.along_shanks(metadata))
    stretches = {}
    for name, chain in {"Before": before, "After": after}.items():
        factor = after.factor // chain.factor
        stop = min((start + length) * factor, chain.metadata.samples)
        stretches[name] = _Stretch(chain, start * factor, stop, order, options, factor)

    sheet = Sheet(2 * _STRIDE, 2560)
    size = f"{count(metadata.channels, 'channel')}, {format_seconds(metadata.samples / metadata.rate)}"
    sheet.write((50, 40), f"{after.name[:120]}: {size}", "la", 40)
    sheet.write((50, 100), textwrap.shorten(", ".join(step.text for step in after.steps) or "No steps", 200), "la", 32)
    channels = Axis("channel" if (np.diff(order) == 1).all() else "by depth", -0.5, metadata.channels - 0.5)
    for index, (name, stretch) in enumerate(stretches.items()):
        _draw_signal(sheet, _LEFT + index * _STRIDE, name, stretch, channels)
    bad = {name: label for each in after.fitted() for name, label in each.get("bad_channels", {}).items()}
    _draw_noise(sheet, stretches, channels, [bad.get(metadata.channel_ids[channel]) for channel in order])
    _draw_spectra(sheet, stretches)
    _save(sheet, path)


def _draw_signal(sheet: Sheet, left: int, name: str, stretch: _Stretch, channels: Axis) -> None:
    overview = Axis("s", stretch.start, stretch.stop), channels, Axis(stretch.unit, 0, _top(stretch.sizes, 99.5))
    sheet.heat_map(Box(left, 230, _WIDTH, 640), f"{name}: amplitude (RMS)", stretch.sizes.T, overview, SIZES)
    milliseconds, top = stretch.detail.shape[1] / stretch.rate * 1000, _top(np.abs(stretch.detail), 99.8)
    detail = Axis("ms", 0, milliseconds), channels, Axis(stretch.unit, -top, top)
    title = f"{name}: the samples from {stretch.start:.3f} s"
    sheet.heat_map(Box(left, 1040, _WIDTH, 640), title, stretch.detail.T, detail, SIGNED)


def _draw_noise(sheet: Sheet, stretches: dict[str, _Stretch], channels: Axis, labels: list[str | None]) -> None:
    box, places = Box(_LEFT, 1850, _WIDTH, 580), np.arange(len(labels))
    lines = {f"{name}, {each.unit}": (places, each.noise, _COLOURS[name]) for name, each in stretches.items()}
    sizes = _logarithmic([each.noise for each in stretches.values()], 1e4)
    sheet.curves(box, "Noise (from the median deviation)", channels, sizes, lines)
    for place, label in enumerate(labels):
        if label:
            sheet.dot(box.at(channels.share(place), sizes.share(stretches["Before"].noise[place])), _COLOURS[label])
    for index, label in enumerate(sorted(set(filter(None, labels)))):
        sheet.dot((box.left + 30, box.top + 32 + 34 * index), _COLOURS[label])
        sheet.write((box.left + 50, box.top + 16 + 34 * index), f"{label}: {labels.count(label)}", "la", 26)


def _draw_spectra(sheet: Sheet, stretches: dict[str, _Stretch]) -> None:
    lines = {
        f"{name}, {each.unit}^2/Hz": (each.frequencies, each.spectrum, _COLOURS[name])
        for name, each in stretches.items()
    }
    lowest = min(each.frequencies[0] for each in stretches.values())
    frequencies = Axis("Hz", lowest, stretches["Before"].rate / 2, logarithmic=True)
    powers = _logarithmic([each.spectrum for each in stretches.values()], 1e9)
    sheet.curves(
        Box(_LEFT + _STRIDE, 1850, _WIDTH, 580), "Spectrum (median of the channels)", frequencies, powers, lines
    )


def _top(values: NDArray[Any], percentile: float) -> float:
    return float(np.percentile(values, percentile) or values.max() or 1)


def _logarithmic(curves: list[NDArray[Any]], widest: float) -> Axis:
    values = np.concatenate(curves)
    high = _top(values, 100)
    low = max(float(values[values > 0].min(initial=high)), high / widest)
    return Axis("", low / 1.5, high * 2, logarithmic=True)


def _save(sheet: Sheet, path: Path) -> None:
    content = io.BytesIO()
    sheet.image.reduce(2).save(content, "PNG")
    try:
        replace_file(path, content.getvalue(), durable=False)
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror}. Check the path and its permissions.") from error
