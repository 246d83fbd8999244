import sys

import pytest

import headrace as hr
from headrace.formats.arrayrecord.writer import write_array_record
from tests.formats.arrayrecord.made import library, official, some_records
from tests.support import python


@pytest.fixture(autouse=True)
def _installed():
    library()


@pytest.mark.parametrize("count", [0, 100])
def test_the_official_reader_finds_what_was_written_and_one_record_in_a_group(tmp_path, count):
    records = some_records(count)
    write_array_record(tmp_path / "a", iter([records[:30], [], records[30:]]))
    assert official(tmp_path / "a") == records
    assert "group_size:1," in library().ArrayRecordReader(str(tmp_path / "a")).writer_options_string()


def failing():
    yield [b"first"]
    raise RuntimeError("the source's own")


@pytest.mark.parametrize(
    ("batches", "options", "error", "message"),
    [
        (failing, "group_size:1", RuntimeError, "the source's own"),
        (lambda: [[b"x", "text"]], "group_size:1", hr.UsageError, "holds bytes, not str"),
        (lambda: [[None]], "group_size:1", hr.UsageError, "holds bytes, not NoneType"),
        (lambda: [[b"x"]], "gzip", hr.UsageError, "does not accept the options 'gzip'"),
    ],
)
def test_a_failure_leaves_no_file_that_looks_finished(tmp_path, batches, options, error, message):
    with pytest.raises(error, match=message):
        write_array_record(tmp_path / "a", batches(), options=options)
    assert not list(tmp_path.iterdir())


def test_a_missing_folder_is_an_os_error(tmp_path):
    with pytest.raises(FileNotFoundError):
        write_array_record(tmp_path / "missing" / "a", [[b"x"]])


@pytest.mark.skipif(sys.platform == "win32", reason="it limits the size of files")
def test_running_out_of_room_is_the_systems_own_error(tmp_path):
    code = """
import errno, os, pathlib, resource, sys
from headrace.formats.arrayrecord.writer import write_array_record
path = pathlib.Path(sys.argv[1])
write_array_record(path, [[b"x"]])
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
for count in (1, 3000):  # It fails as it closes, and on the way.
    try:
        write_array_record(path, [[os.urandom(1000)] * count])
    except OSError as error:
        print(error.errno == errno.EFBIG, path.exists())
"""
    assert python(code, tmp_path / "a").split() == ["True", "False"] * 2
