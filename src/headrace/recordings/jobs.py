"""Puts a chain on the engine: to read it into memory, or to write it."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headrace.engine import writing
from headrace.engine.fingerprint import digest
from headrace.engine.journal import Job
from headrace.engine.options import Options, one_of
from headrace.engine.output import Output
from headrace.engine.plan import Stage, Task, Work
from headrace.engine.progress import showing_progress
from headrace.engine.report import Recorder, Report
from headrace.engine.runner import Run
from headrace.engine.trace import Trace
from headrace.errors import InputError, UsageError
from headrace.host.storage import file_system
from headrace.recordings.chain import Chain, Loaded, whole_pages
from headrace.recordings.source import Rows
from headrace.recordings.workspace import Workspace, Workspaces
from headrace.recordings.writers.base import Block
from headrace.recordings.writers.binary import FlatSink, FolderSink
from headrace.recordings.writers.zarr_store import ZarrSink
from headrace.units import count, format_seconds

_SINKS: dict[str, type[FlatSink | ZarrSink]] = {sink.format: sink for sink in (FlatSink, FolderSink, ZarrSink)}
_SUFFIXES = {".bin": "binary", ".dat": "binary", ".zarr": "zarr", "": "folder"}
# Raise this with any change to the kernels or the grid that can alter a byte, so that no output mixes old and new.
_ARITHMETIC = 1


@dataclass(frozen=True)
class WindowPlan:
    """Samples `start` to `stop`, cut wherever their time plus `offset` is a multiple of `rows`."""

    start: int
    stop: int
    rows: int
    offset: int = 0

    @property
    def length(self) -> int:
        return -(-(self.stop + self.offset) // self.rows) - (self.start + self.offset) // self.rows

    def task(self, position: int, span: int) -> Task:
        begin = ((self.start + self.offset) // self.rows + position) * self.rows - self.offset
        window = max(begin, self.start), min(begin + self.rows, self.stop)
        return Task(f"{window[0]}-{window[1]}", window)


@dataclass
class _Parcel:
    """A task's data between stages."""

    space: Workspace
    loaded: Loaded
    rows: Rows | None = None


def read(chain: Chain, start: int, stop: int, options: Options) -> NDArray[Any]:
    result = np.empty((stop - start, chain.facts.channels), chain.facts.dtype)
    if options.on_error == "skip":
        raise UsageError('read cannot leave samples out. Leave out on_error="skip".')
    if start == stop:
        return result

    def copy(parcel: _Parcel) -> None:
        assert parcel.rows
        result[parcel.loaded.span[0] - start : parcel.loaded.span[1] - start] = parcel.rows.samples

    trace, plan = Trace(), WindowPlan(start, stop, chain.block_rows, chain.grid_offset)
    work = _work(chain, plan, chain.room(min(plan.rows, stop - start), aligned=True), "copy", copy)
    with showing_progress(trace, bool(options.progress), "read", plan.length, _speed(chain, plan)):
        Run(work, options, trace, collect=lambda *_: None).complete()
    return result


def write(chain: Chain, path: Path, kind: str | None, options: Options) -> Report:
    trace, facts = Trace(), chain.facts
    recorder = Recorder(trace)
    # After a slice, the tasks are off the grid and each computes one block too many, so they are made longer.
    aligned = chain.grid_offset % chain.block_rows == 0
    plan = WindowPlan(0, facts.samples, min(chain.block_rows * (1 if aligned else 4), whole_pages(facts.samples)))
    sink = _sink_type(path, kind)(_real_path(path), facts, chain.provenance(), plan.rows)

    recipe, unread = chain.recipe()
    fingerprint = {
        "input": _input_digest(chain),
        "steps": digest([recipe, _ARITHMETIC]),
        "format": digest([sink.format, plan.rows]),
    }
    for note in chain.notes:
        trace.note(note)
    if unread:
        trace.note(f"The source of {unread[0]} cannot be read, so another Python will take it for a changed function.")
    output = Output(sink, Job(fingerprint, plan.length), options, trace)
    output.check(chain.files)

    def encode(parcel: _Parcel) -> tuple[str, Block]:
        assert parcel.rows
        start, stop = parcel.loaded.span
        return f"{start}-{stop}", Block(start, sink.encode(parcel.rows, parcel.space), parcel.space)

    def verify() -> None:
        if chain.files and _input_digest(chain) != fingerprint["input"]:
            raise InputError(
                f"{chain.name} changed while it was being read, so {path.name} was not finished. "
                "When the input is complete, run the job again with overwrite=True (--overwrite)."
            )

    if output.finished:
        report = dataclasses.replace(recorder.report(), reused=plan.length, summary=f"{path} is already finished.")
    else:
        sink.prepare()
        name = "compress" if isinstance(sink, ZarrSink) else "pack"
        work = _work(chain, plan, chain.room(plan.rows, aligned=aligned) + sink.room(), name, encode)
        work = dataclasses.replace(work, task_memory=work.task_memory + sink.memory_outside())
        with showing_progress(trace, options.progress, path.name, plan.length, _speed(chain, plan)):
            writing.write(work, [output], options, trace, verify)
        report = recorder.report(storage=_storage(chain, sink.path))
        report = dataclasses.replace(report, summary=_summary(chain, path, report, finished=bool(output.finished)))
    return dataclasses.replace(report, clipped=output.counts.get("clipped", 0))


