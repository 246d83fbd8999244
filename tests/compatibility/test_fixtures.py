"""What any earlier Headrace has stored must open, and what a later one stores must be left alone."""

import gzip
import json
import os
import re
import socket
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace as hr
from headrace.checkpoint.progress import unfinished_work
from headrace.cli.recipe import read_recipe
from headrace.filesets.status import standings
from tests.compatibility import jobs
from tests.compatibility.jobs import OPTIONS
from tests.compatibility.make import FIXTURES, reports, unpacked
from tests.support import ROOT


@pytest.fixture(params=sorted(path.name for path in FIXTURES.iterdir()))
def stored(request, tmp_path):
    return unpacked(request.param, tmp_path / "stored")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("name", jobs.RECORDINGS)
def test_a_recording_opens_and_is_known_to_its_job(stored, name):
    opened = hr.recording(stored / name)
    np.testing.assert_array_equal(opened.read(), jobs.SHORT[:, [0, 1, 3]])
    assert (opened.rate, opened.select([2]).positions.tolist()) == (30_000, [[0, 60]])
    assert jobs.short().write(stored / name, **OPTIONS).done == 0


def test_records_and_items_are_known_to_their_jobs(stored):
    assert jobs.records().write(stored / "rows.parquet", **OPTIONS).done == 0
    assert pq.read_table(stored / "rows.parquet").to_pylist() == jobs.ROWS
    (stored / "each" / "2.txt").unlink()
    report = jobs.items().write_each(stored / "each" / "{index}.txt", jobs.save, **OPTIONS)
    assert (report.done, report.reused, (stored / "each" / "2.txt").read_text()) == (1, 3, "2")


def test_the_journal_of_items_is_migrated_and_its_old_and_new_logs_are_read_together(stored):
    def write(save=jobs.save):
        report = jobs.items().write_each(stored / "each" / "{index}.txt", save, **OPTIONS)
        (standing,) = standings(str(stored / "each"))
        return report.done, report.reused, standing.done, standing.items

    def formats():
        documents = (stored / "each").glob(".headrace/*/*.json*")
        return {json.loads(path.read_bytes().splitlines()[0])["format"] for path in documents}

    (stored / "each" / "2.txt").unlink()
    assert (write(), write()) == ((1, 3, 4, 4), (0, 4, 4, 4))
    assert {"headrace-items-log", "headrace-journal-log"} <= formats()
    other = lambda value, path: path.write_text(f"{value}!")  # noqa: E731
    assert (write(other), write(other)) == ((4, 0, 4, 4), (0, 4, 4, 4))
    assert formats() == {"headrace-journal", "headrace-journal-log"}


def test_an_unfinished_recording_resumes_with_the_statistics_that_it_began_with(stored):
    done = unfinished_work(stored / "unfinished.bin").done
    report = jobs.long().write(stored / "unfinished.bin", **OPTIONS)
    assert (report.reused, report.done) == (done, 3 - done) != (0, 3)
    assert not [note for note in report.notes if "Fitting" in note]
    # Another processor's linear algebra may round a new fit otherwise.
    np.testing.assert_allclose(hr.recording(stored / "unfinished.bin").read(), jobs.long().read(), atol=1)


def test_unfinished_records_resume(stored):
    assert jobs.many_records().write(stored / "unfinished.arrow", tasks=2, **OPTIONS).reused
    assert pa.ipc.open_file(stored / "unfinished.arrow").read_all()["value"].to_pylist() == list(range(300))


def test_a_flipped_bit_in_unfinished_records_never_reaches_the_output(stored):
    (path,) = stored.glob("unfinished.arrow.partial/files/.fragments/0")
    content = bytearray(path.read_bytes())
    content[300] ^= 1
    path.write_bytes(content)
    with pytest.raises(hr.OutputError, match="fail their checksum"):
        jobs.many_records().write(stored / "unfinished.arrow", tasks=2, **OPTIONS)


def test_a_sealed_output_is_moved_into_place(stored):
    assert jobs.short().write(stored / "sealed.bin", **OPTIONS).done == 0
    assert (stored / "sealed.bin").read_bytes() == jobs.SHORT[:, [0, 1, 3]].tobytes()


