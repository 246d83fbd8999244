"""Random chains of steps over a recording, each with the float64 SciPy that gives its answer."""

import functools
import zlib

import numpy as np
import zarr

import headrace as hr
from tests.campaign.forks import in_fork
from tests.recordings import spec
from tests.recordings.made import RATE, noise

_VALUES = 6_000_000


class Recordings:
    def __init__(self, folder):
        self.folder, self.made = folder, functools.cache(self._make)

    def _make(self, channels, suffix, values):
        """Its path, what must be said of it to open it, and its samples."""
        path, metadata = self.folder / f"raw{values}-{channels}{suffix}", {"rate": RATE, "channels": channels}
        if suffix == ".bin":
            (samples := noise(values // channels, channels)).tofile(path)
            return path, metadata, samples
        flat, _, samples = self.made(channels, ".bin", values)
        assert in_fork(lambda: hr.recording(flat, **metadata).write(path, durable=False).done).returned
        return path, {}, samples


class RandomChain:
    def __init__(self, draw, recordings):
        channels, suffix = draw.choice([16, 96, 384]), draw.choice([".bin", ".bin", ".zarr", ".cbin"])
        self._path, self._metadata, self._samples = recordings.made(channels, suffix, _VALUES)
        self._steps = [(name, *_STEPS[name](draw, channels)) for name in _STEPS if draw.random() < 0.4]
        self._names = draw.sample(["a.bin", "b", "c.zarr", "d.cbin"], draw.choice([1, 1, 1, 2]))
        self.stages = ["map"] if any(name == "map" for name, *_ in self._steps) else []
        # Imports and compiling are outside the budget. They are done on a few samples: see `measured`.
        path, metadata, _ = recordings.made(channels, suffix, 200 * channels)
        few = _chain(path, metadata, [(name, (1, 199) if name == "slice" else given) for name, given, _ in self._steps])
        for name in self._names:
            few.write(recordings.folder / f"warm-{name}", overwrite=True, durable=False)

    def __str__(self):
        return ", ".join([self._path.name, *(f"{name}{given}" for name, given, _ in self._steps), *self._names])

    def run(self, out, **options):
        chain = _chain(self._path, self._metadata, self._steps)
        return hr.write_all({out / name: chain for name in self._names}, durable=False, **options).notes, None

    def check(self, out, _):
        exact = self._samples
        for _, _, plain in self._steps:
            exact = plain(exact)
        for name in self._names:
            spec.assert_close(_read(out / name, exact.shape[1]), np.asarray(exact, np.float64))


def _chain(path, metadata, steps):
    chain = hr.recording(path, **metadata)
    for name, given, *_ in steps:
        chain = getattr(chain, name)(*given)
    return chain


def _slice(draw, channels):
    start = draw.randrange(_VALUES // channels // 2)
    return (start, _VALUES // channels - 7), lambda x: x[start:-7]


def _bandpass(draw, _):
    low = draw.choice([20, 300])  # The lower has long margins.
    return (low, 6000), lambda x: spec.butterworth(x, RATE, "bandpass", (low, 6000))


def _reference(draw, _):
    operator = draw.choice(["median", "mean"])
    return (operator,), lambda x: spec.reference(x, operator)


def _select(draw, channels):
    chosen = sorted(draw.sample(range(channels), draw.randint(1, 12)))
    return (chosen,), lambda x: x[:, chosen]


# In the order in which they are applied.
_STEPS = {
    "slice": _slice,
    "bandpass": _bandpass,
    "map": lambda *_: ((np.negative,), np.negative),
    "reference": _reference,
    "notch": lambda *_: ((3000,), lambda x: spec.notch(x, RATE, 3000)),
    "select": _select,
}


def _read(path, channels):
    if path.suffix == ".zarr":
        return zarr.open_array(path / "traces_seg0", mode="r")[:]
    if path.suffix != ".cbin":
        return np.fromfile(path if path.suffix else path / "traces_cached_seg0.raw", np.int16).reshape(-1, channels)
    chunks, packed = [], path.read_bytes()
    while packed:  # mtscomp's chunks are differences in time, channel by channel.
        differences = np.frombuffer((stream := zlib.decompressobj()).decompress(packed), np.int16)
        chunks.append(differences.reshape(channels, -1).cumsum(axis=1, dtype=np.int16).T)
        packed = stream.unused_data
    return np.concatenate(chunks)
