"""Each limit on input in docs/limits.md, and the faults that fuzzing and review have found."""

import json
import os

import numpy as np
import pyarrow.json
import pytest
import zarr

import headrace as hr
from headrace.cli.recipe import parse_call, read_recipe
from headrace.formats.text.delimited import name_columns
from headrace.storage import documents
from headrace.units import parse_duration, parse_size
from tests.compatibility.make import FIXTURES
from tests.recordings.made import noise, openephys, spikeglx
from tests.support import python
from tests.tables.made import save

X = noise(50, 4)


def change(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture
def inputs(tmp_path):
    """By the name of its metadata: what to open, and that file."""
    raw, job = spikeglx(tmp_path / "glx", X), hr.recording(X, rate=30_000)
    folder = openephys(tmp_path / "oe", {"s": (30_000, list("abcd"), X)})
    job.write(tmp_path / "ours.bin", durable=False)
    job.write(tmp_path / "x.cbin", durable=False)
    (tmp_path / "x.cbin.json").unlink()
    root = zarr.open_group(store := tmp_path / "x.zarr", attributes={"sampling_frequency": 1, "num_segments": 1})
    root.create_array("traces_seg0", data=X, chunks=(10, 4))
    root.create_array("channel_ids", data=np.arange(4))
    return {
        "meta": (raw, raw.with_suffix(".meta")),
        "oebin": (folder, folder / "structure.oebin"),
        "ch": (tmp_path / "x.cbin", tmp_path / "x.ch"),
        "sidecar": (tmp_path / "ours.bin", tmp_path / "ours.bin.json"),
        "group": (store, store / "zarr.json"),
        "array": (store, store / "traces_seg0" / "zarr.json"),
        "ids": (store, store / "channel_ids" / "zarr.json"),
    }


def test_metadata_that_is_too_large_or_too_deep_is_refused(inputs):
    for name, (path, metadata) in inputs.items():
        sound, ours = metadata.read_bytes(), name not in ("meta", "oebin", "ch")
        os.truncate(metadata, 1_000_000_001 if ours else 64_000_001)
        with pytest.raises(hr.InputError, match="json is damaged" if name == "sidecar" else "the most for such a file"):
            hr.recording(path)
        if name != "meta":
            metadata.write_bytes(sound.rstrip()[:-1] + b', "x": ' + b"[" * 100 + b"]" * 100 + b"}")
            with pytest.raises(hr.InputError, match="json is damaged" if name == "sidecar" else "more than 100 deep"):
                hr.recording(path)
        metadata.write_bytes(sound)
        assert hr.recording(path).samples == 50


def test_a_document_may_be_just_as_deep_as_the_limit():
    assert documents.parse_json("[" * 100 + "]" * 100)
    for depth in (101, 100_000):
        with pytest.raises(documents.Misfit, match="more than 100 deep"):
            documents.parse_json("[" * depth + "]" * depth)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="it needs a named pipe")
def test_a_pipe_in_the_place_of_metadata_is_not_waited_for(tmp_path):
    X.tofile(tmp_path / "x.bin")
    os.mkfifo(tmp_path / "x.bin.json")
    np.testing.assert_array_equal(hr.recording(tmp_path / "x.bin", rate=1, channels=4).read(), X)


def grid(*shape):
    return {"name": "regular", "configuration": {"chunk_shape": shape}}


def test_metadata_that_promises_too_much_or_has_the_wrong_shape_is_named(inputs):
    for name, fields, problem in [
        ("ch", {"n_channels": 65_537}, "n_channels is 65537, which is not a whole number from 1 to 65,536"),
        ("ch", {"chunk_bounds": [0, 10**12]}, "puts 1,000,000,000,000 samples of 4 channels in"),
        ("ch", {"sample_rate": 1e-300}, "not a rate from 1e-6 to 1e12 Hz"),
        ("ch", {"dtype": "(,"}, "not a type of number"),
        ("oebin", {"continuous": [{"folder_name": "\0"}]}, r"continuous\[0\].folder_name .* not a path"),
        ("group", {"attributes": {"sampling_frequency": 1, "num_segments": 100_001}}, "from 1 to 100,000"),
        ("array", {"shape": [50_000_001, 4]}, "has 5,000,001 chunks, and the most is 5,000,000"),
        ("array", {"chunk_grid": grid(2**28 + 1, 4)}, "has 2.15 GB in a row of chunks"),
        ("array", {"shape": [50, 65_537]}, "not samples by channels"),
        ("ids", {"shape": [10**12]}, "channel_ids has the shape"),
        ("sidecar", {"properties": {"../../x": [0] * 4}}, "not the name of a file"),
        ("sidecar", {"positions": [[0]] * 4}, "positions do not fit"),
        ("sidecar", {"counts": {"clipped": "many"}}, "counts.clipped is 'many'"),
        ("sidecar", {"version": "1"}, "damaged: its version is '1'"),
    ]:
        path, metadata = inputs[name]
        sound = metadata.read_bytes()
        change(metadata, **fields)
        with pytest.raises(hr.InputError, match=problem):
            hr.recording(path)
        metadata.write_bytes(sound)


