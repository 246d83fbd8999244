"""The example format and every built-in one keep the protocol's promises, and a plug-in gets the rest for nothing."""

import gzip
import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from headrace_example import fasta

import headrace as hr
from headrace.cli.main import main
from headrace.extend import RecordFormat, register
from headrace.extend.testing import check_record_format
from headrace.system import plugins
from headrace.tables.record_format import format_of
from tests.tables.made import save

ROWS = [{"id": f"s{n}", "description": f"gene {n}" * (n % 2), "sequence": "ACGT" * (n % 7)} for n in range(60)]
QUIET = {"cpus": 1, "progress": False}


def as_fasta(rows, end="\n"):
    lines = ([f">{row['id']} {row['description']}", row["sequence"][:10], row["sequence"][10:]] for row in rows)
    return end.join(itertools.chain(*lines)).encode()


@pytest.fixture(autouse=True)
def genes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := Path("genes")).mkdir()
    (folder / "README.md").write_text("not data")
    (folder / "a.fasta").write_bytes(as_fasta(ROWS[:20]))
    (folder / "b.FA.gz").write_bytes(gzip.compress(as_fasta(ROWS[20:40], "\r\n")))
    (folder / "c.fa").write_bytes(b"")
    (folder / "d.fa-00003-of-00004.zst").write_bytes(pa.compress(as_fasta(ROWS[40:]), "zstd", asbytes=True))


class Lines(RecordFormat):
    """A format that gives a stream."""

    name, suffixes = "lines", (".lines",)

    def open(self, source):
        return LineStream(source)


class LineStream:
    def __init__(self, source):
        self.source = source

    def splits(self):
        return [None]

    def read(self, split, state):
        lines = self.source.read(0, self.source.size).decode().split()
        for start in range(state or 0, len(lines), 4):
            yield [{"word": line, "length": len(line)} for line in lines[start : start + 4]], start + 4

    def identity(self):
        return self.source.size


@pytest.fixture
def words(monkeypatch):
    plugins.registered(RecordFormat)  # Installed ones stay registered after this test.
    monkeypatch.setattr(plugins, "_classes", dict(plugins._classes))
    register(Lines)
    for part in range(2):
        Path(f"{part}.lines").write_text("\n".join(f"w{n}" for n in range(part * 20, part * 20 + 20)))
    return [{"word": f"w{n}", "length": len(f"w{n}")} for n in range(40)]


def test_the_example_conforms_wherever_its_pieces_end(monkeypatch):
    monkeypatch.setattr(fasta, "_SCAN_BYTES", 3)
    check_record_format(fasta.Fasta(), "genes/a.fasta", ROWS[:20])


@pytest.mark.parametrize("layout", ["parquet", "file", "stream zstd", "csv", "jsonl", "npy", "array_record"])
def test_every_built_in_format_conforms(layout):
    rows = [{"n": n, "text": f"row {n}"} for n in range(30)]
    table, path = pa.Table.from_pylist(rows), Path(f"x.{layout}")
    if layout == "csv":
        pyarrow.csv.write_csv(table, path)
    elif layout == "jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    elif layout == "npy":
        np.save(path, array := np.arange(60).reshape(30, 2))
        rows = list(array)
    elif layout == "array_record":
        writer = pytest.importorskip("array_record.python.array_record_module").ArrayRecordWriter(str(path), "")
        for record in (rows := [b"%d" % n for n in range(30)]):
            writer.write(record)
        writer.close()
    else:
        path = save(table, Path("x"), layout)
    check_record_format(format_of(path), path, rows)


def test_the_suite_finds_a_format_that_needs_a_local_file_or_fails_obscurely():
    class ByPath(Lines):
        def open(self, source):
            source.path.stat()
            return LineStream(source)

    Path("x.lines").write_text("é é")
    rows = [{"word": "é", "length": 1}] * 2
    with pytest.raises(AssertionError, match="local_copy"):
        check_record_format(ByPath(), "x.lines", rows)
    with pytest.raises(AssertionError, match="cut short gives UnicodeDecodeError"):
        check_record_format(Lines(), "x.lines", rows)


