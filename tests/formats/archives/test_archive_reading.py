"""Tars and zips give the rows that were put in them, however they were made, or a message that names the cause."""

import gzip
import io
import itertools
import json
import os
import pickle
import random
import shutil
import subprocess
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.cli.main import main
from headrace.extend.testing import check_record_format
from headrace.formats.archives import samples as grouping
from headrace.formats.archives import tar
from headrace.storage import byte_source
from headrace.tables.record_format import format_of
from tests.formats.archives.made import by_key, members, pack, samples

ROWS = samples(30)
KINDS = pytest.mark.parametrize("suffix", [".tar", ".tar.gz", ".zip"])


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tar, "_CHUNK_BYTES", 8000)
    monkeypatch.setattr(tar, "_PIECE_BYTES", 1500)


def read(source, columns=None, **options):
    with hr.records(source, columns, **options).loader(cpus=1) as loader:
        return list(loader)


def unpacked(files, folder="data"):
    for name, content in files:
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def gnu_tar(*arguments):
    if not shutil.which("tar") or b"GNU" not in subprocess.run(["tar", "--version"], capture_output=True).stdout:
        pytest.skip("GNU tar is not installed")
    subprocess.run(["tar", *arguments], check=True)


@pytest.mark.parametrize("suffix", [".tar", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".zip"])
def test_each_kind_conforms(suffix):
    if suffix == ".tar.zst":
        (path := Path("x.tar.zst")).write_bytes(pa.compress(pack(Path("x.tar"), members(ROWS)).read_bytes(), "zstd"))
    else:
        path = pack(Path(f"x{suffix}"), members(ROWS))
    check_record_format(format_of(path), path, ROWS)


@pytest.mark.parametrize("name", ["x.tar", "x.tar.gz"])
def test_rows_are_those_that_webdataset_reads_from_its_own_tars(name):
    wds = pytest.importorskip("webdataset")
    with open(name, "wb") as file, wds.TarWriter(file, compress=name.endswith("gz")) as writer:
        for n, row in enumerate(ROWS):
            writer.write({**row, "left.npy": np.arange(n, dtype="f4"), "seg.cls": -n})
    with open(name, "rb") as file:
        files = wds.tariterators.tar_file_expander([{"url": name, "stream": file}])
        theirs = list(map(wds.Decoder([]), wds.tariterators.group_by_keys(files)))
    ours = read(name)
    assert {row["left.npy"].dtype for row in ours} == {np.dtype("f4")}
    np.testing.assert_equal(ours, [{key: row[key] for key in row if key != "__url__"} for row in theirs])


@pytest.mark.parametrize("layout", ["gnu", "oldgnu", "pax", "ustar"])
@pytest.mark.parametrize("name", ["x.tar", "x.tar.gz"])
def test_gnu_tar_of_a_folder_with_long_names_links_and_clutter(layout, name):
    rows = [{**row, "__key__": f"{'é' * 30}/v1.{'d' * 50}/{row['__key__']}"} for row in ROWS]
    clutter = [".DS_Store", "README.md", "LICENSE", "a/Thumbs.db", "__MACOSX/a/b.jpg", ".git/hooks/x.sample"]
    unpacked([*members(rows), *((each, b"?") for each in clutter), ("a/._00001.jpg", b"?")])
    unpacked([("a.jpg", b"same"), ("a.cls", b"1"), ("b.cls", b"2"), ("c.cls", b"3")])
    os.link("data/a.jpg", "data/b.jpg")
    os.symlink("b.jpg", "data/c.jpg")
    gnu_tar("-caf", name, f"--format={layout}", "-C", "data", ".")
    linked = [{"__key__": key, "cls": n, "jpg": b"same", "json": None, "txt": None} for n, key in enumerate("abc", 1)]
    assert by_key(read(name)) == linked + rows


@KINDS
def test_members_that_lie_apart_or_are_missing_or_upper_case(suffix, monkeypatch):
    monkeypatch.setattr(tar, "_GATHER_BYTES", 9000)
    rows = [{**row, "txt": None if n % 4 == 3 else row["txt"]} for n, row in enumerate(ROWS)]
    files = [(f"./{name.replace('.jpg', '.JPG')}", content) for name, content in members(rows)]
    files[40:] = random.Random(0).sample(files[40:], len(files[40:]))
    order = list(dict.fromkeys(name[2:].partition(".")[0] for name, _ in files))
    rows.sort(key=lambda row: order.index(row["__key__"]))
    path = pack(Path(f"x{suffix}"), files)
    check_record_format(format_of(path), path, rows)
    assert read(path, ["__key__"]) == [{"__key__": key} for key in order]


