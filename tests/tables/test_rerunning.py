"""`write` says "Already written" only where that is true, and replaces no input."""

import dataclasses
import os
import shutil
import stat
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr

QUIET = {"cpus": 1, "durable": False}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    Path("in").mkdir()
    for name in "ab":
        Path("in", f"{name}.txt").write_text(name)


def values(path="out.parquet"):
    return pq.read_table(path)["value"].to_pylist()


@dataclasses.dataclass
class Pair:
    label: int
    path: str


NAMING = {
    "files": lambda: hr.files("in/*.txt"),
    "paths": lambda: hr.items([Path("in/a.txt"), Path("in/b.txt")]),
    "text": lambda: hr.items(["in/a.txt", "in/b.txt"]),
    "array": lambda: hr.items(np.array(["in/a.txt", "in/b.txt"])),
    "rows": lambda: hr.items([{"n": 1, "files": ["in/a.txt", "in/b.txt"]}]),
    "objects": lambda: hr.items([Pair(0, "in/a.txt"), Pair(1, "in/b.txt")]),
    "folder": lambda: hr.items([Path("in")]),
}


@pytest.mark.parametrize("naming", NAMING)
def test_a_file_that_an_item_names_is_an_input(naming):
    def write(path="out.parquet", **options):
        return NAMING[naming]().map(lambda _: 0, version=1).write(path, **QUIET, **options)

    assert (write().reused, write().done) == (0, 0)
    Path("in/b.txt").write_text("other")
    with pytest.raises(hr.OutputError, match=r"its input changed \(in/b.txt is newer"):
        write()
    os.symlink("in/a.txt", "link.txt")
    os.link("in/a.txt", "in/hard.parquet")
    with pytest.raises(hr.OutputError, match="would replace the input in/"):
        write("in/hard.parquet", overwrite=True)


def test_an_output_in_an_input_folder_and_a_move_of_the_whole_project_change_nothing(monkeypatch):
    def write():
        first = hr.items([Path("in")]).map(str).write("in/out.parquet", **QUIET)
        return first.done, hr.files("in/*.txt").map(Path.read_text).write("out.parquet", **QUIET).done

    assert (write(), write()) == ((1, 2), (0, 0))
    shutil.copytree(".", "../copy")
    monkeypatch.chdir("../copy")
    assert write() == (0, 0)


def unseen(name):
    with pa.OSFile(name) as file:  # Python never learns of it.
        return file.read().decode()


class Names:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return {"path": "in" + os.sep + "ab"[index] + os.extsep + "txt"}


ROOT, TABLE = "in", {"a": "in/a.txt", "b": "in/b.txt"}
HIDDEN = {
    "f-string": lambda: hr.items("ab").map(lambda name: unseen(f"in/{name}.txt")),
    "folder in a variable": lambda: hr.items(["a.txt", "b.txt"]).map(lambda name: unseen(f"{ROOT}/{name}")),
    "sum": lambda: hr.items("ab").map(lambda name: unseen(ROOT + "/" + name + ".txt")),
    "format": lambda: hr.items("ab").map(lambda name: unseen("{}/{}.txt".format(ROOT, name))),  # noqa: UP032
    "percent": lambda: hr.items("ab").map(lambda name: unseen("in/%s.txt" % name)),  # noqa: UP031
    "table": lambda: hr.items("ab").map(lambda name: unseen(TABLE[name])),
    "column": lambda: hr.items(Names()).map(lambda row: unseen(row["path"])),
}


@pytest.mark.parametrize("naming", HIDDEN)
def test_a_file_that_compiled_code_opens_under_a_computed_name_is_part_of_the_job(naming):
    def each():
        return HIDDEN[naming]().write_each("out/{index}", lambda text, path: path.write_text(text), **QUIET).done

    assert [(HIDDEN[naming]().write("out.parquet", **QUIET).done, each()) for _ in range(2)] == [(2, 2), (0, 0)]
    Path("in/b.txt").write_text("other")
    with pytest.raises(hr.OutputError, match=r"in/b\.txt"):
        HIDDEN[naming]().write("out.parquet", **QUIET)
    assert each()
    assert Path("out/1").read_text() == "other"


