"""Records which files and environment variables a user's function reads while it runs.

Python audits the files that it opens itself. A compiled library opens them out of sight, so a file also counts when
its name is handed over: held by an item, made into text from a `Path`, made by `os.path.join`, passed through
`os.fspath`, or given to a child process. `mentions.py` covers the names that the code puts together as plain text.

A worker only notes names and file status here. `read_log.py` turns the notes into the digests that a job stores.
"""

import contextlib
import functools
import glob
import hashlib
import os
import re
import stat
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path, PurePath
from typing import Any, Literal, NamedTuple

from headrace.engine.code import is_library, is_standard
from headrace.engine.item_paths import paths_in

# Maps "file:PATH", "folder:PATH" (its names), "tree:PATH" (all below it), "glob:PATTERN", "variable:NAME" (or
# "variable:PREFIX*") or "package:NAME" to what was observed of it. For "protected:PATH", see `as_protected`.
Reads = dict[str, str]

WRITTEN, MISSING = "written", "missing"

_WRITING_FLAGS = os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_EXCL
_MOST_REMEMBERED = 16
_JOURNAL = f"{os.sep}.headrace{os.sep}"
_NEVER_DATA = ("/proc/", "/sys/", "/dev/fd/", "/dev/std")
_LIBRARY_SETTINGS = (
    *(f"{root}/{name}" for root in ("", "/usr", "/usr/local") for name in ("bin/", "etc/", "lib/", "lib64/")),
    *("/usr/share/", "/usr/local/share/", "/var/cache/", os.path.expanduser("~/.")),
)
_MACHINERY = re.compile(r"[ /\\](importlib|linecache|zipimport|pkgutil|inspect|tempfile|logging)\b")
_DATA_FOLDER = re.compile(r".*\.(zarr|n5|parquet|lance|lmdb|gdb)/?", re.IGNORECASE)
_FILE_NAME = re.compile(r"[^\n\0]{0,1000}(/[^\n\0]{0,255}|\w\.\w{1,12})")
_SHELL_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")
_GET_VARIABLES = ("get", "getenv", "__contains__", "expandvars")
_PASS_NAMES_ON = ("fsencode", "expanduser", "abspath")  # Python's other path functions only take names apart.
# These say where a job runs, and differ between two attempts at it.
_PLACEMENT = re.compile(
    r"(SLURMD?|PBS|LSB|LSF|SGE|OMPI|PMIX?|TORCHELASTIC|MASTER|HEADRACE|SSH)_\w+|\w+_(NUM|MAX)_THREADS"
    r"|\w+_VISIBLE_DEVICES|(LOCAL_|NODE_|GROUP_)?(RANK|WORLD_SIZE)|JOB_ID|JOB_NAME|NSLOTS|HOST|HOSTNAME"
    r"|TMPDIR|TMP|TEMP|PYTHONHASHSEED|TERM|COLUMNS|LINES"
)


class ReadEvent(NamedTuple):
    """A trace event: the job that has just ended read these, on the way to the values with these keys."""

    reads: Reads
    keys: Any = ()


# A context variable, and not a thread's own, so that it follows work that a library such as Zarr hands to asyncio.
_watching: "ContextVar[ReadRecorder | None]" = ContextVar("watching", default=None)
_read_by: dict[int, tuple[types.CodeType, Reads]] = {}  # By id, since hashing code is slow.