def test_a_stream_too_scattered_to_gather_is_refused_before_any_partial_row(monkeypatch):
    monkeypatch.setattr(tar, "_GATHER_BYTES", 1000)
    pack(Path("x.tgz"), sorted(members(ROWS), key=lambda member: member[0].partition(".")[2]))
    with pytest.raises(hr.InputError, match=r"x\.tgz.*far apart.*--sort=name"):
        next(iter(hr.records("x.tgz")))


@KINDS
def test_shards_with_different_suffixes_have_the_same_columns(suffix):
    pack(Path(f"0{suffix}"), [("a.jpg", b"1"), ("a.cls", b"0")])
    pack(Path(f"1{suffix}"), [])
    pack(Path(f"2{suffix}"), [("b.png", b"2"), ("b.cls", b" 1\r\n")])
    assert read(".") == [
        {"__key__": "a", "cls": 0, "jpg": b"1", "png": None},
        {"__key__": "b", "cls": 1, "jpg": None, "png": b"2"},
    ]
    assert read(".", ["png"]) == [{"png": None}, {"png": b"2"}]
    with pytest.raises(hr.InputError, match=r"no column 'jpeg'\. Did you mean 'jpg'"):
        read(".", ["jpeg"])


def test_a_suffix_that_a_stream_shows_late_is_never_dropped_in_silence(monkeypatch):
    monkeypatch.setattr(tar, "_LOOK_BYTES", 5000)
    pack(Path("x.tgz"), [*members(ROWS), ("train/00029.png", b"late")])
    with pytest.raises(hr.InputError, match=r"end in \.png.*columns=\['__key__', 'cls', 'jpg', 'json', 'txt', 'png'\]"):
        read("x.tgz")
    with pytest.warns(hr.HeadraceWarning, match="no 'png'"):
        assert read("x.tgz", ["png"]) == [{"png": None}] * 29 + [{"png": b"late"}]


@KINDS
def test_nothing_is_unpickled_and_a_bad_member_is_named(suffix):
    np.save(objects := io.BytesIO(), np.array([{}], object), allow_pickle=True)
    bad = {"npy": objects.getvalue(), "json": b"{", "txt": b"caf\xe9"}
    good = {"pyd": pickle.dumps([1]), "pth": b"PK", "cls": b"n0144\n", "text": b"\xef\xbb\xbfhi"}
    path = pack(Path(f"x{suffix}"), [(f"a.{name}", content) for name, content in (bad | good).items()])
    assert read(path, list(good)) == [good | {"cls": "n0144", "text": "hi"}]
    for name in bad:
        with pytest.raises(hr.InputError, match=rf"a\.{name} in .*{path} cannot be decoded.*columns="):
            read(path, [name])


@pytest.mark.parametrize("packed", [lambda content: content, gzip.compress], ids=["plain", "gzip"])
def test_a_tar_that_is_cut_or_damaged_anywhere_is_refused_by_name(packed):
    whole = pack(Path("whole.tar"), [(f"{'k' * 120}{n}.bin", b"x" * 600) for n in range(2)]).read_bytes()
    end = len(whole.rstrip(b"\0")) + 424
    cuts = [whole[:size] for size in range(0, end + 512, 256)]
    flips = [whole[:at] + b"\xff" + whole[at + 1 :] for at in (5, 512, 1024 + 130, 2560 + 150)]
    for content in [*cuts, *flips, whole[:2560] + bytes(3 << 20), b"<html>" * 200]:
        Path("bad.tar").write_bytes(packed(content))
        with pytest.raises(hr.InputError, match=r"bad\.tar (is cut short|is damaged|is no tar|has only zeros)"):
            read("bad.tar")


