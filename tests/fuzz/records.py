"""Files of records. Where a format has no checksum, what is read must be what another reader makes of the same."""

import csv
import gzip
import io
import itertools
import json
import math
import os
import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import headrace as hr
from headrace.formats.arrayrecord import reader
from headrace.formats.text import cutting, index
from headrace.storage.disk_cache import cache_folder
from tests.formats.arrayrecord import made
from tests.formats.arrayrecord.made import CODECS, Chunk
from tests.formats.opening import open_array_record, open_text
from tests.fuzz.harness import refusal, spoiling, target
from tests.fuzz.mutations import NUMBERS, spoilt_bytes, spoilt_json, spoilt_json_lines, spoilt_text
from tests.tables import made as tables

_STREAMED_FROM = (0, reader._LARGE)
_FIELDS = [number for number in NUMBERS if 0 <= number < 2**64] + [39, 40, 2**49, 2**56 - 1]


def rows_of(source, rng):
    """In order, by one of the ways to read them."""
    records = hr.records(source)
    if rng.random() < 0.3:
        with refusal(source, "olumn"), records.shuffle().batch(7, pad=0).loader(memory="200MB", cpus=1) as loader:
            list(itertools.islice(loader, 10))
    with records.loader(memory="200MB", cpus=1) as loader:
        return list(itertools.islice(loader, 100_000))


def _spoilt_chunk(chunk, rng):
    data = bytearray(chunk.data)
    at = rng.randrange(min(len(data), rng.choice([4, 30, 10_000])))
    match rng.randrange(5):
        case 0:
            name = rng.choice(["count", "decoded", "size"])
            near = len(data) if name == "size" else getattr(chunk, name)
            return replace(chunk, **{name: rng.choice([*_FIELDS, *[near + 1, abs(near - 1)] * 8])})
        case 1:
            data[at : at + 1] = made.varint(rng.choice(_FIELDS))
        case 2:
            data += rng.choice([b"\0", data[at:]])
        case _:
            data = spoilt_bytes(data, rng)
    return replace(chunk, data=bytes(data))


def _is_what_it_holds(found, sound, path):
    try:
        return found == made.official(path)
    except RuntimeError:  # The chunk's header says a lone record's size, so we do not decompress its list of sizes.
        return list(map(len, found)) == list(map(len, sound)) and open_array_record([path])._files["group"] == 1


@target(400)
def array_record(folder):
    """Each checksum is made anew, so that the decoders are reached."""
    path, records = folder / "x.array_record", made.some_records(12, longest=120)
    sound = {
        (codec, group): [Chunk.of(records[at : at + group], codec) for at in range(0, 12, group)]
        for codec in CODECS
        for group in (1, 5)
    }

    def read_all():
        return [made.by_number(path), made.by_block(path)]

    for largest in _STREAMED_FROM:  # Kernels are compiled outside the caps.
        reader._LARGE = largest
        for chunks in sound.values():
            made.forged(path, chunks)
            assert read_all() == [records, records]

    def spoilt_entries(entries, rng):
        entry, field = rng.choice(entries), rng.randrange(3)
        entry[field] = rng.choice([*_FIELDS, entry[field] + 1, abs(entry[field] - 1), rng.choice(entries)[field]])
        return entries

    def case(rng):
        chunks, reader._LARGE = rng.choice(list(sound.values())).copy(), rng.choice(_STREAMED_FROM)
        match rng.randrange(6):
            case 0:
                made.forged(path, chunks, entries=lambda entries: spoilt_entries(entries, rng))
            case 1:
                made.forged(path, chunks, index=lambda chunk: _spoilt_chunk(chunk, rng))
            case 2:
                path.write_bytes(spoilt_bytes(made.forged(path, chunks).read_bytes(), rng))
            case _:
                chunks[at] = _spoilt_chunk(chunks[at := rng.randrange(len(chunks))], rng)
                made.forged(path, chunks)
        for read in (made.by_number, made.by_block):
            with refusal(path):
                assert (found := read(path)) == records or _is_what_it_holds(found, records, path)

    return case