@pytest.mark.parametrize("kind", ["recording", "pipeline"])
def test_a_captured_recording_or_pipeline_counts_by_its_files(kind):
    def write():
        if kind == "recording":
            captured = hr.recording("in.npy", rate=1000).slice(0, 2)
            return (
                hr.items([0]).map(lambda _: int(captured.read().sum()), executor="inline").write("out.parquet", **QUIET)
            )
        captured = hr.records("in.npy").map(lambda row: int(row.sum()), executor="inline")
        return hr.items([0]).map(lambda _: sum(captured), executor="inline").write("out.parquet", **QUIET)

    np.save("in.npy", np.ones((2, 2), np.int16))
    assert (write().done, write().done, values()) == (1, 0, [4])
    np.save("in.npy", np.zeros((2, 2), np.int16))
    with pytest.raises(hr.OutputError, match="changed"):
        write()


def test_other_files_of_the_same_pattern_do_not_count_where_the_reads_are_seen():
    reading = hr.items("a").map(lambda name: Path(f"in/{name}.txt").read_text())
    reading.write("out.parquet", **QUIET)
    Path("in/b.txt").write_text("other")
    assert not reading.write("out.parquet", **QUIET).done


def scaled(n):
    name = "".join(["sca", "le"])
    if n == 90 and os.path.exists("stop"):
        raise KeyboardInterrupt
    return n * int(Path(name).read_text()) * int(os.environ[name.upper()])


@pytest.mark.parametrize("state", ["finished", "interrupted", "one part"])
@pytest.mark.parametrize("change", ["file scale", "variable SCALE"])
def test_a_rerun_names_the_file_or_variable_that_changed(monkeypatch, state, change):
    def write(**options):
        return hr.items(range(100)).map(scaled, executor="inline").write("out.parquet", tasks=10, cpus=1, **options)

    Path("scale").write_text("2")
    monkeypatch.setenv("SCALE", "7654321")
    if state == "interrupted":
        Path("stop").touch()
        with pytest.raises(KeyboardInterrupt):
            write()
        Path("stop").unlink()
    else:
        write(part=(0, 2) if state == "one part" else None)
    assert not [path for path in Path().rglob("*.json*") if b"7654321" in path.read_bytes()]
    Path("scale").write_text("3") if change == "file scale" else monkeypatch.setenv("SCALE", "1")
    with pytest.raises(hr.OutputError, match=rf"{change}, .* has changed.*overwrite=True.*version="):
        write(part=(1, 2) if state == "one part" else None)
    Path("scale").write_text("2")
    monkeypatch.setenv("SCALE", "7654321")
    assert write().reused
    assert (write().done, values()) == (0, [n * 2 * 7654321 for n in range(100)])


def test_a_value_that_cannot_be_identified_is_named_by_a_rerun_but_not_by_another_part():
    def write(path, version=None, **options):
        numbers = (n for n in range(9))
        return hr.items(range(4)).map(lambda n: n + bool(numbers), version=version).write(path, cpus=1, **options)

    assert [write("out.parquet", part=(part, 2)).finished for part in (0, 1)] == [False, True]
    with pytest.raises(hr.OutputError, match=r"cannot tell whether .*numbers.*overwrite=True.*version="):
        write("out.parquet")
    assert (write("out.parquet", 1, overwrite=True).done, write("out.parquet", 1).done) == (4, 0)


def test_a_file_that_the_code_reads_is_never_replaced_but_one_whose_path_it_only_holds_is():
    pq.write_table(pa.table({"value": [7]}), "table.parquet")
    reading = hr.items(["table"]).map(lambda name: len(Path(name + ".parquet").read_bytes()))
    for _ in range(2):
        with pytest.raises(hr.OutputError, match=r"would replace the input .*table\.parquet"):
            reading.write("table.parquet", overwrite=True, **QUIET)
    assert (values("table.parquet"), sorted(os.listdir())) == ([7], ["in", "table.parquet"])
    settings = {"output": Path("out.parquet"), "scale": 2}
    holding = hr.items([1]).map(lambda n: n * settings["scale"])
    assert [holding.write(settings["output"], overwrite=again, **QUIET).done for again in (False, False, True)] == [
        1,
        0,
        1,
    ]


