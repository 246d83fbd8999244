"""Epochs, states, and what a loader leaves running."""

import itertools
import json
import os
import threading
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from tests.support import leaving_nothing

pytestmark = pytest.mark.filterwarnings("ignore:cpus=")
ROWS = [{"id": index, "x": list(range(index, index + index % 11))} for index in range(300)]


@pytest.fixture(scope="module", params=["items", "arrow", "parquet"])
def source(request, tmp_path_factory):
    """Makes the pipeline anew each time, as a restarted job would."""
    table, path = pa.Table.from_pylist(ROWS), tmp_path_factory.mktemp("rows") / "rows.parquet"
    pq.write_table(table, path, row_group_size=17)
    return lambda: (
        hr.items(ROWS) if request.param == "items" else hr.records(table if request.param == "arrow" else path)
    )


def plain(value):
    return {name: np.asarray(each).tolist() for name, each in value.items()}


def odd(row):
    return row["id"] % 2


def twice(row):
    return [row] * (row["id"] % 3)


def shuffled(source, seed=1):
    return source().shuffle(seed, window=64)


PIPELINES = {
    "batch": lambda s: shuffled(s).shard(1, 2).batch(16, pad=0),
    "rows": lambda s: s().shard(0, 20),
    "filter": lambda s: shuffled(s).filter(odd).batch(16, pad=0).map(dict, executor="thread"),
    "flat_map": lambda s: shuffled(s).shard(0, 2, mode="eval").flat_map(twice).flat_map(twice).batch(23, pad=0),
    "pack": lambda s: shuffled(s).pack(7, column="x").batch(20),
    "buckets": lambda s: shuffled(s).batch(20, pad=0, bucket_by="x"),
    "filtered buckets": lambda s: shuffled(s).filter(odd).shard(0, 9, mode="eval").batch(2, pad=0, bucket_by="x"),
    "mix": lambda s: (
        hr.mix([shuffled(s).pack(40, column="x"), s().filter(odd).pack(40, column="x")], [1, 2], until="all")
        .batch(5)
        .filter(lambda batch: batch["x"][0, 0] % 5)
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_state_saved_after_any_batch_resumes_with_exactly_the_rest(source, name):
    loader = PIPELINES[name](source).loader()
    loader.set_epoch(3)
    states, values = [loader.state_dict()], []
    for value in loader:
        values.append(plain(value))
        states.append(loader.state_dict())
    following = [plain(value) for value in loader]
    assert len(values) > 5
    for count, state in enumerate(states):
        resumed = PIPELINES[name](source).loader(cpus=1 + count % 3)
        resumed.load_state_dict(json.loads(json.dumps(state)))
        rest, later = [], []
        for value in resumed:
            rest.append(plain(value))
            later.append(resumed.state_dict())
        assert (rest, later) == (values[count:], states[count + 1 :])
    assert [plain(value) for value in resumed] == following


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("shard_first", [False, True])
def test_the_first_ranks_state_resumes_on_other_numbers_of_ranks(source, mode, shard_first):
    seen, state = [], None
    for world, size, steps in ((2, 8, 5), (5, 4, 3), (1, 6, 2), (3, 7, None)):
        shares = []
        for rank in reversed(range(world)):
            base = source().shard(rank, world, mode=mode).shuffle(1, window=64) if shard_first else None
            loader = (base or shuffled(source).shard(rank, world, mode=mode)).batch(size, pad=0).loader()
            if state:
                loader.load_state_dict(state)
            shares.append([x for batch in itertools.islice(loader, steps) for x in batch["id"].tolist()])
        state, seen = loader.state_dict(), seen + [x for share in shares for x in share]
        assert mode == "eval" or len(set(map(len, shares))) == 1
    assert len(seen) == len(set(seen)) == (300 if mode == "eval" else 300 - (300 - 80 - 60 - 12) % 3)


def test_resuming_reads_nothing_that_was_consumed():
    read = []
    pipeline = hr.items(range(1000)).shuffle().map(lambda x: read.append(x) or x, executor="inline").batch(10)
    loader, resumed = pipeline.loader(), pipeline.loader()
    consumed = np.concatenate(list(itertools.islice(loader, 60))).tolist()
    resumed.load_state_dict(loader.state_dict())
    read.clear()
    assert len(list(resumed)) == 40
    assert sorted(read + consumed) == list(range(1000))


def test_a_state_from_anything_else_is_refused(source):
    loader = shuffled(source).filter(odd).shard(0, 2, mode="eval").loader()
    next(iter(loader))
    state, changed = loader.state_dict(), [*ROWS[:-1], {"id": 299, "x": [0]}]
    for pipeline, given, message in [
        (hr.items(changed).shuffle(1).filter(odd), state, "other data"),
        (hr.records(pa.Table.from_pylist(changed)).shuffle(1).filter(odd), state, "other data"),
        (shuffled(source, seed=2).filter(odd), state, "another order"),
        (shuffled(source), state, "another order"),
        (shuffled(source).filter(odd).shard(1, 2, mode="eval"), state, "rank 0 of 2, and this is rank 1 of 2"),
        (source(), state | {"version": 2}, "Upgrade"),
        (source(), state | {"epoch": 5}, "changed or damaged"),
        (source(), [], "state_dict"),
    ]:
        with pytest.raises(hr.UsageError, match=message):
            pipeline.loader().load_state_dict(given)


def test_a_place_within_a_batch_needs_the_same_batch_size():
    state = hr.items(ROWS).batch(100, collate=list).unbatch().loader().state_dict()
    with pytest.raises(hr.UsageError, match="another order"):
        hr.items(ROWS).batch(10, collate=list).unbatch().loader().load_state_dict(state)


def test_a_function_that_changes_items_in_place_does_not_spoil_the_state():
    def make():
        return hr.items([{"n": n} for n in range(9)]).map(lambda row: row.update(m=1) or row["n"]).loader()

    loader, resumed = make(), make()
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == list(range(1, 9))


def test_a_state_survives_a_move_of_the_data(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    loader = hr.records(tmp_path / "a.parquet").shuffle().loader()
    values = iter(loader)
    next(values)
    state, rest = loader.state_dict(), list(values)
    (tmp_path / "b.parquet").write_bytes((tmp_path / "a.parquet").read_bytes())
    resumed = hr.records(tmp_path / "b.parquet").shuffle().map(dict).loader()
    resumed.load_state_dict(state)
    assert list(resumed) == rest


def test_a_stored_state_of_the_first_version_still_resumes():
    loader = hr.items(range(10)).shuffle(7).batch(2, collate=list).loader()
    loader.set_epoch(2)
    whole = list(loader)
    loader.load_state_dict(STORED)
    assert list(loader) == whole[2:]


STORED = {
    "format": "headrace-loader-state",
    "version": 1,
    "fingerprint": {"data": "89562157f2315cb064b4029a96eb4481", "order": "7ebe4b3d01a71ce129e6518b6e8f199b"},
    "ranks": [[0, 1]],
    "epoch": 2,
    "at": {"position": 4, "world": 1, "earlier": []},
    "steps": 2,
    "finished": False,
    "check": "32eb6e58c16600e50ff70317ba84ed04",
}


def test_each_loop_is_the_next_epoch_and_a_position_survives_a_break():
    pipeline = hr.items(range(50)).shuffle()
    with pipeline.loader() as loader:
        epochs = [list(loader) for _ in range(4)]
    assert len(set(map(tuple, epochs))) == 4
    loader = pipeline.loader()
    assert list(itertools.islice(loader, 7)) == epochs[0][:7]
    loader.set_epoch(0)
    assert list(loader) == epochs[0][7:]
    loader.set_epoch(0)
    assert (list(loader), loader.epoch) == (epochs[0], 1)
    next(iter(loader))
    assert list(loader) == epochs[2]

    resumed = pipeline.loader()
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == epochs[3]
    resumed.load_state_dict(loader.state_dict())
    resumed.set_epoch(2)
    assert (list(resumed), list(resumed)) == ([], epochs[3])


def test_a_loop_that_another_has_cut_short_does_not_look_complete():
    loader = hr.items(range(50)).loader()
    with pytest.raises(hr.UsageError, match="another loop"):
        list(zip(loader, loader, strict=False))


def test_uneven_ranks_are_announced_and_a_step_count_evens_them():
    pipeline = hr.items(range(100)).filter(lambda x: x % 2 == 0 or x > 80).shard(1, 2).batch(4, collate=list)
    with pytest.warns(hr.HeadraceWarning, match=r"loader\(steps=N\)"):
        pipeline.loader()
    with pytest.warns(hr.HeadraceWarning, match='on_error="skip"'):
        hr.items(range(9)).shard(0, 2).loader(on_error="skip")
    natural = [[81, 83, 85, 87], [89, 91, 93, 95], [97, 99]]
    loader, resumed = pipeline.loader(steps=5), pipeline.loader(steps=5)
    with pytest.warns(hr.HeadraceWarning, match="ran out"):
        assert list(itertools.islice(loader, 4)) == [*natural, natural[0]]
    resumed.load_state_dict(loader.state_dict())
    assert (len(resumed), list(resumed), list(pipeline.loader(steps=2))) == (5, [natural[1]], natural[:2])


def test_workers_last_from_epoch_to_epoch_and_end_with_the_loader():
    pipeline = hr.items(range(20)).filter(bool).batch(2).map(lambda _: os.getpid(), executor="process")
    with leaving_nothing():
        loader = pipeline.loader(cpus=1)
        assert len({*loader, *loader, *loader}) == 1
        assert [stage.items for stage in loader.report().stages if stage.name == "lambda"] == [10]
        del loader


def test_workers_outlast_an_epoch_that_a_step_count_or_a_mix_ends():
    endless = hr.items(range(10**6)).map(lambda _: os.getpid(), executor="process")
    with endless.batch(2).map(min).loader(steps=5, cpus=1) as loader:
        assert len({*loader, *loader, *loader}) == 1
    with hr.mix([endless, hr.items([0] * 9)], [1, 1]).loader(cpus=1) as loader:
        assert len({*loader, *loader, *loader}) == 2


def test_closing_from_another_thread_ends_the_loop_and_keeps_its_place():
    inside, closed = threading.Event(), threading.Event()
    wait = lambda x: x if x < 3 else inside.set() or closed.wait(30) and x  # noqa: E731, RUF021
    loader = hr.items(range(50)).map(wait, executor="inline").loader()
    closer = threading.Thread(target=lambda: (inside.wait(30), loader.close(), closed.set()))
    closer.start()
    seen = list(loader)
    closer.join()
    loader.set_epoch(0)
    assert (len(seen) <= 3, seen + list(loader)) == (True, list(range(50)))


@pytest.mark.parametrize("name", PIPELINES)
def test_breaking_out_leaves_no_threads(source, name):
    loader = PIPELINES[name](source).loader()
    with leaving_nothing():
        for _ in loader:
            break


def test_an_idle_consumer_stops_the_reading():
    made = []
    pipeline = hr.items(range(10**6)).map(lambda x: made.append(x) or np.ones(10**5), executor="thread").batch(4)
    with pipeline.loader(memory="100MB") as loader:
        batches = iter(loader)
        for _ in range(20):
            next(batches)
        while (before := len(made)) != (time.sleep(0.2) or len(made)):
            pass
        assert (before - 80) * 8e5 < 100e6


def test_batches_go_to_the_device():
    torch = pytest.importorskip("torch")
    pipeline = hr.items([{"x": [n], "text": "a"} for n in range(9)]).batch(4)
    assert {batch["x"].device.type for batch in pipeline.loader(format="torch", device="meta")} == {"meta"}
    with pytest.raises(hr.UsageError, match="CUDA"):
        pipeline.loader(format="torch", device=f"cuda:{torch.cuda.device_count()}")


def test_batches_reach_a_gpu_whole_while_it_is_busy():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    data, sums = np.random.default_rng(0).integers(0, 100, (4096, 4096)), []
    for batch in hr.items(data).batch(64).loader(format="torch", device="cuda"):
        torch.cuda._sleep(10**6)
        sums.append(batch.sum(1))
    assert torch.cat(sums).tolist() == data.sum(1).tolist()


def test_a_thread_that_loops_while_another_closes_the_loader_just_ends():
    began, errors = threading.Event(), []

    def slowly(value):
        began.set() if value == 50 else None
        time.sleep(0.3 * (value >= 50))  # Closing waits for this, and the loop meanwhile asks for more.
        return value

    def loop():
        try:
            for _ in loader:
                if began.is_set():
                    held.set()
                    time.sleep(0.1)
        except Exception as error:
            errors.append(error)

    held, loader = threading.Event(), hr.items(range(100)).map(slowly, executor="thread").loader()
    (thread := threading.Thread(target=loop)).start()
    assert held.wait(60)
    loader.close()
    thread.join()
    assert errors == []