class ReadRecorder:
    """Collects the reads of one worker."""

    def __init__(self) -> None:
        self._reads: Reads = {}
        self._handed_over: Reads = {}  # The status, at that moment, of each file that was handed over.
        self._missed: set[str] = set()
        self._scratch: list[str] = []
        self._copying = (0, 0)  # The frame and the instruction that last went through all variables.
        self._is_recording = False

    @contextlib.contextmanager
    def recording(self, items: Sequence[Any] = ()) -> Iterator[None]:
        """Record this thread's reads, and the files that its `items` name as text, as in a column of paths."""
        _install_hooks()
        name_files = len(items) and any(os.path.isfile(path) for at in (0, -1) for path in _texts_in(items[at]))
        paths = [path for item in items for path in _texts_in(item)] if name_files else []
        began, accesses = time.time_ns(), _file_accesses() if paths else None
        watching = _watching.set(self)
        was_recording, self._is_recording = self._is_recording, True
        try:
            yield
        finally:
            self._is_recording = was_recording
            _watching.reset(watching)
            if paths and _has_touched_files(accesses, len(items)):  # Or else it only passed the names on.
                for path in filter(may_be_data, paths):
                    if (seen := status_of(path)) not in (MISSING, WRITTEN):
                        self._reads.setdefault(f"file:{path}", seen if int(seen.split()[0]) < began else WRITTEN)

    def take(self) -> Reads:
        """Return what was read since the last call."""
        if not (self._reads or self._handed_over):
            return {}
        reads, handed_over, scratch = self._reads.copy(), self._handed_over, tuple(self._scratch)
        missed, self._reads, self._handed_over, self._missed, self._scratch = self._missed, {}, {}, set(), []
        for path, before in list(handed_over.items()):
            if reads.get(key := f"file:{path}", WRITTEN) == WRITTEN:
                if (now := status_of(path)) != before:
                    reads[key] = WRITTEN
                elif path in missed or (now not in (MISSING, WRITTEN) and not now.endswith(" 0")):  # Not if empty.
                    reads.setdefault(key, now)
                elif now == WRITTEN and is_data_folder(path):
                    reads[f"tree:{path}"] = ""
        if scratch:
            return {key: seen for key, seen in reads.items() if not key.partition(":")[2].startswith(scratch)}
        return reads

    def _open(self, path: Any, _mode: Any, flags: int) -> None:
        if flags & _WRITING_FLAGS:
            self._write(path)
        elif flags & os.O_RDWR:
            self._hand_over(path)
        elif not isinstance(path, int) and (key := f"file:{(path := os.fsdecode(path))}") not in self._reads:
            if (before := self._handed_over.get(path)) or _is_data(path):
                now = status_of(path)
                self._reads[key] = WRITTEN if before not in (None, now) else _remember(key, now)

    def _write(self, path: Any, folder_descriptor: int | None = None) -> None:
        if not isinstance(path, int) and folder_descriptor in (None, -1) and may_be_data(path := os.fsdecode(path)):
            self._reads[f"file:{path}"] = WRITTEN

    def _rename(self, _source: Any, target: Any, _source_folder: int, target_folder: int) -> None:
        self._write(target, target_folder)

    def _make_scratch(self, path: Any) -> None:
        self._scratch.append(os.fsdecode(path))

    def _hand_over(self, path: Any) -> None:
        """Note a file that may be read or written out of sight. Whether it then changes tells which."""
        if not isinstance(path, int) and (path := os.fsdecode(path)) not in self._handed_over:
            if _is_data(path, by_name_only=True):
                self._handed_over[path] = status_of(path)

    def _name(self, path: Any) -> None:
        if not os.fsdecode(path).endswith(".py"):  # `Path(__file__)` only leads to the files beside it.
            self._hand_over(path)

    def _miss(self, path: Any) -> None:
        """Note a file that was looked for in vain. If it exists by the end of the job, the job has made it."""
        if not isinstance(path, int) and may_be_data(path := os.fsdecode(path)) and status_of(path) == MISSING:
            self._handed_over.setdefault(path, MISSING)
            self._missed.add(path)

    def _connect(self, database: Any) -> None:
        self._hand_over(os.fsdecode(database).removeprefix("file:").partition("?")[0])

    def _spawn(self, _program: Any, arguments: Any, folder: Any, *_: Any) -> None:
        for argument in map(os.fsdecode, arguments if isinstance(arguments, (list, tuple)) else [arguments]):
            for name in _SHELL_VARIABLE.findall(argument):
                if name in os.environ and not is_placement(name):
                    self._reads.setdefault(f"variable:{name}", variable_digest(name))
            for word in {argument, *re.split(r"""[\s='"<>|;]+""", argument)} - {""}:
                if not word.startswith(_LIBRARY_SETTINGS) and not is_standard(word):  # The program itself.
                    self._hand_over(os.path.join(os.fsdecode(folder or ""), word))

    def _system(self, command: Any) -> None:
        self._spawn(None, command, None)

    def _list(self, path: Any) -> None:
        if not isinstance(path, int) and _is_data(path := os.fsdecode(path or "."), by_name_only=True):
            self._reads.setdefault(f"folder:{path}", "")

    def _glob(self, pattern: Any, _recursive: bool, root: Any, *_: Any) -> None:
        self._path_glob(root or "", pattern)

    def _path_glob(self, root: Any, pattern: Any) -> None:
        if _is_data(pattern := os.path.join(glob.escape(os.fsdecode(root)), os.fsdecode(pattern))):
            self._reads.setdefault(f"glob:{pattern}", "")

    def _path_rglob(self, root: Any, pattern: Any) -> None:
        self._path_glob(root, os.path.join("**", pattern))

    def _get_variable(self, name: str, frame: types.FrameType) -> None:
        while frame.f_back and frame.f_code.co_name in _GET_VARIABLES and is_standard(frame.f_code.co_filename):
            frame = frame.f_back
        if (key := f"variable:{name}") not in self._reads and not is_library(frame.f_code.co_filename):
            if not is_placement(name) and self._copying != (id(frame), frame.f_lasti):
                self._reads[key] = _remember(key, variable_digest(name))