def _work(chain: Chain, plan: WindowPlan, room: int, name: str, last: Callable[[_Parcel], Any]) -> Work:
    chain.prepare()
    workspaces, theirs = Workspaces(room), chain.runs_user_code

    def load(span: tuple[int, int]) -> _Parcel:
        space = workspaces.take()
        return _Parcel(space, chain.load(span, space))

    def compute(parcel: _Parcel) -> _Parcel:
        parcel.rows = chain.compute(parcel.loaded, parcel.space)
        return parcel

    computes = any(isinstance(source, Chain) for source in chain.source.walk())  # A recording within a recording.
    waits, nested = chain.may_wait() and not computes, computes and theirs
    steps = "+".join(step.text.partition("(")[0] for step in chain.steps) or "pass"
    stages = [
        # A read from the page cache is a copy, best made by the thread that will use it.
        _stage("read", load, cpus=0 if waits else 1, theirs=nested),
        _stage(steps, compute, theirs=theirs),
        _stage(name, last),
    ]
    return Work(plan, stages, task_memory=room, fixed_grid=True)


def _stage(name: str, function: Callable[[Any], Any], *, cpus: int = 1, theirs: bool = False) -> Stage:
    """`theirs` says that it calls a user's function, whose memory is then measured."""
    memory = None if theirs else 0
    return Stage(name, function, cpus=cpus, memory=memory, executor="thread", weighed=False, builtin=not theirs)


def _real_path(path: Path) -> Path:
    """An output that is a link is written where the link points."""
    real = Path(os.path.realpath(path))
    if not real.name or real.is_symlink():
        raise UsageError(f"{path} cannot be an output. Name a file or a new folder.")
    return real


def _sink_type(path: Path, kind: str | None) -> type[FlatSink | ZarrSink]:
    if kind is None and path.suffix.lower() not in _SUFFIXES:
        raise UsageError(
            f"The name {path.name} does not say a format. End it in .bin or .dat (flat binary), in .zarr, or with no "
            'suffix (a SpikeInterface folder). Or pass format="binary", "zarr" or "folder" (--format).'
        )
    return _SINKS[one_of(kind, "format", _SINKS) if kind else _SUFFIXES[path.suffix.lower()]]


def _input_digest(chain: Chain) -> str:
    facts = chain.source.facts.to_json()
    del facts["probe"]  # Its annotations vary with probeinterface's version. What we use of it is in the other facts.
    try:
        return digest([chain.source.identity(), facts])
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or chain.name}: {error.strerror}.") from error


def _speed(chain: Chain, plan: WindowPlan) -> Callable[[float], str]:
    return lambda tasks: f"{tasks * plan.rows / chain.facts.rate:,.1f}x real time"


def _storage(chain: Chain, output: Path) -> str:
    return " to ".join(dict.fromkeys(map(file_system, [*chain.files[:1], output])))


def _summary(chain: Chain, path: Path, report: Report, *, finished: bool) -> str:
    if not finished:
        return f"{path} is not finished."
    duration = chain.facts.samples / chain.facts.rate
    speed = duration * report.done / (report.done + report.reused) / report.seconds
    channels = count(chain.facts.channels, "channel")
    return f"Wrote {path}: {format_seconds(duration)} of {channels}, at {speed:,.1f}x real time."
