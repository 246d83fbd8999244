import codecs
import csv
import io
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from headrace.errors import InputError
from headrace.formats.text import cutting
from tests.formats.opening import open_text

HEADER = ["id", "name", "score"]
VALUES = [[1, "Zoë", 1.5], [2, 'Smith, "J"; Jr', -0.25], [3, "two\nlines", 1200.0], [4, "NA", 7.75]]
ROWS = [dict(zip(HEADER, row, strict=True)) for row in VALUES]


def written(rows=(HEADER, *VALUES), lineterminator="\n", **options):
    text = io.StringIO()
    for row in rows:
        line = io.StringIO()
        csv.writer(line, **options).writerow(row)
        text.write(line.getvalue().removesuffix("\r\n") + lineterminator)
    return text.getvalue()


CLEAN = written()
SAVED = {
    "clean": CLEAN,
    "bom": codecs.BOM_UTF8 + CLEAN.encode(),
    "crlf": written(lineterminator="\r\n"),
    "cr": written(lineterminator="\r"),
    "cr cr lf": written(lineterminator="\r\r\n"),
    "no final newline": CLEAN.rstrip(),
    "all quoted": written(quoting=csv.QUOTE_ALL),
    "semicolons": written(delimiter=";"),
    "tabs": written(delimiter="\t"),
    "bars": written(delimiter="|"),
    "decimal commas": written(delimiter=";").replace(".", ","),
    "sep line": "sep=:\r\n" + written(delimiter=":"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-16 unmarked": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "blank rows": "\n\n" + written(lineterminator="\n\n  \n"),
    "rows of separators": ",,\n" + written(lineterminator="\n,,\n"),
    "title": "Results\n" + CLEAN,
    "title with commas": "Results, March\n\n" + CLEAN,
    "title from a spreadsheet": "Results;;\nExported;today;\n;;\n" + written(delimiter=";"),
    "centred title": ",Results,\n" + CLEAN,
    "title with a stray quote": '"Best" results\n' + CLEAN,
    "comments": "# made by a, b, c\n# today\n" + CLEAN,
    "padded header": written([[" id", "name ", " score "], *VALUES]),
    "spaces after commas": 'id, name, score\n1, Zoë, 1.5\n2,"Smith, ""J""; Jr", -0.25\n'
    '3, "two\nlines" , 1200\n4, NA, 7.75',
    "trailing separators": written(lineterminator=",,\n"),
    "trailing separator in the header": written([[*HEADER, ""], *VALUES]),
    "trailing separators in the rows": written([HEADER, *([*row, ""] for row in VALUES)]),
    "joined with cat": written([HEADER, *VALUES[:2]]) + "\ufeff" + written([HEADER, *VALUES[2:]]),
}


@pytest.mark.parametrize("way", SAVED)
def test_files_as_people_save_them_read_like_the_clean_one(way, save, read):
    assert repr(read(save("a.csv", SAVED[way]))) == repr(ROWS)


@pytest.mark.parametrize(
    ("way", "words"),
    [
        ("title", "'Results' above it is skipped"),
        ("semicolons", "separated by semicolons"),
        ("decimal commas", "decimal marks"),
        ("windows-1252", "1252"),
        ("utf-16", "read as utf-16"),
        ("rows of separators", "separators or spaces are skipped, from line 3"),
        ("joined with cat", "repeat the header are skipped, from line 4"),
    ],
)
def test_each_guess_is_noted(way, words, save):
    assert words in " ".join(open_text([save("a.csv", SAVED[way])], None, 1).notes)


def test_a_clean_file_has_no_notes(save):
    assert open_text([save("a.csv", CLEAN)], None, 1).notes == []


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "", "-3", "NA"], [1, None, -3, None]),
        (["1", "2.5", "1e3", "-inf", "1e100", ".5"], [1.0, 2.5, 1000.0, -math.inf, 1e100, 0.5]),
        (["1", "NaN"], [1.0, math.nan]),
        (["+1", " -1 ", " "], [1, -1, None]),
        (["9007199254740993", "-9223372036854775808"], [2**53 + 1, -(2**63)]),
        (["TRUE", "false", ""], [True, False, None]),
        ([" true", "False"], [True, False]),
        *(
            (cells, cells)
            for cells in (
                ["1", "007"],
                ["1.5", "-01.5"],
                ["1", "9223372036854775808"],
                ["1", "1" * 400],
                ["0.5", "9007199254740993"],
                ["1", "0x10"],
                ["1", "12e3456"],
                ["1", "+4915112345678"],
                ["1", "6,22"],
                ["1", "1,234.50"],
                ["1", "٣"],
                ["1", "true"],
                ["NA", "null", "", " US "],
                ["NA", "NA"],
                ["2024-01-02", "2024-01-03"],
            )
        ),
    ],
)
def test_a_column_gets_the_type_that_changes_none_of_its_values(cells, values, save, read):
    path = save("a.csv", written([["key", "value"], *(["k", cell] for cell in cells)]))
    assert repr([row["value"] for row in read(path)]) == repr(values)


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("a;b\n1,234;2,5\n", [{"a": 1.234, "b": 2.5}]),
        ("a;b\n1.234;2,5\n", [{"a": "1.234", "b": 2.5}]),
        ("a;b\n1.234;2.5\n", [{"a": 1.234, "b": 2.5}]),
        ("a;b\n1,234;2\n", [{"a": "1,234", "b": 2}]),
    ],
)
def test_a_mark_that_may_group_thousands_is_not_guessed_at(text, rows, save, read):
    assert read(save("a.csv", text)) == rows


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("late", "convert"), [("2.5", float), ("007", str), ("unknown", str)])
@pytest.mark.usefixtures("small_pieces")
def test_a_type_that_shows_late_holds_for_every_block_and_file(late, convert, threads, save, read, monkeypatch):
    cells = [*map(str, range(600)), late]
    early = save("a.csv", written([["key", "value"], *(["k", cell] for cell in cells[:300])]))
    later = save("b.csv", written([["value", "key"], *([cell, "k"] for cell in cells[300:])]))
    values = [row["value"] for row in read(early, later, threads=threads)]
    assert repr(values) == repr(list(map(convert, cells)))
    if convert is str:
        assert (
            f"b.csv, line 302: column 'value' is read as text, since '{late}'"
            in (open_text([early, later], None, threads).notes[0])
        )


