"""What `write_each` rests on besides its items, and what it must never replace."""

import os
import shutil
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import headrace as hr
from headrace.filesets.dependencies import ItemReads
from headrace.filesets.history import ItemHistory, close_log, done_line, journal_of, open_log
from tests.filesets.stages import made, outputs, read, save

QUIET = {"cpus": 1, "durable": False}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(made(tmp_path, ["in/a.jpg", "in/b.jpg", "in/c.jpg"]))


def write(pipeline, function=read, template="out/{stem}", saver=save, **options):
    return pipeline.map(function, executor="inline").write_each(template, saver, **QUIET, **options)


def test_a_changed_file_or_variable_that_the_code_read_redoes_the_items_and_is_named(monkeypatch):
    def salted(path):
        return read(path) + read(Path("salt".upper().lower())) + os.environ["pepper".upper()].encode()

    Path("salt").write_text("1")
    monkeypatch.setenv("PEPPER", "2")
    assert [write(hr.files("in"), salted).done for _ in range(2)] == [3, 0]
    shutil.copytree("in", "moved")
    assert [write(hr.files("moved"), salted).done for _ in range(2)] == [0, 0]
    Path("salt").write_text("3")
    assert "The file salt, " in str(write(hr.files("moved"), salted))
    monkeypatch.setenv("PEPPER", "4")
    assert "variable PEPPER, " in str(write(hr.files("moved"), salted))
    assert outputs(Path("out")) == {name: f"in/{name}.jpg34".encode() for name in "abc"}


@pytest.mark.parametrize(
    ("source", "companion"),
    [
        (lambda: hr.files("in/*.jpg"), lambda path: path.with_suffix(".json")),
        (lambda: hr.files("in/*.jpg"), lambda path: Path("labels", f"{path.stem}_mask.png")),
        (lambda: hr.items(range(3)), lambda n: Path(f"data/part{n:04}.npy")),
    ],
)
@pytest.mark.parametrize("changed", [0, 2])
def test_a_file_that_is_named_after_one_item_redoes_only_that_item(source, companion, changed):
    def done():
        return write(source(), lambda item: read(companion(item)), "out/{index}").done

    paths = [companion(item) for item in source()]
    made(Path(), map(str, paths))
    assert (done(), done()) == (3, 0)
    paths[changed].write_text("new")
    assert (done(), done(), read(Path("out", str(changed)))) == (1, 0, b"new")


def test_a_file_that_only_seems_to_be_named_after_an_item_redoes_all():
    class Model:
        def __call__(self, n):
            if not hasattr(self, "weights"):
                self.weights = read(Path(f"weights-{n}"))
            return self.weights

    for content in (b"old", b"new"):
        Path("weights-0").write_bytes(content)
        write(hr.items(range(3)), Model, "out/{index}")
        assert outputs(Path("out")) == dict.fromkeys("012", content)


def test_a_value_that_cannot_be_identified_is_named_by_a_rerun():
    numbers = (n for n in range(9))

    def saver(value, path):
        save(value * bool(numbers), path)

    write(hr.files("in"), saver=saver)
    with pytest.raises(hr.OutputError, match=r"cannot tell whether .*numbers"):
        write(hr.files("in"), saver=saver)
    assert [write(hr.files("in"), saver=saver, version=version).done for version in (1, 1, 2)] == [3, 0, 3]


class Names:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return {"file": f"out/{1 - index}.npy"}


READERS = {
    "text": lambda: (hr.items(["out/0.npy"]), str),
    "link": lambda: (hr.items([("x", Path("link"))]), str),
    "data set": lambda: (hr.items(Names()), str),
    "mapped": lambda: (hr.items(np.load("out/0.npy", mmap_mode="r")), str),
    "records": lambda: (hr.records("out/0.npy"), str),
    "own": lambda: (hr.items(range(2)), lambda n: np.load(f"out/{n}.npy")),
    "a later item's": lambda: (hr.items(range(40)), lambda n: np.load(f"out/{n - 39}.npy") if n == 39 else n),
}