# By the name of Python's audit event.
_HANDLERS: dict[str, Callable[..., None]] = {
    "open": ReadRecorder._open,
    "os.rename": ReadRecorder._rename,
    "os.remove": ReadRecorder._write,
    "os.listdir": ReadRecorder._list,
    "os.scandir": ReadRecorder._list,
    "glob.glob/2": ReadRecorder._glob,
    "pathlib.Path.glob": ReadRecorder._path_glob,
    "pathlib.Path.rglob": ReadRecorder._path_rglob,
    "tempfile.mkstemp": ReadRecorder._make_scratch,
    "tempfile.mkdtemp": ReadRecorder._make_scratch,
    "sqlite3.connect": ReadRecorder._connect,
    "subprocess.Popen": ReadRecorder._spawn,
    "os.system": ReadRecorder._system,
}


def as_protected(reads: Reads) -> Reads:
    """Return the files that a function with a version has read. They are no part of the job, and are never replaced."""
    files = (key for key, seen in reads.items() if key.startswith("file:") and seen not in (WRITTEN, MISSING))
    return {f"protected:{key.removeprefix('file:')}": reads[key] for key in files}


def may_name_file(text: str) -> bool:
    """Return whether a text looks like a path: it has a folder or a suffix."""
    return len(text) < 1300 and bool(_FILE_NAME.fullmatch(text))


def _texts_in(item: Any) -> Iterator[str]:
    """Yield the texts in an item that look like paths. A `Path` is seen when it is used."""
    return paths_in(item, may_name_file, only_text=True)


def _file_accesses() -> tuple[int, int] | None:
    """Return how often this thread has read from a file, and how often it has touched a new page, if known."""
    try:
        import resource

        with open("/proc/thread-self/io", "rb", buffering=0) as file:
            reads = int(file.read(4096).partition(b"syscr:")[2].split()[0])
    except (OSError, ImportError, IndexError):
        return None
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return reads, usage.ru_minflt + usage.ru_majflt


def _has_touched_files(before: tuple[int, int] | None, items: int) -> bool:
    """Return whether this thread may have read or mapped files for some items. Asking is itself one read."""
    after = _file_accesses()
    return not before or not after or after[0] - before[0] > 1 or after[1] - before[1] > items // 2


def status_of(path: str) -> str:
    """Return a text that changes whenever the file does. It starts with the time of the last change."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return MISSING
    return f"{status.st_ctime_ns} {status.st_mtime_ns} {status.st_size}" if stat.S_ISREG(status.st_mode) else WRITTEN


def variable_digest(name: str) -> str:
    """Return a digest of an environment variable's value or its absence, or of all that match "PREFIX*"."""
    value: object = os.environ.get(name)
    if name.endswith("*"):
        value = sorted(it for it in os.environ.items() if it[0].startswith(name[:-1]) and not is_placement(it[0]))
    return hashlib.sha256(ascii((name, value)).encode()).hexdigest()[:16]


