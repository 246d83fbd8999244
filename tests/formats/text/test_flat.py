"""The quick parser gives what Python's own `json` and `csv` give, or leaves the text to Arrow."""

import csv
import io
import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.formats.text import flat

TEXT = st.text(st.sampled_from('a,;"\\\n\r\t é€😀/\x01'), max_size=80) | st.text(max_size=40)
WHOLE = st.integers(-(10**18) + 1, 10**18 - 1)
REAL = st.floats(1e-90, 1e15, exclude_max=True).map(lambda x: round(x, 3) if hash(x) % 2 else -x)
SCHEMA = pa.schema({"text": pa.string(), "whole": pa.int64(), "real": pa.float64(), "flag": pa.bool_()})
ROW = st.fixed_dictionaries({"text": st.none() | TEXT}, optional={"whole": WHOLE, "real": REAL, "flag": st.booleans()})


@given(st.lists(ROW, min_size=1, max_size=8), st.booleans(), st.sampled_from(["\n", "\r\n"]))
def test_json_lines_come_back(rows, escaped, ending):
    text = "".join(json.dumps(row, ensure_ascii=escaped) + ending for row in rows).encode()
    batch = flat.json_batch(text, len(rows) + 1, SCHEMA, is_whole=True)
    assert batch.to_pylist() == [dict.fromkeys(SCHEMA.names) | row for row in rows]


@pytest.mark.parametrize(
    "line",
    [
        *(f'{{"whole": {value}}}' for value in ("1.5", "01", "+1", "-", '"1"', "9223372036854775808", "[1]", "1 2")),
        *(f'{{"real": {value}}}' for value in ("1.", ".5", "1e", "1e400", "NaN", "9007199254740993", "true")),
        *(f'{{"text": {value}}}' for value in ("1", r'"\ud83d"', r'"\x41"', r'"\u12"', '"open', '"a\tb"', "nul")),
        *('{"flag": 1}', '{"other": 1}', '{"whole": 1,}', '{"whole": 1} x', '{"whole" 1}', '{"whole": 1', "[1]"),
    ],
)
def test_json_that_does_not_fit_is_left_alone(line):
    assert flat.json_batch(f'{{"whole": 1}}\n{line}\n'.encode(), 3, SCHEMA, is_whole=True) is None


@given(
    st.lists(st.tuples(TEXT, WHOLE, REAL), min_size=1, max_size=8),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_csv_comes_back(rows, delimiter, quoting):
    csv.writer(file := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(rows)
    text = file.getvalue().encode()
    words, wholes, reals = flat.csv_cells(text, len(rows) + 1, delimiter, True, [0, 1, 2])
    columns = words.strings(), wholes.numbers(pa.int64()), reals.numbers(pa.float64())
    assert list(zip(*(column.to_pylist() for column in columns), strict=True)) == rows
    assert flat.csv_boundary(text + b'"cut\nshort', delimiter) == len(text)


@given(st.lists(st.sampled_from([b"\r", b"\n", b"x" * 31]), min_size=1, max_size=200).map(b"".join))
def test_line_ends_are_counted_as_splitlines_counts_them(text):
    assert flat.line_ends(text) == len((text + b".").splitlines()) - 1


@given(st.lists(st.sampled_from(['"', '""', ",", "\n", "\r\n", "a", ',"', '",', "a" * 29, "a" * 61]), min_size=1))
def test_the_boundary_is_the_one_that_a_loop_over_the_quotes_finds(parts):
    text, end, inside = "".join(parts), 0, False
    for at, letter in enumerate(text):
        if letter == '"':
            inside = not inside
            if (text[max(0, at - 1) : at] if inside else text[at + 1 : at + 2]) == "a":
                end = None
                break
        end = at + 1 if letter == "\n" and not inside else end
    assert flat.csv_boundary(text.encode(), ",") == end
    assert flat.line_ends(text.encode()) == text.count("\n")
