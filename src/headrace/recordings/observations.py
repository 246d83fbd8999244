"""The sink of an estimator's pass over a whole recording, which lets that pass resume and be shared among machines.

The pass is a write of its own, beside the job's output. Each task stores its observations in the staging folder. The
commit turns them all into statistics, and those are the one small file that the pass leaves.
"""

import contextlib
import io
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from headrace.checkpoint.sink import STORED_SHAPE, Sink, Stored
from headrace.errors import OutputError
from headrace.recordings.steps.base import Observation, Statistics
from headrace.storage import revalidation
from headrace.storage.documents import Misfit, decoded, encoded
from headrace.storage.local import replace_file

LAYOUT = ["observations", 1]  # It is part of the pass's fingerprint, so that no other layout is ever resumed.


def pass_path(output: Path, number: int) -> Path:
    """Return where the pass for an output's estimator of that number, from 0, is written."""
    return output.with_name(f"{output.name}.fit{number}")


def remove_pass(path: Path) -> None:
    """Remove a finished pass, once its output holds the statistics. A file that is not one is left alone."""
    with contextlib.suppress(OSError):
        if _read(path):
            path.unlink(missing_ok=True)


class ObservationSink(Sink[Sequence[Observation]]):
    """Stores each task's observations as one `.npz`. `counts` has the number of them, by each task's key in order."""

    def __init__(
        self, path: Path, counts: Mapping[str, int], finish: Callable[[Iterator[Observation]], Statistics]
    ) -> None:
        super().__init__(path)
        self._counts, self._finish, self._durable = counts, finish, True

    def open(self, folder: Path, *, durable: bool) -> None:
        self.folder, self._durable = folder, durable

    def write(self, key: str, value: Sequence[Observation]) -> None:
        content, arrays = io.BytesIO(), {f"{at}.{name}": each[name] for at, each in enumerate(value) for name in each}
        np.savez(content, **arrays)  # type: ignore[arg-type]
        replace_file(self.folder / f"{key}.npz", content.getvalue(), durable=self._durable)

    def flush(self) -> None:
        """Do nothing, since each write has synced its own file."""

    def holds(self, folder: Path, keys: Collection[str]) -> bool:
        return {f"{key}.npz" for key in keys} <= set(revalidation.names(folder))

    def commit(self, stored: Stored) -> None:
        revalidation.names(self.folder)  # Other machines may have written some of the files.
        document = {**stored.to_json(), "statistics": self._finish(self._observations())}
        replace_file(self.folder / self.path.name, encoded(document), durable=self._durable)

    def stored(self) -> Stored | None:
        found = _read(self.path)
        return found[0] if found else None

    def statistics(self) -> Statistics:
        """Return the result of the finished pass."""
        if not (found := _read(self.path)):
            raise OutputError(f"{self.path} has gone, or is damaged. Remove it if it is there, and run the job again.")
        return found[1]

    def _observations(self) -> Iterator[Observation]:
        for key, count in self._counts.items():
            path = self.folder / f"{key}.npz"
            try:
                with np.load(io.BytesIO(path.read_bytes())) as file:
                    arrays = dict(file)
            except (zipfile.BadZipFile, EOFError, ValueError) as error:
                raise OutputError(f"{path} is damaged ({error}). Remove it, and run the job again to refit.") from error
            for at in range(count):
                yield {name.partition(".")[2]: array for name, array in arrays.items() if name.startswith(f"{at}.")}


def _read(path: Path) -> tuple[Stored, Statistics] | None:
    if not revalidation.exists(path) or not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            is_ours = file.read(15) == b'{"fingerprint":'
        fields = decoded(path.read_bytes(), {**STORED_SHAPE, "statistics": dict}) if is_ours else None
    except Misfit:
        return None
    return (Stored.from_json(fields), fields["statistics"]) if fields else None
