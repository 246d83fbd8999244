"""One conformance suite for every output format."""

import contextlib
import json
import os
import shutil
import threading

import mtscomp
import numpy as np
import pytest
import spikeinterface
import zarr

import headrace as hr
from headrace.checkpoint import journal
from tests.recordings.made import RATE, noise, spikeglx, spikeglx_from
from tests.support import tree_bytes

SAMPLES, CHANNELS, TASKS = 45_000, 150, 6


@pytest.fixture(params=["out.bin", "out", "out.zarr", "out.cbin"])
def out(request, tmp_path):
    return tmp_path / "results" / request.param


@pytest.fixture(scope="module")
def signal():
    return noise(SAMPLES, CHANNELS + 1)


@pytest.fixture
def raw(tmp_path, signal):
    return spikeglx(tmp_path / "raw", signal)


@pytest.fixture
def job(raw):
    return hr.recording(raw).bandpass(300, 6000).phase_shift().reference("median")


def read_independently(path):
    """The samples and the sync channels."""
    if path.suffix == ".zarr":
        root = zarr.open_group(path, mode="r")
        return root["traces_seg0"][:], root["sync_seg0"][:]
    if path.suffix == ".cbin":
        with contextlib.closing(mtscomp.decompress(path)) as reader:
            return reader[:], np.load(f"{path}.sync.npy")
    if path.suffix:
        sidecar = json.loads(path.with_name(f"{path.name}.json").read_text())
        return np.fromfile(path, sidecar["dtype"]).reshape(-1, sidecar["channels"]), np.load(f"{path}.sync.npy")
    return spikeinterface.load(path).get_traces(), np.load(path / "sync.npy")


class Breaker:
    """Copies blocks, and fails on the last one while it is armed."""

    def __init__(self):
        self.armed, self.calls = True, 0

    def __call__(self, block):
        self.calls += 1
        if self.armed and len(block) == SAMPLES % 8192:
            raise ValueError("armed")
        return block


def test_what_is_written_is_what_read_gives_and_sync_is_untouched(job, raw, out):
    for chain, span in ((job, slice(None)), (job.astype("float32").slice(1000, 44_001), slice(1000, 44_001))):
        chain.write(out, overwrite=True)
        samples, sync = read_independently(out)
        np.testing.assert_array_equal(samples, chain.read())
        np.testing.assert_array_equal(samples[8100:16_500], chain.read(8100, 16_500))
        np.testing.assert_array_equal(sync, np.fromfile(raw, np.int16).reshape(SAMPLES, -1)[span, -1:])
        again = hr.recording(out)
        assert again._metadata.to_json() == chain._metadata.to_json()
        np.testing.assert_array_equal(again.read(5, 40_000), samples[5:40_000])
        np.testing.assert_array_equal(again.sync.read(), sync)
    assert not list(out.parent.glob("*.partial"))


@pytest.mark.parametrize("name", ["out", "out.zarr"])
def test_spikeinterface_loads_traces_gains_and_probe(samples, tmp_path, name):
    from spikeinterface.extractors import read_spikeglx

    path, _ = spikeglx_from(samples / "spikeglx" / "NP2_4_shanks.imec0.ap.meta", tmp_path / "raw")
    chosen = [300, 5, 100, 200, 50]
    job = hr.recording(path).highpass(300).reference(by="shank").select(chosen)
    job.write(tmp_path / name)
    loaded, original = (
        spikeinterface.load(shutil.move(tmp_path / name, tmp_path / f"moved_{name}")),
        read_spikeglx(path.parent, stream_id="imec0.ap"),
    )
    original = original.select_channels(original.channel_ids[chosen])
    np.testing.assert_array_equal(loaded.get_traces(), job.read())
    np.testing.assert_allclose(
        loaded.get_traces(return_in_uV=True), job.read() * original.get_channel_gains(), rtol=1e-6
    )
    np.testing.assert_array_equal(loaded.get_channel_locations(), original.get_channel_locations())
    for key in ("shank_ids", "contact_ids", "model_name"):
        np.testing.assert_array_equal(getattr(loaded.get_probe(), key), getattr(original.get_probe(), key))
    np.testing.assert_array_equal(
        loaded.get_property("inter_sample_shift"), original.get_property("inter_sample_shift")
    )
    assert (list(loaded.channel_ids), loaded.sampling_frequency) == (list(original.channel_ids), RATE)
    assert loaded.is_filtered()


