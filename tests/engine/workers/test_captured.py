"""What a function has captured means the same in a worker process as in this one."""

import os
import random

import numpy as np
import pytest

import headrace as hr
from tests.support import python


@pytest.mark.parametrize("kind", ["attribute", "large array"])
def test_a_change_between_epochs_reaches_the_workers_and_they_are_otherwise_kept(kind):
    class Settings:
        def __init__(self):
            self.scale, self.table = 0, np.zeros(100_000, int)

    settings, seen = Settings(), []
    pipeline = hr.items(range(20)).map(
        lambda _: (settings.scale + settings.table[777], os.getpid()), executor="process"
    )
    with pipeline.loader(cpus=1) as loader:
        for value in (1, 1, 2, 2):
            if kind == "attribute":
                settings.scale = value
            else:
                settings.table[777] = value
            [(got, pid)] = set(loader)
            assert got == value
            seen.append(pid)
        assert "gets new workers" in str(loader.report())
    assert seen[0] == seen[1] != seen[2] == seen[3]


GENERATORS = {
    "numpy": lambda: np.random.default_rng(0).random,
    "spawning": lambda: (lambda seeds: lambda: seeds.spawn(1))(np.random.SeedSequence(0)),
    "legacy": lambda: np.random.RandomState(0).rand,
    "python": lambda: (lambda generator: lambda: generator.random())(random.Random(0)),
}


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one CPU is never worth processes")
def test_a_stage_that_draws_from_a_captured_generator_repeats_no_number():
    generator = np.random.default_rng(0)
    with hr.items(range(500)).map(lambda _: sum(range(300_000)) and generator.random()).loader() as loader:
        assert sorted(loader) == sorted(np.random.default_rng(0).random(500))


@pytest.mark.parametrize("kind", GENERATORS)
def test_one_that_must_run_in_processes_gets_a_warning(kind):
    draw = GENERATORS[kind]()
    with pytest.warns(hr.HeadraceWarning, match=r"each worker process has a copy.*rng=True"):
        list(hr.items(range(4)).map(lambda _: draw(), executor="process"))


def test_a_generator_that_is_only_carried_along_is_no_objection():
    generator = np.random.default_rng(0)
    pids = set(hr.items(range(4)).map(lambda _: generator and os.getpid(), executor="process"))
    assert os.getpid() not in pids


VIEWS = {
    "whole": lambda array: array,
    "strided": lambda array: array[::-2, 1:],
    "plain": lambda array: np.asarray(array)[2:].T,
}


@pytest.mark.parametrize("order", "CF")
def test_writes_to_a_mapped_file_are_kept_through_any_view(tmp_path, order):
    expected = np.arange(40.0).reshape(8, 5)
    mapped = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", float, (8, 5), fortran_order=order == "F")
    mapped[:] = expected
    views = {name: view(mapped) for name, view in VIEWS.items()}

    def add(name):
        views[name][1, 2] += 100
        mapped.flush()
        return type(views[name])

    kinds = list(hr.items(list(VIEWS)).map(add, executor="process").loader(cpus=1))
    for view in VIEWS.values():
        view(expected)[1, 2] += 100
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), expected)
    assert kinds == [np.memmap, np.memmap, np.ndarray]


def test_a_mapped_file_far_larger_than_the_budget_is_not_copied(tmp_path):
    with (path := tmp_path / "tokens").open("wb") as file:
        file.seek(2_000_000_000)
        file.write(b"\7")
    tokens = np.memmap(path, np.uint8, "r")
    with hr.items([-1, 0]).map(lambda at: int(tokens[at]), executor="process").loader(memory="500MB") as loader:
        assert list(loader) == [7, 0]
        assert loader.report().peak_memory < 200_000_000


@pytest.mark.parametrize("how", ["private", "replaced"])
def test_a_mapping_that_its_file_no_longer_shows_travels_as_it_is(tmp_path, how):
    (path := tmp_path / "a").write_bytes(b"\1")
    mapped = np.memmap(path, np.uint8, "c" if how == "private" else "r+")
    mapped[0] = 5
    if how == "replaced":
        path.unlink()
        path.write_bytes(b"\2")
    assert list(hr.items([0]).map(lambda at: int(mapped[at]), executor="process")) == [5]


SETTINGS = """
import numpy as np
np.random.seed(0)

class Config:
    scale = 1

config, TABLE, KEPT, PLAIN = Config(), np.ones(3), {1}, 1
config.scale = 1

class Reader:
    @classmethod
    def by_class(cls, _): return Config.scale
def by_instance(_): return config.scale
def by_array(_): return int(TABLE[1])
def by_set(_): return max(KEPT)
def by_global(_): return PLAIN
def draw(_): return np.random.rand()
"""


def test_settings_that_a_script_has_changed_in_its_module_reach_the_workers_wherever_they_lie(tmp_path):
    (tmp_path / "mine.py").write_text(SETTINGS)
    code = """
import headrace as hr, mine, pathlib, types
held = types.SimpleNamespace(steps=[mine.by_global])
functions = mine.Reader.by_class, mine.by_instance, mine.by_array, mine.by_set, lambda x: held.steps[0](x)
for name in "before", "after":
    for number, function in enumerate(functions):
        pipeline = hr.items([0]).map(function)
        report = pipeline.write_each(f"{name}{number}/{{index}}", lambda x, path: path.write_text(str(x)))
        assert report.stages[1].executor == "process", report
        print(pathlib.Path(f"{name}{number}/0").read_text())
    mine.Config.scale = mine.config.scale = mine.TABLE[1] = mine.PLAIN = 7
    mine.KEPT.add(7)
"""
    assert python(code, cwd=tmp_path).split() == ["1"] * 5 + ["7"] * 5


def test_a_seed_at_import_does_not_make_workers_repeat_each_other(tmp_path):
    (tmp_path / "mine.py").write_text(SETTINGS)
    code = "import headrace as hr, mine\nfor _ in 1, 2: print(*hr.items(range(4)).map(mine.draw, executor='process'))"
    assert len(set(python(code, cwd=tmp_path).split())) == 8


def test_a_change_of_environment_or_folder_between_epochs_reaches_the_workers(tmp_path, monkeypatch):
    with hr.items([0]).map(lambda _: (os.environ.get("STEP"), os.getcwd()), executor="process").loader() as loader:
        assert list(loader) == [(None, os.getcwd())]
        monkeypatch.setenv("STEP", "1")
        assert list(loader) == [("1", os.getcwd())]
        monkeypatch.chdir(tmp_path)
        assert list(loader) == [("1", str(tmp_path))]
