"""A `flat_map` takes its generator's pieces as they are needed, and they are the same however often it is paused."""

import itertools
import random
import time

import numpy as np
import pytest

import headrace as hr
from tests.support import python

MEGABYTE = 1_000_000


def blocks(count):
    return (np.full(MEGABYTE, number % 256, np.uint8) for number in range(count))


def test_an_endless_generator_gives_its_first_pieces_and_resumes():
    endless = hr.items([5]).flat_map(itertools.count).map(abs)
    with endless.loader() as loader:
        assert list(itertools.islice(loader, 200_000)) == list(range(5, 200_005))
        state = loader.state_dict()
    with endless.loader() as loader:
        loader.load_state_dict(state)
        assert next(iter(loader)) == 200_005


@pytest.mark.parametrize("executor", ["auto", "thread"])
def test_an_item_far_larger_than_the_budget_keeps_to_it_also_after_small_ones(executor):
    code = f"""
import resource, time, numpy as np, headrace as hr
def blocks(count):
    time.sleep(0.003)
    return (np.full(1_000_000, number % 256, np.uint8) for number in range(count))
counts = [1] * 60 + [400, 2, 100]
pipeline = hr.items(counts).flat_map(blocks, executor={executor!r}).map(lambda block: int(block[-1]))
loader = pipeline.loader(memory="150MB")
before = resource.getrusage(0).ru_maxrss
assert list(loader) == [number % 256 for count in counts for number in range(count)]
print((resource.getrusage(0).ru_maxrss - before) * 1024)
"""
    assert int(python(code)) < 150 * MEGABYTE


def test_a_worker_process_gives_up_an_item_that_is_too_large_and_no_piece_is_lost(tmp_path):
    report = (
        hr.items([2, 60])
        .flat_map(blocks)
        .write_each(tmp_path / "{index}-{piece}", lambda block, path: path.write_text(str(block[0])), memory="400MB")
    )
    written = {path.name: int(path.read_text()) for path in tmp_path.glob("[01]-*")}
    assert written == {f"{index}-{piece}": piece for index, count in enumerate([2, 60]) for piece in range(count)}
    assert "taken as they are needed" in " ".join(str(report).split())


def test_global_draws_do_not_depend_on_the_pauses():
    def drawn(seconds):
        random.seed(0)
        pipeline = hr.items([0, 1]).flat_map(lambda _: (time.sleep(seconds) or random.random() for _ in range(8)))
        return [(each, random.random()) for each in pipeline]

    assert drawn(0.04) == drawn(0)


def failing(count):
    yield from blocks(count)
    raise ValueError("The file ends early.")


def test_an_item_that_fails_is_skipped_whole_or_ends_the_run():
    options = {"memory": "100MB", "on_error": "skip"}
    with pytest.warns(hr.HeadraceWarning, match="Skipped 1 item"):
        assert list(hr.items([1]).flat_map(failing).loader(**options)) == []
    with pytest.raises(hr.StageError, match=r"item 0, which cannot be skipped, since its first \d+ pieces") as caught:
        sum(map(len, hr.items([40]).flat_map(failing).loader(**options)))
    assert str(caught.value.__cause__) == "The file ends early."
    with pytest.raises(hr.StageError, match="failed on item 0: ValueError: The file ends early"):
        sum(map(len, hr.items([40]).flat_map(failing).loader(memory="100MB")))