def is_placement(name: str) -> bool:
    """Return whether a variable says where a job runs, and not what it computes."""
    return bool(_PLACEMENT.fullmatch(name))


def may_be_data(path: str) -> bool:
    """Return whether a path can hold a job's data, unlike the system's live state and installed packages' files."""
    return not (path.startswith(_NEVER_DATA) or "__pycache__" in path or _JOURNAL in path or is_library(path))


def is_data_folder(path: str) -> bool:
    """Return whether a folder is one data set, such as a Zarr store, of which a library may read any part."""
    marks = (os.path.join(path, name) for name in ("zarr.json", ".zarray", ".zgroup"))
    return os.path.isdir(path) and (bool(_DATA_FOLDER.fullmatch(path)) or any(map(os.path.exists, marks)))


def read_once_by(code: types.CodeType) -> Reads:
    """Return what a function read in this process and has not read since, and so may have kept."""
    return {key: observed for key, observed in _read_by.get(id(code), (code, {}))[1].items() if observed}


def _remember(key: str, observed: str) -> str:
    frame: types.FrameType | None = sys._getframe(1)
    while frame and _author_of(frame.f_code.co_filename) != "user":
        frame = frame.f_back
    if frame:
        _, known = _read_by.setdefault(id(frame.f_code), (frame.f_code, {}))
        if len(known) < _MOST_REMEMBERED or key in known:
            known[key] = "" if key in known else observed
    return observed


def _is_data(path: str, *, by_name_only: bool = False) -> bool:
    """Return whether the code that is now using a path does so for the job, and not for Python or a library.

    A use `by_name_only`, which opens no file, does not count where Headrace or a glob makes it.
    """
    if not may_be_data(path):
        return False
    frame: types.FrameType | None = sys._getframe(3)
    while frame:
        author = _author_of(frame.f_code.co_filename)
        if author == "user":
            return True
        if author in ("library", "headrace"):
            if by_name_only and author == "headrace":
                return False
            return not path.startswith(_LIBRARY_SETTINGS) or _was_given(path, frame)
        if author == "machinery" or (by_name_only and (author == "glob" or frame.f_code.co_name in ("glob", "rglob"))):
            return False
        frame = frame.f_back
    return True


def _was_given(path: str, frame: types.FrameType) -> bool:
    """Return whether the user's code gave a library this path, or its folder, in the call that is under way."""
    while frame.f_back and _author_of(frame.f_back.f_code.co_filename) != "user":
        frame = frame.f_back
    names = frame.f_code.co_varnames[: frame.f_code.co_argcount + frame.f_code.co_kwonlyargcount]
    given = map(frame.f_locals.get, names if frame.f_back else ())
    return any(isinstance(each, (str, PurePath)) and str(each) in (path, os.path.dirname(path)) for each in given)


@functools.lru_cache(maxsize=1024)
def _author_of(file: str) -> Literal["user", "library", "headrace", "python", "glob", "machinery"]:
    """Return whose code a source file holds. Python's machinery uses files for itself, and the rest for its caller."""
    if file == __file__:
        return "python"
    if is_standard(file):
        return "machinery" if _MACHINERY.search(file[-40:]) else "glob" if file.endswith("glob.py") else "python"
    if file.startswith(os.path.dirname(os.path.dirname(__file__)) + os.sep):
        return "headrace"
    return "library" if is_library(file) else "user"


def _note(handler: Callable[..., None], *arguments: Any) -> None:
    """Pass something that the user's code has done to its recorder, whose own doings are not watched."""
    if (recorder := _watching.get()) and recorder._is_recording:
        before = _watching.set(None)
        try:
            handler(recorder, *arguments)
        except (TypeError, ValueError):  # The call itself will refuse such arguments.
            pass
        finally:
            _watching.reset(before)


