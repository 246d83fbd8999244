"""Whole SpikeGLX runs, several outputs in one pass, and what sorters find beside an output."""

import json

import numpy as np
import pytest

import headrace as hr
from headrace.recordings.readers.files import SampleTable
from tests.recordings.made import RATE, noise, spikeglx, spikeglx_from
from tests.support import tree_bytes

FILES = [(0, 2), (0, 10), (2, 0), (10, 0)]  # Gates and triggers, in their natural order.


def run(folder, starts=(500, 600, 700, 800), last=()):
    """Two probes, with a folder for each gate and probe. Returns each probe's samples."""
    whole = [noise(400, 9, seed=probe) for probe in range(2)]
    for probe, data in enumerate(whole):
        for index, (gate, trigger) in enumerate(FILES):
            fields = {"firstSample": starts[index], **(dict(last) if index == 3 else {})}
            place, name = folder / f"m_g{gate}" / f"m_g{gate}_imec{probe}", f"m_g{gate}_t{trigger}.imec{probe}.ap"
            spikeglx(place, data[100 * index : 100 * index + 100], name, **fields)
    return whole


def test_files_that_follow_on_are_joined_in_natural_order(tmp_path):
    for probe, whole in enumerate(run(tmp_path / "raw")):
        joined = hr.recording(tmp_path / "raw", stream=f"imec{probe}.ap")
        np.testing.assert_array_equal(np.hstack([joined.read(), joined.sync.read()]), whole)
    joined.write(tmp_path / "out.bin")
    sidecar = json.loads((tmp_path / "out.bin.json").read_text())
    assert sidecar["inputs"] == [f"m_g{gate}_t{trigger}.imec1.ap.bin" for gate, trigger in FILES]
    assert (sidecar["input_samples"], sidecar["written_by"]) == ([100] * 4, f"headrace {hr.__version__}")


@pytest.mark.parametrize(
    ("start", "problem"),
    [
        (801, r"a gap of 1 sample .* between m_g2_t0.* and m_g10_t0"),
        (770, "overlap of 30 samples"),
        (None, "do not say"),
    ],
)
def test_gaps_and_overlaps_are_never_joined_silently(tmp_path, start, problem):
    whole = run(tmp_path / "raw", (500, 600, 700, start))[0]
    with pytest.raises(hr.InputError, match=f'{problem}.*segment="all"'):
        hr.recording(tmp_path / "raw", stream="imec0")
    with pytest.warns(hr.HeadraceWarning, match=problem):
        joined = hr.recording(tmp_path / "raw", stream="imec0", segment="all")
    np.testing.assert_array_equal(joined.read(), whole[:, :-1])
    assert "Joined although" in str(joined.write(tmp_path / "out.bin"))
    with pytest.warns(hr.HeadraceWarning, match=problem):
        hr.recording([*(tmp_path / "raw").glob("m_g2/*0/*.bin"), *(tmp_path / "raw").glob("m_g10/*0/*.bin")])


@pytest.mark.parametrize(
    ("last", "problem"),
    [({"imSampRate": 30000.5}, "rate"), ({"gains": [50] * 384}, "gains"), ({"saved": range(8, 16)}, "positions")],
)
def test_files_that_differ_are_never_joined(tmp_path, last, problem):
    run(tmp_path, last=last)
    for segment in (None, "all"):
        with pytest.raises(hr.InputError, match=f"m_g10_t0.* differ in {problem}"):
            hr.recording(tmp_path, stream="imec0", segment=segment)


@pytest.mark.parametrize("step", [lambda r: r, lambda r: r.highpass(300), lambda r: r.decimate(3)])
def test_a_gap_between_listed_gates_is_seen_through_their_joins_and_steps(tmp_path, step):
    run(tmp_path, starts=(500, 600, 707, 807))
    gates = [step(hr.recording(tmp_path / f"m_g{gate}", stream="imec0.ap")) for gate in (0, 2, 10)]
    with pytest.warns(hr.HeadraceWarning, match=r"gap of 7 samples .* between m_g0_t10.* and m_g2_t0") as warned:
        hr.recording(gates)
    assert len(warned) == 1


def test_a_file_that_has_lost_its_metadata_is_not_left_out_silently(tmp_path):
    run(tmp_path)
    next(tmp_path.rglob("m_g10_t0.imec1.ap.meta")).unlink()
    assert hr.recording(tmp_path, stream="imec0.ap").samples == 400
    with pytest.warns(hr.HeadraceWarning, match=r"m_g10_t0\.imec1\.ap\.bin is left out"):
        assert hr.recording(tmp_path, stream="imec1.ap").samples == 300


def test_an_archive_that_takes_the_raw_files_place_is_read_from_the_folder(tmp_path):
    data = noise(200, 9)
    for start in (0, 100):
        path = spikeglx(tmp_path, data[start : start + 100], f"m_g0_t{start}.imec0.ap", firstSample=start)
        hr.recording(path).write(path.with_suffix(".cbin"), durable=False)
        path.unlink()
    archive = hr.recording(tmp_path, stream="imec0.ap")
    np.testing.assert_array_equal(np.hstack([archive.read(), archive.sync.read()]), data)


def test_other_runs_do_not_follow_on_by_chance(tmp_path):
    paths = [
        spikeglx(tmp_path, noise(100, 9), f"{name}_g0_t0.imec0.ap", firstSample=at)
        for name, at in (("a", 0), ("b", 100))
    ]
    with pytest.raises(hr.InputError, match="from different runs"):
        hr.recording(tmp_path)
    assert "from different runs" in str(hr.recording(paths).write(tmp_path / "out" / "x.bin"))


