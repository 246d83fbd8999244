"""Sees to it that a command which is about to run in every task of an array will do only its part there."""

import argparse
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from headrace.cli import convert, preprocess
from headrace.errors import UsageError, warn
from headrace.system.batch_schedulers import INDICES

_WRITERS = {"preprocess": preprocess, "convert": convert}
_DIVIDES = re.compile(rf"\bpart\s*=|--part\b|[\"']part[\"']|{'|'.join(INDICES)}")
_WRITES = re.compile(r"\.write\(|\bwrite_(each|all)\(")
_LONGEST_SCRIPT = 1 << 20


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"Every task would fail, so none was submitted. {self.prog}: {message}")


def in_parts(words: Sequence[str], parts: int) -> list[str]:
    """The command as each task should run it. A mistake is cheaper here than after a wait in the queue."""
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
    """`part` is never implied: a script's other writes, such as one inside a stage, must stay whole."""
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