def test_empty_and_repeated_names_lose_no_column(save, read):
    assert read(save("a.csv", ",a,a,a_2,\n1,2,3,4,\n")) == [{"column_1": 1, "a": 2, "a_3": 3, "a_2": 4}]


@pytest.mark.parametrize(
    "text",
    [
        "text\nhello\na;b\nc|d\n",
        'text\n"a, b"\n""\n \nc\n',
        "country,2019,2020\nPeru,a,b\n",
        "id,tags\nx,a|b|c\ny,d|e|f\n",
        'item,size\ndisk,5" wide\ntape,"a ""b"""\nrod,7"\n',
        "tags\na|b\nc|d\n",
        "#tag\n#one\n#two\nthree\nfour\n",
        "#id,colour\n#f00,red\n#0f0,green\nx,y\n",
        "#id,name\nx,y\nz,w\n",
        "a,b\n\ufeffx,y\n",
    ],
)
def test_plain_files_that_invite_a_wrong_guess_read_as_the_csv_module_reads_them(text, save, read):
    assert read(save("a.csv", text)) == list(csv.DictReader(io.StringIO(text)))


@pytest.mark.parametrize("header", ["0,1,2", "id,2019,2020", ",1,5", "id,1,2"])
def test_positions_and_years_may_name_columns(header, save, read):
    assert [list(row.values()) for row in read(save("a.csv", f"{header}\n7,8,9\n"))] == [[7, 8, 9]]


def test_tsv_without_quoting_keeps_its_quotes(save, read):
    text = 'id\ttext\nx\t"Yes," he said\ny\t"unfinished\nz\tend\n'
    assert read(save("a.tsv", text)) == list(csv.DictReader(io.StringIO(text), delimiter="\t", quoting=csv.QUOTE_NONE))


CELL = st.text('ab,;\t"\n\r é1', max_size=12).map(lambda cell: f"x{cell}") | st.just("x" + 'long\n"' * 200)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.integers(1, 4).flatmap(lambda n: st.lists(st.lists(CELL, min_size=n, max_size=n), min_size=1, max_size=40)),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-16", "cp1252"]),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
)
@pytest.mark.usefixtures("small_pieces")
def test_whatever_the_csv_module_writes_comes_back(rows, ending, encoding, delimiter, quoting, save, read):
    if delimiter == "\t":  # Quoted tabs and line ends could make two whole rows of one, which is how they are read.
        rows = [[cell.replace("\t", " ") for cell in row] for row in rows]
    header = list("pqrs")[: len(rows[0])]
    text = written([header, *rows], ending, delimiter=delimiter if len(header) > 1 else ",", quoting=quoting)
    assert read(save("a.csv", text.encode(encoding))) == [dict(zip(header, row, strict=True)) for row in rows]


