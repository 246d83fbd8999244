"""The last stage of `write_each` in a worker: has the user's function save a value where nobody looks yet."""

import contextlib
import inspect
import os
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from headrace.engine.workers.base import as_path
from headrace.errors import OutputError
from headrace.filesets.template import NameTemplate

_DESK = "saving"


class StagedOutput(NamedTuple):
    """An output that is saved, and waits in the staging folder."""

    item: int
    name: str  # Of the output, below the root.
    files: dict[str, str]  # Where each waits, by its name below the root: any companions, and the output last.


def stage_output(save: Callable[..., Any], template: NameTemplate, staging: str, key: Any, value: Any) -> StagedOutput:
    """Save a value under its output's file name, since savers choose the format by that, and some store it.

    So each thread saves in a folder of its own, which it empties again. That lies in another, to catch what strays.
    """
    item, *piece = as_path(key)
    name, room = template.name(item, piece), os.path.join(staging, f"{os.getpid()}-{threading.get_native_id()}")
    (folder, file), desk = os.path.split(name), os.path.join(room, _DESK)
    if not os.path.isdir(desk):
        shutil.rmtree(room, ignore_errors=True)
        os.mkdir(room)
        os.mkdir(desk)
    try:
        _call(save, value, Path(desk, file))
        if strays := set(os.listdir(room)) - {_DESK}:
            raise OutputError(
                f"The function wrote {min(strays)} in the folder above its path. That is a temporary place, and only "
                "what is beside the path is kept. Write it there, or under a path that does not derive from this one."
            )
        if file not in (made := os.listdir(desk)):
            wrote = f"it wrote {min(made)}. Put that suffix in the template" if made else "it must write to that path"
            raise OutputError(f"The function was given a path that ends in {file}, and left nothing there: {wrote}.")
        files = {}
        for each in sorted(made, key=lambda each: (each == file, each)):
            files[os.path.join(folder, each)] = waiting = os.path.join(staging, os.urandom(8).hex())
            os.rename(os.path.join(desk, each), waiting)
    except BaseException:
        shutil.rmtree(room, ignore_errors=True)
        raise
    return StagedOutput(int(item), name, files)


def _call(save: Callable[..., Any], value: Any, path: Path) -> None:
    try:
        save(value, path)
    except (TypeError, AttributeError, ValueError) as error:
        if _takes_path_first(save):
            raise OutputError(
                f"The function is called as save(value, path), and seems to want the path first ({error}). "
                f"Pass lambda value, path: {getattr(save, '__name__', 'save')}(path, value)."
            ) from error
        raise


def _takes_path_first(save: Callable[..., Any]) -> bool:
    """Return whether a function wants the path first, as NumPy's savers and most writers of images do."""
    try:
        first = next(iter(inspect.signature(save).parameters), None)
    except (TypeError, ValueError):
        return False
    return first in ("path", "file", "fname", "filename", "uri")


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if is_folder(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)


def is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
