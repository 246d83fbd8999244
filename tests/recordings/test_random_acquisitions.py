"""Random acquisitions of a known common signal and known pulses, from the raw files to an output that is read back."""

from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import headrace as hr
from tests.recordings import acquisitions as made
from tests.recordings.made import RATE

pytestmark = pytest.mark.filterwarnings("ignore:.*(Joined although|were dropped):headrace.HeadraceWarning")

SYNC_LINE, TTL_LINE = 6, 3
SETTLING = 150  # Samples beside a gap or an end, where a filter sees a step.


class Truth(NamedTuple):
    pieces: list  # The sample numbers of each stretch that was recorded.
    edges: np.ndarray  # The sample numbers at which a line rises and falls in turn.
    waves: np.ndarray  # Frequencies in Hz and phases. Each wave has 150 µV.

    def samples(self, numbers, probe, microvolts_per_bit):
        """What each hardware channel reads, a little after each sample's time."""
        seconds = (numbers[:, None] + probe.delays()) / RATE
        common = sum(150 * np.sin(2 * np.pi * hertz * seconds + phase) for hertz, phase in self.waves)
        return np.rint(common / microvolts_per_bit).astype(np.int16)


def random_truth(random):
    pieces, edges, first = [], [], int(random.integers(10**9))
    for _ in range(random.integers(2, 4)):
        pieces.append(first + np.arange(random.integers(500, 900)))
        starts = first + 10 + 40 * np.sort(random.choice(12, 3, replace=False))
        edges += [edge for start in starts for edge in (start, start + random.integers(1, 30))]
        first = pieces[-1][-1] + 1 + random.choice([0, 1, random.integers(2, 700)], p=[0.2, 0.2, 0.6])
    return Truth(pieces, np.array(edges), np.column_stack([random.uniform(1500, 6000, 3), random.uniform(0, 7, 3)]))


def random_probe(random, kind):
    if kind == "2.0":
        shanks, electrodes = np.divmod(random.choice(4 * 1280, 384, replace=False), 1280)
        return made.neuropixels_2(electrodes, shanks)
    count = 276 if kind == "option 4" else 384
    return made.unlisted() if kind == "unlisted" else made.neuropixels_1(random.integers(0, 2, count), count)


def some(random, count, least, most):
    return np.sort(random.choice(count, random.integers(least, most), replace=False))


def by_spikeglx(folder, random, truth, kind):
    """A file for each trigger. Returns what to open, the probe, its saved channels, and the line of the pulses."""
    probe = random_probe(random, kind)
    saved, gains = some(random, probe.count, 20, 60), random.choice([500, 1000], probe.count)
    own_tables = kind == "unlisted" or (kind != "option 4" and random.random() < 0.5)
    fields = made.meta_fields(probe, saved, gains=gains, own_tables=own_tables)
    for trigger, numbers in enumerate(truth.pieces, 8):
        rows = truth.samples(numbers, probe, made.microvolts_per_bit(probe, gains))[:, saved]
        sync = (np.searchsorted(truth.edges, numbers, "right") % 2 << SYNC_LINE).astype(np.int16)
        made.write_spikeglx(folder, fields, np.column_stack([rows, sync]), f"m_g0_t{trigger}.imec1.ap", numbers[0])
    return "imec1.ap", probe, saved, SYNC_LINE


def by_open_ephys(folder, random, truth, kind):
    """Two probes and three nodes, among Channel Maps. Gaps lie between recordings, or within one."""
    probe, name = random_probe(random, kind), "B" if kind == "2.0" else "B-AP"
    probes = [("A", random_probe(random, random.choice(["1.0", "2.0"]))), ("B", probe)][:: random.choice([1, -1])]

    def branch(node, count):
        disabled = some(random, count, 0, 9)
        after = count - len(disabled)
        left_out = {name: some(random, after, after - 60, after - 20)}
        return [
            made.ChannelMap({name: random.permutation(count)}, {name: disabled}),
            made.RecordNode(node, left_out),
        ], after

    (first, count), unmapped = branch(102, 384), made.RecordNode(101, {name: some(random, 384, 324, 364)})
    chain = [unmapped, made.Splitter(branch(103, 384)[0]), *first, *branch(104, count)[0]]
    session = made.OpenEphys(dict(probes), chain, random.choice(["0.6.7", "1.0.1"]), random.integers(2))
    node, other = random.choice([101, 102, 103, 104], 2, replace=False).tolist()
    edges = truth.edges, np.resize([TTL_LINE, -TTL_LINE], len(truth.edges))
    for number, numbers in enumerate(truth.pieces if random.random() < 0.5 else [np.concatenate(truth.pieces)], 1):
        rows = truth.samples(numbers, probe, 0.195)
        for each in (node, other):
            session.write(folder, each, name, rows, recording=number, numbers=numbers, edges=edges)
    return f"{node}#Neuropix-PXI-100.{name}", probe, session.saved[node][name], TTL_LINE


ACQUISITIONS = [
    *((by_spikeglx, kind) for kind in ("1.0", "2.0", "option 4", "unlisted")),
    *((by_open_ephys, kind) for kind in ("1.0", "2.0", "1.0")),
]


@pytest.mark.parametrize("seed", range(21))
def test_the_common_signal_is_removed_and_every_time_and_pulse_survives(tmp_path, seed):
    random, (acquire, kind) = np.random.default_rng(seed), ACQUISITIONS[seed % len(ACQUISITIONS)]
    truth = random_truth(random)
    stream, probe, channels, line = acquire(tmp_path / "raw", random, truth, kind)
    fill, start, factor = random.random() < 0.5, int(random.integers(9)), int(random.choice([3, 12]))
    raw = hr.recording(tmp_path / "raw", stream=stream, segment="all", gaps="zero" if fill else None).slice(start)
    paths = [tmp_path / (name + random.choice([".bin", ".zarr", ".cbin", ""])) for name in ("clean", "slow")]
    clean = raw.phase_shift().reference(random.choice(["median", "mean"]))
    hr.write_all(dict(zip(paths, [clean, raw.decimate(factor)], strict=True)), durable=False, cpus=1)
    clean, slow = map(hr.recording, paths)

    recorded = np.concatenate(truth.pieces)
    numbers = (np.arange(recorded[0], recorded[-1] + 1) if fill else recorded)[start:]
    settled = np.isin(numbers, np.concatenate([piece[SETTLING:-SETTLING] for piece in truth.pieces]))
    made.assert_placed(clean, probe, channels)
    # Rounding leaves a bit or two. One ADC turn of a wrong delay leaves some 25 µV, and a wrong gain 200.
    assert np.abs(clean.read() * clean.gains)[settled].max() < 2 * raw.gains.max() + 1
    assert np.abs(raw.read() * raw.gains)[settled].max() > 250

    exactly = {"rtol": 0, "atol": 0.01 / RATE}
    jumps = np.flatnonzero(np.diff(numbers) > 1)
    assert_allclose(np.reshape(clean.gaps, (-1, 2)) * RATE, np.c_[numbers[jumps] + 1, numbers[jumps + 1]], 0, 0.01)
    for output, step in ((clean, 1), (slow, factor)):
        assert_allclose(output.times(), numbers[::step] / RATE, **exactly)
        events = output.events(line=line)
        assert_allclose(events["time"], truth.edges / RATE, **exactly)
        assert_array_equal(events["rising"], np.arange(len(truth.edges)) % 2 == 0)
    assert_array_equal(numbers[clean.events(line=line)["sample"]], truth.edges)