GOOD = 'a,b\n"x\ny",1\n' + "x,1\n" * 300


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GOOD + "x\nx,1\n", "line 304: the row has 1 value separated by commas, but the header has 2: 'x'"),
        (GOOD.replace("\n", "\r\n") + "x,1,2\r\n", "line 304: the row has 3 values"),
        (GOOD.replace("\n", "\r") + "x,1,2\r", "line 304: the row has 3 values"),
        (GOOD + 'x,"open\nx,1\n', "line 304: a quote opens here and is never closed"),
        (GOOD + 'x,"open\nx,"shut"\n', "line 304: a quoted value goes on after its closing quote"),
        (GOOD + "x," + "\0" * 40, "line 304: a run of zero bytes"),
        ((GOOD + "привет,1\n").encode("cp1251"), "line 304: byte 0xEF is not UTF-8"),
        ((GOOD + "é,1\n").encode() + b"\xe9,1\n", "line 305: byte 0xE9 is not UTF-8"),
        ("é".encode() + (GOOD + "é,1\n").encode("cp1252"), "from here the text is windows-1252"),
        (GOOD.encode("utf-16")[:-1], "line 303: this is not valid utf-16"),
        ("text\nhello, world\n", "line 2: the row has 2 values"),
        ("a,b\nrow1,x,y\nrow2,x,y\n", "line 2: the row has 3 values"),
        ("a,b\nx,y,z,w\nx,y,z,w\n", "line 2: the row has 4 values"),
        ("text\nhello, world\nwell, then\nso, so\nbye\n", "line 2: the row has 2 values"),
        ("price\n1,5\n2,5\n", "line 2: the row has 2 values"),
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n", "line 1: '5.1,3.5,setosa' looks like data"),
        (b"PK\x03\x04" + bytes(50), "Excel workbook"),
    ],
    ids=range(17),
)
@pytest.mark.usefixtures("small_pieces")
def test_a_fault_is_named_with_its_file_and_line(content, message, save):
    with pytest.raises(InputError, match=rf"bad\.csv, .*{message}"):
        open_text([save("bad.csv", content)], None, 2)


@pytest.mark.usefixtures("small_pieces")
def test_an_open_quote_does_not_pull_the_whole_file_into_memory(save, monkeypatch):
    monkeypatch.setattr(cutting, "LONGEST_RECORD", 2000)
    with pytest.raises(InputError, match="line 304: the record that starts here is longer than 2 kB"):
        open_text([save("a.csv", GOOD + 'x,"open\n' + "x,1\n" * 5000)], None, 1)


def test_a_column_that_a_file_lacks_is_null_unless_it_is_only_spelt_differently(save, read):
    paths = save("a.csv", "x,y\n1,2\n"), save("b.csv", "x,z\n3,a\n")
    assert read(*paths) == [{"x": 1, "y": 2, "z": None}, {"x": 3, "y": None, "z": "a"}]
    with pytest.raises(InputError, match=r"c\.csv has the column 'Y' where .*a\.csv has 'y'"):
        read(paths[0], save("c.csv", "x,Y\n1,2\n"))


@pytest.mark.parametrize(
    "cell", ["x" + "\r\n" * 60, 'some text\0"\0, and more\0', "x" * 300_000], ids=["crlf", "nul", "long"]
)
@pytest.mark.parametrize("shift", ["", "x"])
def test_values_survive_wherever_a_large_file_is_cut(cell, shift, save, read):
    rows = [[shift + "first", "row"], *[[cell, cell]] * (300_000 // len(cell))]
    assert [list(row.values()) for row in read(save("a.csv", written([["a", "b"], *rows])))] == rows


def test_a_header_that_only_its_place_vouches_for_is_noted(save):
    (note,) = open_text([save("a.csv", "cat,on a mat\ndog,in a fog\n")], None, 1).notes
    assert "line 1 is a header. It is read as one, with the names 'cat, on a mat'" in note
    assert not open_text([save("b.csv", "pet,legs\ndog,4\n")], None, 1).notes
