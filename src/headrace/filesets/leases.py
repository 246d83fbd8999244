"""Keeps other runs off a run's items, and clears up after it and after those that were killed."""

import contextlib
import os
import shutil
from collections.abc import Iterator

from headrace.checkpoint.leases import Backoff, Busy, Lease
from headrace.engine.parts import WHOLE, Part
from headrace.errors import InputError
from headrace.filesets.commit import explaining
from headrace.filesets.journal import Ledger
from headrace.filesets.status import is_finished
from headrace.storage import revalidation
from headrace.system.termination import leaving_in_time


@contextlib.contextmanager
def owning(ledger: Ledger, part: Part, template: str, backoff: Backoff) -> Iterator[Lease]:
    """A run that is refused, or does nothing, leaves nothing behind."""
    claim = None

    def tidy() -> None:
        with contextlib.suppress(OSError, InputError):
            # What a kill left half made. Until all is done, it may be what another part is making just now.
            drafts = [*ledger.folder.glob(".owner-*"), *ledger.folder.glob(".job.json.*")]
            for draft in drafts if drafts and is_finished(Ledger(ledger.folder)) else ():
                draft.unlink(missing_ok=True)
            # A part with no items leaves it, since without it the job would count as finished.
            if part == WHOLE and os.listdir(ledger.folder) == ["job.json"]:
                (ledger.folder / "job.json").unlink()
            for folder in made:
                folder.rmdir()

    def release(claim: Lease) -> None:
        with explaining(template):
            claim.release()

    with leaving_in_time(lambda: claim and claim.path.unlink()), contextlib.ExitStack() as stack:
        with explaining(template):
            made = [folder for folder in (ledger.folder, *ledger.folder.parents) if not folder.exists()]
            stack.callback(tidy)
            while not claim:
                try:
                    claim = Lease(ledger.folder, ledger.attempt, part, template)
                except Busy as busy:
                    backoff.wait(busy)
            stack.callback(release, claim)
            # A claim is made before its staging folder, so that one is listed first.
            for name in [name for name in revalidation.names(ledger.folder) if name.startswith("staging-")]:
                if not revalidation.exists(ledger.folder / f"owner-{name.partition('-')[2]}.json"):
                    shutil.rmtree(ledger.folder / name, ignore_errors=True)
        stack.enter_context(staged(ledger, template))
        yield claim


@contextlib.contextmanager
def staged(ledger: Ledger, template: str) -> Iterator[None]:
    """The life of one attempt's log and staging folder."""
    try:
        with explaining(template):
            revalidation.exists(ledger.staging.parent)  # On a cluster's worker it is the driver's, and new.
            ledger.staging.mkdir()
        yield
    finally:
        try:
            with explaining(template):
                ledger.close()
        finally:
            shutil.rmtree(ledger.staging, ignore_errors=True)
