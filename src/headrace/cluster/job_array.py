"""A job array, as the script that a batch scheduler runs. `slurm.py` and `sge.py` give each one's words for it."""

import abc
import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from headrace.errors import HeadraceError, UsageError
from headrace.system.batch_schedulers import ARRAY, INDICES, MEMORY

WARNING_SECONDS = 60  # How long before its time limit a task is told to leave.
# What describes the job that we may be in. Both schedulers would hand it on, and SGE would prefer it to its own.
_OUTER_JOB = re.compile(
    r"SLURM_(ARRAY_|CPU|GPU|MEM_|NTASKS|NPROCS|PROCID|NODEID|STEP|TRES_).*|SGE_(TASK|HGR)_.*|NSLOTS|NHOSTS|"
    + "|".join([*INDICES, ARRAY, MEMORY])
)


@dataclass(frozen=True)
class JobArray:
    """A job array to submit. Its resources are for each part."""

    command: Sequence[str]
    parts: int
    name: str
    folder: Path  # Where the command runs.
    search_path: str
    logs: Path
    cpus: int | None = None
    memory: int | None = None
    seconds: int | None = None
    gpus: int | None = None
    queue: str | None = None
    account: str | None = None
    at_once: int | None = None
    options: Sequence[str] = ()  # In the scheduler's own words.
    library_path: str | None = None


class BatchScheduler(abc.ABC):
    """What differs between batch schedulers in writing and submitting a job array's script."""

    name: str
    submitter: tuple[str, ...]  # Given a script, it prints the job's id.
    canceller: str
    prefix: str  # Of a line of options.
    index: str  # The variable that numbers a task.
    first: int

    @abc.abstractmethod
    def directives(self, array: JobArray) -> Iterator[str]: ...

    @abc.abstractmethod
    def watching(self, job: str) -> str: ...

    @abc.abstractmethod
    def repeating(self, task: int) -> str:
        """Return the command that submits one task again, but for the script's name."""

    def exports(self, array: JobArray) -> Iterator[str]:
        yield f'{ARRAY}="{self.indices(array)}@${{{INDICES[self.index]}-}}"'

    def preparations(self, array: JobArray) -> Iterable[str]:
        """Return the lines that undo what the scheduler does to a task."""
        return ()

    def overriding(self, array: JobArray) -> set[str]:
        """Return the variables that would win over the script's own options."""
        return set()

    def indices(self, array: JobArray) -> str:
        return f"{self.first}-{self.first + array.parts - 1}"

    def script(self, array: JobArray) -> str:
        lines = [*self.directives(array), *array.options]
        if broken := [line for line in lines if not line.isprintable()]:
            raise UsageError(f"The scheduler reads each option from one line of text, and {broken[0]!r} is not that.")
        return "\n".join(
            [
                "#!/bin/bash",
                *(f"{self.prefix} {line}" for line in lines),
                "",
                "# A task keeps its part when it is submitted again by itself, or from within another job.",
                f"unset {' '.join(name for name in INDICES if name != self.index)}",
                *(f"export {setting}" for setting in self.exports(array)),
                # SGE starts a login shell, which resets it, and so would find another Python.
                f"export PATH={quoted(array.search_path)}",
                *self.preparations(array),
                f"cd {quoted(str(array.folder))} || exit",
                "# In the shell's place, the command gets the warning signal.",
                f"exec -- {' '.join(map(quoted, array.command))}\n",
            ]
        )

    def submit(self, array: JobArray, script: Path, environment: Mapping[str, str]) -> tuple[str, str]:
        """Submit a script, and return the job's id and whatever else the scheduler had to say."""
        unwanted = self.overriding(array)
        kept = {
            name: text for name, text in environment.items() if not (name in unwanted or _OUTER_JOB.fullmatch(name))
        }
        result = subprocess.run(
            [*self.submitter, script], env=kept, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )
        # A site's wrapper may print a banner, or the long form of the answer.
        jobs = re.findall(
            r"^(?:Submitted batch job |Your job(?:-array)? )?(\d+)(?=[.; ]|$)", result.stdout, re.MULTILINE
        )
        if result.returncode or not jobs:
            problem = "refused the array" if result.returncode else "named no job, so the array may not be queued"
            said = f"{result.stdout}{result.stderr}".strip()
            raise HeadraceError(f"{self.submitter[0]} {problem}:\n{said}\nThe script is {script}.")
        return jobs[-1], result.stderr.strip()


def quoted(word: str) -> str:
    """Quote for bash, on one line: a scheduler would obey a line inside the text that looks like an option."""
    if word.isprintable():
        return shlex.quote(word)
    spelled = (
        letter if letter.isprintable() and letter not in "\\'" else "".join(f"\\x{b:02x}" for b in os.fsencode(letter))
        for letter in word
    )
    return f"$'{''.join(spelled)}'"


def plain(text: str, option: str, forbidden: str = "") -> str:
    """Return a value for a line of options. Neither scheduler documents an escape for what is refused here."""
    if wrong := [letter for letter in text if letter in f"\"'\\{forbidden}" or not letter.isprintable()]:
        raise UsageError(f"The scheduler cannot be given {text!r}, because of the {wrong[0]!r}. Give another {option}.")
    return text if re.fullmatch(r"[\w@%+=:,./*$-]+", text) else f'"{text}"'


def clock(seconds: int) -> str:
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def mebibytes(size: int, shares: int = 1) -> str:
    """Return a size in the schedulers' M, which is 2^20 bytes, rounded up."""
    return f"{-(-size // (shares << 20))}M"
