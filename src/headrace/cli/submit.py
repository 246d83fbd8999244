"""`headrace submit` runs a command as a job array, having checked that each task will do only its part."""

import argparse
import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from headrace.cli import convert, preprocess
from headrace.cli.arguments import positive
from headrace.errors import HeadraceError, OutputError, UsageError, warn
from headrace.storage.urls import refuse_url
from headrace.system.batch_schedulers import INDICES
from headrace.units import count, parse_duration, parse_size, printable

if TYPE_CHECKING:
    from headrace.cluster.job_array import BatchScheduler, JobArray

SUMMARY = "Run a command as a job array on Slurm or SGE, each task doing one part."
_LEAST_MEMORY = 10_000_000  # Python alone needs more.
_WRITERS = {"preprocess": preprocess, "convert": convert}
_DIVIDES = re.compile(rf"\bpart\s*=|--part\b|[\"']part[\"']|{'|'.join(INDICES)}")
_WRITES = re.compile(r"\.write\(|\bwrite_(each|all)\(")
_LONGEST_SCRIPT = 1 << 20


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
    """Parse a time limit. It needs a unit, since a bare number is minutes to Slurm and seconds to SGE."""
    if not (seconds := round(parse_duration(text) or 0)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a time limit, such as 45m, 2h, 1h30m, 3d or 02:00:00")
    return seconds


def _memory(text: str) -> int:
    """Parse --memory. A bare number is bytes to Headrace, but megabytes to those who know Slurm."""
    if (size := parse_size(text, "--memory")) < _LEAST_MEMORY:
        raise UsageError(f"--memory {text} is {count(size, 'byte')}, too few to start in. Give a size such as 16GB.")
    return size


def run(given: argparse.Namespace) -> int:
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
    """Return a name for the job that is fit for a file's name, and for SGE, which wants no digit first."""
    telling = [word for word in words if word in ("preprocess", "convert") or word.endswith((".py", ".sh"))]
    name = re.sub(r"[^\w.+-]+", "_", asked or Path((telling or words)[0]).stem, flags=re.ASCII)[:64]
    return name if name[:1].isalpha() else f"job{name}"


def _save(array: "JobArray", text: bytes) -> Path:
    """Save the script under a digest of its content, so that an earlier array's script stays as it was."""
    script = array.logs / f"{array.name}-{hashlib.sha256(text).hexdigest()[:8]}.sh"
    try:
        array.logs.mkdir(parents=True, exist_ok=True)
        script.write_bytes(text)
    except OSError as error:
        raise OutputError(f"Cannot save the script in {array.logs}: {error.strerror}. Give another --logs.") from error
    return script


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"Every task would fail, so none was submitted. {self.prog}: {message}")


def in_parts(words: Sequence[str], parts: int) -> list[str]:
    """Return the command as each task should run it. A mistake is cheaper here than after a wait in the queue."""
    words = list(words)
    if words[0] == "headrace" and not shutil.which("headrace"):
        words[:1] = [sys.executable, "-m", "headrace"]
    if not shutil.which(words[0]):
        hint = "A command is words, and not a line for a shell: for that, submit bash -c '...'."
        warn(f"There is no program {words[0]!r} here. {hint}")
    for at in range(len(words) - 1):
        if Path(words[at]).name == "headrace" and words[at + 1] in _WRITERS:
            return [*words[: at + 2], *_part_option(words[at + 1], words[at + 2 :], parts), *words[at + 2 :]]
    if parts > 1:
        _check_script(words, parts)
    return words


def _part_option(command: str, words: list[str], parts: int) -> list[str]:
    parser = _Parser(prog=f"headrace {command}", allow_abbrev=False, add_help=False)
    _WRITERS[command].add_arguments(parser)
    if command == "preprocess":
        given = preprocess.parse(parser, words)
    else:
        parser.add_argument("--json", action="store_true")
        given = parser.parse_intermixed_args(words)
    if len(given.paths) < 2:
        parser.error("name an OUTPUT after the input")
    if parts == 1:
        return []
    if given.overwrite:
        raise UsageError("With --overwrite, each task would discard the others' work. Remove the old output instead.")
    if given.cluster or getattr(given, "preview", None) or given.part not in (None, "auto"):
        option = "--cluster" if given.cluster else "--part I/N" if given.part else "--preview"
        raise UsageError(f"With {option}, all {parts} tasks would do the same work. Leave it out, or give --parts 1.")
    return [] if given.part else ["--part", "auto"]


def _check_script(words: list[str], parts: int) -> None:
    """Refuse a script that never passes `part`. It is not implied, since a script's other writes must stay whole."""
    scripts = {word: _text_of(Path(word)) for word in words if word.endswith((".py", ".sh"))}
    if any(_DIVIDES.search(text) for text in (*words, *scripts.values())):
        return
    for name, text in scripts.items():
        # Options that come in by ** are out of sight.
        if "headrace" in text and _WRITES.search(text) and not re.search(r"[(,]\s*\*\*\w", text):
            raise UsageError(
                f'{name} passes no part=, so each of the {parts} tasks would try to write everything. Add part="auto" '
                "to its write, which changes nothing outside an array. If it divides the work itself, pass --as-is."
            )
    warn(f'All {parts} tasks run the same command. Its writes need part="auto" or --part auto, which was not seen.')


def _text_of(script: Path) -> str:
    try:
        return (
            script.read_text(errors="replace") if script.is_file() and script.stat().st_size < _LONGEST_SCRIPT else ""
        )
    except OSError:
        return ""