def test_a_file_is_never_replaced_that_a_function_with_a_version_or_an_unidentified_value_reads():
    pq.write_table(pa.table({"value": [7]}), "0.parquet")
    versioned = hr.items([0]).map(lambda n: len(pq.read_table(f"{n}.parquet")), version=1)
    with pytest.raises(hr.OutputError, match="would replace the input"):
        versioned.write("0.parquet", overwrite=True, **QUIET)
    with pytest.raises(hr.OutputError, match="would replace the input"):
        versioned.write_each("{index}.parquet", lambda _, path: path.touch(), overwrite=True, **QUIET)
    with pq.ParquetFile("0.parquet") as file, pytest.raises(hr.OutputError, match="would replace the input"):
        hr.items([0]).map(lambda _: len(file.read())).write("0.parquet", overwrite=True, **QUIET)
    assert values("0.parquet") == [7]


@pytest.mark.skipif(sys.platform == "win32", reason="it reads modes")
@pytest.mark.parametrize("name", ["out-{shard}.arrow", "out.bin", "out.zarr", "folder", "{index}.txt"])
def test_a_replaced_output_keeps_its_permissions(name):
    def write(count):
        path, options = f"out/{name}", {"overwrite": True, **QUIET}
        if "shard" in name:
            hr.items(range(100 * count)).write(path, shard_size=500, **options)
        elif "index" in name:
            hr.items("ab").map(str, executor="inline").write_each(path, lambda text, to: to.write_text(text), **options)
        else:
            hr.recording(np.zeros((50 * count, 2), np.int16), rate=1000).write(path, **options)
        return [path for path in Path("out").rglob("*") if ".headrace" not in path.parts]

    for path in write(1):
        path.chmod(0o750 if path.is_dir() else 0o640)
    assert {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in write(2)} <= {(True, 0o750), (False, 0o640)}


def test_files_are_those_that_were_listed_after_a_change_of_folder(monkeypatch):
    listed, first = hr.files("in/*.txt"), Path.cwd()
    assert list(listed) == [Path("in/a.txt"), Path("in/b.txt")]
    shutil.copytree("in", "other/in")
    Path("other/in/a.txt").write_text("other")
    monkeypatch.chdir("other")
    assert list(listed) == [first / "in/a.txt", first / "in/b.txt"]
    reading = listed.map(Path.read_text, executor="inline")
    reading.write("out.parquet", **QUIET)
    reading.write_each("each/{parent}/{stem}", lambda text, path: path.write_text(text), **QUIET)
    assert (values(), Path("each/in/a").read_text()) == (["a", "b"], "a")


def test_a_file_that_a_recordings_function_reads_is_part_of_the_job():
    def write():
        recording = hr.recording(np.ones((50, 2), np.int16), rate=1000)
        return recording.map(lambda block: block * int(Path("GAIN".lower()).read_text())).write("out.bin", **QUIET)

    Path("gain").write_text("2")
    assert (write().done, write().done) == (1, 0)
    Path("gain").write_text("3")
    with pytest.raises(hr.OutputError, match=r"file gain, .* has changed"):
        write()


@pytest.mark.parametrize("method", ["write", "write_each"])
@pytest.mark.filterwarnings("ignore:The job starts from its first item")  # A part may finish one before its refusal.
def test_a_function_that_carries_state_is_refused_in_parts_by_its_variable(method):
    def is_new(n):
        return n % 5 not in seen and not seen.add(n % 5)

    seen = set()
    unique = hr.items(range(20)).filter(is_new)
    arguments = ["out.parquet"] if method == "write" else ["out/{index}", lambda _, path: path.touch()]
    for part in (1, 0):
        with pytest.raises(hr.UsageError, match=r"cannot be shared among machines, because .* carries seen"):
            getattr(unique, method)(*arguments, part=(part, 2), cpus=1)
        seen.clear()
    getattr(unique, method)(*arguments, cpus=1)
    assert (values() if method == "write" else sorted(int(it.name) for it in Path("out").glob("[0-9]*"))) == [*range(5)]
