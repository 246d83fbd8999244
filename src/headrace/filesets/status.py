"""Says how far `write_each` is, from what is on disk."""

import time
from pathlib import Path
from typing import Any, NamedTuple

from headrace.checkpoint.leases import Owner, living_owners
from headrace.engine.parts import Missing
from headrace.errors import UsageError
from headrace.filesets.destinations import is_in_place
from headrace.filesets.journal import Ledger, ledgers_in
from headrace.filesets.template import NameTemplate


class Standing(NamedTuple):
    template: str
    done: int  # With the latest run's code, and still in place. Inputs are not looked at.
    items: int
    failed: int
    failures: list[dict[str, Any]]
    owners: list[Owner]
    missing: Missing | None


def is_finished(ledger: Ledger) -> bool:
    """By the journal alone."""
    job = ledger.job()
    return not job or sum(record.code == job.code for record in ledger.history().values()) >= job.items


def standings(text: str) -> list[Standing]:
    """Of every template that starts in that folder, or of the one template."""
    ledgers, rest = ledgers_in(Path(text)), None
    if not ledgers and "{" in text:
        try:
            template = NameTemplate(text, fans_out="{piece" in text)
        except UsageError:
            return []
        ledgers, rest = ledgers_in(Path(template.root)), template.rest
    found = []
    for ledger in ledgers:
        if (job := ledger.job()) and rest in (None, job.template):
            numbers, failed = list[int | None](), []
            for key, record in ledger.history().items():
                numbers += [record.number] if record.code == job.code and is_in_place(str(ledger.root), record) else []
                failed += [(key, record.failures)] if record.failures else []
            done, known = len(numbers), {number for number in numbers if number is not None and number < job.items}
            # Where the list of inputs has changed, the numbers no longer tell.
            missing = Missing.among(known, job.items, job.parts) if len(known) == done else None
            failures = [failure for _, each in sorted(failed, key=lambda pair: pair[0]) for failure in each]
            owners = list(living_owners(ledger.folder, time.time()).values())
            name = str(ledger.root / job.template)
            found.append(Standing(name, min(done, job.items), job.items, len(failed), failures, owners, missing))
    return sorted(found, key=lambda standing: standing.template)
