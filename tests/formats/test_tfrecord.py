"""`tf.train.Example` in TFRecord and ArrayRecord, against protobuf and against files that TensorFlow wrote."""

import datetime
import gzip
import itertools
import json
import random
import shutil
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from google.protobuf.message import DecodeError

import headrace as hr
from headrace.extend.testing import check_record_format
from headrace.formats import tfrecord
from headrace.formats.example_records import ExampleRecords
from headrace.formats.tfrecord import TFRecord, encode_records
from headrace.storage.byte_source import byte_source
from tests.formats.examples import UnpackedExample, framed, parsed, serialized, unframed
from tests.support import headrace

MADE = Path(__file__).with_name("tensorflow")
MADE_ROWS = [
    {"id": n - 3, "score": n / 4, "text": f"row {n}".encode(), "tokens": list(range(1 + n % 3))} for n in range(20)
]
KINDS = {"ints": int, "floats": float, "strings": bytes}


def saved(path, rows, pack=bytes):
    path.write_bytes(pack(framed(serialized(row, KINDS) for row in rows)))
    return path


def array_record(path, messages, options="group_size:1"):
    module = pytest.importorskip("array_record.python.array_record_module")
    writer = module.ArrayRecordWriter(str(path), options)
    for message in messages:
        writer.write(message)
    writer.close()
    return path


def random_rows(count, seed=0):
    draw = random.Random(seed)

    def some(value):
        return draw.choice([None, *([value() for _ in range(length)] for length in (0, 1, 3, 40))])

    return [
        {
            "floats": some(lambda: float(np.float32(draw.gauss(0, 1e6)))),
            "id": n,
            "ints": some(
                lambda: draw.choice([-(2**63), 2**63 - 1, 127, 128, -1, draw.getrandbits(draw.randrange(63))])
            ),
            "maybe": draw.choice([None, b"", draw.randbytes(200)]),
            "strings": some(lambda: draw.randbytes(draw.choice([0, 1, 130]))),
        }
        for n in range(count)
    ]


def read(*arguments, **options):
    return list(hr.records(*arguments, **options).loader())


@pytest.mark.parametrize("name", ["plain", "gzip", "zlib"])
def test_what_tensorflow_wrote_is_read_whatever_its_name_says_of_compression(name):
    check_record_format(TFRecord(), MADE / f"{name}.tfrecord", MADE_ROWS)
    assert read(MADE / f"{name}.tfrecord") == MADE_ROWS


def test_the_rows_of_tensorflows_file_are_encoded_to_the_same_messages():
    ours, theirs = encode_records(pa.RecordBatch.from_pylist(MADE_ROWS)), (MADE / "plain.tfrecord").read_bytes()
    assert list(map(parsed, unframed(ours))) == list(map(parsed, unframed(theirs)))


def test_random_rows_are_decoded_as_protobuf_wrote_them_packed_or_not(tmp_path):
    rows = random_rows(1500)
    assert read(saved(tmp_path / "a.tfrecord", rows)) == rows
    (tmp_path / "b.tfrecord").write_bytes(framed(serialized(row, KINDS, UnpackedExample) for row in rows[:200]))
    assert read(tmp_path / "b.tfrecord") == rows[:200]


def test_random_rows_are_encoded_as_protobuf_reads_them():
    rows = random_rows(300)
    messages = unframed(encode_records(pa.RecordBatch.from_pylist(rows).slice(7)))
    assert list(map(parsed, messages)) == [parsed(serialized(row, KINDS)) for row in rows[7:]]


def test_other_types_are_encoded_by_their_values():
    columns = {
        "flag": [True],
        "word": pa.array(["é"]).dictionary_encode(),
        "pair": pa.array([[1, 2]], pa.list_(pa.uint8(), 2)),
        "image": [{"bytes": b"\0", "path": None}],
        "nothing": [None],
        "half": [0.5],
    }
    expected = {"flag": [1], "word": ["é".encode()], "pair": [1, 2], "image/bytes": [b"\0"], "half": [0.5]}
    assert list(map(parsed, unframed(encode_records(pa.record_batch(columns))))) == [expected]