@pytest.mark.parametrize("name", ["out", "out.zarr"])
def test_spikeinterface_loads_a_recording_with_no_probe(tmp_path, name):
    x = noise(100, 3, dtype="uint16")
    hr.recording(x, rate=1000.5).write(tmp_path / name)
    np.testing.assert_array_equal(spikeinterface.load(tmp_path / name).get_traces(), x)


@pytest.mark.filterwarnings("ignore:cpus=7")
def test_bytes_are_identical_for_any_cpus_memory_and_durability(job, out):
    job.write(out, cpus=1)
    expected = tree_bytes(out)
    for options in ({"cpus": 7}, {"cpus": 7, "memory": "30MB"}, {"durable": False}):
        job.write(out, overwrite=True, **options)
        assert tree_bytes(out) == expected


def test_a_budget_too_small_is_refused_with_one_that_does(job, out):
    with pytest.raises(hr.BudgetError) as caught:
        job.write(out, memory="1MB")
    assert not out.parent.exists()
    least = int(str(caught.value).partition('memory="')[2].partition("MB")[0])
    with pytest.raises(hr.BudgetError):
        job.write(out, memory=f"{least - 1}MB")
    assert job.write(out, memory=f"{least}MB").done == TASKS


def test_a_finished_job_does_nothing_also_after_its_input_is_moved(job, raw, out):
    job.write(out)
    before = out.stat().st_mtime_ns
    moved = hr.recording(shutil.move(raw.parent, raw.parent.with_name("moved")))
    report = moved.bandpass(300, 6000).phase_shift().reference("median").write(out)
    assert (report.done, report.reused, out.stat().st_mtime_ns) == (0, TASKS, before)


def test_a_failed_job_is_not_finished_and_resumes_with_only_the_rest(job, out, tmp_path):
    breaker = Breaker()
    job = job.map(breaker, version=1)
    with pytest.raises(hr.StageError):
        job.write(out, cpus=1)
    assert [path.name for path in out.parent.iterdir()] == [f"{out.name}.partial"]
    with pytest.raises(hr.InputError, match="not finished"):
        hr.recording(out)
    with pytest.warns(hr.HeadraceWarning, match="not finished"):
        skipped = job.write(out, on_error="skip")
    assert [(failure.item, str(failure.error)) for failure in skipped.failures] == [("40960-45000", "armed")]
    assert not out.exists()
    breaker.armed, breaker.calls = False, 0
    report = job.write(out)
    assert (report.done, report.reused, breaker.calls) == (1, TASKS - 1, 1)
    job.write(tmp_path / out.name)
    assert tree_bytes(out) == tree_bytes(tmp_path / out.name)