def test_a_claim_keeps_other_runs_out(stored):
    for claim in stored.glob("unfinished.bin.partial/owner-*"):
        os.utime(claim, (2**31 - 1, 2**31 - 1))
    with pytest.raises(hr.OutputError, match=r"Another run is writing .* on node"):
        jobs.long().write(stored / "unfinished.bin", **OPTIONS)


@pytest.mark.parametrize("name", jobs.pipelines())
def test_a_loader_goes_on_from_its_state(stored, name):
    saved = json.loads((stored / "states.json").read_text())[name]
    with jobs.pipelines()[name].loader() as loader:
        loader.load_state_dict(saved["state"])
        assert list(map(jobs.plain, loader)) == saved["rest"] != []


def test_a_report_opens_and_loses_nothing(stored):
    text = (stored / "report.json").read_text()
    report = hr.Report.from_json(text)
    assert "in invert: ZeroDivisionError: division by zero" in str(report)
    again = json.loads(report.to_json())
    assert again.items() >= {**json.loads(text), "version": again["version"]}.items()
    report.save_html(stored / "report.html")


def test_a_recipe_opens(stored):
    recipe, job = read_recipe(stored / "recipe.toml"), hr.recording(jobs.SHORT, rate=1)
    for call in recipe.calls:
        job = call.apply(job)
    np.testing.assert_array_equal(job.read(), jobs.SHORT[5:30, :2])
    assert recipe.options == {"memory": "1GB"}


@pytest.mark.skipif(sys.platform != "linux", reason="explain reads /proc")
def test_what_is_written_for_other_programs_keeps_its_fields_until_its_version_changes(stored, tmp_path):
    def lost(old, new, place):
        if not (isinstance(old, dict) and isinstance(new, dict)):
            return []
        gone = [f"{place}.{key}" for key in old.keys() - new.keys()]
        return gone + [each for key in old.keys() & new.keys() for each in lost(old[key], new[key], f"{place}.{key}")]

    def version(document):
        return document.get("schema") or document.get("otherData", document)["version"]

    for name in reports(tmp_path):
        old, new = (json.loads((folder / name).read_text()) for folder in (stored, tmp_path))
        assert version(old) != version(new) or not lost(old, new, name)


def later(content):
    """The first document in it, as the next version."""
    content, found = re.subn(
        rb'(headrace-[a-z-]+"?,?\s*"?version"? ?[:=] ?|\n "version": )\d+', rb"\g<1>9", content, count=1
    )
    assert found
    return content


WRITES = {
    "flat.bin": jobs.short,
    "folder": jobs.short,
    "store.zarr": jobs.short,
    "sealed.bin": jobs.short,
    "rows.parquet": jobs.records,
    "unfinished.bin": jobs.long,
}


@pytest.mark.parametrize(
    ("output", "document"),
    [
        ("flat.bin", "flat.bin.json"),
        ("folder", "folder/headrace.json"),
        ("store.zarr", "store.zarr/zarr.json"),
        ("rows.parquet", ".rows.parquet.json"),
        *(
            ("unfinished.bin", f"unfinished.bin.partial/{name}")
            for name in ("job.json", "done-*", "owner-*", "fitted-*")
        ),
        *(("sealed.bin", f"sealed.bin.partial/{name}") for name in ("job.json", "sealed")),
        ("each", "each/.headrace/*/job.json"),
        ("each", "each/.headrace/*/items-*"),
    ],
)
def test_a_later_version_is_refused_and_nothing_is_changed(stored, output, document):
    for path in stored.glob(document):
        path.write_bytes(later(path.read_bytes()))
    if not document.endswith(("job.json", "owner-*")):  # Only a later job.json keeps a dead run's claim too.
        for claim in list(stored.rglob("owner-*")):
            claim.unlink()
    before = contents(stored)
    with pytest.raises(hr.InputError, match=r"is version 9 of the format headrace-.* Upgrade Headrace"):  # noqa: PT012
        if output == "each":
            jobs.items().write_each(stored / "each" / "{index}.txt", jobs.save, **OPTIONS)
        WRITES[output]().write(stored / output, **OPTIONS)
    assert contents(stored) == before


