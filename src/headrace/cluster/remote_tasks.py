"""What a Dask worker is asked to do: `look` at the storage, `host` the local engine, and `serve` it each group.

The last two leave Dask's thread pool while they wait, since the engine has its own threads and processes.
"""

import contextlib
import dataclasses
import functools
import gc
import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import psutil
from distributed import Status, get_worker, secede

from headrace._version import __version__
from headrace.cluster.feed import WorkerFeed
from headrace.cluster.serialization import importing_from, unpack
from headrace.engine.background import in_background
from headrace.engine.options import Allowance, Options
from headrace.engine.plan import Failure
from headrace.engine.reports.report import Report, ReportRecorder
from headrace.engine.trace import Began, Noted, TaskEnded, Trace
from headrace.engine.workers.server import portable
from headrace.errors import BudgetError, HeadraceError, InputError, OutputError, UsageError
from headrace.storage import revalidation
from headrace.system.children import work_in
from headrace.system.limits import cpu_limit
from headrace.system.process import release_freed_memory
from headrace.units import format_size

_DASK_SHARE = 0.6  # Of a worker's memory limit. At 0.8 Dask pauses it.
_LOOKS, _LOOK_SECONDS, _CHECK_SECONDS = 10, 0.25, 10.0
_PAUSED_SECONDS = 3.0
_BATCH_JOBS = "SLURM_JOB_ID", "JOB_ID", "PBS_JOBID", "LSB_JOBID"  # Each job on a machine may number its GPUs from 0.


class DriverView(NamedTuple):
    """What the driver sees, and every worker must."""

    versions: tuple[str, str]
    marker: Path | None
    output: str
    inputs: dict[Path, Any]
    folder: str  # The working directory.
    modules: list[str]  # Where it imports from.
    relative: bool  # Whether some inputs are named from that directory.


class Served(NamedTuple):
    """A worker's answer for one group of positions."""

    ended: list[TaskEnded]
    failures: bytes
    notes: list[tuple[str, bool]]  # Each with whether it is a warning.
    memory_estimate: int
    gpus: list[tuple[str, ...]]  # That its stages use, each after the machine and the batch job that name it so.


class Hosted(NamedTuple):
    """A worker's answer at the end of a write. It has neither a report nor an error where the worker is leaving."""

    report: Report | None
    error: bytes | None
    notes: list[tuple[str, bool]]


class _Telling(Trace):
    """Keeps notes and warnings for the driver to give, and which GPUs are in use."""

    def __init__(self) -> None:
        super().__init__()
        self._notes: list[Noted] = []
        self.listen(Noted, self._notes.append)
        self.gpus: list[tuple[str, ...]] = []
        where = socket.gethostname(), *(os.environ.get(name, "") for name in _BATCH_JOBS)
        self.listen(Began, lambda began: self.gpus.extend((*where, name) for name in began.gpus))

    def warn(self, text: str) -> None:
        self.note(text, warns=True)

    def told(self) -> list[tuple[str, bool]]:
        return list(self._notes)


class _Crew(NamedTuple):
    feed: WorkerFeed
    trace: _Telling


class _Cancelled(OutputError):
    pass


_crews: dict[str, _Crew] = {}
_dismissing = threading.Lock()  # Its holder refers to a run, which cannot be collected meanwhile.
# Tokens begin with it. A worker may be restarted at the same address, and Dask then runs its old tasks again.
_LIFE = os.urandom(8).hex()


def versions() -> tuple[str, str]:
    return __version__, "{}.{}".format(*sys.version_info)


def glimpse(path: Path) -> Any:
    """Return enough to tell one input from another under the same name, or None where it cannot be read."""
    from headrace.checkpoint.fingerprints.digests import file_identity

    with contextlib.suppress(OSError):
        return file_identity(path)[::2] if path.is_file() else path.is_dir() or None  # Clients may round its time.
    return None


def look(sight: DriverView) -> str | HeadraceError:
    """Return a token for this worker's share, or why it cannot take part."""
    who = f"The worker at {get_worker().address}"
    if sight.versions != versions():
        return UsageError(
            "{} has Headrace {} on Python {}, and the driver has {} on {}. ".format(who, *versions(), *sight.versions)
            + "Start the workers from the driver's environment."
        )
    for left in reversed(range(_LOOKS)):
        if not sight.marker or revalidation.exists(sight.marker):
            break
        if not left:
            return OutputError(
                f"{who} does not share the storage of {sight.output}: it cannot see a file that the driver has just "
                "made there. Write to storage that every machine has under the same path. Nothing is lost."
            )
        time.sleep(_LOOK_SECONDS)
    for path, seen in sight.inputs.items():
        if (ours := glimpse(path)) != seen:
            return InputError(
                f"{who} {'has other content in' if ours else 'cannot read'} {path}. Keep inputs on storage that every "
                "machine has under the same path."
            )
    return _LIFE + os.urandom(8).hex()


