"""`headrace submit`."""

import argparse
import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from headrace.cli.arguments import positive
from headrace.errors import HeadraceError, OutputError, UsageError
from headrace.storage.objects.urls import refuse_url
from headrace.units import count, parse_duration, parse_size, printable

if TYPE_CHECKING:
    from headrace.cluster.job_array import BatchScheduler, JobArray

SUMMARY = "Run a command as a job array on Slurm or SGE, each task doing one part."
_LEAST_MEMORY = 10_000_000  # Python alone needs more.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --parts N [options] -- COMMAND..."
    parser.add_argument("--parts", metavar="N", type=positive, required=True, help="how many tasks share the work")
    parser.add_argument("--at-once", metavar="N", type=positive, help="the most that may run together")
    parser.add_argument("--dry-run", action="store_true", help="print the script, and neither save nor submit it")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--as-is", action="store_true", help="do not check that COMMAND does only its part")
    group = parser.add_argument_group("for each part; the defaults are the cluster's")
    group.add_argument("--cpus", metavar="N", type=positive)
    group.add_argument("--memory", metavar="SIZE", help="in all, such as 16GB")
    group.add_argument("--time", metavar="TIME", type=_time_limit, help="such as 2h, 1h30m, 3d or 02:00:00")
    group.add_argument("--gpus", metavar="N", type=lambda text: 0 if text == "0" else positive(text))
    group = parser.add_argument_group("the scheduler")
    group.add_argument("--scheduler", choices=("slurm", "sge"), help="default: the one that is installed")
    group.add_argument("--partition", "--queue", metavar="NAME")
    group.add_argument("--account", metavar="NAME")
    group.add_argument("--name", metavar="NAME", help="of the job; default: after the command")
    group.add_argument("--logs", metavar="FOLDER", default="headrace-logs", help="default: %(default)s")
    group.add_argument("--pe", metavar="NAME", default="smp", help="SGE's parallel environment (default: smp)")
    group.add_argument(
        "--memory-resource", metavar="NAME", default="h_vmem", help="SGE's memory for a slot (default: h_vmem)"
    )
    group.add_argument(
        "--option", metavar="TEXT", action="append", default=[], help="any other, such as --qos=long or '-P lab'"
    )
    parser.add_argument("words", metavar="COMMAND", nargs=argparse.REMAINDER, help="such as: python clean.py")


def parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    end = words.index("--") if "--" in words else len(words)
    ours = iter(words[:end])
    # Its value begins with a dash, which argparse would take for an option of ours.
    given = parser.parse_args([f"{word}={next(ours, '')}" if word == "--option" else word for word in ours])
    given.words += words[end:] if given.words else words[end + 1 :]
    if not given.words or not given.words[0]:
        parser.error("give the command to run, as in: headrace submit --parts 20 -- python clean.py")
    return given


def _time_limit(text: str) -> int:
    """A bare number is minutes to Slurm and seconds to SGE, and 2:00 is as unclear."""
    if not (seconds := round(parse_duration(text) or 0)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time limit, such as 45m, 2h, 1h30m, 3d or 02:00:00")
    return seconds


def _memory(text: str) -> int:
    """A bare number is bytes to us, and megabytes to those who know Slurm."""
    if (size := parse_size(text, "--memory")) < _LEAST_MEMORY:
        raise UsageError(f"--memory {text} is {count(size, 'byte')}, too few to start in. Give a size such as 16GB.")
    return size


def run(given: argparse.Namespace) -> int:
    from headrace.cli.array_task import in_parts
    from headrace.cluster.job_array import JobArray, quoted

    refuse_url(given.logs, "--logs")
    scheduler = _scheduler(given)
    array = JobArray(
        given.words if given.as_is else in_parts(given.words, given.parts),
        given.parts,
        _name(given.name, given.words),
        Path.cwd(),
        os.pathsep.join(os.get_exec_path()),
        Path(os.path.expanduser(given.logs)).absolute(),
        cpus=given.cpus,
        memory=None if given.memory is None else _memory(given.memory),
        seconds=given.time,
        gpus=given.gpus,
        queue=given.partition,
        account=given.account,
        at_once=given.at_once,
        options=given.option,
        library_path=os.environ.get("LD_LIBRARY_PATH"),
    )
    text = scheduler.script(array)
    facts = {"scheduler": scheduler.name, "name": array.name, "parts": array.parts, "command": array.command}
    facts |= {"logs": str(array.logs), "script": text}
    if given.dry_run:
        print(json.dumps(facts | {"job": None, "path": None}, indent=2) if given.json else text.rstrip("\n"))
        return 0
    script = _save(array, os.fsencode(text))
    job, remarks = scheduler.submit(array, script, os.environ)
    if remarks:
        print(printable(remarks), file=sys.stderr)
    said = (
        f"Submitted job {job}, {array.name}, in {count(array.parts, 'part')}. Its logs go to {array.logs}.\n"
        f"Watch    {scheduler.watching(job)}, and headrace status OUTPUT\n"
        f"Cancel   {scheduler.canceller} {job}\n"
        "Rerun    the same headrace submit, with any --parts, does only what is left\n"
        f"One task {scheduler.repeating(scheduler.first + array.parts - 1)} {quoted(str(script))}"
    )
    print(json.dumps(facts | {"job": job, "path": str(script)}, indent=2) if given.json else printable(said))
    return 0


def _scheduler(given: argparse.Namespace) -> "BatchScheduler":
    from headrace.cluster.sge import GridEngine
    from headrace.cluster.slurm import Slurm

    # Slurm may bring a qsub of its own, and so does PBS, which has no qconf.
    is_sge = shutil.which("qsub") and (os.environ.get("SGE_ROOT") or shutil.which("qconf"))
    name = given.scheduler or ("slurm" if shutil.which("sbatch") else "sge" if is_sge else None)
    if not name and not given.dry_run:
        raise HeadraceError(
            "Neither Slurm's sbatch nor SGE's qsub is here. Run this on the cluster's login node, or see the script "
            "with --dry-run. Under PBS or LSF, submit the array yourself, and give the command --part auto."
        )
    if not name:
        print("headrace: no scheduler is here, so this is for Slurm. --scheduler chooses.", file=sys.stderr)
    scheduler = GridEngine(given.pe, given.memory_resource) if name == "sge" else Slurm()
    if not given.dry_run and not shutil.which(scheduler.submitter[0]):
        raise UsageError(f"--scheduler {name} needs {scheduler.submitter[0]}, which is not on the PATH.")
    return scheduler


def _name(asked: str | None, words: Sequence[str]) -> str:
    """Fit for a file's name, and for SGE, which wants no digit first."""
    telling = [word for word in words if word in ("preprocess", "convert") or word.endswith((".py", ".sh"))]
    name = re.sub(r"[^\w.+-]+", "_", asked or Path((telling or words)[0]).stem, flags=re.ASCII)[:64]
    return name if name[:1].isalpha() else f"job{name}"


def _save(array: "JobArray", text: bytes) -> Path:
    """Named after its content, so that an earlier array's script stays as it was."""
    script = array.logs / f"{array.name}-{hashlib.sha256(text).hexdigest()[:8]}.sh"
    try:
        array.logs.mkdir(parents=True, exist_ok=True)
        script.write_bytes(text)
    except OSError as error:
        raise OutputError(f"Cannot save the script in {array.logs}: {error.strerror}. Give another --logs.") from error
    return script
