"""The default gives what a plain loop gives. The campaign of loops tries many more kinds of state."""

import collections
import functools
import itertools
import os
import random
import threading
import time
import zlib

import numpy as np
import pytest

import headrace as hr
from tests.support import python

pytestmark = pytest.mark.filterwarnings("ignore:cpus=")


def wait(x):
    time.sleep(0.002)  # Which makes threads worth having.
    return x


def thread():
    return threading.get_ident()


def run(pipeline, cpus=4):
    with pipeline.loader(cpus=cpus) as loader:
        return list(loader), loader.report()


def test_a_function_with_state_runs_in_order_in_the_caller_and_the_report_names_the_variable():
    seen = set()

    def is_new(x):
        return wait(x % 50) not in seen and not seen.add(x % 50)

    given, report = run(hr.items(range(200)).filter(is_new))
    assert (given, seen, report.stages[1].executor) == (list(range(50)), set(range(50)), "inline")
    assert "in seen. To let it use more CPUs" in " ".join(str(report).split())


def test_state_that_first_changes_after_threads_have_started_is_noticed():
    total = [0]

    def late(x):
        total[0] += x >= 300
        return wait(total[0]), thread()

    counts, threads = zip(*run(hr.items(range(360)).map(late))[0], strict=True)
    assert (counts, total) == (tuple(max(0, x - 299) for x in range(360)), [60])
    assert (len(set(threads[:300])) > 1, set(threads[310:])) == (True, {thread()})


def test_threads_do_not_race_on_an_object_that_each_call_leaves_as_it_was():
    class Tokenizer:
        def __init__(self):
            self.length = None

        def __call__(self, length):
            self.length = length
            result, self.length = wait(self).length, None
            return result

    tokenizer = Tokenizer()
    given, threads = zip(*run(hr.items(range(400)).map(lambda x: (tokenizer(x), thread())))[0], strict=True)
    assert (given, len(set(threads)) > 2) == (tuple(range(400)), True)


def test_two_stages_that_share_state_see_each_item_in_turn():
    last = {}
    pipeline = hr.items(range(60)).map(lambda x: last.update(x=x) or x).map(lambda x: wait(last["x"]))
    assert run(pipeline)[0] == list(range(60))
    assert np.concatenate(run(pipeline.batch(4), cpus=2)[0]).tolist() == list(range(60))


@pytest.mark.parametrize("kind", ["late", "unseen"])
def test_they_do_so_also_where_the_first_items_show_no_change(kind):
    flags, numbers = {"on": False}, (x for x in itertools.count())

    def late(x):
        flags["on"] |= x == 40
        return x

    if kind == "late":
        assert run(hr.items(range(80)).map(late).map(lambda _: flags["on"]))[0] == [False] * 40 + [True] * 40
    else:
        pipeline = hr.items(range(80)).map(lambda _: next(numbers)).map(lambda x: (x, next(numbers)))
        assert run(pipeline)[0] == [(x, x + 1) for x in range(0, 160, 2)]


def test_a_class_stage_with_state_has_one_instance():
    class Numbering:
        def __init__(self):
            self.numbers = itertools.count()

        def __call__(self, _):
            return wait(next(self.numbers))

    assert run(hr.items(range(100)).map(Numbering))[0] == list(range(100))


def test_side_effects_of_save_reach_the_script(tmp_path):
    sizes = collections.Counter()

    def save(text, path):
        sizes[len(text)] += 1
        path.write_text(text)

    hr.items(["a", "bb", "c", "d"]).write_each(tmp_path / "{index}", save, progress=False)
    assert sizes == {1: 3, 2: 1}


@functools.cache
def settings():
    return {"scale": 1}


@functools.cache
def history():
    return []


def test_what_a_cached_function_has_made_is_state_too(tmp_path):
    def written(name, function):
        pipeline = hr.items(range(6)).map(function)
        report = pipeline.write_each(tmp_path / name / "{index}", lambda x, path: path.write_text(str(x)))
        return [int((tmp_path / name / str(x)).read_text()) for x in range(6)], report.stages[1].executor

    settings()["scale"] = 2
    assert written("scaled", lambda x: x * settings()["scale"]) == ([0, 2, 4, 6, 8, 10], "process")
    assert written("counted", lambda x: history().append(x) or len(history())) == ([1, 2, 3, 4, 5, 6], "inline")


