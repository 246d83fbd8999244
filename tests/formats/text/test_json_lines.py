import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from headrace.errors import InputError
from headrace.formats.text import json_lines
from tests.formats.opening import open_text

ROWS = [
    {"id": 1, "text": "Zoë", "day": "2024-01-02", "ids": [1, 2], "meta": {"at": "2024-01-02 03:04:05", "ok": True}},
    {"id": 2, "text": "null", "day": "2024-01-03", "ids": [], "meta": None},
]


def lines(rows, ending="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + ending for row in rows)


SAVED = {
    "clean": lines(ROWS),
    "bom": lines(ROWS).encode("utf-8-sig"),
    "crlf": lines(ROWS, "\r\n"),
    "cr": lines(ROWS, "\r"),
    "blank lines and indents": "\n" + lines(ROWS, "\n \n\t"),
    "no final newline": lines(ROWS).rstrip(),
    "utf-16": lines(ROWS).encode("utf-16"),
    "windows-1252": lines(ROWS).encode("cp1252"),
    "joined with cat": b"".join(lines([row]).encode("utf-8-sig") for row in ROWS),
}


@pytest.mark.parametrize("way", SAVED)
def test_files_as_people_save_them_read_like_the_clean_one(way, save, read):
    assert read(save("a.jsonl", SAVED[way])) == ROWS


@pytest.mark.parametrize(
    "values",
    [
        [2**53 + 1, -(2**63)],
        [1, 2**64 - 1],
        [-1, 2**63],
        [1, 10**30 + 1],
        [[2**64 + 1], [None, 3]],
        [1e300, 1, 0.1],
        [float("inf"), 1.5],
        [[None, None], [None, 1], None],
        [[None, None], [None]],
        [{}, {}],
        ["a\u2028b\x85c", "\0"],
    ],
    ids=str,
)
def test_awkward_values_equal_pythons(values, save, read):
    assert [row["v"] for row in read(save("a.jsonl", lines({"v": value} for value in values)))] == values


def test_nan_is_read_and_the_slower_parser_is_noted(save, rows_of):
    blocks = open_text([save("a.jsonl", '{"a": NaN}\n{"a": 1, "a": 2}\n')], None, 1)
    assert repr(rows_of(blocks)) == "[{'a': nan}, {'a': 2.0}]"
    assert "key twice, the last value is read, from line 2" in blocks.notes[0]
    assert "slower to read" in blocks.notes[1]


@pytest.mark.usefixtures("small_pieces")
def test_types_and_keys_that_show_late_hold_for_every_block_and_file(save, read):
    early = save("a.jsonl", lines([{"n": 1, "later": None, "list": [], "in": {"x": 1}}] * 100))
    last = {"n": 0.5, "later": "x", "list": [[1]], "in": {"x": None, "y": "z"}, "new": True}
    first = {"n": 1.0, "later": None, "list": [], "in": {"x": 1, "y": None}, "new": None}
    assert repr(read(early, save("b.jsonl", lines([last])))) == repr([first] * 100 + [last])


LEAVES = [st.booleans(), st.integers(-(2**70), 2**70), st.floats(allow_nan=False), st.text(max_size=8)]
SHAPES = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        inner.map(lambda item: st.lists(st.none() | item, max_size=3))
        | st.dictionaries(st.sampled_from("abé"), inner, max_size=2).map(st.fixed_dictionaries)
    ),
    max_leaves=4,
)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(values=SHAPES.flatmap(lambda shape: st.lists(st.none() | shape, min_size=1, max_size=15)))
@pytest.mark.usefixtures("small_pieces")
def test_whatever_the_json_module_writes_comes_back(values, save, read):
    rows = [{"v": value, "filler": "x" * 100} for value in values]
    assert read(save("a.jsonl", lines(rows))) == rows


