"""The things that a job's results can depend on, each with a setting that is one digit and that shows in every row."""

import contextlib
import os
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


class Ingredient(NamedTuple):
    """In `setup` and `value`, which go into the job's script, `@` stands for the setting and `$` for a unique name."""

    setup: str
    value: str
    store: Callable[[str, int], object] = lambda name, setting: None  # Puts the setting where the script finds it.
    is_identified: bool = True
    has_state: bool = False  # It changes from item to item, so half of a job cannot be kept.


def _file(pattern, content="@"):
    def store(name, setting):
        (path := Path(pattern.replace("$", name))).parent.mkdir(parents=True, exist_ok=True)
        before = path.stat() if path.exists() else None
        path.write_text(content.replace("@", str(setting)))
        if before and path.suffix != ".py":  # Only its content tells. Python itself goes by a module's time.
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    return store


def _variable(name, setting):
    os.environ[name.upper()] = str(setting)


def _hdf5(name, setting):
    with h5py.File(f"{name}.h5", "w") as file:
        file["x"] = [setting]


def _parquet(name, setting):
    pq.write_table(pa.table({"x": [setting]}), f"{name}.parquet")


def _database(name, setting):
    with contextlib.closing(sqlite3.connect(f"{name}.db")) as database:
        database.executescript(f"drop table if exists t; create table t(x); insert into t values ({setting})")


def _names(name, setting):
    Path(name).mkdir(exist_ok=True)
    for number in range(10):
        Path(name, f"{number}.dat").touch() if number < setting else Path(name, f"{number}.dat").unlink(missing_ok=True)


def _npy(name, setting):
    np.save(f"{name}.npy", [setting])


_FUNCTION, _CLASS = "def get():\n    return @\n", "class Get:\n    def __call__(self):\n        return @\n"

INGREDIENTS = {
    "constant": Ingredient("", "@"),
    "global": Ingredient("$ = @", "$"),
    "helper": Ingredient("def $(offset=0):\n    return @ + offset", "$()"),
    "closure": Ingredient("$ = (lambda n: lambda: n)(@)", "$()"),
    "partial": Ingredient("$ = functools.partial(max, @)", "$(0)"),
    "array": Ingredient("$ = np.full(1000, @)", "$[500]"),
    "set": Ingredient("$ = {'a', 'b', 'c', '@'}", "min($)"),
    "regex": Ingredient("$ = re.compile('[@]')", "$.search('0123456789')[0]"),
    "struct": Ingredient("$ = struct.Struct('@x')", "$.size"),
    "mapping proxy": Ingredient("$ = types.MappingProxyType({'n': @})", "$['n']"),
    "dict view": Ingredient("$ = {'n': @}.values()", "max($)"),
    "default factory": Ingredient("$ = collections.defaultdict(lambda: @)", "$.default_factory()"),
    "list's attribute": Ingredient("class $_(list):\n    pass\n$ = $_()\n$.n = @", "$.n"),
    "text's attribute": Ingredient("class $_(str):\n    pass\n$ = $_('a')\n$.n = @", "$.n"),
    "tuple's method": Ingredient("class $_(tuple):\n    def n(self):\n        return @\n$ = $_()", "$.n()"),
    "dataclass": Ingredient("$ = dataclasses.make_dataclass('$', [('n', int, @)])", "$().n"),
    "enum": Ingredient("class $_(enum.Enum):\n    A = @\n    B = 0\n$ = frozenset($_)", "max(e.value for e in $)"),
    "memoryview": Ingredient("$ = memoryview(bytes([@]))", "$[0]"),
    "generator": Ingredient("$ = (n for n in [@] * 1000)", "next($)", is_identified=False),
    "filled cache": Ingredient("$ = {}", "$.setdefault('n', @)"),
    "items seen": Ingredient("$ = []", "$.append(0) or len($) - number - 1 + @", has_state=True),
    "module's function": Ingredient("import $", "$.get()", _file("$.py", _FUNCTION)),
    "module by getattr": Ingredient("import $", "getattr($, 'GET'.lower())()", _file("$.py", _FUNCTION)),
    "installed class": Ingredient("from $ import Get as $", "$()()", _file("site-packages/$.py", _CLASS)),
    "variable": Ingredient("", "os.environ['$'.upper()]", _variable),
    "variable by getenv": Ingredient("def $(name):\n    return os.getenv(name.upper())", "$('$')", _variable),
    "captured path": Ingredient("$ = Path('$.txt')", "$.read_text()", _file("$.txt")),
    "computed path": Ingredient("", "Path('$'.upper().lower() + '.txt').read_text()", _file("$.txt")),
    "cached read": Ingredient("$ = functools.cache(lambda n: Path(n + '.txt').read_text())", "$('$')", _file("$.txt")),
    "read on a thread": Ingredient("", "on_thread(Path('$'.lower() + '.txt').read_text)", _file("$.txt")),
    "read by a child": Ingredient(
        "", "subprocess.check_output(['cat', '$'.lower() + '.txt']).decode()", _file("$.txt")
    ),
    "open file": Ingredient("$ = open('$.txt')", "os.pread($.fileno(), 1, 0).decode()", _file("$.txt")),
    "listing": Ingredient("", "len(os.listdir('$'))", _names),
    "glob": Ingredient("", "len(list(Path('$').glob('*.dat')))", _names),
    "NumPy file": Ingredient("", "np.load('$'.lower() + '.npy')[0]", _npy),
    "Parquet file": Ingredient("", "pq.ParquetFile('$'.lower() + '.parquet').read()['x'][0]", _parquet),
    "HDF5 file": Ingredient("", "h5py.File('$'.lower() + '.h5')['x'][0]", _hdf5),
    "HDF5 dataset": Ingredient("$ = h5py.File('$.h5')['x']", "$[0]", _hdf5),
    "SQLite file": Ingredient("", "sqlite3.connect('$'.lower() + '.db').execute(QUERY).fetchone()[0]", _database),
    "SQLite connection": Ingredient("$ = sqlite3.connect('$.db')", "$.execute(QUERY).fetchone()[0]", _database),
}

# Statements that a function may hold, with their setup, and that have no bearing on its results.
DISTRACTIONS = {
    "logger": ("log = logging.getLogger('job')\nlog.addHandler(logging.FileHandler('job.log'))", "log.warning(item)"),
    "lock": ("lock = threading.Lock()", "with lock: pass"),
    "progress bar": ("bar = tqdm.tqdm(file=io.StringIO())", "bar.update()"),
    "open log": ("notes = open('notes.log', 'a')", "print(time.time(), file=notes)"),
    "settings with a log": ("args = argparse.Namespace(log='job.log', out=OUTPUT, n=1)", "assert args.n"),
    "job id": ("", "os.getenv('SLURM_JOB_ID'), os.environ.get('HOSTNAME')"),
    "all variables": ("", "dict(os.environ), os.environ.copy()"),
    "/proc": ("", "Path('/proc/self/stat').read_text()"),
    "library's file": ("", "Path(np.__file__).read_bytes()"),
    "temporary file": ("", "with tempfile.TemporaryDirectory() as t: (p := Path(t, 'x')).touch(); p.read_text()"),
    "scratch file": ("", "(p := Path(f'{os.getpid()}.tmp')).write_text(str(time.time())); p.read_text()"),
}
