"""A file and an object give the same bytes through the same calls."""

import gc
import pickle

import numpy as np
import pytest

from headrace.storage.byte_source import byte_source, byte_sources
from headrace.storage.objects.paths import locate

CONTENT = np.random.default_rng(0).bytes(100_000)


@pytest.fixture(params=["file", "object"])
def path(request, tmp_path):
    if request.param == "file":
        (tmp_path / "x.bin").write_bytes(CONTENT)
        yield tmp_path / "x.bin"
    else:
        memory = pytest.importorskip("fsspec").filesystem("memory")
        memory.pipe(key := f"/{tmp_path.name}/x.bin", CONTENT)
        yield locate(f"memory:/{key}").pinned()
        memory.rm_file(key)


@pytest.mark.parametrize(("offset", "size"), [(0, 0), (0, 100_000), (7, 9), (99_990, 50), (100_000, 1), (200_000, 1)])
def test_every_way_of_reading_gives_the_range_and_stops_at_the_end(path, offset, size):
    source, expected = pickle.loads(pickle.dumps(byte_source(path))), CONTENT[offset : offset + size]
    assert (source.name, source.size, source.read(offset, size)) == ("x.bin", len(CONTENT), expected)
    with source.open() as file:
        for read_into in (source.read_into, file.read_into):
            buffer = bytearray(size)
            assert buffer[: read_into(buffer, offset)] == expected


def test_many_ranges_are_read_at_once(path):
    sources, buffers = byte_sources([path]), {offset: bytearray(10) for offset in (90_000, 3, 5)}
    with sources.expecting(sources.whole()):
        sources.read_many((sources[0], offset, memoryview(buffer)) for offset, buffer in buffers.items())
    assert buffers == {offset: CONTENT[offset : offset + 10] for offset in buffers}


def test_a_local_copy_is_made_only_where_it_is_needed_and_goes_with_its_source(path):
    source = byte_source(path)
    copy, own = source.local_copy(), source.local_path
    assert copy.read_bytes() == CONTENT
    assert copy == source.local_copy()
    del source
    gc.collect()
    assert copy.exists() == (copy == own)
