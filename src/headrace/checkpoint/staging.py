"""The folder beside an output in which it is built, and the moves that make it appear, finished, all at once.

OUTPUT.partial/          the journal
OUTPUT.partial/files/    the output and its companions, under their final names
OUTPUT.partial/sealed    they are complete: all that is left is to move them
"""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from headrace.errors import OutputError
from headrace.storage import revalidation
from headrace.storage.documents import INTEGER, NAME, Format
from headrace.storage.local import replace_file, sync_path
from headrace.storage.permissions import hide_like, inherit_permissions

SUFFIX = ".partial"
SEAL = Format("headrace-seal", 1, {"made": [NAME], "replaces": {NAME: [INTEGER]}})
_OURS = re.compile(r"\.?(job\.json|sealed|(done|owner|fitted)-.*)(\.[0-9a-f]+)?|files|replaced|\.nfs.*|\.DS_Store")


class Staging:
    """The folder in which one output is built, on a file system."""

    def __init__(self, output: Path) -> None:
        self.output = output
        self.folder = output.with_name(output.name + SUFFIX)
        self.files = self.folder / "files"
        self._seal = self.folder / "sealed"

    @property
    def sealed(self) -> bool:
        return revalidation.exists(self._seal)

    def check_is_ours(self) -> None:
        if not revalidation.exists(self.folder):
            return
        names = self._names() if self.folder.is_dir() or not revalidation.exists(self.folder) else ["?"]
        if not all(map(_OURS.fullmatch, names)) or ("files" in names and "job.json" not in names):
            raise OutputError(
                f"{self.folder} is in the way. Headrace builds {self.output.name} under that name, and did not make "
                "what is there. Move it, or choose another output."
            )

    def is_left_over(self) -> bool:
        """Return whether the folder is there, and holds no job."""
        return revalidation.exists(self.folder) and not {"job.json", self._seal.name}.intersection(
            revalidation.names(self.folder)
        )

    def bytes_free(self) -> int | None:
        """Return the free space, or None where storage does not say."""
        disk = shutil.disk_usage(self.folder)
        return disk.free if disk.total else None

    def bytes_held(self) -> int:
        sizes = (path.stat() for path in self.files.rglob("*"))
        return sum(min(size.st_size, getattr(size, "st_blocks", size.st_size) * 512) for size in sizes)

    def make_files(self) -> None:
        """Make the folder for the new output, where nobody can read it who cannot read the old one."""
        revalidation.make_folder(self.files)
        hide_like(self.files, self.output)

    def clear_files(self) -> None:
        _remove(self.files)

    def time(self, attempt: str) -> float:
        """Return the file system's time, which may not be ours."""
        (clock := self.folder / f"done-{attempt}.clock").touch()
        return clock.stat().st_mtime

    def sync_files(self, *, synced_before: float) -> None:
        """Sync every folder, and every file that has been written since a time."""
        for path in (*self.files.rglob("*"), self.files):
            if path.is_dir() or path.stat().st_mtime >= synced_before:
                sync_path(path)

    def present(self, names: Sequence[str]) -> dict[str, list[int]]:
        """Return what has these names beside the output now, each with its size and its time."""
        found = {path.name: path.lstat() for path in revalidation.present_beside(self.output, names)}
        return {name: [status.st_size, status.st_mtime_ns] for name, status in found.items()}

    def seal(self, names: Sequence[str], *, durable: bool) -> None:
        made = [name for name in names if os.path.lexists(self.files / name)]
        replace_file(self._seal, SEAL.encode({"made": made, "replaces": self.present(names)}), durable=durable)

    def publish(self, *, durable: bool) -> None:
        """Move the sealed files into place. After a kill at any point, calling this again completes it."""
        (made, replaces), replaced = self._read_seal(), self.folder / "replaced"
        revalidation.names(self.files)
        waiting = [name for name in made if os.path.lexists(self.files / name)]
        in_the_way = self.present([*(name for name in replaces if name not in made), *waiting]) if waiting else {}
        for name, signature in in_the_way.items():
            if replaces.get(name) != signature:
                raise self._appeared(self.output.with_name(name))
        for name in waiting if len(waiting) == len(made) and not os.path.lexists(replaced) else ():
            inherit_permissions(self.files / name, self.output.with_name(name) if name in in_the_way else self.output)
        for name in reversed(in_the_way):
            replaced.mkdir(exist_ok=True)
            _remove(replaced / name)
            os.replace(self.output.with_name(name), replaced / name)
        for name in waiting:
            os.replace(self.files / name, self.output.with_name(name))
        if durable:
            sync_path(self.output.parent)
        self.clear()

    def clear(self) -> None:
        """Remove all but the leases, which keep other runs out meanwhile. The job and the seal go last."""
        for name in sorted(
            revalidation.names(self.folder), key=lambda name: (name == self._seal.name, name == "job.json")
        ):
            if not name.startswith(("owner-", ".nfs")):
                _remove(self.folder / name)

    def _names(self) -> list[str]:
        return revalidation.names(self.folder)

    def _read_seal(self) -> tuple[list[str], dict[str, list[int]]]:
        if not (seal := SEAL.recall(self._seal)):
            raise OutputError(f"{self._seal} is damaged. Remove {self.folder}, and run the job again.")
        return seal["made"], seal["replaces"]

    def _appeared(self, path: Path) -> OutputError:
        return OutputError(
            f"{path} has appeared where a finished output, now in {self.folder}, was about to go. "
            "Move it, and run the job again."
        )


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