@pytest.mark.parametrize(
    "chunk", [{"a": 1, "b": 2}, [{"a": 1}] * 2, [{"a": 1}] * 3, ({"a": [1, 2]}, 1), ("a line", 1)], ids=str
)
def test_a_chunk_that_is_no_list_of_rows_with_a_state_is_refused(chunk, words, monkeypatch):
    monkeypatch.setattr(LineStream, "read", lambda *_: iter([chunk]))
    with pytest.raises(hr.HeadraceError, match=r"\(\[row, \.\.\.\], state\)"):
        list(hr.records("*.lines"))


def test_a_format_whose_rows_have_no_identity_is_refused_before_a_state_is_needed(words, monkeypatch):
    monkeypatch.delattr(LineStream, "identity")
    with pytest.raises(hr.UsageError, match="LineStream has no identity"):
        hr.records("*.lines")


@pytest.mark.parametrize(("suffixes", "said"), [(".lines", "tuple"), (("lines",), "Write 'lines' as in")])
def test_the_suite_finds_suffixes_that_would_match_other_files(suffixes, said, words, monkeypatch):
    monkeypatch.setattr(Lines, "suffixes", suffixes)
    with pytest.raises(AssertionError, match=said):
        check_record_format(Lines(), "0.lines", words[:20])


def test_it_gets_folders_patterns_compression_and_columns():
    assert list(hr.records("genes")) == list(pickle.loads(pickle.dumps(hr.records("genes")))) == ROWS
    assert list(hr.records("genes/[ab].*", ["id"])) == [{"id": row["id"]} for row in ROWS[:40]]
    with pytest.raises(hr.HeadraceError, match="no column 'ID'"):
        list(hr.records("genes", ["ID"]))
    Path("cut.fa.gz").write_bytes(Path("genes/b.FA.gz").read_bytes()[:-30])
    with pytest.raises(hr.InputError, match=r"cut\.fa\.gz"):
        hr.records("cut.fa.gz")


def test_it_gets_urls(tmp_path):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    memory.put("genes", f"/{tmp_path.name}", recursive=True)
    assert list(hr.records(f"memory://{tmp_path.name}").loader(cpus=1)) == ROWS
    memory.rm(f"/{tmp_path.name}", recursive=True)


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_it_gets_shuffling_sharding_and_resuming_within_a_budget(kind, words):
    source, rows = (hr.records("genes"), ROWS) if kind == "indexed" else (hr.records("*.lines"), words)
    ranks = [source.shuffle(seed=1, window=16).shard(rank, 2, mode="eval") for rank in range(2)]
    seen = [row for rank in ranks for row in rank.loader(memory="100MB", cpus=1)]
    assert seen != rows
    assert sorted(seen, key=rows.index) == rows
    with ranks[0].loader(cpus=1) as loader, ranks[0].loader(cpus=1) as resumed:
        first = list(itertools.islice(values := iter(loader), 7))
        resumed.load_state_dict(loader.state_dict())
        assert first + list(resumed) == seen[: 7 + len(list(values))]


def test_a_write_of_it_runs_in_parts_and_notices_a_changed_file():
    for part in range(2):
        hr.records("genes").write("out.parquet", part=(part, 2), **QUIET)
    assert pq.read_table("out.parquet").to_pylist() == ROWS
    Path("genes/a.fasta").write_bytes(as_fasta(ROWS[:19]))
    with pytest.raises(hr.OutputError, match="overwrite"):
        hr.records("genes").write("out.parquet", **QUIET)


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_it_gets_the_command_line(kind, words, capsys):
    name, rows, said = ("genes", ROWS, "fasta, 4 files") if kind == "indexed" else ("*.lines", words, "2 splits")
    assert main(["info", name]) == 0
    assert said in capsys.readouterr().out
    assert main(["convert", name, "out.parquet", "--cpus", "1"]) == 0
    assert sorted(pq.read_table("out.parquet").to_pylist(), key=rows.index) == rows