@pytest.mark.parametrize(
    "values",
    [[0.1], [1e300], [[[1]]], [[1, None]], pa.array([2**63], pa.uint64()), [datetime.date(2020, 1, 1)], [[{"a": 1}]]],
)
def test_what_an_example_would_change_is_refused_by_its_column(values):
    with pytest.raises(hr.UsageError, match=r"Column 'x' holds .* without loss"):
        encode_records(pa.record_batch({"x": values}))


def test_a_list_stays_a_list_in_rows_and_files_where_it_has_one_value(tmp_path):
    saved(tmp_path / "a-0.tfrecord", [{"ints": [n], "id": n} for n in range(50)])
    saved(tmp_path / "a-1.tfrecord", [{"ints": [1, 2], "id": 50, "late": b"x"}])
    rows = read(tmp_path)
    assert rows[0] == {"id": 0, "ints": [0], "late": None}
    assert rows[-1] == {"id": 50, "ints": [1, 2], "late": b"x"}


def test_a_schema_gives_features_their_types_and_shapes(tmp_path):
    path = saved(tmp_path / "a.tfrecord", [{"text": "é".encode(), "one": 7, "grid": [n] * 6} for n in range(4)])
    schema = {"text": str, "one": pa.list_(pa.int16()), "grid": pa.fixed_shape_tensor(pa.uint8(), (2, 3))}
    (batch,) = hr.records(path, schema=schema).batch(4).loader()
    assert (batch["text"], batch["one"].shape, batch["one"].dtype) == (["é"] * 4, (4, 1), np.int16)
    assert batch["grid"].tolist() == [[[n] * 3] * 2 for n in range(4)]
    with pytest.raises(hr.UsageError, match="from 6 to 6 values"):
        read(path, schema={"grid": int})
    with pytest.raises(hr.UsageError, match="it holds bytes"):
        read(path, schema={"text": int})


def test_the_later_of_two_joined_messages_counts_as_in_protobuf(tmp_path):
    message = serialized({"a": 1, "b": 2}) + serialized({"a": 3})
    (tmp_path / "a.tfrecord").write_bytes(framed([message, b""]))
    assert parsed(message) == {"a": [3], "b": [2]}
    assert read(tmp_path / "a.tfrecord") == [{"a": 3, "b": 2}, {"a": None, "b": None}]