@target(100)
def npy(folder):
    arrays = [np.arange(24).reshape(6, 4), np.arange(24, dtype=">f4").reshape(2, 3, 4).T, np.array(["ab", "c"])]
    arrays.append(np.array([(1, [2, 3])] * 4, [("λ", "i2"), ("b", "f4", 2)]))
    for number, array in enumerate(arrays):
        np.save(folder / f"{number}.npy", array)

    def spoil(content, rng):
        start, end = 10 if content[6] == 1 else 12, content.index(b"\n")
        header = spoilt_text(content[start:end].rstrip(), rng)[:60_000] + b"\n"
        length = len(header).to_bytes(start - 8, "little")
        return content[:8] + length + header + content[end + 1 :] if rng.random() < 0.7 else spoilt_bytes(content, rng)

    def case(rng):
        with spoiling(path := folder / f"{rng.randrange(len(arrays))}.npy", spoil, rng), refusal(path):
            rows, theirs = rows_of(path, rng), np.load(path, max_header_size=1 << 17)
            assert len(rows) == min(len(theirs), 100_000)
            for row, expected in zip(rows[:10], theirs, strict=False):
                for name in theirs.dtype.names or [None]:
                    np.testing.assert_array_equal(*(each if name is None else each[name] for each in (row, expected)))

    return case


@target(200)
def arrow_and_parquet(folder):
    table = tables.tokens(20).append_column("kind", pa.array(list("ab" * 10)).dictionary_encode())
    paths = [tables.save(table, folder / str(number), layout) for number, layout in enumerate(tables.LAYOUTS)]
    for path in paths:
        with hr.records(path).shuffle().batch(7, pad=0).loader() as loader:
            assert len(list(loader)) == 3

    def theirs(path):
        if path.suffix == ".parquet":
            return pq.ParquetFile(path).read(use_threads=False)
        content = path.read_bytes()
        return (pa.ipc.open_file if content.startswith(b"ARROW1") else pa.ipc.open_stream)(content).read_all()

    def case(rng):
        with spoiling(path := rng.choice(paths), spoilt_bytes, rng), refusal(path.name):
            rows, expected = rows_of(path, rng), theirs(path)
            assert len(rows) == min(expected.num_rows, 100_000)
            for name in {"id", "text"}.intersection(expected.schema.names):
                assert [row[name] for row in rows] == expected[name].to_pylist()

    return case


def _text_rows(path, rng):
    cutting.PIECE_BYTES = rng.choice([256, 1 << 20])
    blocks = open_text([path], None, 1)
    batches = [batch for block in range(len(blocks.counts)) for batch in blocks.read(block)]
    for batch in batches:
        batch.validate(full=True)
    return [row for batch in batches for row in batch.to_pylist()], blocks.notes


def _means(value, cell):
    if value is None or isinstance(value, (str, bool)):
        return value is None or str(value).strip().lower() == cell.strip().lower()
    number = type(value)(cell.replace(",", "."))
    return value == number or (math.isnan(value) and math.isnan(number))


@target(300)
def delimited(folder):
    rows = [["id", "name", "score", "ok"], *([n, f'räd, "{n}"\n' * (n % 3), n / 4, n % 2 == 0] for n in range(30))]
    marks = {"x.csv": ",", "y.csv": ";", "x.tsv": "\t"}
    for name, mark in marks.items():
        with (folder / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=mark).writerows(rows)
    csv.field_size_limit(1 << 30)

    def spoil(content, rng):
        declared = b"sep=%c\n" % rng.randrange(32, 127) if rng.random() < 0.03 else b""
        return declared + spoilt_text(content, rng)

    def case(rng):
        path = folder / rng.choice(list(marks))
        with spoiling(path, spoil, rng) as content, refusal(path):
            found, notes = _text_rows(path, rng)
            # Any other reading than the plain one comes with a note.
            if all("column '" in note or "semicolons" in note for note in notes) and not content.startswith(b"sep="):
                text = io.StringIO(content.decode("utf-8-sig"), newline="")
                expected = [row for row in csv.reader(text, delimiter=marks[path.name]) if "".join(row).strip()][1:]
                assert len(found) == len(expected)
                for row, cells in zip(found, expected, strict=True):
                    assert len(row) != len(cells) or all(map(_means, row.values(), cells)), (row, cells)

    return case


