"""Large arrays that pass from worker to worker where they lie: nothing that a stage does can tell the difference."""

import os
import resource
import signal

import numpy as np
import pyarrow as pa
import pytest

import headrace as hr
from headrace.system import shared_memory
from tests.filesets.stages import first_time, wait_for

pytestmark = [
    pytest.mark.filterwarnings("ignore:cpus="),
    pytest.mark.skipif(bool(shared_memory.private_pages_obstacle()), reason="this system cannot forward arrays"),
]
LENGTH = 300_001


def make(number):
    return np.arange(LENGTH) + number


def through(count, *functions, cpus=1):
    """A timeout keeps each stage from fusing with its neighbours, so every value goes by way of the driver."""
    pipeline = hr.items(range(count))
    for number, function in enumerate(functions):
        pipeline = pipeline.map(function, executor="process", timeout=600, name=f"stage{number}")
    return pipeline.loader(cpus=cpus)


def lies_in(array):
    """Whether its mapping is private ("p") or shared ("s"), and its file and place in that."""
    address = array.__array_interface__["data"][0]
    with open("/proc/self/maps") as maps:
        for span, mode, offset, _, inode, *_ in map(str.split, maps):
            start, stop = (int(each, 16) for each in span.split("-"))
            if start <= address < stop:
                return mode[-1], int(inode), int(offset, 16) + address - start


def test_what_a_stage_leaves_alone_is_never_copied_and_the_caller_gets_its_own():
    def first(number):
        kinds = {"dates": make(number).astype("M8[s]"), "arrow": pa.array(make(number)), "small": make(number)[:9]}
        return {"array": make(number), "fortran": make(number)[1:].reshape(3, -1).T, **kinds}

    def second(item):
        return {**item, "was": lies_in(item["array"]), "twin": item["array"].view(), "part": item["array"][::2]}

    for number, item in enumerate(through(3, first, second, lambda item: {**item, "is": lies_in(item["array"])})):
        assert item["was"] == item["is"]
        assert item["is"][0] == "p"
        item["twin"][:] = 0
        for name in ("array", "arrow", "dates"):
            assert np.array_equal(np.asarray(item[name]).view("i8"), make(number))
        assert np.array_equal(item["fortran"], make(number)[1:].reshape(3, -1).T)
        assert np.array_equal(item["part"], make(number)[::2])


def test_one_written_value_travels_on_and_a_retry_starts_from_the_original(tmp_path):
    def bump(array):
        array[-1] += 1000
        if array[0] == 2 and first_time(tmp_path / "died"):
            os.kill(os.getpid(), signal.SIGKILL)
        return array

    with pytest.warns(hr.HeadraceWarning, match="SIGKILL"):
        ends = list(through(5, make, bump, lambda array: array[-2:].tolist(), cpus=2))
    assert ends == [[LENGTH - 2 + number, LENGTH + 999 + number] for number in range(5)]


def test_inputs_that_a_stage_keeps_never_change_and_it_is_then_sent_copies():
    kept = []

    def keep(array):
        kept.append((int(array[0]), array))
        return all(np.array_equal(each, make(number)) for number, each in kept), lies_in(array)[0]

    with pytest.warns(hr.HeadraceWarning, match="changes kept"):
        intact, modes = zip(*through(16, make, keep), strict=True)
    assert all(intact)
    assert (modes[0], modes[-1]) == ("p", "s")


def test_a_child_that_a_stage_forks_keeps_its_input_after_the_job(tmp_path):
    def fork(array):
        if array[0] == 0 and os.fork() == 0:
            try:
                wait_for((tmp_path / "look").exists)
                (tmp_path / ("intact" if np.array_equal(array, make(0)) else "changed")).touch()
            finally:
                os._exit(0)

    with through(12, make, fork) as loader:
        list(loader)
        (tmp_path / "look").touch()
        wait_for(lambda: len(list(tmp_path.iterdir())) == 2)
    assert (tmp_path / "intact").exists()


def test_a_worker_with_no_descriptors_to_spare_gets_copies_and_the_report_says_so():
    def exhaust(number):
        os.close(lowest := os.open(os.devnull, os.O_RDONLY))
        resource.setrlimit(resource.RLIMIT_NOFILE, (lowest + 3, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        return [make(number) for _ in range(8)]

    loader = through(2, exhaust, lambda arrays: [int(array[-1]) for array in arrays])
    assert list(loader) == [[LENGTH - 1] * 8, [LENGTH] * 8]
    assert "Arrays are copied" in str(loader.report())