GOOD = '{"a": 1, "b": {"c": [1]}}\n' * 100


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GOOD + '{"a": 1,}\n' + GOOD, "line 101: this is not valid JSON"),
        (GOOD + '{"a": "cu', "line 101: this is not valid JSON"),
        (GOOD + '{"a": 1}{"a": 2}\n', "line 101: this is not valid JSON .Extra data at column 9"),
        (GOOD + '{"a":\n1}\n', "line 101: this is not valid JSON"),
        (GOOD + "\nnull\n", "line 102: 'null' is not an object"),
        ("[1, 2]\n[3]\n", r"line 1: '\[1, 2\]' is not an object"),
        ('{"a": 0.5}\n{"a": 9007199254740993}\n', "line 2: 'a' holds an integer too large for a float"),
        (GOOD + '{"d": "\\ud83d"}\n', "line 101: 'd' holds half of a UTF-16 pair"),
        (GOOD + '{"d": 1' + "0" * 40 + "}\n", "line 101: 'd' holds an integer of more than 38 digits"),
        (GOOD + '{"d": ' + "[" * 80 + "]" * 80 + "}\n", "line 101: .* nested more than 60 deep"),
        (GOOD + '{"d": ' + "[" * 100_000 + "]" * 100_000 + "}\n", "line 101: .*nesting too deep"),
        (json.dumps([{"a": 1}] * 99, indent=1)[:-1], "line 298: the file ends before its array does"),
        (json.dumps([{"a": 1}] * 99, indent=1)[:-5], "line 297: the file ends before its array does"),
        (json.dumps([*[{"a": 1}] * 99, 7], indent=1), r"line 299: '7\]' is no object"),
        ('[{"a": 1}]\n[{"a": 2}]\n', "line 1: more follows the end of the array"),
        (json.dumps([{"a": 1}] * 99, indent=1).replace("1\n }\n]", "1,\n }\n]"), "line 296: this is not valid JSON"),
    ],
    ids=range(16),
)
@pytest.mark.usefixtures("small_pieces")
def test_a_fault_is_named_with_its_file_and_line(text, message, save):
    with pytest.raises(InputError, match=rf"bad\.json, {message}"):
        open_text([save("bad.json", text)], None, 2)


@pytest.mark.usefixtures("small_pieces")
def test_a_key_of_mixed_types_is_text_with_json_for_all_but_strings(save, read):
    early = save("a.jsonl", lines([{"x": n, "y": "yes", "z": {"deep": [n]}} for n in range(50)]))
    later = save("b.jsonl", lines([{"x": 50, "y": {"kg": [1.5, "é"]}, "z": {"deep": [True, "a", None]}}]))
    rows = read(early, later)
    assert rows[7] == {"x": 7, "y": "yes", "z": {"deep": ["7"]}}
    assert (json.loads(rows[50]["y"]), rows[50]["z"]) == ({"kg": [1.5, "é"]}, {"deep": ["true", "a", None]})


@pytest.mark.parametrize("indent", [None, 2, "\t"])
@pytest.mark.parametrize("in_array", [True, False])
@pytest.mark.usefixtures("small_pieces")
def test_an_array_and_objects_over_several_lines_give_what_the_json_module_does(indent, in_array, save, read):
    rows = [{"n": n, "text": 'a "}, {" \\' + "]" * (n % 3), "in": [{"x": {"y": n}}]} for n in range(200)]
    text = json.dumps(rows, indent=indent) if in_array else "\n".join(json.dumps(row, indent=indent) for row in rows)
    assert read(save("a.json", text.replace("\n", "\r\n").encode("utf-8-sig"))) == rows
    assert read(save("b.json", " [ ]\n")) == []


def test_a_file_that_shares_no_key_with_the_first_is_refused(save, read):
    with pytest.raises(InputError, match=r"info\.json has the columns \['version'\]"):
        read(save("a.jsonl", '{"x": 1}\n'), save("info.json", '{"version": 1}'))


def test_objects_that_serve_as_maps_are_refused_and_can_be_left_out(save, read, monkeypatch):
    monkeypatch.setattr(json_lines, "MOST_KEYS", 100)
    path = save("a.jsonl", lines({"n": n, "map": {f"k{n}": 1}} for n in range(1000)))
    with pytest.raises(InputError, match=r"line 1: 'map' holds objects with more than .* different keys"):
        read(path)
    assert read(path, columns=["n"]) == [{"n": n} for n in range(1000)]


def test_rows_with_no_keys_are_still_rows(save, read):
    assert read(save("a.jsonl", "{}\n{}\n")) == [{}, {}]