@pytest.mark.parametrize("kind", ["plain", "gzip", "zlib", "singles", "groups"])
def test_shuffled_shards_cover_the_rows_and_resume_exactly(tmp_path, kind):
    rows = [{"id": n, "strings": [bytes([n % 251]) * 1000, b""]} for n in range(4500)]
    for part in range(3):
        own = rows[1500 * part : 1500 * (part + 1)]
        if kind in ("singles", "groups"):
            options = f"group_size:{1 if kind == 'singles' else 100},uncompressed"
            array_record(tmp_path / f"{part}.array_record", map(serialized, own), options)
        else:
            saved(tmp_path / f"{part}.tfrecord", own, {"gzip": gzip.compress, "zlib": zlib.compress}.get(kind, bytes))
    source, found = hr.records(tmp_path, format="example").shuffle(seed=1), []
    for rank in range(2):
        whole = list(source.shard(rank, 2).loader())
        first, second = source.shard(rank, 2).loader(), source.shard(rank, 2).loader()
        begun = list(itertools.islice(iter(first), 700))
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        first.close()
        assert begun + list(second) == whole
        found += whole
    assert len({row["id"] // 1500 for row in found[:200]}) > 1
    assert sorted(found, key=lambda row: row["id"]) == rows


def test_each_changed_byte_and_each_cut_is_refused_by_the_files_name(tmp_path):
    content = framed(serialized({"id": n}) for n in range(2))
    changed = (content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in range(len(content)))
    cut = (content[:size] for size in range(1, len(content)) if size != len(content) // 2)
    for damaged in (*changed, *cut, gzip.compress(content)[:-3], zlib.compress(content)[:-3]):
        (tmp_path / "bad.tfrecord").write_bytes(damaged)
        with pytest.raises(hr.InputError, match=r"bad\.tfrecord"):
            TFRecord().open(byte_source(tmp_path / "bad.tfrecord"))


def test_a_damaged_message_is_refused_or_read_as_protobuf_reads_it(tmp_path):
    draw, message, kept = random.Random(0), serialized({"a": [1, 300, -1], "b": [b"x", b"yz"], "c": [0.5, 2.0]}), 0
    for _ in range(300):
        changed = bytearray(message)
        changed[draw.randrange(len(changed))] = draw.choice([0, 1, 2, 8, 10, 18, 26, 127, 128, 255])
        (tmp_path / "a.tfrecord").write_bytes(framed([bytes(changed)]))
        try:
            (row,) = TFRecord().open(byte_source(tmp_path / "a.tfrecord")).read([0])
        except hr.InputError:
            continue
        try:
            expected = parsed(bytes(changed))
        except DecodeError:
            pytest.fail(f"{changed} is no message, and was read as {row}.")
        kept += 1
        assert repr(row) == repr({name: it[0] if it and len(it) == 1 else it for name, it in sorted(expected.items())})
    assert 30 < kept < 270


def test_the_index_is_kept_and_damage_after_it_is_still_found(tmp_path, monkeypatch):
    path = saved(tmp_path / "a.tfrecord", [{"id": n, "blob": bytes(20_000)} for n in range(100)])
    assert len(read(path)) == 100
    monkeypatch.setattr(tfrecord, "ExampleSurveyor", None)
    source = hr.records(path)
    assert len(list(source.loader())) == 100
    with path.open("r+b") as file:
        file.seek(50_000)
        file.write(b"\1")
    with pytest.raises(hr.InputError, match=r"Record 2 of .*a\.tfrecord fails its checksum"):
        list(source.loader())


def test_a_plain_file_that_begins_as_a_compressed_one_does_is_read(tmp_path):
    for size in (0x8B1F, 0x9C78):
        message = next(each for n in range(size - 40, size) if len(each := serialized({"x": bytes(n)})) == size)
        (tmp_path / "a.tfrecord").write_bytes(framed([message]))
        assert read(tmp_path / "a.tfrecord") == [{"x": parsed(message)["x"][0]}]


def test_other_messages_and_mixed_kinds_are_refused_with_the_cause(tmp_path):
    (tmp_path / "s.tfrecord").write_bytes(framed([serialized({"a": 1}) + b"\x12\x00"]))
    with pytest.raises(hr.InputError, match=r"Record 0 of .* is a tf\.train\.SequenceExample"):
        read(tmp_path / "s.tfrecord")
    path = saved(tmp_path / "m.tfrecord", [{"a": 1, "b": 1}, {"a": 0.5, "b": 2}])
    with pytest.raises(hr.InputError, match="'a' holds both floats and integers"):
        read(path)
    assert read(path, ["b"]) == [{"b": 1}, {"b": 2}]


def test_shards_are_found_by_their_usual_names_and_may_be_empty(tmp_path):
    for n, name in enumerate(["x.tfrecord-00000-of-00003", "x.tfrecord-00001-of-00003.gz", "y.tfrec", "z.tfrecords"]):
        saved(tmp_path / name, [{"id": n}], gzip.compress if name.endswith(".gz") else bytes)
    (tmp_path / "x.tfrecord-00002-of-00003").touch()
    assert [row["id"] for row in read(tmp_path)] == [0, 1, 2, 3]
    assert read(tmp_path / "x.tfrecord-00002-of-00003") == []
    assert read(saved(tmp_path / "train-00000-of-01024", [{"id": 9}]), format="tfrecord") == [{"id": 9}]


def test_partitions_caches_packing_and_writing_take_its_rows(tmp_path):
    for lang in ("de", "en"):
        (tmp_path / f"in/lang={lang}").mkdir(parents=True)
        saved(tmp_path / f"in/lang={lang}/a.tfrecord", [{"ints": [1, 2]}, {"ints": [3, 4, 5]}])
    rows = [{"ints": ints, "lang": lang} for lang in ("de", "en") for ints in ([1, 2], [3, 4, 5])]
    assert read(tmp_path / "in") == read(tmp_path / "in", cache="memory") == rows
    source = hr.records(tmp_path / "in/lang=de/a.tfrecord")
    assert [row["ints"].tolist() for row in source.pack(5, column="ints").loader()] == [[1, 2, 3, 4, 5]]
    assert [batch["ints"].tolist() for batch in source.batch(2, pad=0, bucket_by="ints").loader()] in (
        [[[1, 2, 0], [3, 4, 5]]],
        [[[3, 4, 5], [1, 2, 0]]],
    )
    hr.records(tmp_path / "in").write(tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == rows


@pytest.mark.parametrize("container", ["tfrecord", "array_record"])
def test_a_tfds_folder_gives_what_tfds_reads_from_it(container):
    expected = [
        {
            **{name: row[name] for name in ("even", "grid", "huge", "id", "label", "points")},
            **{name: row[name].encode("latin-1") for name in ("image", "raw")},
            **{f"{name}/{key}": value for name in ("objects", "words") for key, value in row[name].items()},
            "text": row["text"].encode("latin-1").decode(),
            "ragged/ragged_flat_values": [*itertools.chain(*row["ragged"])],
            "ragged/ragged_row_lengths_0": list(map(len, row["ragged"])),
            "packed": row["packed"],
        }
        for row in json.loads((MADE / "train.json").read_text())
    ]
    rows = read(MADE / container, split="train", format="example" if container == "array_record" else None)
    assert [row | {"packed": np.frombuffer(zlib.decompress(row["packed"])).tolist()} for row in rows] == expected
    assert rows[0]["even"] is True


def test_tfds_splits_are_never_mixed(tmp_path):
    ids = {"validation_matched": [6, 7], "validation_mismatched": [8], "extra": [9]}
    assert {split: [row["id"] for row in read(MADE / "tfrecord", split=split)] for split in ids} == ids
    for split in (None, "validation"):
        with pytest.raises(hr.InputError, match="Choose one with split="):
            hr.records(MADE / "tfrecord", split=split)
    folder = shutil.copytree(MADE / "tfrecord", tmp_path / "toy/1.0.0")
    assert len(read(tmp_path / "toy", split="train")) == 6
    shutil.copytree(folder, tmp_path / "toy/2.0.0")
    with pytest.raises(hr.InputError, match="configurations or versions"):
        hr.records(tmp_path / "toy", split="train")
    (folder / "toy-train.tfrecord-00000-of-00001").rename(folder / "toy-train.tfrecord-00000-of-00002")
    with pytest.raises(hr.InputError, match="whose names count 2"):
        hr.records(folder, split="train")


@pytest.mark.parametrize("options", ["group_size:1", "group_size:200"])
def test_array_record_gives_bytes_unless_examples_are_asked_for(tmp_path, options):
    rows = random_rows(60)
    path = array_record(tmp_path / "a.array_record", messages := [serialized(row, KINDS) for row in rows], options)
    check_record_format(ExampleRecords(), path, rows)
    assert read(path, cache=tmp_path / "cache") == messages
    assert read(path, format="example", cache=tmp_path / "cache") == rows
    with pytest.raises(hr.InputError, match=r"Record 0 of .*b\.array_record is not a tf\.train\.Example"):
        read(array_record(tmp_path / "b.array_record", [b"text"]), format="example")


def test_info_describes_the_features():
    described = json.loads(headrace("info", MADE / "plain.tfrecord", "--json").stdout)
    assert (described["kind"], described["rows"], described["window"]) == ("tfrecord", 20, None)
    assert described["columns"] == {"id": "int64", "score": "float", "text": "binary", "tokens": "list<item: int64>"}