def _same(ours, theirs):
    """Keys that a row lacks are read as missing values, and values of mixed kinds as their JSON."""
    if isinstance(ours, str) and not isinstance(theirs, str):
        return theirs is not None and ours == json.dumps(theirs, ensure_ascii=False)
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return theirs.keys() <= ours.keys() and all(_same(value, theirs.get(key)) for key, value in ours.items())
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    return ours == theirs or (ours != ours and theirs != theirs)


def _values(text):
    decoder, rest = json.JSONDecoder(), text
    while rest := re.sub(r"^[\s\ufeff]+", "", rest):
        value, end = decoder.raw_decode(rest)
        yield from value if isinstance(value, list) else [value]
        rest = rest[end:]


_ROWS = [{"id": n, "text": f"räd ]{n}", "ids": [n] * (n % 3), "at": {"x": n / 4, "tags": ["a"]}} for n in range(20)]
_LINES = "".join(json.dumps(row) + "\n" for row in _ROWS).encode()


@target(300)
def json_lines(folder):
    (path := folder / "x.jsonl").write_bytes(_LINES)

    def case(rng):
        with spoiling(path, spoilt_json_lines, rng) as content, refusal(path):
            found, notes = _text_rows(path, rng)
            encoding = "windows-1252" if any("windows-1252" in note for note in notes) else "utf-8"
            assert _same(found, list(_values(content.decode(encoding))))

    return case


@target(60)
def encodings_and_gzip(folder):
    (folder / "x.jsonl.gz").write_bytes(gzip.compress(_LINES[:500], mtime=0) + gzip.compress(_LINES[500:], mtime=0))
    (folder / "x.jsonl").write_bytes(_LINES.decode().encode("utf-16"))

    def case(rng):
        path = folder / rng.choice(["x.jsonl.gz", "x.jsonl"])
        with spoiling(path, spoilt_bytes, rng) as content, refusal(path):
            found, _ = _text_rows(path, rng)
            text = gzip.decompress(content) if path.suffix == ".gz" else content
            assert _same(found, list(_values(text.decode(json.detect_encoding(text)))))

    return case


@target(20)
def text_index(folder):
    os.environ["HEADRACE_CACHE_DIR"], index.KEPT_FROM_BYTES, cutting.PIECE_BYTES = str(folder), 0, 256
    cache_folder.cache_clear()
    (path := folder / "x.jsonl").write_bytes(_LINES)
    open_text([path], None, 1)
    (entry,) = folder.glob("*.text-index")

    def case(rng):
        with spoiling(entry, rng.choice([spoilt_bytes, spoilt_text]), rng):
            blocks = open_text([path], None, 1)
            batches = [batch for block in range(len(blocks.counts)) for batch in blocks.read(block)]
            assert pa.Table.from_batches(batches).to_pylist() == _ROWS

    return case


@target(60)
def saved_data_set(folder):
    """As Hugging Face's `save_to_disk` lays one out."""
    (saved := folder / "saved").mkdir()
    tables.save(pa.table({"n": range(5)}), saved / "data-00000-of-00001", "stream")
    state = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}], "_format_columns": ["n"]}
    (saved / "state.json").write_text(json.dumps(state | {"_output_all_columns": False}))
    (saved / "dataset_info.json").write_text("{}")
    (folder / "dataset_dict.json").write_text('{"splits": ["saved"]}')

    def case(rng):
        path = rng.choice([saved / "state.json"] * 3 + [folder / "dataset_dict.json"])
        with spoiling(path, spoilt_json, rng), refusal(folder):
            rows = rows_of(path.parent, rng)
            assert rows == [{"n": n} for n in range(5)] * (len(rows) // 5)

    return case
