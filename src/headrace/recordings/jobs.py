"""Puts chains on the engine, to write one or several in one pass."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from headrace.checkpoint.existing import OVERWRITE, refuse_overlap
from headrace.checkpoint.fingerprints.digests import digest, note_on_missing_source
from headrace.checkpoint.inputs import InputFiles
from headrace.checkpoint.journal import JobSpec
from headrace.checkpoint.output import Output
from headrace.checkpoint.shared_output import output_for
from headrace.checkpoint.sink import Sink
from headrace.checkpoint.staging import Staging
from headrace.checkpoint.write_job import WriteJob
from headrace.checkpoint.writing import Outputs
from headrace.engine.options import Options
from headrace.engine.reports.progress import showing_progress
from headrace.engine.reports.report import Report, ReportRecorder
from headrace.engine.trace import Trace
from headrace.errors import InputError, OutputError
from headrace.recordings import fitting, reading, tasks
from headrace.recordings.chain import Chain
from headrace.recordings.edges import has_lines
from headrace.recordings.identity import files_digest, identify
from headrace.recordings.marking import MarkingSink
from headrace.recordings.marks import digital_sync
from headrace.recordings.sidecar import Encoding, Provenance
from headrace.recordings.source import Rows, SignalNode
from headrace.recordings.steps.blank_saturation import BlankSaturation
from headrace.recordings.tasks import ChainWindows
from headrace.recordings.windows import Span, window_key
from headrace.recordings.workspace import Workspace
from headrace.recordings.writers.base import OutputBlock
from headrace.recordings.writers.formats import check_options, least_task_rows, make_sink, sink_identity
from headrace.storage.documents import Damaged, Misfit
from headrace.storage.local import file_system
from headrace.units import count, format_seconds


def write(chain: Chain, path: Path, encoding: Encoding, options: Options) -> Report:
    return write_all([(path, chain)], encoding, options)


def write_all(jobs: Sequence[tuple[Path, Chain]], encoding: Encoding, options: Options) -> Report:
    """Write chains in one pass. Each output has the journal and the bytes that it would have if written alone."""
    check_options([path for path, _ in jobs], encoding)
    trace = Trace()
    recorder = ReportRecorder(trace)
    targets = [_Target(chain, path, encoding, options, trace) for path, chain in jobs]
    refuse_overlap([target.sink for target in targets])
    inputs = InputFiles(dict.fromkeys(file for target in targets for file in target.chain.files))
    for target in targets:
        target.output.check(inputs)
        if target.output.finished:
            target.check_description(trace)
    if left := [target for target in targets if not target.output.finished]:
        _run(left, encoding, options, trace)
        recorder.stop()
        report = recorder.report(storage=_storage(left[0]))
    else:
        report = recorder.report()
    for target in targets:
        if target.output.finished:
            fitting.remove_passes(target.chain, target.output.path)
    share = report.done / max(1, sum(len(target.windows) for target in left))
    return dataclasses.replace(
        report,
        reused=report.reused + sum(len(target.windows) for target in targets if target not in left),
        clipped=sum(target.output.counts.get("clipped", 0) for target in targets),
        finished=all(target.output.finished for target in targets),
        summary="\n".join(target.summary(share / report.seconds if target in left else None) for target in targets),
    )


def sink_for(chain: Chain, path: Path, encoding: Encoding) -> Sink[OutputBlock]:
    """Return a sink that says which files a write to this path would make."""
    return make_sink(path, encoding, chain, reading.windows_to_write(chain, least_task_rows(path, encoding))[0].rows)


class _Target:
    """A chain, and the output that it goes to."""

    def __init__(self, chain: Chain, path: Path, encoding: Encoding, options: Options, trace: Trace) -> None:
        self.chain, self.path = chain, path
        self.windows, self._aligned = reading.windows_to_write(chain, least_task_rows(path, encoding))
        self.sink = make_sink(path, encoding, chain, self.windows.rows)
        self.sink.note = trace.note
        self._files, identity = files_digest(chain), identify(chain, sink_identity(self.sink))
        for note in chain.notes:
            trace.note(note)
        if unread := [name for each in identity.code for name in each.without_source]:
            trace.note(note_on_missing_source(unread[0]))
        fitting.forget_fits_of_user_code(chain)
        # A function has another digest on a cluster's worker, so the marks go by the rest.
        label = digest([self._files, [step.text for step in chain.all_steps()], self.windows.rows])
        self._marking = MarkingSink(self.sink, chain, self.windows, self._aligned, label, options)
        job = JobSpec(identity.fingerprint, len(self.windows), code=identity.code, former=identity.former)
        self.output = output = output_for(self._marking, job, options, trace)
        self._marking.done = lambda: output.done

    def order(self, prefix: str, options: Options, trace: Trace) -> ChainWindows:
        sink = self.sink
        sink.prepare()

        def encode(span: Span, rows: Rows, space: Workspace) -> tuple[str, OutputBlock]:
            self._marking.watch(span, rows, space)
            return prefix + window_key(span), OutputBlock(span[0], sink.encode(rows, space), space)

        fit = functools.partial(self._fit, options, trace)
        return ChainWindows(
            self.chain, self.windows, self._aligned, fit, encode, sink.room(), sink.memory_outside(), prefix
        )

    def _fit(self, options: Options, trace: Trace, task_memory: int) -> int:
        """Fit the steps, or recall what the job began with, and return the bytes that this leaves held."""
        chain, output = self.chain, self.output
        try:
            held = fitting.fit(chain, options, trace, task_memory, output.recall("statistics"), output.path)
        except Misfit as misfit:
            way_out = "Delete it to fit them again and go on, or start afresh with overwrite=True (--overwrite)."
            raise Damaged(Staging(output.path).folder / "fitted-statistics.json", misfit, way_out) from None
        if fitted := fitting.fitted(chain):
            output.keep("statistics", fitting.to_stored(chain))
        inputs = [source for source in chain.walk() if not source.parts]
        self.sink.provenance = Provenance(
            [source.name for source in inputs],
            [text for source in chain.walk() for text in _step_texts(source)],
            fitted,
            [source.metadata.samples for source in inputs],
        )
        return held

    def check_description(self, trace: Trace) -> None:
        """Compare a finished output with what its fingerprint leaves out, such as the input's clock."""
        if not (sidecar := self.sink.sidecar()):
            return
        ours, theirs = self.chain.metadata, sidecar.metadata
        ends = [0, ours.samples - 1]
        is_in_time = np.allclose(ours.times_at(ends), theirs.times_at(ends), rtol=0, atol=0.5 / ours.rate)
        if not is_in_time and theirs.start_time is not None and sidecar.provenance.events is not None:
            raise OutputError(
                f"{self.path} already exists, from another job: its input's clock changed. Choose another name, or "
                f"pass {OVERWRITE} to replace it."
            )
        is_unmarked = ours.start_time is not None and theirs.start_time is None and sidecar.provenance.events is None
        lacks = {
            "its input's times": not is_in_time,
            "events": is_unmarked and has_lines(self.chain),
            "the short pulses of its sync channel": is_unmarked and self.chain.factor > 1 and bool(digital_sync(ours)),
            "blanked periods": is_unmarked
            and any(isinstance(step, BlankSaturation) for step in self.chain.all_steps()),
            "the marks of unused contacts": not np.array_equal(np.asarray(ours.used), np.asarray(theirs.used)),
        }
        if missing := [name for name, is_missing in lacks.items() if is_missing]:
            trace.warn(f"{self.path} has this job's samples, but lacks {' and '.join(missing)}. {OVERWRITE} adds them.")

    def verify(self) -> None:
        if files_digest(self.chain) != self._files:
            raise InputError(
                f"{self.chain.name} changed while it was being read, so {self.path.name} was not finished. "
                "When the input is complete, run the job again with overwrite=True (--overwrite)."
            )

    def summary(self, pace: float | None) -> str:
        """Return a sentence on the output. `pace` is the share of it made each second, or None if it was finished."""
        if pace is None or not self.output.finished:
            return f"{self.path} is already finished." if pace is None else self.output.standing
        duration, channels = self.chain.metadata.samples / self.chain.metadata.rate, self.chain.metadata.channels
        return (
            f"Wrote {self.path}: {format_seconds(duration)} of {count(channels, 'channel')}, "
            f"at {duration * pace:,.1f}x real time."
        )


