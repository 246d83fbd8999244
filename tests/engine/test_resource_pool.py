"""The runs of one pipeline keep to its CPUs and GPUs together."""

import itertools
import time

import pytest

import headrace as hr


def busy(spans):
    started = time.monotonic()
    time.sleep(0.01)
    return [*spans, (started, time.monotonic())]


def on_device(spans):
    with hr.gpu():
        return busy(spans)


def most_at_once(first, second, cpus):
    """Return how many calls overlapped, of two functions that a batch after a filter parts into two runs."""
    pipeline = hr.items([[]] * 40).map(first[0], **first[1]).filter(bool)
    pipeline = pipeline.batch(1, collate=lambda rows: rows[0]).map(second[0], **second[1])
    spans = list(itertools.chain.from_iterable(pipeline.loader(cpus=cpus, gpus=1)))
    assert len(spans) == 80
    changes = sorted(change for start, stop in spans for change in ((start, 1), (stop, -1)))
    return max(itertools.accumulate(step for _, step in changes))


@pytest.mark.filterwarnings("ignore:cpus=")
@pytest.mark.parametrize("cpus", [1, 2])
def test_no_more_jobs_run_than_the_pipeline_has_cpus(cpus):
    stage = busy, {"executor": "thread"}
    assert most_at_once(stage, stage, cpus) == cpus


@pytest.mark.parametrize("second", [(busy, {"gpus": 1}), (on_device, {"executor": "thread"})])
def test_the_runs_take_turns_with_a_device(second):
    assert most_at_once((busy, {"gpus": 1}), second, cpus=1) == 1
