"""Records which files and environment variables a user's function reads while it runs.

A worker only notes names and file status here. `read_log.py` turns the notes into the digests that a job stores.
"""

import contextlib
import functools
import hashlib
import os
import re
import stat
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from headrace.engine.code import is_library, is_standard

# Maps "file:PATH", "folder:PATH", "glob:PATTERN", "variable:NAME" or "package:NAME" to what was observed of it.
Reads = dict[str, str]

WRITTEN, MISSING = "written", "missing"

_WRITING_FLAGS = os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_EXCL
_MOST_REMEMBERED = 16
_NEVER_DATA = ("/proc/", "/sys/", "/dev/fd/", "/dev/std")
_LIBRARY_SETTINGS = ("/etc/", "/usr/", "/var/cache/", os.path.expanduser("~/."))
_LOADS_CODE = ("importlib", "linecache", "zipimport", "pkgutil", "tempfile")
# These say where a job runs, and differ between two attempts at it.
_PLACEMENT = re.compile(
    r"(SLURMD?|PBS|LSB|LSF|SGE|OMPI|PMIX?|TORCHELASTIC|MASTER|HEADRACE|SSH)_\w+|\w+_(NUM|MAX)_THREADS"
    r"|\w+_VISIBLE_DEVICES|(LOCAL_|NODE_|GROUP_)?(RANK|WORLD_SIZE)|JOB_ID|JOB_NAME|NSLOTS|HOST|HOSTNAME"
    r"|TMPDIR|TMP|TEMP|PYTHONHASHSEED|TERM|COLUMNS|LINES"
)


class Read(NamedTuple):
    """A trace event: the job that has just ended read these, on the way to the values with these keys."""

    reads: Reads
    keys: Any = ()


class _Present(threading.local):
    recorder: "Recorder | None" = None
    watching = False
    copying: tuple[int, int] | None = None  # The frame and the instruction that last went through all variables.


_present = _Present()
_read_by: "weakref.WeakKeyDictionary[types.CodeType, Reads]" = weakref.WeakKeyDictionary()


class Recorder:
    """Collects the reads of one worker."""

    def __init__(self) -> None:
        self._reads: Reads = {}
        self._handed_over: Reads = {}

    @contextlib.contextmanager
    def recording(self, *, watch: bool = True) -> Iterator[None]:
        """Record this thread's reads: all of them, or without `watch` only those within `user_code()`."""
        _install_hooks()
        before = _present.recorder, _present.watching
        _present.recorder, _present.watching = self, watch
        try:
            yield
        finally:
            _present.recorder, _present.watching = before

    def take(self) -> Reads:
        """Return what was read since the last call."""
        reads, self._reads, handed_over, self._handed_over = self._reads, {}, self._handed_over, {}
        for key, before in handed_over.items():
            if (now := status_of(key.partition(":")[2])) != before:
                reads[key] = WRITTEN
            elif now != MISSING:
                reads.setdefault(key, now)
        return reads

    def _open(self, path: Any, _mode: Any, flags: int) -> None:
        if flags & _WRITING_FLAGS:
            self._write(path)
        elif flags & os.O_RDWR:
            self._hand_over(path)
        elif not isinstance(path, int) and (key := f"file:{(path := os.fsdecode(path))}") not in self._reads:
            if _is_data(path):
                self._reads[key] = _remember(key, status_of(path))

    def _write(self, path: Any, *_: Any) -> None:
        if not isinstance(path, int):
            self._reads[f"file:{os.fsdecode(path)}"] = WRITTEN

    def _rename(self, _source: Any, target: Any, *_: Any) -> None:
        self._write(target)

    def _hand_over(self, path: Any) -> None:
        """Note a file that may be read or written out of sight. Whether it then changes tells which."""
        if not isinstance(path, int) and (key := f"file:{(path := os.fsdecode(path))}") not in self._handed_over:
            if not os.path.isdir(path) and _is_data(path):
                self._handed_over[key] = status_of(path)

    def _connect(self, database: Any) -> None:
        self._hand_over(os.fsdecode(database).removeprefix("file:").partition("?")[0])

    def _spawn(self, _program: Any, arguments: Any, folder: Any, *_: Any) -> None:
        for argument in map(os.fsdecode, arguments if isinstance(arguments, (list, tuple)) else [arguments]):
            for word in {argument, *re.split(r"""[\s='"<>|;]+""", argument)} - {""}:
                self._hand_over(os.path.join(os.fsdecode(folder or ""), word))

    def _system(self, command: Any) -> None:
        self._spawn(None, command, None)

    def _list(self, path: Any) -> None:
        if not isinstance(path, int) and _is_data(path := os.fsdecode(path or "."), listing=True):
            self._reads.setdefault(f"folder:{path}", "")

    def _glob(self, pattern: Any, _recursive: bool, root: Any, *_: Any) -> None:
        self._path_glob(root or "", pattern)

    def _path_glob(self, root: Any, pattern: Any) -> None:
        if _is_data(pattern := os.path.join(os.fsdecode(root), os.fsdecode(pattern))):
            self._reads.setdefault(f"glob:{pattern}", "")

    def _path_rglob(self, root: Any, pattern: Any) -> None:
        self._path_glob(root, os.path.join("**", pattern))


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": Recorder._open,
    "os.rename": Recorder._rename,
    "os.remove": Recorder._write,
    "os.listdir": Recorder._list,
    "os.scandir": Recorder._list,
    "glob.glob/2": Recorder._glob,
    "pathlib.Path.glob": Recorder._path_glob,
    "pathlib.Path.rglob": Recorder._path_rglob,
    "sqlite3.connect": Recorder._connect,
    "subprocess.Popen": Recorder._spawn,
    "os.system": Recorder._system,
}