def test_an_input_that_is_put_back_while_its_place_is_being_finished_is_still_no_output(monkeypatch):
    """The second item, which names the first one's output, comes just as that is about to be marked as done."""
    Path("out").mkdir()
    Path("out/0").write_text("input")
    replaced, add_unseen = threading.Event(), ItemReads.add_unseen

    def late(reads):
        replaced.set()
        deadline = time.monotonic() + 1
        while Path("out/0").read_text() != "input" and time.monotonic() < deadline:
            time.sleep(0.01)
        add_unseen(reads)

    class Late:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            time.sleep(0.2)  # So that each item is a task of its own.
            replaced.wait(2 * index)
            return f"out/{1 - index}"

    monkeypatch.setattr(ItemReads, "add_unseen", late)
    for _ in range(2):
        replaced.clear()
        with pytest.raises(hr.OutputError, match="would replace the input"):
            write(hr.items(Late()), str, "out/{index}", lambda _, path: path.write_text("x"), overwrite=True, version=1)
        assert Path("out/0").read_text() == "input"


@pytest.mark.parametrize("reader", READERS)
def test_no_input_is_replaced_even_with_overwrite(reader):
    Path("out").mkdir()
    for n in range(2):
        np.save(f"out/{n}.npy", np.arange(6).reshape(3, 2))
    os.symlink("out/0.npy", "link")
    for _ in range(2):
        with pytest.raises(hr.OutputError, match=r"would replace the input .*\d\.npy"):
            write(*READERS[reader](), "out/{index}.npy", lambda value, path: np.save(path, value), overwrite=True)
        assert [np.load(f"out/{n}.npy").shape for n in range(2)] == [(3, 2)] * 2


def test_an_earlier_output_is_an_input_like_any_other_unless_its_own_item_named_it():
    pairs = hr.items([("in/a.jpg", "out/0")])
    assert [write(pairs, lambda pair: read(Path(pair[0])), "out/{index}").done for _ in range(2)] == [1, 0]
    with pytest.raises(hr.OutputError, match="would replace the input"):
        write(hr.items(["out/0"]), str.encode, "out/{index}")


@pytest.mark.parametrize("removed", [False, True])
def test_results_of_another_folders_files_of_the_same_names_are_kept(removed):
    write(hr.files("in"))
    before = outputs(Path("out"))
    made(Path(), ["next/a.jpg", "next/b.jpg", "next/d.jpg"])
    if removed:
        shutil.rmtree("in")
    with pytest.raises(hr.OutputError, match=r"made from a file in .*in, .* result of next/.\.jpg.*\{parent\}"):
        write(hr.files("next"))
    assert outputs(Path("out")) == before
    assert write(hr.files("next"), overwrite=True).done == 3


def test_a_folder_that_was_moved_may_also_have_changed():
    write(hr.files("in"))
    os.rename("in", "moved")
    Path("moved/b.jpg").write_text("new")
    assert (write(hr.files("moved")).done, read(Path("out/b"))) == (1, b"new")


def test_outputs_of_items_that_the_job_no_longer_has_are_named():
    write(hr.files("in"))
    os.unlink("in/c.jpg")
    assert "1 output of items that this job no longer has: c." in str(write(hr.files("in")))
    with pytest.warns(hr.HeadraceWarning, match="no longer has, from other code: c"):
        write(hr.files("in"), lambda path: read(path) * 2)
    os.unlink("out/c")
    assert "no longer" not in str(write(hr.files("in")))


def test_the_journal_of_many_finished_items_is_read_in_under_100_bytes_for_each():
    journal, count = journal_of(".", "{stem}"), 10_000
    journal.folder.mkdir(parents=True)
    open_log(journal, "code", 0, durable=False)
    for n in range(count):
        journal.append([{"key": f"{n}", "begun": [f"{n}"]}, done_line(f"{n}", {f"{n}": n}, ["x"], n, "in", {}, 0)])
    close_log(journal)
    tracemalloc.start()
    try:
        history = ItemHistory.read(journal.folder)
        assert history.get("1234").outputs == {"1234": 1234}
        assert tracemalloc.get_traced_memory()[1] < 100 * count
    finally:
        tracemalloc.stop()
