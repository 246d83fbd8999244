"""Writes a pipeline's rows to files: a fragment for each task, on any machines, and then one join."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from headrace.checkpoint.journal import JobSpec
from headrace.checkpoint.output import Output
from headrace.checkpoint.shared_output import output_for
from headrace.checkpoint.write_job import WriteJob
from headrace.checkpoint.writing import Outputs
from headrace.datasets.logical_plan import Batch, LogicalPlan, Shape
from headrace.datasets.open_budget import open_sources
from headrace.datasets.physical_plan import PhysicalPlan, warn_of_skipped
from headrace.datasets.sections import Grid
from headrace.datasets.selection import base_of
from headrace.engine.items import items_work
from headrace.engine.options import Options
from headrace.engine.plan import Failure, Stage
from headrace.engine.reports.progress import showing_progress
from headrace.engine.reports.report import Report, ReportRecorder
from headrace.engine.runner import Run
from headrace.engine.trace import MemorySeen, Trace
from headrace.engine.workers.base import as_path
from headrace.errors import StageError, UsageError
from headrace.storage.local import file_system
from headrace.storage.objects.paths import locate, resolved
from headrace.storage.urls import is_object, text_of
from headrace.system.process import release_freed_memory
from headrace.tables import encoders
from headrace.tables.dictionary_types import types_within
from headrace.tables.fingerprint import WriteIdentity, input_files, versioned
from headrace.tables.retrying import Retries
from headrace.tables.sink import RecordSink, shard_bytes_for
from headrace.tables.source import Records
from headrace.tables.tasks import Fragments, grid_of, last_pack
from headrace.units import count, format_size


def write(
    logical_plan: LogicalPlan,
    path: str | os.PathLike[str],
    shard_size: int | None,
    options: Options,
    tasks: int | None = None,
    *,
    version: str | int | None = None,
) -> Report:
    """Write a pipeline's rows, or as many of them as earlier runs have left."""
    target, trace = _target_of(path), Trace()
    if logical_plan.is_endless():
        raise UsageError("This pipeline repeats for ever, so it cannot be written. Pass repeat(times), or add take.")
    logical_plan = logical_plan if logical_plan.shards() else logical_plan.with_pack_as_step()
    recorder, logical_plan = ReportRecorder(trace), versioned(logical_plan.with_tail(), version)
    where = _Where(target, shard_bytes_for(target, shard_size), encoders.encoder_for(target))
    writer = _RecordWriter(logical_plan, where, options, trace, tasks)
    stream, sink = writer.stream, writer.sink
    grid = grid_of(stream.logical_plan, tasks)
    identity = WriteIdentity(logical_plan, stream, grid, sink, version, trace)
    output = output_for(sink, identity.job, options, trace)
    output.check(identity.files, whole_folders=False)
    retries = Retries(stream.logical_plan, grid, sink, output, options)
    retries.reopen_if_rows_recover()
    _warn_of_nanoseconds(logical_plan, trace)
    if options.part and options.part[1] > grid.length:
        most = grid_of(_in_batches(logical_plan, options.part[1]), options.part[1]).length
        advice = f"tasks={most} (--tasks {most}) gives more" if most > grid.length else "It cannot be cut finer"
        trace.note(f"The job is {count(grid.length, 'task')}, too few for {options.part[1]} parts. {advice}.")
    if not (found := output.finished):
        with showing_progress(
            trace, options.progress, target.name, grid.length, lambda rate: f"{rate * grid.each:,.1f} items/s"
        ):
            writer.run(output, grid, identity.verify, retries.opened)
    recorder.stop()
    if skipped := retries.failures(recorder.report().failures):
        warn_of_skipped(trace, skipped, "The next run tries them again, and report.failures")
    report, summary = recorder.report(storage=file_system(target)), output.standing
    if output.finished and sink.sidecar:
        place = f"{count(len(sink.sidecar.files), 'file')} named {target}" if sink.shard_bytes else str(target)
        rows = count(sink.sidecar.stored.counts.get("rows", 0), "row")
        summary = f"{'Already written:' if found else 'Wrote'} {rows} in {place}"
        summary += f", without {count(len(skipped), 'item')} that failed" * bool(skipped)
    return dataclasses.replace(
        report,
        reused=grid.length if found else report.reused,
        failures=sorted(skipped, key=lambda failure: as_path(failure.key)),
        finished=bool(output.finished),
        summary=summary,
    )


def sink_for(path: str | os.PathLike[str]) -> RecordSink:
    """Return a sink that says which files a write to this path would make."""
    target = _target_of(path)
    return RecordSink(target, encoders.encoder_for(target), shard_bytes_for(target, None))


def _target_of(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, (str, os.PathLike)) or not text_of(path):
        raise UsageError(f"write needs the path of a file, and got {path!r}.")
    return resolved(locate(path))


class _Where(NamedTuple):
    target: Path
    shard_bytes: int
    encoder: encoders.Encoder  # It travels to a cluster's workers, which may not have its sink registered.


