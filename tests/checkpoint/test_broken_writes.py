"""What a write says and leaves when it breaks at an awkward moment."""

import sys

import numpy as np
import pytest

import headrace as hr
from headrace.filesets import fingerprint
from tests.support import python


def constant(value):
    return hr.recording(np.full((100, 2), value, np.int16), rate=1000)


def test_an_overwrite_that_fails_before_any_work_resumes_without_overwrite(tmp_path):
    def unless_told_to_fail(block):
        assert not (tmp_path / "fail").exists()
        return block

    paths = [tmp_path / "a.bin", tmp_path / "b.bin"]
    hr.write_all(dict.fromkeys(paths, constant(1)))
    jobs = dict(zip(paths, [constant(2), constant(2).map(unless_told_to_fail)], strict=True))
    (tmp_path / "fail").touch()
    with pytest.raises(hr.StageError):
        hr.write_all(jobs, overwrite=True)
    assert set(np.fromfile(paths[1], np.int16)) == {1}
    (tmp_path / "fail").unlink()
    hr.write_all(jobs)
    assert [set(np.fromfile(path, np.int16)) for path in paths] == [{2}, {2}]


@pytest.mark.skipif(sys.platform == "win32", reason="it limits the size of files")
def test_an_overwrite_that_could_not_begin_is_not_told_to_go_on_without_overwrite(tmp_path):
    code = """
import resource, sys, headrace as hr
hr.items([1]).write(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
try:
    hr.items([2]).write(sys.argv[1], overwrite=True)
except hr.OutputError as error:
    print(error)
"""
    assert "Free some space, then run the same job again:" in python(code, tmp_path / "x.arrow")


def test_an_empty_staging_folder_beside_a_finished_output_is_removed(tmp_path):
    constant(1).write(tmp_path / "a.bin")
    (tmp_path / "a.bin.partial").mkdir()
    assert constant(1).write(tmp_path / "a.bin").done == 0
    assert not (tmp_path / "a.bin.partial").exists()


def test_write_each_removes_the_documents_that_a_kill_left_half_made(tmp_path):
    numbers = hr.items(range(2)).map(str, executor="inline")
    numbers.write_each(tmp_path / "{index}", lambda text, path: path.write_text(text), part=(0, 2))
    (journal,) = tmp_path.glob(".headrace/*")
    for name in (".owner-0123456789abcdef.json.0123456789ab", ".job.json.0123456789ab"):
        (journal / name).write_text("{")
    numbers.write_each(tmp_path / "{index}", lambda text, path: path.write_text(text), part=(1, 2))
    assert not list(journal.glob(".*"))


@pytest.mark.skipif(sys.platform == "win32", reason="it limits the number of open files")
def test_a_file_that_cannot_be_sampled_is_still_known_by_its_size_and_time(tmp_path):
    import resource

    def stamp_with_no_descriptor_free():
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            return fingerprint.stamp_of(path, None)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    (path := tmp_path / "tile").write_bytes(b"old")
    stamp = stamp_with_no_descriptor_free()
    assert fingerprint.is_same(fingerprint.stamp_of(path, None, stamp), stamp)
    path.write_bytes(b"newer")
    assert not fingerprint.is_same(stamp_with_no_descriptor_free(), stamp)