@pytest.fixture
def shanks(samples, tmp_path):
    return spikeglx_from(samples / "spikeglx" / "NP2_4_shanks.imec0.ap.meta", tmp_path / "raw", 30_000)[0]


@pytest.fixture
def raw(tmp_path):
    return spikeglx(tmp_path / "raw", np.tile(noise(10_000, 131), (12, 1)))


@pytest.fixture
def bytes_read(monkeypatch):
    """Exact for one CPU. Among several, a thread that is kept waiting may find its chunk gone, and read it again."""
    monkeypatch.setattr(SampleTable, "may_wait", lambda _: False)
    sizes, read = [], SampleTable.read
    monkeypatch.setattr(
        SampleTable, "read", lambda table, start, rows: sizes.append(rows.nbytes) or read(table, start, rows)
    )
    return sizes


def test_shanks_are_split_in_one_pass_each_with_its_probe_for_kilosort(shanks, tmp_path, bytes_read):
    whole = hr.recording(shanks)
    hr.write_all({tmp_path / f"{shank}.bin": part for shank, part in whole.split_by_shank().items()}, cpus=1)
    assert sum(bytes_read) == shanks.stat().st_size
    for shank in range(4):
        columns = np.flatnonzero(whole.shanks == shank)
        expected = np.fromfile(shanks, np.int16).reshape(-1, 385)[:, columns]
        assert (tmp_path / f"{shank}.bin").read_bytes() == expected.tobytes()
        probe = json.loads((tmp_path / f"{shank}.bin.probe.json").read_text())
        used = np.flatnonzero(columns != 127)  # The .meta marks the reference site unused.
        assert (probe["chanMap"], probe["n_chan"]) == (used.tolist(), columns.size)
        np.testing.assert_array_equal(np.column_stack([probe["xc"], probe["yc"]]), whole.positions[columns[used]])
    whole.slice(0, 9).write(tmp_path / "folder")
    probe = json.loads((tmp_path / "folder" / "kilosort_probe.json").read_text())
    assert probe["kcoords"] == np.delete(whole.shanks, 127).tolist()


def test_ap_and_lfp_come_from_one_pass_with_the_bytes_of_separate_writes(raw, tmp_path, bytes_read):
    jobs = {
        "ap.bin": hr.recording(raw).bandpass(300, 6000).reference(),
        "lfp.zarr": hr.recording(raw).decimate(12),
        "part": hr.recording(raw).slice(5000, 50_000),
    }
    report = hr.write_all({tmp_path / "all" / name: job for name, job in jobs.items()}, durable=False, cpus=1)
    assert sum(bytes_read) == raw.stat().st_size
    assert str(report).count("Wrote ") == 3
    small = hr.write_all({tmp_path / "small" / name: job for name, job in jobs.items()}, memory="40MB", durable=False)
    assert "read more than once" in str(small)
    for name, job in jobs.items():
        job.write(tmp_path / name, durable=False)
        assert (
            tree_bytes(tmp_path / "all" / name) == tree_bytes(tmp_path / "small" / name) == tree_bytes(tmp_path / name)
        )


def test_the_budget_that_a_refusal_names_serves_for_fitting_and_sharing(raw, tmp_path):
    def write(memory):
        short = hr.recording(raw).slice(0, 9000)
        return hr.write_all({tmp_path / "a.bin": short.whiten(), tmp_path / "b.bin": short}, memory=memory)

    with pytest.raises(hr.BudgetError) as refused:
        write("1MB")
    assert write(str(refused.value).partition('memory="')[2].partition('"')[0]).done == 4


def test_write_and_write_all_resume_each_other(tmp_path):
    armed, x = [True], noise(20_000, 130)

    def fragile(block):
        if armed and len(block) < 8192:
            raise ValueError("armed")
        return block

    whole = hr.recording(x, rate=RATE)
    jobs = {tmp_path / "a.bin": whole.map(fragile, version=1), tmp_path / "b c.bin": whole, tmp_path / "d.cbin": whole}
    with pytest.warns(hr.HeadraceWarning, match="not finished"):
        report = hr.write_all(jobs, on_error="skip")
    assert [failure.item for failure in report.failures] == [f"{tmp_path / 'a.bin'} 16384-20000"]
    armed.clear()
    assert jobs[tmp_path / "a.bin"].write(tmp_path / "a.bin").done == 1
    report = hr.write_all(jobs)
    assert (report.done, report.reused) == (0, 9)
    for path in jobs:
        np.testing.assert_array_equal(hr.recording(path).read(), x)


def test_outputs_that_would_harm_each_other_or_an_input_are_refused_before_any_is_begun(raw, tmp_path):
    job, other = hr.recording(raw), hr.recording(noise(9, 2), rate=RATE)
    for jobs, message in (
        ({tmp_path / "a.bin": job, str(tmp_path / "a.bin"): other}, "would both write"),
        ({tmp_path / "a": job, tmp_path / "a" / "b.bin": other}, "lies inside the output"),
        ({tmp_path / "a.bin": job, raw: other}, "would replace the input"),
        ({tmp_path / "a.bin": raw}, "write_all writes recordings"),
        ({}, "needs paths and their recordings"),
    ):
        with pytest.raises(hr.HeadraceError, match=message):
            hr.write_all(jobs, overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["raw"]