class _RecordWriter:
    """One process's share of a write."""

    def __init__(
        self,
        logical_plan: LogicalPlan,
        where: _Where,
        options: Options,
        trace: Trace,
        tasks: int | None = None,
    ) -> None:
        self._options, self._where = options, where
        target, shard_bytes, encoder = where
        pack = last_pack(logical_plan)
        self.sink = RecordSink(target, encoder, shard_bytes, pack, self._in_parallel)
        encoders.prepare(self.sink.encoder)
        open_sources(logical_plan, options)
        self.sink.types = logical_plan.row_types(len(logical_plan.steps))
        size = min(_known_size(logical_plan), self.sink.shard_bytes or math.inf)
        columns = max(len(source.row_types.columns) for source, _ in logical_plan.sources()) if size else 0
        self._needs = functools.partial(
            encoders.join_memory, self.sink.encoder, remote=is_object(target), columns=columns
        )
        shape = Shape("arrow", ragged=True, written=True)
        self.stream = PhysicalPlan(_in_batches(logical_plan, tasks), options, shape, writing=lambda: self._needs(size))
        self._trace = self.stream.relay.branch(["fragments", "write"], counted=True, consumed=False, fed=True)
        self.stream.relay.switch(trace)

    def run(
        self,
        output: Output,
        grid: Grid,
        verify: Callable[[], None] = lambda: None,
        opened: Callable[[], None] = lambda: None,
    ) -> None:
        stream, fragments = self.stream, Fragments(self.stream, grid, self.sink, output.write)
        self.sink.fragments = grid.length
        stream.relay.trace.listen(Failure, fragments.skips.hear)

        def before_joining() -> None:
            stream.node.close()  # Its workers' memory goes to the join.
            verify()

        ours = dataclasses.replace(stream.options_within(max(1, stream.spare)), on_error="raise")
        options = self._options if self._options.cluster else ours  # A driver hands its options to the workers.
        with contextlib.closing(stream.node), contextlib.closing(fragments.sections):
            destination = Outputs(
                [output],
                fragments.work(),
                options,
                self._trace,
                on_worker=functools.partial(_on_worker, stream.logical_plan, self._where, grid),
                in_one_place=stream.logical_plan.sequential(),
                opened=opened,
                expecting=fragments.sections.expect,
                verify=before_joining,
            )
            WriteJob(destination, options, self._trace).run()

    def _in_parallel(self, join: Callable[[int], None], shards: int, size: int) -> None:
        budget, needed = max(1, self.stream.budget - self.stream.before), self._needs(size)
        if needed > budget:  # Only what a function makes can be larger than was foreseen.
            self._trace.warn(
                f"Stage write needs {format_size(needed)} for the {format_size(size)} of rows that it was given, which "
                f"passes the budget of {format_size(budget)}. Raise the budget."
            )
        release_freed_memory()
        stage = Stage("join", join, memory=needed, executor="thread", builtin=True)
        ours, trace = Options(cpus=self._options.cpus, memory=budget, code=self.stream.code), _Quiet()
        trace.listen(MemorySeen, self._trace.emit)
        try:
            Run(items_work(range(shards), [stage]), ours, trace, collect=lambda *_: None).complete()
        except StageError as error:
            raise error.__cause__ or error from None


def _on_worker(logical_plan: LogicalPlan, where: _Where, grid: Grid, options: Options, trace: Trace) -> None:
    writer = _RecordWriter(logical_plan, where, options, trace)
    output = output_for(writer.sink, JobSpec({}, grid.length), options, trace)  # It finds the job in the journal.
    output.check(input_files(logical_plan))
    writer.run(output, grid)


def _known_size(logical_plan: LogicalPlan) -> float:
    """Return the size of the rows to be written, or zero where a function makes them."""
    if any(isinstance(step, Stage) and step.kind != "filter" for step in logical_plan.all_steps()):
        return 0
    sources = [source for source, _ in logical_plan.sources() if isinstance(base_of(source), Records) and source.length]
    return float(sum(source.length * base_of(source).data.record_bytes(heaviest=False) for source in sources))


def _in_batches(logical_plan: LogicalPlan, tasks: int | None) -> LogicalPlan:
    """Return the plan in batches if no function sees its rows, so that they never become Python objects."""
    if logical_plan.steps or not isinstance(source := base_of(logical_plan.source), Records):
        return logical_plan
    most, in_task = max(1, int((1 << 20) / source.data.record_bytes(heaviest=True))), grid_of(logical_plan, tasks).each
    return dataclasses.replace(logical_plan, steps=(Batch(math.ceil(in_task / math.ceil(in_task / most))),))


def _warn_of_nanoseconds(logical_plan: LogicalPlan, trace: Trace) -> None:
    if any(isinstance(step, Stage) for step in logical_plan.all_steps()):
        for field in (field for source, _ in logical_plan.sources() for field in source.row_types.schema or ()):
            finest = any(getattr(kind, "unit", None) == "ns" for kind in types_within(field.type))
            if finest and not pa.types.is_temporal(field.type):
                trace.warn(
                    f"Column {field.name!r} passes through Python's times, which may drop parts of a microsecond."
                )


class _Quiet(Trace):
    def warn(self, text: str) -> None:
        """The run before this one has given the same warnings."""
