"""A folder of images in object storage gives what the same folder gives on a disk."""

import shutil

import pytest

import headrace as hr
from tests.formats.media_folders import labels, make, pets, picture
from tests.tables.made import rows_of


def test_each_file_takes_one_request_and_a_local_state_resumes(s3, tmp_path):
    def loader(root):
        return hr.records(root, split="train").shuffle(seed=1).shard(1, 2).batch(3).loader()

    shutil.rmtree(pets(tmp_path) / "val/cat")
    s3.upload(tmp_path)
    expected = rows_of(loader(tmp_path))
    assert rows_of(loader(s3.url)) == expected
    assert len([each for each in s3.proxy.requests if each[1].endswith(".png")]) == len(expected) == 15
    with loader(tmp_path) as local:
        next(iter(local))
        (remote := loader(s3.url)).load_state_dict(local.state_dict())
    assert rows_of(remote) == expected[3:]
    for name in ("val", "val/*/1.png"):
        assert labels(hr.records(f"{s3.url}/{name}")) == labels(hr.records(f"{tmp_path}/{name}"))


def test_metadata_is_read_and_a_changed_object_is_noticed(s3, tmp_path):
    root = make(tmp_path / "data", "a.png x/b.png", {"metadata.csv": "file_name,n\nx/b.png,1\na.png,2\n"})
    s3.upload(root)
    listed = hr.records(s3.url)
    listed.write(tmp_path / "out.parquet")
    assert list(hr.records(tmp_path / "out.parquet")) == list(hr.records(root))
    s3.put("x/b.png", picture("another"))
    with pytest.raises(hr.OutputError, match="input changed"):
        hr.records(s3.url).write(tmp_path / "out.parquet")
    with pytest.raises((hr.StageError, hr.InputError), match=r"x/b\.png.* changed"):
        list(listed)