def test_joined_misnamed_and_binary_sized_tars():
    first, second = (pack(Path("x.tar"), members(rows)).read_bytes() for rows in (ROWS[:10], ROWS))
    Path("joined.tar.gz").write_bytes(first + second)
    assert read("joined.tar.gz") == ROWS[:10] + ROWS
    Path("packed.tar").write_bytes(gzip.compress(first) + gzip.compress(second))
    assert read("packed.tar") == ROWS[:10] + ROWS
    for layout in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        (huge := tarfile.TarInfo("train/00000.mp4")).size = 9 << 30
        with open("huge.tar", "wb") as file:
            file.write(huge.tobuf(layout))
            file.seek(huge.size, os.SEEK_CUR)
            file.write(first)
        assert read("huge.tar", ["cls"]) == [{"cls": row["cls"]} for row in ROWS[:10]]
        with pytest.raises(hr.BudgetError, match=r"largest row of .*huge\.tar"):
            list(hr.records("huge.tar").loader(memory="1GB"))
        os.remove("huge.tar")


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ([("a.jpg", b""), ("a.cls", b"1"), ("a.cls", b"2")], "sample 'a' twice, as after tar -r"),
        ([(f"cat.{n}.jpg", b"") for n in range(1100)], "too many different suffixes"),
        ([(f"{n}.rf.{n}.jpg", b"") for n in range(100)], "too many different suffixes"),
        ([("train.csv", b"a\n1"), ("test.csv", b"a\n2")], r"holds \.csv files.*Unpack it"),
        ([("one", b"1"), ("two", b"2")], "holds no sample"),
    ],
)
@pytest.mark.parametrize("name", ["x.tar", "x.tgz"])
def test_an_archive_that_holds_no_clear_samples_is_refused(files, said, name):
    with pytest.raises(hr.InputError, match=said):
        read(pack(Path(name), files))


def test_links_that_lead_out_and_sparse_files_are_refused():
    unpacked([("a.cls", b"1"), ("a.bin", b"")])
    os.truncate("data/a.bin", 1 << 20)
    for layout in ("gnu", "pax"):
        gnu_tar("-cSf", "sparse.tar", f"--format={layout}", "data")
        with pytest.raises(hr.InputError, match="--sparse"):
            read("sparse.tar")
    os.symlink("../../blobs/1", "data/a.jpg")
    gnu_tar("-cf", "links.tar", "data")
    with pytest.raises(hr.InputError, match=r"a\.jpg only as a link.*--dereference"):
        read("links.tar")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_each_zip_method_is_read_and_checked(method):
    files = [(name.replace("/", "\\"), content) for name, content in members(ROWS)]
    path = pack(Path("x.zip"), [*files, ("train/", b""), ("__MACOSX/train/._00001.jpg", b"?")], compression=method)
    assert read(path) == ROWS
    with zipfile.ZipFile(path) as archive:
        at = archive.infolist()[1].header_offset + 200
    content = path.read_bytes()
    path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
    with pytest.raises(hr.InputError, match=r"train/00000\.jpg in .*x\.zip is damaged"):
        read(path)


def test_zip_names_in_unmarked_utf8_or_damaged_and_encrypted_members():
    content = pack(Path("x.zip"), [("cafXX.txt", b"")]).read_bytes().replace(b"XX", "é".encode())
    Path("x.zip").write_bytes(content)
    assert read("x.zip") == [{"__key__": "café", "txt": ""}]
    Path("x.zip").write_bytes(content.replace(b"caf", b"cbf", 1))
    with pytest.raises(hr.InputError, match="is damaged"):
        read("x.zip")
    flags = content.index(b"PK\1\2") + 8
    Path("x.zip").write_bytes(content[:flags] + b"\1" + content[flags + 1 :])
    with pytest.raises(hr.InputError, match="is encrypted"):
        read("x.zip")


@KINDS
def test_ranks_share_a_shuffle_and_resume_exactly_without_unpacking_to_disk(suffix, monkeypatch):
    monkeypatch.setattr(byte_source, "temporary_source", None)
    for shard in range(4):
        pack(Path(f"{shard}{suffix}"), members(samples(25, 25 * shard)))
    ranks = [hr.records(".").shuffle(seed=1).shard(rank, 2, mode="eval") for rank in range(2)]
    seen = [list(rank.loader(cpus=2)) for rank in ranks]
    assert by_key(seen[0] + seen[1]) == samples(100)
    assert seen[0] != by_key(seen[0])
    with ranks[0].batch(4).loader(cpus=2) as loader, ranks[0].batch(4).loader(cpus=1) as resumed:
        first = list(itertools.islice(loader, 5))
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert [label for batch in [*first, *resumed] for label in batch["cls"]] == [row["cls"] for row in seen[0]]