def test_a_zarr_output_is_not_read_short_on_its_sidecars_word(tmp_path):
    hr.recording(X, rate=1).write(path := tmp_path / "x.zarr", durable=False)
    attributes = json.loads((path / "zarr.json").read_text())["attributes"]
    attributes["headrace"]["samples"] -= 1
    change(path / "zarr.json", attributes=attributes)
    with pytest.raises(hr.InputError, match="does not give its 49 samples"):
        hr.recording(path)


def test_a_list_of_saved_channels_is_not_expanded_without_end(tmp_path):
    with pytest.raises(hr.InputError, match="lists more than 65,536 channels"):
        hr.recording(spikeglx(tmp_path, X, snsSaveChanSubset=",".join(["0:60000"] * 10_000)))


@pytest.mark.parametrize(
    ("header", "problem"),
    [
        (" " * 140_000, "the limit of 131,072"),
        ("{'descr': '<i2', 'fortran_order': False, 'shape': (0, 4611686018427387904, 9)}", "in its header"),
        ("{'descr': ('<i2', 2), 'fortran_order': False, 'shape': (0,)}", "no array has the type"),
        ("-" * 50_000 + "1", "in its header"),
    ],
    ids=["long", "vast", "subarray", "deep"],
)
def test_an_impossible_npy_header_is_named(tmp_path, header, problem):
    (path := tmp_path / "x.npy").write_bytes(b"\x93NUMPY\2\0" + len(header).to_bytes(4, "little") + header.encode())
    for opening in (lambda: list(hr.records(path)), lambda: hr.recording(path, rate=1)):
        with pytest.raises(hr.InputError, match=problem):
            opening()


def test_npy_fields_beyond_latin_1_keep_their_names(tmp_path):
    with pytest.warns(UserWarning, match="format 3.0"):
        np.save(tmp_path / "x.npy", np.array([(1, 2)], [("λ", "i2"), ("größe", "i2")]))
    assert list(hr.records(tmp_path / "x.npy")) == [{"λ": 1, "größe": 2}]


def test_npy_text_that_holds_no_characters_is_named(tmp_path):
    np.save(tmp_path / "x.npy", np.array([2**31 - 1] * 4, np.uint32).view("U2"))
    for pipeline in (hr.records(tmp_path / "x.npy"), hr.records(tmp_path / "x.npy").batch(2)):
        with pytest.raises(hr.InputError, match=r"x\.npy is damaged: .* no character"):
            list(pipeline)


def test_an_arrow_stream_without_its_optional_marker_opens_as_the_error_advises(tmp_path):
    path = save(pyarrow.table({"n": [1, 2]}), tmp_path / "x", "stream")
    path.write_bytes(content := path.read_bytes()[:-8])
    with pytest.raises(hr.InputError, match="append the bytes FFFFFFFF00000000"):
        list(hr.records(path))
    path.write_bytes(content + bytes.fromhex("FFFFFFFF00000000"))
    assert list(hr.records(path)) == [{"n": 1}, {"n": 2}]


def test_a_row_of_too_many_values_is_refused(tmp_path):
    (tmp_path / "x.csv").write_text("a," * 500_000 + "a\n")
    with pytest.raises(hr.InputError, match="line 1: the row has more than 500,000 values"):
        list(hr.records(tmp_path / "x.csv"))


def test_rows_with_too_many_keys_between_them_are_refused(tmp_path):
    (tmp_path / "x.jsonl").write_text(json.dumps(dict.fromkeys(map(str, range(100_001)))) + "\n{}\n")
    with pytest.raises(hr.InputError, match="over 100,000 different keys"):
        list(hr.records(tmp_path / "x.jsonl"))


