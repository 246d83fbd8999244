"""Which records come, and in what order."""

import collections
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace.datasets.permutation import Permutation

pytestmark = pytest.mark.filterwarnings("ignore:cpus=")


def epoch(pipeline, number=0, **options):
    with pipeline.loader(**options) as loader:
        loader.set_epoch(number)
        return list(loader)


@settings(max_examples=25)
@given(st.integers(0, 70_000), st.integers(0, 2**64 - 1), st.integers(1, 12))
def test_a_permutation_gives_each_position_once_however_it_is_asked(length, key, step):
    whole = Permutation(length, key).at(range(length))
    assert np.array_equal(np.sort(whole), np.arange(length))
    assert np.array_equal(Permutation(length, key).at(range(length // 3, length, step)), whole[length // 3 :: step])


@pytest.mark.parametrize("length", [1000, 50_000])
def test_neighbouring_seeds_and_epochs_share_no_order(length):
    orders = [np.array(epoch(hr.items(range(length)).shuffle(seed), number)) for seed in (0, 1) for number in (0, 1)]
    for index, order in enumerate(orders):
        for other in [np.arange(length), np.roll(order, 1), *orders[:index]]:
            assert abs(np.corrcoef(order, other)[0, 1]) < 5 / length**0.5
            assert (order == other).sum() < 10


def test_every_order_of_a_few_items_is_as_likely():
    seen = collections.Counter(tuple(Permutation(4, key * 7919).at(range(4))) for key in range(4800))
    assert len(seen) == 24
    assert 140 < min(seen.values()) <= max(seen.values()) < 260


def test_a_billion_records_are_shuffled_in_constant_memory():
    next(iter(hr.items(range(10**5)).shuffle().batch(5000)))  # Whatever is imported on the way does not count.
    tracemalloc.start()
    first = next(iter(hr.items(range(10**9)).shuffle().batch(5000)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6
    assert np.histogram(first, 10, (0, 10**9))[0].min() > 400


@pytest.mark.parametrize("length", [0, 2, 103])
@pytest.mark.parametrize("shuffle", [lambda p: p, lambda p: p.shuffle(1)])
def test_training_ranks_take_equal_steps_and_evaluation_sees_every_record(length, shuffle):
    base = shuffle(hr.items(range(length)))
    train, evaluate = ([epoch(base.shard(rank, 4, mode=mode)) for rank in range(4)] for mode in ("train", "eval"))
    assert [len(share) for share in train] == [length // 4] * 4
    assert [x for turn in zip(*train, strict=True) for x in turn] == epoch(base)[: length // 4 * 4]
    assert sorted(x for share in evaluate for x in share) == list(range(length))
    assert [len(base.shard(rank, 4, mode="eval").loader()) for rank in range(4)] == list(map(len, evaluate))


def test_a_shard_that_comes_first_keeps_its_records_in_every_epoch():
    pipeline = hr.items(range(100)).shard(1, 3).shuffle()
    assert epoch(pipeline, 0) != epoch(pipeline, 1)
    assert sorted(epoch(pipeline, 0)) == sorted(epoch(pipeline, 1)) == list(range(1, 100, 3))


def test_the_rank_comes_from_the_launcher(monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("SLURM_NTASKS", "4")  # A batch script that has not called srun.
    assert list(hr.items(range(6)).shard()) == list(range(6))
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(hr.UsageError, match="RANK is 'unset'"):
        list(hr.items(range(6)).shard())
    monkeypatch.setenv("RANK", "2")
    assert list(hr.items(range(6)).shard()) == [2, 5]


def noisy(x, rng):
    return x + rng.random()


def test_order_and_random_numbers_do_not_depend_on_tuning():
    def run(executor, length=1500, **options):
        pipeline = hr.items(range(length)).shuffle(3).map(noisy, rng=True, executor=executor).batch(7)
        return np.concatenate(epoch(pipeline.map(noisy, rng=True, executor=executor), **options)).tolist()

    expected = run("inline")
    assert run("thread", cpus=5) == run("process") == run("auto", cpus=1, memory="30MB") == expected
    assert run("inline", on_error="skip") == expected  # Batches are then made after the map, not planned before it.


def test_a_generator_is_keyed_by_seed_epoch_record_and_stage():
    def draws(pipeline, number=0):
        pairs = pipeline.map(lambda x, rng: (x, rng.random()), rng=True).map(
            lambda x, rng: (*x, rng.random()), rng=True
        )
        return {x: rest for x, *rest in epoch(pairs, number)}

    base = hr.items(range(20))
    first = draws(base.shuffle(0))
    assert draws(base.shuffle(0).shard(1, 2)).items() <= first.items()
    every = [
        x for each in (first, draws(base.shuffle(0), 1), draws(base.shuffle(1))) for pair in each.values() for x in pair
    ]
    assert len(set(every)) == 120


def test_a_mix_follows_its_weights_and_keeps_each_order():
    parts = [hr.items(range(start, start + 5000)) for start in (0, 10_000, 20_000)]
    loader = hr.mix(parts, [3, 1, 0], seed=1).loader()
    values = np.array(list(loader))
    assert (len(loader), values[values < 10_000].tolist()) == (len(values), list(range(5000)))
    assert values[values >= 10_000].tolist() == list(range(10_000, 10_000 + len(values) - 5000))
    assert 0.72 < 5000 / len(values) < 0.78
    assert "ended when its pipeline 0 did" in loader.report().notes[0]
    whole = hr.mix(parts[:2], [3, 1], seed=1, until="all")
    assert sorted(whole) == [*range(5000), *range(10_000, 15_000)]
    assert sorted(x for rank in (0, 1) for x in whole.shuffle().shard(rank, 2)) == sorted(whole)


def test_a_second_loop_over_a_shuffled_pipeline_warns():
    pipeline = hr.items(range(9)).shuffle()
    first = list(pipeline)
    with pytest.warns(hr.HeadraceWarning, match="pipeline.loader"):
        assert list(pipeline) == first


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: p.batch(2).shuffle(), r"before batch\(2\)"),
        (lambda p: p.shuffle().shuffle(), "already"),
        (lambda p: p.shard().shard(), "already"),
        (lambda p: p.shard(2, 2), "0 to 1"),
        (lambda p: p.shard(1), "both"),
        (lambda p: p.batch(0), "1 or more"),
        (lambda p: p.batch(2, pad="x"), "a number"),
        (lambda p: p.batch(2).pack(4, column="x"), "unbatch"),
        (lambda p: hr.mix([p], [1, 2]), "one weight for each"),
        (lambda p: hr.mix([p, p], [1, -1]), "zero or more"),
        (lambda p: hr.mix([p, p.batch(2)], [1, 1]), "some give rows"),
        (lambda p: p.loader(device="cpu"), 'format="torch"'),
        (lambda p: p.batch(2).write_each("x{index}", print), "Use write"),
    ],
)
def test_a_wrong_step_is_named_with_its_fix(build, message):
    with pytest.raises(hr.UsageError, match=message):
        build(hr.items(range(9)))
