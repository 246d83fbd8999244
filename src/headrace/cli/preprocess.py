"""`headrace preprocess`."""

import argparse
import dataclasses
import re
from typing import Any

from headrace.cli.shared import SAMPLE_TYPES, add_input_arguments, input_options

SUMMARY = "Filter and reference a recording, and save it. Run again, it does only what is left."


class _Step(argparse.Action):
    """Keeps the steps in the order typed."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option: str | None = None) -> None:
        arguments = values if self.nargs is not None else [values]
        namespace.steps = [*namespace.steps, (self.const, arguments)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", metavar="INPUT", nargs="+", help="a data file, its metadata or its folder; several are joined"
    )
    parser.add_argument(
        "output", metavar="OUTPUT", help="x.bin or x.dat, x.zarr, or a name with no suffix for a SpikeInterface folder"
    )
    group = parser.add_argument_group("steps, which run in the order typed")

    def step(flag: str, **details: Any) -> None:
        group.add_argument(flag, action=_Step, dest="steps", default=[], const=flag[2:].replace("-", "_"), **details)

    step("--bandpass", nargs=2, type=float, metavar=("LOW", "HIGH"), help="Butterworth of order 5, in Hz")
    step("--highpass", type=float, metavar="HZ")
    step("--lowpass", type=float, metavar="HZ")
    step("--notch", type=float, metavar="HZ")
    step("--phase-shift", nargs=0, help="undo the delays between a Neuropixels probe's ADCs")
    step("--reference", choices=("median", "mean"), help="subtract it, over all channels")
    step("--reference-by-shank", choices=("median", "mean"), help="subtract it, over each shank")
    step("--select", type=_indices, metavar="LIST", help="channels, such as 0:96,100 (as in Python, 96 is left out)")
    step("--slice", nargs=2, type=int, metavar=("START", "STOP"), help="in samples")
    step("--astype", choices=SAMPLE_TYPES)
    add_input_arguments(parser)
    group = parser.add_argument_group("run")
    group.add_argument("--memory", metavar="SIZE", help="a limit for the whole process, such as 1GB")
    group.add_argument("--cpus", metavar="N", type=int, help="default: all that this job has")
    group.add_argument("--format", choices=("binary", "folder", "zarr"), help="where OUTPUT's name does not say")
    group.add_argument("--overwrite", action="store_true", help="compute everything again, and replace OUTPUT")
    group.add_argument("--no-durable", dest="durable", action="store_false", help="do not wait for the disk")
    group.add_argument("--progress", action=argparse.BooleanOptionalAction, help="default: shown for long work")


def run(given: argparse.Namespace) -> int:
    from headrace.api.recording import recording
    from headrace.engine.options import Options

    asked = {name: getattr(given, name) for name in ("cpus", "memory", "overwrite", "durable", "progress")}
    options = dataclasses.replace(Options.parse(asked, writing=True), whole_process=True)
    job = recording(given.inputs, **input_options(given))
    for name, arguments in given.steps:
        job = (
            job.reference(arguments[0], by="shank") if name == "reference_by_shank" else getattr(job, name)(*arguments)
        )
    report = job._write(given.output, given.format, options)
    print(report.to_json() if given.json else report)
    return 0


def _indices(text: str) -> list[int]:
    indices: list[int] = []
    for part in text.split(","):
        if not (span := re.fullmatch(r"\s*([0-9]{1,5})(?::([0-9]{1,5}))?\s*", part)):
            raise argparse.ArgumentTypeError(f"{part!r} is not a channel or a range such as 0:96")
        indices += range(int(span[1]), int(span[2]) if span[2] else int(span[1]) + 1)
    return indices