def test_results_alias_neither_each_other_nor_the_source():
    source, buffer = [{"x": np.full(2, x)} for x in range(30)], np.zeros(2)

    def double(row):
        row["x"] *= 2
        return row

    with hr.items(source).map(double).loader() as loader:
        assert [[row["x"][0] for row in loader] for _ in range(2)] == [list(range(0, 60, 2))] * 2
    assert [row["x"][0] for row in source] == list(range(30))
    pieces = hr.items([0]).flat_map(lambda _: (buffer.fill(x) or buffer[:1] for x in range(5)))
    assert [piece[0] for piece in list(pieces)] == list(range(5))


LETTERS = set("abcdefghij")


def unique_letters(text):
    letters = set(text) - {"a"}
    return [letter for letter in letters]  # noqa: C416


@pytest.mark.parametrize(
    "function",
    [
        lambda text: hash(text),
        lambda text: " ".join(set(text)),
        lambda text: list(LETTERS).index(text[0]),
        lambda text: [*{letter.upper() for letter in text}],
        lambda text: dict(zip(text, LETTERS)),  # noqa: B905
        unique_letters,
    ],
)
def test_a_function_that_goes_by_hashes_stays_where_they_agree(tmp_path, monkeypatch, function):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    pipeline = hr.items([text := "abcdefghijklm"]).map(function)
    report = pipeline.write_each(tmp_path / "{index}", lambda x, path: path.write_text(str(x)), progress=False)
    assert (tmp_path / "0").read_text() == str(function(text))
    assert "order of a set" in " ".join(str(report).split())


def test_a_function_that_only_looks_things_up_in_sets_may_go_to_a_process(tmp_path):
    pipeline = hr.items(["abz"]).map(lambda text: [len(set(text)), *sorted(LETTERS)[:1], *(x in LETTERS for x in text)])
    report = pipeline.write_each(tmp_path / "{index}", lambda x, path: path.write_text(str(x)), progress=False)
    assert ((tmp_path / "0").read_text(), report.stages[1].executor) == ("[3, 'a', True, True, False]", "process")


def test_a_named_executor_is_obeyed_or_refused_and_filter_takes_one():
    here, lock = os.getpid(), threading.Lock()
    assert list(hr.items([1]).filter(lambda _: os.getpid() != here, executor="process", name="away")) == [1]
    with pytest.raises(hr.UsageError, match=r'has executor="process", but its function cannot be pickled'):
        list(hr.items([1]).map(lambda x: lock and x, executor="process"))


def draw(_):
    return wait(random.random()), np.random.rand()


def test_global_draws_depend_on_the_seed_the_item_and_the_epoch_but_not_on_the_workers():
    def epochs(seed, **options):
        random.seed(seed), np.random.seed(seed)
        with hr.items(range(20)).map(draw, **options).loader() as loader:
            return [*loader, *loader], random.random()

    numbers, after = epochs(0)
    assert epochs(0, executor="process") == epochs(0, executor="inline") == (numbers, after)
    assert len(set(itertools.chain(*numbers, *epochs(1)[0]))) == 160


def test_a_second_run_draws_other_numbers_as_a_second_loop_would():
    assert len({each for _ in range(3) for each in hr.items(range(5)).map(draw)}) == 15


def test_torchs_settings_and_draws_reach_a_process_in_each_epoch():
    code = """
import torch, headrace as hr
def look(_):
    product = torch.ones(1, 1) @ torch.ones(1, 1)
    return product.dtype, torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled()
def drawn(executor):
    torch.manual_seed(0)
    return list(hr.items(range(3)).map(lambda _: torch.rand(()).item(), executor=executor))
with hr.items([0]).map(look, executor="process").loader(cpus=1) as loader:
    with torch.autocast("cpu"):
        print(list(loader) == [look(0)], look(0)[0])
    torch.set_default_dtype(torch.float64), torch.set_float32_matmul_precision("high")
    torch.use_deterministic_algorithms(True)
    print(list(loader) == [look(0)], look(0)[0])
print(drawn("inline") == drawn("process"))
"""
    assert python(code).split() == ["True", "torch.bfloat16", "True", "torch.float64", "True"]


def test_a_pure_function_is_not_held_back_by_what_it_has_captured():
    table = {number: zlib.crc32(b"%d" % number) for number in range(5000)}
    given, threads = zip(*run(hr.items(range(400)).map(lambda x: (wait(table[x]), thread())))[0], strict=True)
    assert (given, len(set(threads)) > 2) == (tuple(table[x] for x in range(400)), True)
