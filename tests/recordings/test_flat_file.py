"""Machines with caches of their own write whole pages, so each page must be one task's."""

import os
import tempfile
from pathlib import Path
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.recordings.writers.binary import FlatFile, FlatFileSpec
from headrace.storage.local import PAGE


@settings(max_examples=40)
@given(st.sampled_from([2, 10, 768]), st.sampled_from([1, 700, 2048, 3000]), st.booleans(), st.data())
def test_no_two_tasks_write_one_page_and_a_late_opening_changes_nothing(row_bytes, task_rows, has_header, choice):
    rows, header = choice.draw(st.integers(1, 6 * task_rows)), b"h" * PAGE * has_header
    data, starts, owners, pwrite = os.urandom(rows * row_bytes), range(0, rows, task_rows), {}, os.pwrite

    def watched(descriptor, view, offset):
        for page in range(offset // PAGE, -(-(offset + len(view)) // PAGE)):
            assert owners.setdefault((os.fstat(descriptor).st_ino, page), row) == row
        return pwrite(descriptor, view, offset)

    with tempfile.TemporaryDirectory() as folder:
        part = FlatFileSpec(Path(folder, "x"), header, row_bytes, rows, task_rows, Path(folder))
        with patch("os.pwrite", watched):
            for row in choice.draw(st.permutations([*starts, starts[-1]])):
                file = FlatFile(part, durable=False)
                file.write(row, data[row * row_bytes : (row + task_rows) * row_bytes])
                file.close()
        assert part.is_reserved()
        for _ in range(2):
            file = FlatFile(part, durable=False)
            file.join()
            file.close()
            assert part.path.read_bytes() == header + data
