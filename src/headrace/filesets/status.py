"""Says how far `write_each` is, from what is on disk."""

import time
from pathlib import Path
from typing import Any, NamedTuple

from headrace.checkpoint.journal import Journal
from headrace.checkpoint.leases import Owner, living_owners
from headrace.engine.parts import Missing
from headrace.errors import UsageError
from headrace.filesets.destinations import is_in_place
from headrace.filesets.history import ItemHistory, journals_in
from headrace.filesets.template import NameTemplate


class ItemsStatus(NamedTuple):
    """How far the items of one template are, for `headrace status`."""

    template: str
    done: int  # With the latest run's code, and still in place. Inputs are not looked at.
    items: int
    failed: int
    failures: list[dict[str, Any]]
    owners: list[Owner]
    missing: Missing | None


def is_finished(journal: Journal) -> bool:
    """Return whether the journal lists every item as done. No output is looked at."""
    if not (job := journal.job()):
        return True
    code = job.fingerprint.get("code")
    return sum(record.code == code for record in ItemHistory.read(journal.folder).values()) >= (job.tasks or 0)


def standings(text: str) -> list[ItemsStatus]:
    """Return the standing of one template, or of every template that starts in a folder."""
    journals, rest = journals_in(Path(text)), None
    if not journals and "{" in text:
        try:
            template = NameTemplate(text, fans_out="{piece" in text)
        except UsageError:
            return []
        journals, rest = journals_in(Path(template.root)), template.rest
    found = []
    for journal in journals:
        if (job := journal.job()) and job.template and rest in (None, job.template):
            code, items, root = job.fingerprint.get("code"), job.tasks or 0, journal.folder.parents[1]
            numbers, failed = list[int | None](), []
            for key, record in ItemHistory.read(journal.folder).items():
                numbers += [record.number] if record.code == code and is_in_place(str(root), record) else []
                failed += [(key, record.failures)] if record.failures else []
            done, known = len(numbers), {number for number in numbers if number is not None and number < items}
            # Where the list of inputs has changed, the numbers no longer tell.
            missing = Missing.among(known, items, job.parts) if len(known) == done else None
            failures = [failure for _, each in sorted(failed, key=lambda pair: pair[0]) for failure in each]
            owners = list(living_owners(journal.folder, time.time()).values())
            name = str(root / job.template)
            found.append(ItemsStatus(name, min(done, items), items, len(failed), failures, owners, missing))
    return sorted(found, key=lambda standing: standing.template)
