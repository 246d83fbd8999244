"""JSON Lines and CSV, which are scanned from end to end before any row is given."""

from collections.abc import Sequence

from headrace.datasets.open_budget import OpenBudget
from headrace.formats.text import index
from headrace.formats.text.opening import TextBlocks, open_text
from headrace.storage.objects.remote import Remote

_GZIP_RUN = 8 << 20


def open_remote_text(remote: Remote, columns: Sequence[str] | None, threads: int, budget: OpenBudget) -> TextBlocks:
    if any(path.suffix.lower() == ".gz" for path in remote.paths):
        remote.notes.append(remote.mirror("gzip cannot be read by ranges", _GZIP_RUN))
    unscanned = [] if remote.ranges.mirror else [path for path in remote.paths if not index.load(index.identify(path))]
    if any(path.stat().st_size >= index.KEPT_FROM_BYTES for path in unscanned):
        remote.notes.append(
            f"{remote.name}: text has no index, so it is fetched once to be scanned, and again for its rows. "
            "Later runs on this machine skip the scan."
        )
    with remote.expecting(remote.whole(unscanned)):
        return open_text(remote.paths, columns, threads, budget)
