"""Text that is read in order before it has an index gives what it gives with one."""

import csv
import io
import json
import random

import pyarrow as pa
import pytest
import zstandard

import headrace as hr
from headrace.formats.text import index, scanning, spans, uncounted


@pytest.fixture(autouse=True)
def scans(small_pieces, monkeypatch, tmp_path):
    """The files that have been indexed. A few kilobytes count as a large file."""
    monkeypatch.setattr(uncounted, "LOOK_AHEAD_BYTES", 2000)
    monkeypatch.setattr(uncounted, "_SPOT_BYTES", 100)
    monkeypatch.setattr(index, "KEPT_FROM_BYTES", 1000)
    scanned, run = [], scanning.FileScan.run
    monkeypatch.setattr(scanning.FileScan, "run", lambda self, threads: scanned.append(self) or run(self, threads))
    return scanned


def as_csv(rows, **options):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


ROWS = [{"n": n, "x": n / 4, "text": f'row, "{n}"\né'} for n in range(2000)]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json", "a.jsonl.zst"])
def test_rows_and_batches_come_in_order_with_no_scan(name, save, scans):
    write = {"csv": as_csv, "jsonl": as_lines, "json": json.dumps}[name.split(".")[1]]
    pack = zstandard.compress if name.endswith("zst") else bytes
    paths = [save(f"{at}{name}", pack(write(ROWS[at : at + 1000]).encode())) for at in (0, 1000)]
    rows = hr.records(paths)
    assert [row for row in rows] == ROWS  # noqa: C416
    assert pa.Table.from_batches(iter(rows.batch(37).loader(format="arrow"))).to_pylist() == ROWS
    with rows.map(lambda row: row["n"]).batch(300, drop_last=True).loader() as loader:
        assert [[batch.tolist() for batch in loader] for _ in range(2)] == [
            [list(range(at, at + 300)) for at in range(0, 1800, 300)]
        ] * 2
    assert not scans


def test_a_state_or_a_length_makes_the_index_which_is_kept(save, scans):
    path = save("a.jsonl", as_lines(ROWS))
    noisy = lambda: hr.records(path).map(lambda row, rng: row["n"] + rng.random(), rng=True).batch(7).loader()  # noqa: E731
    with noisy() as loader:
        batches = iter(loader)
        first, state = [next(batches).tolist() for _ in range(30)], loader.state_dict()
        rest = [batch.tolist() for batch in batches]
    with noisy() as resumed:
        resumed.load_state_dict(state)
        assert [batch.tolist() for batch in resumed] == rest
        resumed.set_epoch(0)
    assert ([batch.tolist() for batch in noisy()], len(noisy()), len(scans)) == (first + rest, 286, 1)


CELLS = [
    "007",
    "0x1F",
    "+4915112345678",
    "+3",
    "1e999",
    "12345678901234567",
    "1.5",
    "",
    "NA",
    "#REF!",
    " 4",
    "a",
    "1,5",
]


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.filterwarnings("ignore:.*No value is changed")
def test_whatever_comes_late_is_read_as_with_an_index_or_refused(seed, save):
    draw = random.Random(seed)
    rows = [{"a": n, "b": n + 0.5, **{f"t{at}": "words" for at in range(seed % 2 * 3)}} for n in range(1500)]
    odd = draw.choice(CELLS if seed % 3 else [1.5, None, "a", [1], 2**63, 2**53 + 1, True])
    rows[draw.randrange(1500)][draw.choice("ab" if seed % 3 else "abc")] = odd
    path = save("a.csv", as_csv(rows)) if seed % 3 else save("a.jsonl", as_lines(rows))

    def read(pipeline):
        try:
            return [{name: value for name, value in row.items() if value is not None} for row in pipeline]
        except hr.InputError as error:
            return str(error)

    streamed, indexed = read(hr.records(path)), read(hr.records(path).shard(0, 1))
    assert streamed == indexed or "schema=" in streamed


def test_a_late_widening_warns_and_a_late_change_of_meaning_is_an_error(save, monkeypatch):
    monkeypatch.setattr(uncounted, "_SPOTS", 1)
    rows = [{"n": n} for n in range(2000)]
    with pytest.warns(hr.HeadraceWarning, match="column 'n' is double, and so far it was int64"):
        assert [row["n"] for row in hr.records(save("a.jsonl", as_lines([*rows, {"n": 0.5}, *rows])))][1999:2002] == [
            1999,
            0.5,
            0,
        ]
    path = save("b.jsonl", as_lines([*rows, {"n": "x"}, *rows]))
    with pytest.raises(hr.InputError, match=r"b\.jsonl, from line \d+ on: column 'n' is string.*schema="):
        list(hr.records(path))
    assert list(hr.records(path, schema={"n": str}))[1999:2001] == [{"n": "1999"}, {"n": "x"}]


@pytest.mark.parametrize("fault", ["1,2,3\n", "Total,9\n"])
def test_a_fault_far_into_a_file_is_named_by_its_line(fault, save):
    text = "a,b\n" + "x,1\n" * 3000 + fault + "x,1\n" * 3000 * (fault != "Total,9\n")
    with pytest.raises(hr.InputError, match=r"a\.csv, line 3002"):
        list(hr.records(save("a.csv", text)))


def test_a_look_at_the_first_rows_needs_no_scan(save, scans):
    rows = hr.records(save("a.jsonl", as_lines(ROWS).encode()))
    assert (list(rows.take(3)), list(rows.map(lambda row: row["n"]).take(2)), scans) == (ROWS[:3], [0, 1], [])


@pytest.mark.parametrize("seed", range(12))
def test_guessed_cuts_within_quoted_values_change_no_row(seed, save, scans, monkeypatch):
    """Some values are longer than a piece, and hold lines that look just like rows."""
    monkeypatch.setattr(spans, "_WINDOWS", (16, 4))
    monkeypatch.setattr(uncounted, "_SPOTS", 1)
    recut, again = [], spans.Spans.cut_again
    monkeypatch.setattr(spans.Spans, "cut_again", lambda self, span: recut.append(span) or again(self, span))
    rng, ending = random.Random(seed), ["\n", "\r\n"][seed % 2]
    texts = ["plain", 'a "b",\nc', "é" * 700, f"7,like a row{ending}" * 20, f'8,""{ending}' * 300]
    drawn = ["plain"] * 400 + rng.choices(texts, [200, 100, 1, 2, 1], k=1500) + ["plain"] * 50
    rows = [{"n": n, "text": text} for n, text in enumerate(drawn)]
    for name, text in [("a.csv", as_csv(rows, lineterminator=ending)), ("a.jsonl", as_lines(rows))]:
        assert [row for row in hr.records(save(name, text))] == rows  # noqa: C416
        line = len(text.encode().splitlines()) + 1
        damaged = text + '1,"x"y,z\n' + text[text.index("\n") + 1 :][:3000].rpartition("\n")[0] + "\n"
        with pytest.raises(hr.InputError, match=f"line {line}:"):
            [row for row in hr.records(save("b" + name, damaged))]  # noqa: C416
    assert len(recut) > 4