def _watched_by(recorder: ReadRecorder, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    before = _watching.set(recorder)
    try:
        return function(*arguments, **keywords)
    finally:
        _watching.reset(before)


@functools.cache
def _install_hooks() -> None:
    """Hook into this process for good. Python audits files, and has no event for variables, names or threads."""
    from concurrent.futures import ThreadPoolExecutor

    watching = _watching.get

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _HANDLERS and watching():
            _note(_HANDLERS[event], *arguments)

    def noting_variable(self: Any, key: Any) -> Any:
        if watching() and isinstance(key, (str, bytes)):
            _note(ReadRecorder._get_variable, os.fsdecode(key), sys._getframe(1))
        return get_variable(self, key)

    def noting_copy(self: Any) -> Any:
        # `{**os.environ}` hands the variables on to a child process, and depends on none in particular.
        if recorder := watching():
            recorder._copying = id(frame := sys._getframe(1)), frame.f_lasti
        return list_variables(self)

    def noting_text(self: PurePath) -> Any:
        text = path_text(self)
        if (recorder := watching()) and text not in recorder._handed_over:
            _note(ReadRecorder._name, text)
        return text

    def noting_name(path: Any) -> Any:
        if watching() and type(path) is str:
            caller = sys._getframe(1).f_code
            if caller.co_name in _PASS_NAMES_ON or _author_of(caller.co_filename) in ("user", "library"):
                _note(ReadRecorder._name, path)
        return fspath(path)

    def noting_joined(a: Any, *parts: Any) -> Any:
        path = join(a, *parts)
        if watching() and _author_of(sys._getframe(1).f_code.co_filename) == "user":
            _note(ReadRecorder._name, path)
        return path

    def noting_expanded(path: Any) -> Any:
        path = expand(path)
        if watching() and _author_of(sys._getframe(1).f_code.co_filename) == "user":
            _note(ReadRecorder._name, path)
        return path

    def noting_size(filename: Any) -> Any:
        if watching():
            _note(ReadRecorder._name, filename)
        return size(filename)

    def noting_absence(exists: Callable[..., bool]) -> Callable[..., bool]:
        def noted(path: Any, **keywords: Any) -> bool:
            found = exists(path, **keywords)
            author = watching() and _author_of(sys._getframe(1).f_code.co_filename)
            if author == ("library" if found else "user"):  # A library looks for a file before its compiled part reads.
                _note(ReadRecorder._name if found else ReadRecorder._miss, path)
            return found

        return noted

    def watching_thread(self: Any) -> None:
        if recorder := watching():
            self.run = functools.partial(_watched_by, recorder, self.run)
        start_thread(self)

    def watching_task(self: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if recorder := watching():
            function = functools.partial(_watched_by, recorder, function)
        return submit(self, function, *arguments, **keywords)

    get_variable, list_variables = type(os.environ).__getitem__, type(os.environ).keys
    path_text, fspath, join = PurePath.__str__, os.fspath, os.path.join
    expand, size = os.path.expanduser, os.path.getsize
    start_thread, submit = threading.Thread.start, ThreadPoolExecutor.submit
    hooks: list[tuple[Any, str, Any]] = [
        (type(os.environ), "__getitem__", noting_variable),
        (type(os.environ), "keys", noting_copy),
        (PurePath, "__str__", noting_text),
        (os, "fspath", noting_name),
        (os.path, "join", noting_joined),
        (os.path, "expanduser", noting_expanded),
        (os.path, "getsize", noting_size),
        (os.path, "exists", noting_absence(os.path.exists)),
        (os.path, "isfile", noting_absence(os.path.isfile)),
        (Path, "exists", noting_absence(Path.exists)),
        (Path, "is_file", noting_absence(Path.is_file)),
        (threading.Thread, "start", watching_thread),
        (ThreadPoolExecutor, "submit", watching_task),
    ]
    for owner, name, hook in hooks:
        setattr(owner, name, functools.wraps(getattr(owner, name))(hook))
        if isinstance(owner, types.ModuleType):
            hook.__module__ = owner.__name__  # Where pickle finds it.
    sys.addaudithook(audit)


def unhooked(function: types.FunctionType) -> Any:
    """Return the function of Python's that one of these hooks stands in for, or any other function as it is."""
    return function.__dict__.get("__wrapped__", function) if function.__globals__ is globals() else function
