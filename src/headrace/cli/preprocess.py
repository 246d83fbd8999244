"""`headrace preprocess`."""

import argparse
import ast
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.cli.arguments import SAMPLE_TYPES, add_input_arguments, add_run_arguments, input_options, run_options
from headrace.cli.recipe import Call, parse_call, read_recipe
from headrace.errors import UsageError
from headrace.units import printable

if TYPE_CHECKING:
    from headrace.api.recording import Recording

SUMMARY = "Clean a recording, and save it. Run again, it does only what is left."
_LFP_RATE = 2500


class _Step(argparse.Action):
    """Keeps the steps in the order typed. `const` makes a `Call`, or the path of a recipe, from the arguments."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option: str | None = None) -> None:
        arguments = values if self.nargs is not None else [values]
        namespace.steps = [*namespace.steps, (self.const, arguments)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s INPUT [INPUT ...] OUTPUT [steps] [options]"
    parser.add_argument(
        "paths",
        metavar="INPUT ... OUTPUT",
        nargs="+",
        help="each input is a data file, its metadata or its folder, and several are joined; the output is x.bin, "
        "x.dat, x.zarr, x.cbin, x.nwb, or a name with no suffix for a SpikeInterface folder",
    )
    plugins = "A plug-in's step has a flag of its own name, which takes the arguments that have no default."
    _add_steps(parser.add_argument_group("steps, which run in the order typed", plugins))
    add_input_arguments(parser)
    group = parser.add_argument_group("joins")
    group.add_argument("--gaps", choices=("keep", "zero"), help="zero joins the segments, with silence in their gaps")
    group = parser.add_argument_group("outputs")
    group.add_argument(
        "--format", choices=("binary", "folder", "zarr", "cbin", "nwb"), help="where a name does not say"
    )
    group.add_argument("--codec", metavar="NAME", help="how Zarr is compressed, such as zstd or wavpack")
    group.add_argument("--zarr-format", type=int, choices=(2, 3), help="2 for SpikeInterface before 0.106")
    group.add_argument("--split-by-shank", action="store_true", help="one output each; put {shank} in OUTPUT")
    group.add_argument("--lfp", metavar="OUTPUT", help="also write the input at about 2.5 kHz, in the same pass")
    group.add_argument("--preview", metavar="FILE.png", help="draw two seconds before and after, and run no job")
    add_run_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """Read the words. Plug-ins are imported only where one of the flags is not ours, so that help stays quick."""
    if unknown := parser.parse_known_intermixed_args(words)[1]:
        from headrace.recordings.steps.base import registered_steps, step_signature

        for name, kind in registered_steps().items():
            if (flag := f"--{name.replace('_', '-')}") in (word.partition("=")[0] for word in unknown):
                named = [it for it in step_signature(kind).parameters.values() if it.kind == it.POSITIONAL_OR_KEYWORD]
                needed = tuple(it.name.upper() for it in named if it.default is it.empty)
                make = functools.partial(_plugin_call, name)
                parser.add_argument(
                    flag, action=_Step, dest="steps", const=make, nargs=len(needed), metavar=needed or None
                )
    return parser.parse_intermixed_args(words)


def _plugin_call(name: str, *words: str) -> Call:
    """Return the call of a plug-in's step. A word is a Python literal if it can be, and otherwise text."""

    def value(word: str) -> object:
        try:
            return ast.literal_eval(word)
        except (SyntaxError, TypeError, ValueError):
            return word

    return Call(name, list(map(value, words)))


