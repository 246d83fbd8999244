"""Text as people keep it is read as they meant it, and a guess that could lose or change data is refused."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma

import pyarrow as pa
import pytest
import zstandard

import headrace as hr
from headrace.formats.text import streams

ROWS = [{"n": n, "text": f"row {n} é"} for n in range(300)]
TEXTS = {
    "csv": "n,text\n" + "".join(f"{row['n']},{row['text']}\n" for row in ROWS),
    "jsonl": "".join(json.dumps(row) + "\n" for row in ROWS),
    "json": json.dumps(ROWS),
    "txt": "".join(row["text"] + "\n" for row in ROWS),
}
PACKERS = {"gz": gzip.compress, "zst": zstandard.compress, "bz2": bz2.compress, "xz": lzma.compress}


def values(path, **options):
    return [tuple(row.values()) for row in hr.records(path, **options)]


def table(rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize("codec", PACKERS)
@pytest.mark.parametrize("suffix", TEXTS)
@pytest.mark.usefixtures("small_pieces")
def test_each_text_format_is_read_under_each_compression_and_a_cut_is_noticed(suffix, codec, save, monkeypatch):
    monkeypatch.setattr(streams, "_NEAR_BYTES", 600)
    text = TEXTS[suffix].encode()
    packed = PACKERS[codec](text[:1001]) + PACKERS[codec](text[1001:])
    rows, expected = hr.records(save(f"a.{suffix}.{codec}", packed)), [row["text"] for row in ROWS]
    assert [row["text"] for row in rows] == expected
    assert sorted(row["text"] for rank in range(2) for row in rows.shuffle(window=40).shard(rank, 2)) == sorted(
        expected
    )
    with pytest.raises(hr.InputError, match="cut short"):
        list(hr.records(save(f"b.{suffix}.{codec}", packed[:-9])))


def test_many_zstd_files_are_each_a_block(save, tmp_path, small_pieces):
    for number in range(64):
        save(f"{number:02}.txt.zst", zstandard.compress(table([[number * 300 + n] for n in range(300)]).encode()))
    assert sorted(int(row["text"]) for row in hr.records(tmp_path).shuffle(window=2000)) == list(range(64 * 300))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.usefixtures("small_pieces")
def test_plain_text_gives_each_line_as_written(ending, encoding, save):
    lines = [' a, "b"\té ', "", "\x0b\x0c\x1c", "last"] * 100
    assert values(save("a.txt", ending.join(lines).encode(encoding))) == [(line,) for line in lines]


@pytest.mark.parametrize(("encoding", "word"), [("cp1251", "привет"), ("shift_jis", "表ソ"), ("utf-16-be", "é")])
@pytest.mark.usefixtures("small_pieces")
def test_a_stated_encoding_is_obeyed(encoding, word, save):
    rows = [(n, word) for n in range(200)]
    path = save("a.csv", table([("n", word), *rows], "|").encode(encoding))
    assert sorted(tuple(row.values()) for row in hr.records(path, encoding=encoding).shuffle()) == rows
    with pytest.raises(hr.InputError, match="this is not ascii"):
        values(path, encoding="ascii")


IRIS = [(5.1, 3.5, "setosa"), (4.9, 3.0, "setosa"), (7.0, 3.2, "other"), (6.4, 3.2, "other"), (5.0, 3.6, "setosa")]


@pytest.mark.parametrize("rows", [IRIS, [(b, a, a - b) for a, b, _ in IRIS]], ids=["labels", "numbers"])
def test_a_first_row_that_cannot_be_names_is_data(rows, save):
    assert next(iter(hr.records(save("a.csv", table(rows))))) == dict(
        zip(["column_1", "column_2", "column_3"], rows[0], strict=True)
    )


@pytest.mark.parametrize(
    "rows",
    [
        [(("good", "bad")[n % 2], f"word{'s' * n}") for n in range(9)],
        [(f"img_{n}.jpg", "cat" * n) for n in range(1, 9)],
        [("a" * n, "One sentence of more than four words.") for n in range(1, 9)],
        [(0.5, 1.5, 2.5), *[(0.7, 1.2, 2.0)] * 8],
    ],
    ids=["label", "file names", "sentences", "doses"],
)
def test_a_first_row_that_may_be_either_is_refused_until_that_is_stated(rows, save):
    path = save("a.tsv", table(rows, "\t"))
    with pytest.raises(hr.InputError, match=r"line 1: .*header=False.*header=True"):
        values(path)
    assert (values(path, header=False), values(path, header=True)) == (rows, rows[1:])
    assert next(iter(hr.records(path, header=list("xyz")[: len(rows[0])])))["x"] == rows[0][0]


DATA = [(f"shop {n}", 10 + n, n + 0.5) for n in range(9)]
HEADER = ("shop", "sold", "mass")


@pytest.mark.parametrize(
    ("rows", "lines"),
    [
        ([HEADER, ("", "pieces", "kg"), *DATA], [2]),
        ([HEADER, ("Which shop?", "How many?", "How heavy?"), ("q1", "q2", "q3"), *DATA], [2, 3]),
        ([HEADER, *DATA, ("TOTAL:", 126, "")], [11]),
        ([HEADER, *DATA, (), ("", 126, 40.5), ()], [12]),
        ([HEADER, *DATA, ("Summe", 126, 40.5), ("Average", 14, 4.5)], [11, 12]),
    ],
)
def test_units_second_headers_and_totals_are_refused_by_their_lines_and_can_be_left_out(rows, lines, save):
    path = save("a.csv", table(rows))
    with pytest.raises(hr.InputError, match=rf"line {lines[0]}: .* skip_lines=\[{str(lines)[1:-1]}\]"):
        values(path)
    assert values(path, skip_lines=lines) == DATA
    assert len(values(path, schema=dict.fromkeys(HEADER, str))) == len(DATA) + len(lines)


def test_the_last_line_can_be_left_out_of_files_of_any_length(save):
    paths = [save(f"{n}.csv", table([HEADER, *DATA[:n], ("Total", 0, 0), ()])) for n in (4, 9)]
    assert values(paths, skip_lines=[-1]) == DATA[:4] + DATA


@pytest.mark.parametrize("cell", ["#DIV/0!", "#VALUE!", "#WERT!", "#NAME?", "Err:502", "#¡DIV/0!"])
def test_a_spreadsheets_error_is_a_null_among_numbers_and_itself_among_text(cell, save):
    assert values(save("a.csv", table([("a", "b"), (1.5, "x"), (cell, cell)]))) == [(1.5, "x"), (None, cell)]
    assert values(save("b.csv", "a\n1\nErr:999\n")) == [("1",), ("Err:999",)]


@pytest.mark.parametrize("delimiter", ",\t")
def test_last_columns_may_be_left_off_but_a_broken_or_cut_row_is_refused(delimiter, save):
    rows = [("id", "text", "note", "score"), (0, "a", "b", 4), (1, "c"), (2, "d", "e")]
    assert values(save("a.csv", table(rows, delimiter))) == [rows[1], (1, "c", "", None), (2, "d", "e", None)]
    for damaged in (table(rows, delimiter)[:-1], table([*rows[:3], ("broken", "e", 4), rows[1]], delimiter)):
        with pytest.raises(hr.InputError, match=r"line [34]: the row has [23] values"):
            values(save("b.csv", damaged))


def test_quotes_join_the_lines_of_a_tsv_file_unless_each_is_a_whole_row(save):
    rows = [("id", "text"), (1, '"We go,'), (2, "she said."), (3, 'Now."')]
    assert values(path := save("a.tsv", table(rows, "\t"))) == rows[1:]
    assert values(path, quoted=True) == [(1, "We go,\n2\tshe said.\n3\tNow.")]
    csv.writer(text := io.StringIO(), "excel-tab").writerows([rows[0], (1, "two\nlines")])
    assert values(save("b.tsv", text.getvalue())) == [(1, "two\nlines")]


def test_stated_types_are_obeyed_or_refused_by_column(save):
    schema = {"zip": str, "n": "int8", "day": pa.date32()}
    expected = [("10", 7, datetime.date(2024, 1, 2)), ("20", None, None)]
    assert values(save("a.csv", "zip,n,day\n10,007,2024-01-02\n20,NA,\n"), schema=schema) == expected
    assert (
        values(save("a.jsonl", '{"zip": 10, "n": 7, "day": "2024-01-02"}\n{"zip": "20"}\n'), schema=schema) == expected
    )
    for name, text in [
        ("b.csv", "n\n300\n"),
        ("c.csv", "n\n1.5\n"),
        ("b.jsonl", '{"n": 1.5}'),
        ("c.jsonl", '{"n": 300}'),
    ]:
        with pytest.raises(hr.InputError, match=r"'n' is not? int8"):
            values(save(name, text), schema={"n": "int8"})
    with pytest.raises(hr.UsageError, match="delimiter= means nothing"):
        hr.records(save("d.jsonl", "{}"), delimiter=";")


def test_stray_quotes_round_a_tab_merge_no_cells_and_swallow_no_rows(save):
    rest = [(0, f"one {n}", "two") for n in range(50)]
    rows = [(1, '"Hi.', 'No."'), *rest]
    assert values(save("a.tsv", table([("label", "s1", "s2"), *rows], "\t").encode())) == rows
    with pytest.raises(hr.InputError, match="line 2: quotes round a tab"):
        values(save("b.tsv", b'id\ttext\tnote\n1\t"Hi there\n2\tplain\tn\n3\tbye"\n4\tx\ty\n'))


@pytest.mark.parametrize(
    ("name", "text", "way_out"),
    [
        ("prose.csv", "text\nhello, world\nfoo, bar\n", "Put quotes round"),
        ("pairs.tsv", "Go.\tVa !\nRun now!\tCours !\nWho is it?\tQui ?\nStop.\tStop !\n", "header=False"),
        ("triples.tsv", "/m/a\t/film/by\t/m/xy\n/m/bc\t/tv/on\t/m/z\n/m/d\t/art/of\t/m/w\n", "header=False"),
        ("edges.tsv", "0\t1\n0\t2\n1\t5\n2\t3\n4\t9\n", "header=False"),
    ],
)
def test_a_first_row_is_not_lost_to_a_guess(name, text, way_out, save):
    with pytest.raises(hr.InputError, match=way_out):
        values(save(name, text.encode()))