@pytest.mark.filterwarnings("ignore:Some tasks failed")
def test_unfinished_work_is_never_mixed_with_another_jobs_or_trusted_when_gone(job, out, monkeypatch):
    breaker = Breaker()
    job.map(breaker, version=1).write(out, on_error="skip", durable=False)
    breaker.armed = False
    with pytest.raises(hr.OutputError, match="unfinished work from another job: its steps changed"):
        job.map(breaker, version=2).write(out)
    with monkeypatch.context() as restarted:
        restarted.setattr(journal, "boot_id", lambda: "after a power cut")
        breaker.armed = True
        report = job.map(breaker, version=1).write(out, on_error="skip")
    assert (report.reused, "never synced" in report.notes[0]) == (0, True)
    breaker.armed = False
    max((path for path in out.parent.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size).unlink()
    with pytest.warns(hr.HeadraceWarning, match="starts again"):
        assert job.map(breaker, version=1).write(out).done == TASKS
    np.testing.assert_array_equal(read_independently(out)[0], job.read())


def test_changed_steps_code_metadata_or_samples_are_noticed(raw, out):
    def job(scale=2, cutoff=300):
        return hr.recording(raw).highpass(cutoff).map(lambda block: block * scale)

    job().write(out)
    written = tree_bytes(out)
    assert job().write(out).done == 0
    for other in (job(scale=3), job(cutoff=300.0000001), hr.recording(raw).highpass(300).map(lambda block: block + 2)):
        with pytest.raises(hr.OutputError, match=r"its steps changed.*--overwrite"):
            other.write(out)
    with raw.open("r+b") as file:
        file.seek(1_000_001)
        file.write(b"\x7f")
    with pytest.raises(hr.OutputError, match="its input changed"):
        job().write(out)
    assert tree_bytes(out) == written
    assert job().write(out, overwrite=True).done == TASKS


def test_one_changed_sample_in_an_array_is_noticed(out):
    x = noise(SAMPLES, 20)
    hr.recording(x, rate=RATE).write(out)
    x[31_234, 7] += 1
    with pytest.raises(hr.OutputError, match="its input changed"):
        hr.recording(x, rate=RATE).write(out)


def test_an_input_that_changes_during_the_run_leaves_no_finished_output(raw, out):
    def touch(block):
        os.utime(raw, (1, 1))
        return block

    with pytest.raises(hr.InputError, match="changed while it was being read"):
        hr.recording(raw).map(touch).write(out)
    assert not out.exists()


def test_a_strangers_files_are_never_replaced_unasked(job, out):
    out.parent.mkdir()
    out.write_text("precious")
    with pytest.raises(hr.OutputError, match="not an output that Headrace finished"):
        job.write(out)
    assert out.read_text() == "precious"
    job.write(out, overwrite=True)
    folder = out.with_stem("thesis")
    for inside in (folder, folder.with_name(f"{folder.name}.partial")):
        inside.mkdir()
        (inside / "chapter.txt").write_text("precious")
        with pytest.raises(hr.OutputError, match=r"never replaced|in the way"):
            job.write(folder, overwrite=True)
        assert (inside / "chapter.txt").read_text() == "precious"
        (inside / "chapter.txt").unlink()
    assert job.write(folder).done == TASKS  # Empty folders are nobody's.


@pytest.mark.parametrize("name", ["out", "out.zarr"])
def test_a_sorters_results_in_an_output_and_the_working_folder_are_never_replaced(job, tmp_path, monkeypatch, name):
    job.write(tmp_path / name)
    (tmp_path / name / "kilosort4").mkdir()
    assert job.write(tmp_path / name).done == 0
    with pytest.raises(hr.OutputError, match="other files, such as kilosort4"):
        job.write(tmp_path / name, overwrite=True)
    zarr.open_group(tmp_path / "mine")
    with pytest.raises(hr.OutputError, match="never replaced"):
        job.write(tmp_path / "mine", overwrite=True)
    monkeypatch.chdir(tmp_path / name / "kilosort4")
    for path in (".", "/"):
        with pytest.raises(hr.HeadraceError, match=r"Name (an output in it|a file)"):
            job.write(path)


@pytest.mark.parametrize(("name", "own"), [("out", "events.npy"), ("out.zarr", "events")])
def test_a_users_own_events_in_an_output_are_never_replaced(tmp_path, name, own):
    job = hr.recording(noise(10, 2), rate=RATE)
    job.write(tmp_path / name)
    (tmp_path / name / own).write_text("precious")
    with pytest.raises(hr.OutputError, match="other files, such as events"):
        job.write(tmp_path / name, overwrite=True)


def test_a_short_output_needs_no_room_for_long_margins(raw, out):
    assert hr.recording(raw).highpass(0.5).slice(100, 200).write(out, memory="60MB").done == 1


def test_the_input_is_never_the_output_by_any_name(job, raw, out):
    before = tree_bytes(raw.parent)
    os.link(raw, raw.parent.with_name("hard.bin"))
    raw.parent.with_name("soft.bin").symlink_to(raw)
    for path in (raw, raw.parent, raw.with_suffix(".meta"), *raw.parent.parent.glob("*.bin")):
        with pytest.raises(hr.OutputError, match="would replace the input"):
            job.write(path, format="binary", overwrite=True)
    assert tree_bytes(raw.parent) == before
    job.write(out)
    with pytest.raises(hr.OutputError, match="would replace the input"):
        hr.recording(out).highpass(1000).write(out, overwrite=True)


def test_an_old_output_survives_until_its_replacement_is_finished(job, out):
    job.write(out)
    breaker = Breaker()
    other = job.highpass(1000).map(breaker, version=1)
    with pytest.raises(hr.StageError):
        other.write(out, overwrite=True, cpus=1)
    np.testing.assert_array_equal(read_independently(out)[0], job.read())
    breaker.armed = False
    assert other.write(out).reused > 0  # It was begun to replace this very output.
    np.testing.assert_array_equal(read_independently(out)[0], other.read())
    hr.recording(noise(10, 2), rate=RATE).write(out, overwrite=True)
    assert not list(out.parent.rglob("*sync*"))


def test_a_damaged_output_is_neither_read_nor_called_finished(job, out):
    job.write(out)
    max((path for path in out.parent.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size).write_bytes(
        b"cut"
    )
    with pytest.raises(hr.InputError, match=r"not whole|cannot be read"):
        hr.recording(out).read()
    if out.suffix == ".zarr":
        (out / "traces_seg0" / "c.1.0").unlink()
    with pytest.raises(hr.OutputError, match="is this job's output, but"):
        job.write(out)


def test_a_second_run_is_refused_while_the_first_lives(job, out):
    inside, carry_on = threading.Event(), threading.Event()

    def pause(block):
        inside.set()
        carry_on.wait()
        return block

    job = job.map(pause, version=1)
    first = threading.Thread(target=job.write, args=(out,))
    first.start()
    inside.wait()
    try:
        for overwrite in (False, True):
            with pytest.raises(hr.OutputError, match=f"Another run is writing .* process {os.getpid()}"):
                job.write(out, overwrite=overwrite)
    finally:
        carry_on.set()
        first.join()
    np.testing.assert_array_equal(read_independently(out)[0], job.read())


def test_a_newer_format_and_an_unknown_suffix_are_refused(job, tmp_path):
    with pytest.raises(hr.UsageError, match="does not say a format"):
        job.write(tmp_path / "out.h5")
    job.write(tmp_path / "out.raw", format="binary")
    sidecar = tmp_path / "out.raw.json"
    assert hr.recording(sidecar).samples == SAMPLES
    sidecar.write_text(sidecar.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(hr.InputError, match=r"version 2.*Upgrade"):
        hr.recording(tmp_path / "out.raw")
    sidecar.write_text(sidecar.read_text()[:100])
    with pytest.raises(hr.InputError, match=r"out\.raw\.json is damaged"):
        hr.recording(tmp_path / "out.raw")


def test_writing_works_without_the_calls_that_only_linux_has(job, out, tmp_path, monkeypatch):
    job.write(tmp_path / out.name)
    for name in ("preadv", "pwrite", "fdatasync", "sched_getaffinity"):
        monkeypatch.delattr(os, name)
    monkeypatch.setattr("headrace.system.libc.LINUX", None)
    monkeypatch.setattr("headrace.system.procfs.ROOT", str(tmp_path / "no proc"))
    job.write(out)
    assert tree_bytes(out) == tree_bytes(tmp_path / out.name)


def test_the_timeline_follows_the_process_to_the_end_of_the_write(job, tmp_path):
    report = job.write(tmp_path / "out.bin")
    (lane,) = (lane for lane in report._page().lanes if lane.name == "this process")
    assert lane.spans[-1].stop == pytest.approx(report.seconds)
    assert sum(lane.spans[-1].mix.values()) == pytest.approx(1, abs=0.03)
