import pytest

from headrace.diagnostics.explain.source_code import SourceCode, Statement


@pytest.mark.parametrize(
    ("code", "polls"),
    [
        ("while queue.empty():\n pass", True),
        ("while not flag.value:\n spins += 1", True),
        ("while time.time() < end:\n continue", True),
        ("while True:\n if path.exists():\n  break\n time.sleep(0.001)", True),
        ("while True:\n try:\n  item = queue.get_nowait()  # here\n except Empty:\n  continue\n use(item)", True),
        ("while True:\n try:\n  item = queue.get_nowait()\n except Empty:\n  continue\n use(item)", False),
        ("while not all(job.done() for job in jobs):\n time.sleep(0)", True),
        ("while True:\n if not box:  # here\n  continue\n use(box.pop())", True),
        ("while True:\n if box:  # here\n  use(box.pop())", True),
        ("def over():\n return job.result is not None\nwhile not over():  # here\n pass", True),
        ("while not task.done():\n await asyncio.sleep(0)", True),
        ("def step():\n return solver.advance()\nwhile step():  # here\n pass", False),
        ("while n < size:\n if seen[n]:  # here\n  n += 1\n  continue\n use(n)", False),
        ("while row := next(rows):\n if row.empty_cells:  # here\n  continue\n use(row)", False),
        ("while n < size:\n if n > 5:  # here\n  use(n)\n n += 2", False),
        ("while n > 0:\n n -= 1", False),
        ("while n < 10**8:\n n += 1", False),
        ("while time.time() < end:\n n += 1", False),
        ("while time.time() < end:\n a @ a", False),
        ("while time.time() < end:\n sum(values)", False),
        ("while not stop.is_set():\n total += n * n", False),
        ("while key:\n key = parents.get(key, 0)", False),
        ("while True:\n time.sleep(1)", False),
        ("for _ in range(10**8):\n pass", False),
    ],
)
def test_a_loop_polls_only_where_it_computes_nothing(code, polls):
    line = code.partition("# here")[0].count("\n") + 1
    assert SourceCode(code).statement("<string>", line).polls == polls


@pytest.mark.parametrize(("index", "single"), [("i", True), ("i, :", True), ("i : i + 1", True), ("i : i + 64", False)])
def test_one_row_is_told_from_a_range(index, single):
    assert SourceCode(f"rows = table[{index}]").statement("<string>", 1).indexes == single


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfx = 1\r\ntime.sleep(1)\r\n",
        b"# coding: latin-1 \xe9\ntime.sleep(1)",
        b"print 'old'\ntime.sleep(1)",
    ],
)
def test_a_file_is_read_however_it_was_saved(tmp_path, content):
    (tmp_path / "job.py").write_bytes(content)
    assert SourceCode().statement(str(tmp_path / "job.py"), 2).calls == ("sleep",)
    assert SourceCode().statement(str(tmp_path / "deleted.py"), 2) == Statement()