def test_a_long_run_of_digits_and_many_equal_names_take_no_quadratic_time(tmp_path):
    """Each took hours."""
    (tmp_path / "x.csv").write_text(f"a,b\n{(cell := '1' * 900_000 + 'x')},2\n")
    assert list(hr.records(tmp_path / "x.csv")) == [{"a": cell, "b": 2}]
    assert name_columns(["a"] * 200_000)[-1] == "a_200000"


def test_nesting_cannot_be_hidden_from_the_guard_of_arrows_stack(tmp_path):
    depth = 60_000
    (tmp_path / "a.jsonl").write_text(f'{{"a": "{"]" * depth}", "b": {"[" * depth}{"]" * depth}}}\n')
    (tmp_path / "b.jsonl").write_text('{"a":\n' * depth + "{" + "}" * (depth + 1) + "\n")
    code = """if True:
        import sys, headrace as hr
        for path in sys.argv[1:]:
            try:
                list(hr.records(path))
            except hr.InputError as error:
                print(error)
    """
    first, second = python(code, *sorted(tmp_path.iterdir())).splitlines()
    assert "a.jsonl, line 1: a number is too long, or the nesting too deep" in first
    assert "b.jsonl, line 1: this is not valid JSON" in second


def test_keys_that_begin_to_sprawl_late_in_a_piece_are_never_made_columns(tmp_path, monkeypatch):
    rows = [{"id": n, "map": {"k": 1}} for n in range(1500)] + [{"id": n, "map": {f"k{n}": 1}} for n in range(6000)]
    (tmp_path / "x.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    widths, read_json = [], pyarrow.json.read_json
    monkeypatch.setattr(
        pyarrow.json, "read_json", lambda *given: widths.append((table := read_json(*given)).nbytes) or table
    )
    assert [row["id"] for row in hr.records(tmp_path / "x.jsonl", ["id"])] == [row["id"] for row in rows]
    assert max(widths) < 1e6


def test_a_saved_data_set_with_a_damaged_state_is_named(tmp_path):
    (tmp_path / "state.json").write_text('{"_data_files": [{"filename": "a.arrow"}], "_format_columns": 3}')
    with pytest.raises(hr.InputError, match=r"state\.json is damaged: its _format_columns is 3"):
        list(hr.records(tmp_path))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("#" * 1_000_001, "more than 1 MB"),
        ("a = " + "[" * 101 + "]" * 101, "more than 100 deep"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("a = " + "9" * 5000, "not valid TOML"),
        ("[input]\nstream = 3", r"In \[input\] of .*stream is 3, which is not text"),
    ],
    ids=["large", "deep", "deeper", "digits", "type"],
)
def test_a_recipe_past_its_limits_is_named(tmp_path, text, problem):
    (tmp_path / "lab.toml").write_text(text)
    with pytest.raises(hr.UsageError, match=problem):
        read_recipe(tmp_path / "lab.toml")


def test_what_is_typed_has_limits_too(tmp_path):
    assert (parse_size(2**63 - 1), parse_duration("1h30m"), parse_duration("9" * 400 + "s")) == (2**63 - 1, 5400, None)
    for size in (2**63, 10**5000, "9" * 20 + "TB"):
        with pytest.raises(hr.UsageError, match="Give a positive number of bytes"):
            parse_size(size)
    with pytest.raises(hr.UsageError, match="not a step with plain values"):
        parse_call("whiten(" + "-" * 50_000 + "1)")
    for step in (f"highpass({10**400})", f"phase_shift([{10**400}, 0, 0, 0])", f"astype('{'9' * 5000}')"):
        with pytest.raises(hr.UsageError):
            parse_call(step).apply(hr.recording(X, rate=30_000))
    for name in (
        "{index:9999999999}",
        "{index:{index}}",
        "{index:300}",
        "{index:c}",
        "\0{index}",
        "x/" * 2100 + "{index}",
    ):
        with pytest.raises(hr.UsageError, match="cannot be used"):
            hr.items([1]).write_each(f"{tmp_path}/{name}", print)
    assert not list(tmp_path.iterdir())


def test_what_is_not_a_sound_report_is_named():
    sound = json.loads((FIXTURES / "1" / "report.json").read_text())
    for given, problem in [
        (sound | {"seconds": 1e308}, "its seconds is 1e.308"),
        (sound | {"stages": [{}]}, r"lacks 'stages\[0\].name'"),
        ([], "not a report"),
    ]:
        with pytest.raises(hr.InputError, match=problem):
            hr.Report.from_json(json.dumps(given))
    with pytest.raises(hr.UsageError, match="Read the file first"):
        hr.Report.from_json(FIXTURES / "1" / "report.json")
