"""A `.cbin` of SpikeGLX's own rows, as IBL's reader and SpikeInterface open it."""

import shutil

import numpy as np
import pytest
import spikeglx as ibl
from spikeinterface.extractors import read_cbin_ibl, read_spikeglx

import headrace as hr
from tests.recordings.made import noise, spikeglx, spikeglx_from

QUIET = {"progress": False, "durable": False}
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture
def raw(samples, tmp_path):
    return spikeglx_from(samples / "spikeglx" / "sample3B_g0_t0.imec1.ap.meta", tmp_path / "raw", 9000)


def ibl_rows(path):
    with ibl.Reader(path, sort=False, ignore_warnings=True) as reader:
        return np.rint(reader[:, :] / reader.sample2volts)


@pytest.mark.parametrize(
    "meta", ["sample3B_g0_t0.imec1.ap", "sample3B_g0_t0.imec1.lf", "sample3B_g0_t0.nidq", "NP2_4_shanks.imec0.ap"]
)
def test_an_archive_gives_back_every_column_and_the_same_meta(samples, tmp_path, meta):
    path, rows = spikeglx_from(samples / "spikeglx" / f"{meta}.meta", tmp_path / "raw")
    hr.recording(path).write(archive := tmp_path / "archive" / f"{path.stem}.cbin", **QUIET)
    assert archive.with_suffix(".meta").read_bytes() == path.with_suffix(".meta").read_bytes()
    np.testing.assert_array_equal(ibl_rows(archive), rows)
    if "imec" in meta:
        np.testing.assert_array_equal(read_cbin_ibl(cbin_file_path=archive, load_sync_channel=True).get_traces(), rows)
    for extra in ([], archive.parent.glob("*.cbin.*")):  # The three files that IBL keeps are enough.
        for file in list(extra):
            file.unlink()
        assert hr.recording(archive.parent)._metadata.to_json() == hr.recording(path)._metadata.to_json()
        np.testing.assert_array_equal(hr.recording(archive).read(), hr.recording(path).read())


def test_a_slice_of_an_archive_is_an_archive_with_its_own_length_and_first_sample(raw, tmp_path):
    (path, rows), part = raw, tmp_path / "part" / "part.imec1.ap.cbin"
    hr.recording(path).write(whole := tmp_path / "whole.imec1.ap.cbin", **QUIET)
    hr.recording(whole).slice(500, 8900).write(part, **QUIET)
    np.testing.assert_array_equal(ibl_rows(part), rows[500:8900])
    before, after = (ibl.read_meta_data(each.with_suffix(".meta")) for each in (path, part))
    assert (after["firstSample"], after["fileSizeBytes"]) == (before["firstSample"] + 500, 8400 * 385 * 2)
    assert round(after["fileTimeSecs"] * after["imSampRate"]) == 8400


def test_a_join_with_its_gap_filled_and_a_file_from_spikeinterface_are_archives(tmp_path):
    rows = noise(300, 5)
    for trigger in range(2):
        spikeglx(tmp_path / "raw", rows, f"run_g0_t{trigger}.imec0.ap", firstSample=1000 + 400 * trigger)
    bridged = hr.recording(read_spikeglx(tmp_path / "raw", stream_id="imec0.ap"), segment=1)
    filled = hr.recording(tmp_path / "raw", gaps="zero")
    for name, job, expected in (("a", bridged, rows), ("b", filled, np.concatenate([rows, 0 * rows[:100], rows]))):
        job.write(path := tmp_path / f"{name}.imec0.ap.cbin", **QUIET)
        np.testing.assert_array_equal(read_cbin_ibl(cbin_file_path=path, load_sync_channel=True).get_traces(), expected)


def test_an_archive_beside_its_raw_file_shares_its_meta_and_never_replaces_another(raw, tmp_path):
    (path, rows), meta = raw, raw[0].with_suffix(".meta")
    written = meta.stat().st_mtime_ns
    for overwrite in (False, True):
        hr.recording(path).write(path.with_suffix(".cbin"), overwrite=overwrite, **QUIET)
    assert meta.stat().st_mtime_ns == written
    copy = shutil.copytree(path.parent, tmp_path / "copy") / path.name
    with pytest.raises(hr.UsageError, match="describes another recording"):
        hr.recording(path).slice(5).write(copy.with_suffix(".cbin"), overwrite=True)
    path.unlink()
    np.testing.assert_array_equal(ibl_rows(path.with_suffix(".cbin")), rows)
    np.testing.assert_array_equal(hr.recording(path.parent).sync.read(), rows[:, -1:])


def test_changed_samples_get_no_meta_and_an_archive_that_lost_its_own_is_not_finished(raw, tmp_path):
    hr.recording(raw[0]).reference().write(tmp_path / "clean.cbin", **QUIET)
    hr.recording(raw[0]).write(tmp_path / "raw.cbin", **QUIET)
    assert [path.name for path in tmp_path.glob("*.meta")] == ["raw.meta"]
    assert hr.recording(raw[0]).write(tmp_path / "raw.cbin").done == 0
    (tmp_path / "raw.meta").unlink()
    with pytest.raises(hr.OutputError, match=r"raw\.meta is missing"):
        hr.recording(raw[0]).write(tmp_path / "raw.cbin")


def test_an_archive_inside_its_runs_folder_counts_only_once_the_raw_file_has_gone(raw):
    path, rows = raw
    for done in (2, 0):
        assert hr.recording(path.parent).write(path.parent / "kept" / f"{path.stem}.cbin", **QUIET).done == done
    for file in (path, path.with_suffix(".meta")):
        file.unlink()
    np.testing.assert_array_equal(hr.recording(path.parent).read(), rows[:, :-1])