@pytest.mark.parametrize("suffix", [".tar", ".zip"])
def test_the_shuffle_is_that_of_a_list_of_the_rows(suffix):
    for shard in range(3):
        pack(Path(f"{shard}{suffix}"), members(ROWS[10 * shard : 10 * shard + 10]))
    pipeline = pickle.loads(pickle.dumps(hr.records(".").shuffle(seed=3)))
    assert list(pipeline) == list(hr.items(ROWS).shuffle(seed=3))


def test_the_index_is_kept_until_the_tar_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(grouping, "cache_folder", lambda: tmp_path)
    rows = samples(12, size=100_000)
    opened = hr.records(path := pack(Path("x.tar"), members(rows)))
    assert list(opened) == rows
    with monkeypatch.context() as patch:
        patch.setattr(tar, "_entries", None)
        assert read(path) == rows
    (entry,) = tmp_path.glob("*.archive-index")
    entry.write_bytes(entry.read_bytes()[:-1])
    assert read(path) == rows
    pack(path, members(rows[::-1]))
    assert read(path) == rows[::-1]
    with pytest.raises(hr.InputError, match="has changed since it was opened"):
        list(opened)


def test_a_thousand_shards_hold_no_file_open():
    for row in (rows := samples(1000)):
        pack(Path(f"{row['__key__'][6:]}.tar"), members([row]))
    before = len(os.listdir("/dev/fd"))
    with hr.records(".").shuffle(seed=0).loader(cpus=2) as loader:
        seen = list(itertools.islice(values := iter(loader), 900))
        assert len(os.listdir("/dev/fd")) < before + 20
        assert by_key([*seen, *values]) == rows


@pytest.mark.parametrize("table", ["rows.parquet", "rows.json", "rows.txt"])
def test_a_folder_of_tables_is_read_without_the_archives_in_it(table):
    pq.write_table(pa.table({"text": ["a"]}), table) if "parquet" in table else Path(table).write_text(
        '[{"text": "a"}]' if "json" in table else "a\n"
    )
    for name in ("backup-1.tar.gz", "backup-2.tar.gz", "images-1.zip"):
        pack(Path(name), members(ROWS))
    assert read(".") == [{"text": "a"}]
    assert read(".", format="zip") == ROWS


def test_a_folder_of_shards_is_read_without_its_descriptions():
    for split, rows in (("train", ROWS[:20]), ("test", ROWS[20:])):
        unpacked([("nshards.txt", b"1"), ("sizes.json", b'{"0.tar": 20}')], split)
        pack(Path(split, "0.tar"), members(rows))
    assert read(".", split="test") == ROWS[20:]


def test_a_range_in_braces_names_shards_that_must_all_exist():
    for shard in range(8, 12):
        pack(Path(f"s-{shard:03}.tar"), members([ROWS[shard]]))
    assert read("s-{009..011}.tar") == ROWS[9:12]
    with pytest.raises(hr.InputError, match=r"s-012\.tar does not exist"):
        read("s-{009..012}.tar")


def test_plain_and_compressed_tars_are_not_mixed():
    for name in ("0.tar", "1.tar.gz"):
        pack(Path(name), members(ROWS))
    with pytest.raises(hr.UsageError, match=r"1\.tar\.gz can only be read in order, and 0\.tar in any"):
        read(".")


@pytest.mark.parametrize(
    ("suffix", "said"),
    [
        (".tar", ["WebDataset tar, 1 file", "30", "in full", "no sample, such as NOTES"]),
        (".tgz", ["stream of 1 split"]),
        (".zip", ["zip, 1 file"]),
    ],
)
def test_info_describes_it(suffix, said, capsys):
    assert main(["info", str(pack(Path(f"x{suffix}"), [*members(ROWS), ("NOTES", b"")]))]) == 0
    printed = capsys.readouterr().out
    assert [each for each in [*said, "jpg: bytes", "cls: int", "json: dict"] if each not in printed] == []
