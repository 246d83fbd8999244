"""A format of recordings from another package gets the steps, the outputs, parts, the budget and the command line."""

import json
import subprocess
import sys

import numpy as np
import pytest
from headrace_example.mda import MdaFormat
from numpy.testing import assert_array_equal

import headrace as hr
from headrace.extend.testing import check_signal_format
from tests.recordings.made import RATE, noise

X = noise(150_000, 4)
POSITIONS = np.array([[0.0, 0], [0, 20], [16, 10], [16, 30]])


@pytest.fixture
def path(tmp_path):
    mdaio = pytest.importorskip("spikeinterface.extractors.mdaextractors")
    (folder := tmp_path / "rat").mkdir()
    mdaio.writemda16i(X.T, str(folder / "raw.mda"))
    mdaio.writemda64(np.ones((3, 5)), str(folder / "firings.mda"))
    (folder / "params.json").write_text(json.dumps({"samplerate": RATE}))
    np.savetxt(folder / "geom.csv", POSITIONS, delimiter=",")
    return folder / "raw.mda"


def test_it_conforms_and_opens_from_a_folder_above_it(path, tmp_path):
    check_signal_format(MdaFormat(), path, X)
    assert_array_equal(hr.recording(tmp_path).positions, POSITIONS)


def test_a_write_goes_in_parts_resumes_and_notices_a_changed_input(path, tmp_path):
    job, out = hr.recording(path).reference("mean").astype("float32"), tmp_path / "out.bin"
    first = job.write(out, part=(0, 2), durable=False)
    rest = job.write(out, durable=False)
    assert (first.finished, rest.finished, rest.reused) == (False, True, first.done)
    assert_array_equal(hr.recording(out).read(), X - X.mean(axis=1, keepdims=True))
    path.write_bytes(path.read_bytes()[:-2] + b"\1\1")
    with pytest.raises(hr.OutputError, match="input changed"):
        hr.recording(path).reference("mean").astype("float32").write(out)


def test_it_keeps_to_the_budget(path, tmp_path):
    with pytest.raises(hr.BudgetError):
        hr.recording(path).write(tmp_path / "out.bin", memory="100kB")


def test_the_command_line_finds_it_through_its_entry_point(path, tmp_path):
    subprocess.run([sys.executable, "-m", "headrace", "preprocess", path, tmp_path / "out.bin"], check=True)
    assert_array_equal(np.fromfile(tmp_path / "out.bin", np.int16).reshape(-1, 4), X)