def _on_worker(
    jobs: Sequence[tuple[Path, SignalNode, Any]], encoding: Encoding, options: Options, trace: Trace
) -> None:
    targets = [_Target(Chain(source, steps), path, encoding, options, trace) for path, source, steps in jobs]
    for target in targets:
        target.output.check(InputFiles(target.chain.files))
    _run(targets, encoding, options, trace)


def _run(targets: Sequence[_Target], encoding: Encoding, options: Options, trace: Trace) -> None:
    prefixes = [f"{target.path} " for target in targets] if len(targets) > 1 else [""]
    outputs = {prefix: target.output for prefix, target in zip(prefixes, targets, strict=True)}
    orders = [target.order(prefix, options, trace) for prefix, target in zip(prefixes, targets, strict=True)]
    packing, held = "+".join(dict.fromkeys(target.sink.packing for target in targets)), contextlib.ExitStack()
    work = tasks.build(orders, packing, options, trace, held)

    def route(key: str) -> list[tuple[Output, str]]:
        path, space, own = key.rpartition(" ")
        return [(outputs[path + space], own)]

    def verify() -> None:
        held.close()  # Finishing an output may need the memory.
        for target in targets:
            target.verify()

    title = targets[0].path.name if len(targets) == 1 else count(len(targets), "output")
    speed = reading.speed([target.chain for target in targets], [target.windows for target in targets])
    jobs = [(target.path, target.chain.source, target.chain.steps) for target in targets]
    on_worker = functools.partial(_on_worker, jobs, encoding)
    destination = Outputs(list(outputs.values()), work, options, trace, route, on_worker, verify=verify)
    with showing_progress(trace, options.progress, title, work.plan.length, speed):
        WriteJob(destination, options, trace).run()


def _step_texts(source: Any) -> list[str]:
    ours = [step.text for step in source.steps] if isinstance(source, Chain) else []
    return ours + [f"spikeinterface:{name}" for name in source.foreign]


def _storage(target: _Target) -> str:
    return " to ".join(dict.fromkeys(map(file_system, [*target.chain.files[:1], target.sink.path])))
