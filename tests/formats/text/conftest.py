import pytest

from headrace.formats.text import cutting
from tests.formats.opening import open_text


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def small_pieces(monkeypatch):
    """So that a few kilobytes make many blocks."""
    monkeypatch.setattr(cutting, "PIECE_BYTES", 512)


@pytest.fixture(scope="session")
def rows_of():
    def rows_of(blocks):
        rows = []
        for block, count in enumerate(blocks.counts):
            batches = list(blocks.read(block))
            assert sum(batch.num_rows for batch in batches) == count > 0
            for batch in batches:
                batch.validate(full=True)
                assert batch.schema == blocks.schema
                assert batch.nbytes <= blocks.cursor_bytes + 64
                rows += batch.to_pylist()
        return rows

    return rows_of


@pytest.fixture(scope="session")
def read(rows_of):
    return lambda *paths, columns=None, threads=1: rows_of(open_text(paths, columns, threads))