def host(token: str, parcel: bytes, options: Options, sight: DriverView) -> Hosted:
    """Make the write here, until the driver ends it or goes away."""
    if not token.startswith(_LIFE):
        return Hosted(None, None, [])
    try:
        return _host(token, parcel, options, sight)
    finally:
        with _dismissing:
            gc.collect()  # An idle worker would keep the stages' models, and Dask counts them against its limit.
        release_freed_memory()


def _host(token: str, parcel: bytes, options: Options, sight: DriverView) -> Hosted:
    feed, trace = _crew(token)
    feed.marker, recorder, error = sight.marker, ReportRecorder(trace), None
    trace.listen(Failure, feed.failures.append)  # Here, since a write of records makes its values in other runs.
    secede()  # This thread now ends with the task.
    try:
        watch = functools.partial(_watch, feed, get_worker(), _task_state())
        with in_background("errand", watch), _as_the_driver(sight, trace):
            unpack(parcel)(_within_the_worker(dataclasses.replace(options, share=feed), trace), trace)
    except _Cancelled:
        return Hosted(None, None, [])
    except BaseException as problem:
        error = cloudpickle.dumps([portable(each) for each in (problem, problem.__cause__) if each])
    finally:
        feed.stop()
        _crews.pop(token, None)
    recorder.stop()
    return Hosted(dataclasses.replace(recorder.report(), failures=[]), error, trace.told())


def serve(token: str, turn: int, positions: Sequence[int], coming: int) -> Served | None:
    """Return when these positions are in the journal, or None if the run stopped first, which `host` explains."""
    if not token.startswith(_LIFE):
        return None
    feed, trace = _crew(token)
    group, state = feed.add(turn, positions, coming), _task_state()
    secede()
    while not group.over.wait(_LOOK_SECONDS):
        if state.state == "cancelled":
            _crews.pop(token, None)  # It may have come after its host had left.
            return None
    try:
        feed.settle()
    except HeadraceError as error:
        feed.end(error)
        return None
    failures = [
        Failure(_plain(each.item), each.stage, portable(each.error), _plain(each.key)) for each in group.failures
    ]
    served = Served(group.ended, cloudpickle.dumps(failures), trace.told(), feed.memory_estimate, list(trace.gpus))
    return None if group.left else served


def dismiss(token: str, at_once: bool) -> None:
    with _dismissing, contextlib.suppress(KeyError):
        _crews[token].feed.end(OutputError("The driver has stopped.") if at_once else None)


def _crew(token: str) -> _Crew:
    return _crews.setdefault(token, _Crew(WorkerFeed(), _Telling()))


def _task_state() -> Any:
    worker = get_worker()
    return worker.state.tasks[worker.get_current_task()]


def _watch(feed: WorkerFeed, worker: Any, state: Any, stop: threading.Event) -> None:
    """End the run when the driver dies or cancels it. Dask only marks a task that has begun, and cannot stop it."""
    active = time.monotonic()
    try:
        while not stop.wait(_LOOK_SECONDS):
            if state.state not in ("executing", "long-running"):
                raise _Cancelled("The driver has gone.")
            feed.check(within=_CHECK_SECONDS)
            if worker.status != Status.paused or not feed.is_idle:
                active = time.monotonic()
            elif time.monotonic() - active > _PAUSED_SECONDS:  # It starts no task, so no more groups would come.
                held, limit = psutil.Process().memory_info().rss, worker.memory_manager.memory_limit or 0
                raise BudgetError(
                    f"Dask has paused a worker, which holds {format_size(held)} of its limit of {format_size(limit)}. "
                    "Give the workers more memory, or pass a lower memory=. The next run does only what is left."
                )
    except Exception as error:
        feed.end(error)


def _within_the_worker(options: Options, trace: Trace) -> Options:
    """Return the options for this worker: those that the user gave, and otherwise the worker's own limits."""
    worker = get_worker()
    memory, gpus = options.memory, options.gpus
    if memory is None and (limit := worker.memory_manager.memory_limit):
        ours = max(int(_DASK_SHARE * limit) - psutil.Process().memory_info().rss, limit // 10)
        memory = min(ours, Allowance.of(Options(), trace).memory)
    if gpus is None and "GPU" in worker.state.total_resources:
        gpus = int(worker.state.total_resources["GPU"])
    cpus = options.cpus or min(worker.state.nthreads, cpu_limit().amount)
    return dataclasses.replace(options, cpus=cpus, memory=memory, gpus=gpus)


@contextlib.contextmanager
def _as_the_driver(sight: DriverView, trace: Trace) -> Iterator[None]:
    """Work in the driver's directory for a while, with the modules beside its script."""
    if not work_in(sight.folder):
        if sight.relative:
            raise InputError(f"A worker cannot work in {sight.folder}, as the driver does. Give absolute paths.")
        trace.note(f"A worker cannot work in {sight.folder}, so relative paths in your functions mean others there.")
    with importing_from(sight.modules):
        yield


def _plain(name: Any) -> Any:
    """Return what names a failed item, or its text if it cannot travel."""
    try:
        return pickle.loads(cloudpickle.dumps(name))
    except Exception:
        return str(name)