def test_a_later_fragment_is_refused_when_it_is_to_be_joined(stored):
    (path,) = stored.glob("unfinished.arrow.partial/files/.fragments/0")
    path.write_bytes(content := later(path.read_bytes()))
    with pytest.raises(hr.InputError, match="version 9 of the format headrace-fragment"):
        jobs.many_records().write(stored / "unfinished.arrow", tasks=2, **OPTIONS)
    assert path.read_bytes() == content


def test_a_later_state_report_and_recipe_are_refused(stored):
    state = json.loads((stored / "states.json").read_text())["shuffled"]["state"]
    (stored / "recipe.toml").write_bytes(later((stored / "recipe.toml").read_bytes()) + b"[new]\n")
    for refused in (
        lambda: jobs.pipelines()["shuffled"].loader().load_state_dict(state | {"version": 9, "epoch": "new"}),
        lambda: hr.Report.from_json(later((stored / "report.json").read_bytes())),
        lambda: read_recipe(stored / "recipe.toml"),
    ):
        with pytest.raises(hr.HeadraceError, match=r"is version 9 of the format headrace-.* Upgrade Headrace"):
            refused()


def formats_in_the_source():
    """Each name, with its version."""
    for path in (ROOT / "src" / "headrace").rglob("*.py"):
        text = path.read_text()
        for name, version in re.findall(r'Format\(\s*"(headrace-[\w-]+)",\s*(\w+)', text):
            yield name, int(version)
        for name in re.findall(r'"format": "(headrace-[\w-]+)"', text):
            yield name, int(re.search(r"^FORMAT_VERSION = (\d+)", text, re.MULTILINE)[1])
        yield from ((name, int(version)) for name, version in re.findall(r'"(headrace\.\w+)/(\d+)"', text))


def fixture_contents():
    files = (path for path in FIXTURES.rglob("*") if path.is_file())
    return {path: (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes()) for path in files}


def test_each_version_of_each_format_has_a_fixture_and_a_line_in_the_manual():
    formats, texts = dict(formats_in_the_source()), fixture_contents().values()
    assert {"headrace-journal", "headrace-trace", "headrace.explain"} <= formats.keys()
    manual = (ROOT / "docs" / "formats.md").read_text()
    for name, latest in formats.items():
        assert re.search(rf"^\| `{name}(` \| |/){latest}\b", manual, re.MULTILINE), f"docs/formats.md lacks {name}"
        for version in range(1, latest + 1):
            named = rf'{name}/{version}"|{name}["\n].*version"? ?[:=] ?{version}\b'.encode()
            assert any(re.search(named, text, re.DOTALL) for text in texts), f"{name} {version} has no fixture"


def test_the_fixtures_are_small_and_name_no_machine():
    assert sum(path.stat().st_size for path in fixture_contents()) < 100_000 * len(list(FIXTURES.iterdir()))
    traces = rf'/(tmp|home|root|Users)/|site-packages|"{re.escape(socket.gethostname())}"'.encode()
    assert not [path for path, text in fixture_contents().items() if re.search(traces, text.replace(b'"node"', b""))]


@pytest.mark.filterwarnings("ignore:Because of pack")
@pytest.mark.parametrize("name", ["shuffled", "shared", "packed", "labelled"])
def test_a_state_over_blocks_gives_the_rows_that_were_left(stored, name):
    saved = json.loads((stored / "block_states.json").read_text())[name]
    with jobs.blocks(stored)[name].loader() as loader:
        loader.load_state_dict(saved["state"])
        assert [{key: jobs.plain(row[key]) for key in saved["rest"][0]} for row in iter(loader)] == saved["rest"]


def test_an_unfinished_write_over_blocks_resumes_only_if_its_rows_are_what_they_were(tmp_path):
    pipelines = jobs.blocks(stored := unpacked("1", tmp_path))
    assert pipelines["shuffled"].write(stored / "shuffled.arrow", tasks=2, **OPTIONS).reused
    assert list(hr.records(stored / "shuffled.arrow")) == list(pipelines["shuffled"])
    for name in ("shared", "labelled"):
        with pytest.raises(hr.OutputError, match="overwrite=True"):
            pipelines[name].write(stored / f"{name}.arrow", tasks=2, **OPTIONS)
