"""What a loader's state recognises, and what a used loader does in a forked child."""

import json
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import headrace as hr
from tests.support import python

SHARDS = 40  # So that a sample of 16 rows misses most of them.
WRITERS = {
    "parquet": lambda rows, path: pq.write_table(pa.table({"x": rows}), path),
    "arrow": lambda rows, path: pyarrow.feather.write_feather(pa.table({"x": rows}), path, "uncompressed"),
    "jsonl": lambda rows, path: path.write_text("".join(f'{{"x": {x}}}\n' for x in rows)),
    "npy": lambda rows, path: np.save(path, np.array(rows)),
}


def state_of(pipeline):
    with pipeline.loader() as loader:
        next(iter(loader))
        return json.loads(json.dumps(loader.state_dict()))


def assert_refused(pipeline, state):
    with pytest.raises(hr.UsageError, match="other data"):
        pipeline.loader().load_state_dict(state)


def assert_resumes(pipeline, state, left):
    with pipeline.loader() as loader:
        loader.load_state_dict(state)
        assert len(list(loader)) == left


class Shards:
    def __init__(self, paths):
        self.paths = [str(path) for path in paths]

    def __len__(self):
        return 10 * len(self.paths)

    def __getitem__(self, index):
        return index


NAMING = {
    "paths": hr.items,
    "text": lambda paths: hr.items([str(path) for path in paths]),
    "array": lambda paths: hr.items(np.array([str(path) for path in paths])),
    "pairs": lambda paths: hr.items([(str(path), 1) for path in paths]),
    "dicts": lambda paths: hr.items([{"label": 1, "audio": {"path": path}} for path in paths]),
    "data set": lambda paths: hr.items(Shards(paths)),
}


@pytest.mark.parametrize(
    ("suffix", "source"),
    [*((suffix, hr.records) for suffix in WRITERS), *(("jsonl", source) for source in NAMING.values())],
    ids=[*WRITERS, *NAMING],
)
def test_a_state_outlasts_a_move_and_is_refused_when_a_shard_changed_or_changed_places(tmp_path, suffix, source):
    def shards(folder):
        return [tmp_path / folder / f"{shard:02}.{suffix}" for shard in range(SHARDS)]

    (tmp_path / "old").mkdir()
    for shard, path in enumerate(shards("old"), 100):
        WRITERS[suffix](list(range(10 * shard, 10 * shard + 10)), path)
    state = state_of(source(shards("old")))
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "old")
    paths = shards("new")
    assert_resumes(source(paths), state, len(source(paths).loader()) - 1)
    assert_refused(source([*paths[:3], paths[4], paths[3], *paths[5:]]), state)
    WRITERS[suffix]([*range(1030, 1035), 9999, *range(1036, 1040)], paths[3])
    assert_refused(source(paths), state)


def test_a_state_of_listed_files_is_refused_when_one_value_in_a_large_one_changed(tmp_path):
    (tmp_path / "old").mkdir()
    for name in "ab":
        np.save(tmp_path / "old" / name, np.zeros(500_000))
    states = [state_of(source(tmp_path / "old")) for source in (hr.files, hr.records)]
    folder = (tmp_path / "old").rename(tmp_path / "new")
    assert_resumes(hr.files(folder), states[0], 1)
    np.load(folder / "b.npy", mmap_mode="r+")[123_456] = 1
    for source, state in zip((hr.files, hr.records), states, strict=True):
        assert_refused(source(folder), state)


def test_files_that_the_job_makes_meanwhile_do_not_make_it_other_data(tmp_path):
    pairs = [(str(tmp_path / f"{n}.in"), str(tmp_path / f"{n}.out")) for n in range(4)]
    for n in range(4):
        (tmp_path / f"{n}.in").write_text(str(n))
    state = state_of(hr.items(pairs))
    (tmp_path / "0.out").write_text("made")
    assert_resumes(hr.items(pairs), state, 3)


def test_a_state_is_refused_when_parts_of_a_table_or_a_list_changed_places():
    rows = [{"x": x} for x in range(400)]
    swapped = [*rows[:30], *rows[40:50], *rows[30:40], *rows[50:]]
    for source in (hr.items, lambda each: hr.records(pa.Table.from_pylist(each))):
        assert_refused(source(swapped), state_of(source(rows)))


class Images:
    def __init__(self, root, labels):
        self.root, self.samples = root, [(f"{root}/{n}.png", label) for n, label in enumerate(labels)]
        self.cache, self.reads = [None] * len(labels), 0

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        self.cache[index], self.reads = self.samples[index][1], self.reads + 1
        return self.cache[index]


def test_a_data_set_is_recognised_by_its_list_of_samples_and_not_by_its_folder_or_its_cache():
    state = state_of(hr.items(dataset := Images("/old", [0, 1, 2])))
    assert_resumes(hr.items(Images("/new", [0, 1, 2])), state, 2)
    assert_resumes(hr.items(dataset), state, 2)
    assert_refused(hr.items(Images("/old", [0, 2, 1])), state)


def test_torchs_data_sets_are_recognised_by_their_tensors_and_indices():
    torch = pytest.importorskip("torch")
    data = torch.utils.data

    def source(values, indices):
        parts = [data.TensorDataset(torch.tensor(part)) for part in values]
        return hr.items(data.Subset(data.ConcatDataset(parts), indices))

    state = state_of(source([[1, 2], [3, 4]], [0, 1, 3]))
    assert_resumes(source([[1, 2], [3, 4]], [0, 1, 3]), state, 2)
    assert_refused(source([[3, 4], [1, 2]], [0, 1, 3]), state)
    assert_refused(source([[1, 2], [3, 4]], [0, 2, 3]), state)


def test_draws_from_a_global_generator_are_the_same_after_a_resume_under_another_seed():
    pipeline = hr.items(range(30)).shuffle(1).map(lambda _: np.random.rand()).batch(4, collate=list)
    np.random.seed(1)
    with pipeline.loader() as loader, pipeline.loader() as resumed:
        next(batches := iter(loader))
        state, rest = json.loads(json.dumps(loader.state_dict())), [list(batches), list(loader)]
        np.random.seed(2)
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        assert [list(resumed), list(resumed)] == rest


def test_damage_to_a_states_details_is_noticed():
    state = state_of(hr.items(range(9)))
    with pytest.raises(hr.UsageError, match="changed or damaged"):
        hr.items(range(9)).loader().load_state_dict(state | {"details": state["details"] | {"skip": 3}})


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_used_loader_works_in_a_forked_child_and_in_its_parent():
    code = """
import itertools, os, signal, sys, headrace as hr
for executor in ("thread", "process"):
    loader = hr.items(range(40)).map(abs, executor=executor).filter(bool).batch(3, collate=list).loader(cpus=1)
    whole = list(loader)
    for under_way in (False, True):
        batches = iter(loader) if under_way else iter(())
        first = list(itertools.islice(batches, 1))
        if not (child := os.fork()):
            signal.alarm(100)
            assert list(loader) == whole
            try:
                list(batches)
            except hr.UsageError as error:
                sys.exit(not under_way or "before a fork" not in str(error))
            sys.exit(under_way)
        assert os.waitpid(child, 0)[1] == 0
        assert first + list(batches if under_way else loader) == whole
print("done")"""
    assert python(code) == "done\n"