def _add_steps(group: Any) -> None:
    def step(flag: str, make: Callable[..., Call | Path] | None = None, **details: Any) -> None:
        make = make or (lambda *arguments: Call(flag[2:].replace("-", "_"), arguments))
        group.add_argument(flag, action=_Step, dest="steps", default=[], const=make, **details)

    def around(operator: str) -> Callable[..., Call]:
        return lambda *ring: Call("reference", [operator], {"radius": ring})

    operators, ring = ("median", "mean"), {"nargs": 2, "type": float, "metavar": ("INNER", "OUTER")}
    step("--bandpass", nargs=2, type=float, metavar=("LOW", "HIGH"), help="Butterworth of order 5, in Hz")
    step("--highpass", type=float, metavar="HZ")
    step("--lowpass", type=float, metavar="HZ")
    step("--notch", type=float, metavar="HZ")
    step("--phase-shift", nargs=0, help="undo the delays between a Neuropixels probe's ADCs")
    step("--reference", choices=operators, help="subtract it, over all channels")
    step("--reference-by-shank", lambda it: Call("reference", [it, "shank"]), choices=operators, help="over each shank")
    step("--local-median", around("median"), **ring, help="subtract that of the channels in this ring, in um")
    step("--local-mean", around("mean"), **ring)
    step("--interpolate-bad-channels", nargs=0, help="find dead and noisy channels, and replace them")
    step("--destripe", nargs=0, help="IBL's recipe: high-pass, phase shift, bad channels, a filter along each shank")
    step("--whiten", nargs=0, help="decorrelate all channels; gives float32")
    step("--whiten-local", lambda it: Call("whiten", [it]), type=float, metavar="UM", help="within this radius")
    step("--decimate", type=int, metavar="FACTOR", help="keep one sample in this many, after a low-pass")
    step("--blank-saturation", nargs=0, help="silence the times when a fifth of the channels were at the ADC's limit")
    step("--blank-saturation-at", lambda it: Call("blank_saturation", [it]), type=float, metavar="LEVEL")
    step("--probe", lambda it: Call("with_probe", [it]), metavar="FILE", help="positions: .json, .mat or .prb")
    step("--select", metavar="LIST", help="channels, such as 0:96,100 (as in Python, 96 is left out)")
    step("--slice", nargs=2, type=int, metavar=("START", "STOP"), help="in samples")
    step("--astype", choices=SAMPLE_TYPES)
    step("--step", parse_call, metavar="CALL", help="any step with any arguments, such as 'whiten(100, scale=200)'")
    step("--recipe", Path, metavar="FILE.toml", help="the steps and the options in this file")


def run(given: argparse.Namespace) -> int:
    from headrace.api.recording import recording
    from headrace.api.write_all import write_with
    from headrace.recordings.sidecar import Encoding

    if len(given.paths) == 1 and not given.preview:
        raise UsageError("Name an OUTPUT after the input, or ask for --preview FILE.png.")
    inputs, output, calls = given.paths[:-1] or given.paths, given.paths[-1], _calls(given)
    options = run_options(given)
    parts = _apply(recording(inputs, gaps=given.gaps, **input_options(given)), calls, split=given.split_by_shank)
    if given.preview:
        pictures = _name(parts, given.preview)
        for path, job in pictures.items():
            job._preview(path, options)
        said = printable(f"Drew {', '.join(pictures)}, from {', '.join(inputs)}. No job was run.")
        print(json.dumps({"previews": list(pictures)}) if given.json else said)
        return 0
    jobs = _name(parts, output)
    if given.lfp:
        if given.lfp == output:
            raise UsageError(f"--lfp and OUTPUT are both {output}. Give each its own name.")
        raws = {shank: job._unprocessed() for shank, job in parts.items()}
        jobs |= _name({at: raw.decimate(max(round(raw.rate / _LFP_RATE), 1)) for at, raw in raws.items()}, given.lfp)
    report = write_with(jobs, Encoding(given.format, given.codec, given.zarr_format), options)
    print(report.to_json() if given.json else report)
    return 0


def _calls(given: argparse.Namespace) -> list[Call]:
    """Return the steps, with a recipe's where it was named. Its options go into `given`, unless they were typed."""
    calls: list[Call] = []
    for make, arguments in given.steps:
        if isinstance(made := make(*arguments), Call):
            calls.append(made)
            continue
        recipe = read_recipe(made)
        calls += recipe.calls
        vars(given).update({name: value for name, value in recipe.options.items() if getattr(given, name) is None})
    return calls


def _apply(job: "Recording", calls: list[Call], *, split: bool) -> dict[int | None, "Recording"]:
    """Return the result for each shank. The split comes before the first step that changes samples."""
    while calls and (not split or calls[0].name in ("with_probe", "select", "slice")):
        job, calls = calls[0].apply(job), calls[1:]
    if not split:
        return {None: job}
    if any(call.name == "with_probe" for call in calls):
        raise UsageError("With --split-by-shank, put the probe (--probe) before the steps that change samples.")
    parts: dict[int | None, Recording] = dict(job.split_by_shank().items())
    for call in calls:
        after = call.apply(job) if call.name == "select" else job
        left = set(after.channel_ids)
        parts = {at: call.apply(part, job) for at, part in parts.items() if left.intersection(part.channel_ids)}
        job = after
    return parts


def _name(parts: dict[int | None, "Recording"], template: str) -> dict[str, "Recording"]:
    if ("{shank}" in template) == (None in parts):
        raise UsageError(
            f"--split-by-shank and {{shank}} in a name go together, as in clean{{shank}}.bin. The name is {template}."
        )
    return {template.replace("{shank}", str(shank)): job for shank, job in parts.items()}
