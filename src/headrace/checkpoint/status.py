"""Says how far an output is, from what is on disk."""

import time
from pathlib import Path
from typing import NamedTuple

from headrace.checkpoint.journal import Journal
from headrace.checkpoint.leases import Owner, living_owners
from headrace.checkpoint.staging import Staging
from headrace.engine.parts import Missing


class Unfinished(NamedTuple):
    done: int
    tasks: int | None
    owners: list[Owner]  # The runs that are at work on it.
    missing: Missing | None


def unfinished_work(output: Path) -> Unfinished | None:
    if output == output.parent:
        return None
    folder = Staging(output).folder
    journal = Journal(folder)
    if not (job := journal.job()):
        return None
    owners = list(living_owners(folder, time.time()).values())
    progress = journal.progress(job.fingerprint)
    missing = Missing.among(progress.numbers, job.tasks, progress.parts) if job.tasks else None
    return Unfinished(len(progress.done), job.tasks, owners, missing)