@contextlib.contextmanager
def user_code() -> Iterator[None]:
    """Mark a call of the user's function from within a built-in stage, so that its reads are recorded."""
    before, _present.watching = _present.watching, _present.recorder is not None
    try:
        yield
    finally:
        _present.watching = before


def status_of(path: str) -> str:
    """Return a text that changes whenever the file does. It starts with the time of the last change."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return MISSING
    return f"{status.st_ctime_ns} {status.st_mtime_ns} {status.st_size}" if stat.S_ISREG(status.st_mode) else WRITTEN


def variable_digest(name: str) -> str:
    """Return a digest of an environment variable's value, or of its absence."""
    return hashlib.sha256(ascii((name, os.environ.get(name))).encode()).hexdigest()[:16]


def is_placement(name: str) -> bool:
    """Return whether a variable says where a job runs, and not what it computes."""
    return bool(_PLACEMENT.fullmatch(name))


def may_be_data(path: str) -> bool:
    """Return whether a path can hold a job's data, unlike the system's live state and installed packages' files."""
    return not (path.startswith(_NEVER_DATA) or "__pycache__" in path or is_library(path))


def read_once_by(code: types.CodeType) -> Reads:
    """Return what a function read in this process and has not read since, and so may have kept."""
    return {key: observed for key, observed in _read_by.get(code, {}).items() if observed}


def _remember(key: str, observed: str) -> str:
    frame: types.FrameType | None = sys._getframe(1)
    while frame and is_library(frame.f_code.co_filename):
        frame = frame.f_back
    if frame and (len(known := _read_by.setdefault(frame.f_code, {})) < _MOST_REMEMBERED or key in known):
        known[key] = "" if key in known else observed
    return observed


def _is_data(path: str, *, listing: bool = False) -> bool:
    """Return whether the code that is now opening a path does so for the job, and not for Python or a library."""
    if not may_be_data(path):
        return False
    frame: types.FrameType | None = sys._getframe(1)
    while frame and (frame.f_globals is globals() or is_standard(frame.f_code.co_filename)):
        module = frame.f_globals.get("__name__", "").partition(".")[0]
        if module in _LOADS_CODE or (listing and (module == "glob" or "select" in frame.f_code.co_name)):
            return False
        frame = frame.f_back
    if frame and not is_library(frame.f_code.co_filename):
        return True
    ours = frame and frame.f_globals.get("__name__", "").startswith("headrace.")
    return not path.startswith(_LIBRARY_SETTINGS) and not (ours and listing)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _HANDLERS and _present.watching and (recorder := _present.recorder):
        with contextlib.suppress(TypeError, ValueError):  # The call itself will refuse such arguments.
            _HANDLERS[event](recorder, *arguments)


def _note_variable(name: Any, frame: types.FrameType | None) -> None:
    while frame and frame.f_code.co_name in ("get", "getenv", "__contains__", "expandvars"):
        if not is_standard(frame.f_code.co_filename):
            break
        frame = frame.f_back
    recorder, key = _present.recorder, f"variable:{name}"
    if recorder and frame and key not in recorder._reads and isinstance(name, str):
        if not (is_library(frame.f_code.co_filename) or is_placement(name)):
            if _present.copying != (id(frame), frame.f_lasti):
                recorder._reads[key] = ""  # Taking the digest reads it again.
                recorder._reads[key] = _remember(key, variable_digest(name))


@functools.cache
def _install_hooks() -> None:
    """Hook into this process for good. Python audits files, and has no event for variables."""
    environ: Any = type(os.environ)
    get, keys = environ.__getitem__, environ.keys

    def get_noted(self: Any, name: Any) -> Any:
        if _present.watching:
            _note_variable(name, sys._getframe(1))
        return get(self, name)

    def keys_noted(self: Any) -> Any:
        """`{**os.environ}` hands the variables on to a child process, and depends on none in particular."""
        frame = sys._getframe(1)
        _present.copying = id(frame), frame.f_lasti
        return keys(self)

    environ.__getitem__, environ.keys = get_noted, keys_noted
    sys.addaudithook(_audit)
