"""`headrace demo`."""

import argparse
import dataclasses
import sys
from pathlib import Path

from headrace.errors import OutputError, UsageError
from headrace.storage.urls import refuse_url
from headrace.units import printable

SUMMARY = "Generate a recording with spikes and common noise, clean it, and draw it before and after."
_MARK = "made-by-headrace-demo"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", nargs="?", default="headrace-demo", help="default: headrace-demo")
    parser.add_argument("--seconds", type=float, default=10, help="of 384 channels, at 23 MB each (default: 10)")


def run(given: argparse.Namespace) -> int:
    from headrace.api.recording import recording
    from headrace.engine.options import Options
    from headrace.recordings.preview import draw_comparison
    from headrace.recordings.sidecar import Encoding
    from headrace.recordings.synthetic import write_spikeglx

    refuse_url(given.folder, "the demo")
    folder = Path(given.folder)
    if not 0.1 <= given.seconds <= 3600:
        raise UsageError(f"--seconds is {given.seconds:g}. Give 0.1 to 3600.")
    if folder.exists() and not (folder / _MARK).exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise OutputError(f"{folder} already exists, and the demo did not make it. Name another: headrace demo FOLDER")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARK).touch()

    _say(f"Generating {given.seconds:g} s of a Neuropixels recording in {folder} ...")
    raw = recording(write_spikeglx(folder, given.seconds))
    job = raw.bandpass(300, 6000).phase_shift().reference("median")
    _say("Compiling kernels, which takes a few seconds the first time ...")
    job.read(0, 1)
    _say(
        f"Cleaning it, as this command would:\n  headrace preprocess {raw._source.files[0].name} clean.bin "
        "--bandpass 300 6000 --phase-shift --reference median"
    )
    report = job._write(folder / "clean.bin", Encoding(), Options(overwrite=True, whole_process=True))

    picture, start = folder / "before_after.png", raw.samples // 2
    panels = {"Before": raw, "After: band-pass, phase shift, median reference": recording(folder / "clean.bin")}
    assert raw.gains is not None
    traces = {title: each.read(start, start + 1200)[:, 100:132] * raw.gains[100:132] for title, each in panels.items()}
    draw_comparison(traces, raw.rate, picture)
    report = dataclasses.replace(report, notes=[*report.notes, f"A picture, before and after: {picture}"])
    print(report.to_json() if given.json else report)
    return 0


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
