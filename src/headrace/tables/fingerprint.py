"""Says what makes a write of records the job that it is: its inputs, its steps, its tasks and its format."""

import dataclasses
import functools
import hashlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headrace.checkpoint.dependencies import with_version
from headrace.checkpoint.existing import is_own_path, refuse_inputs
from headrace.checkpoint.fingerprints.digests import CodeIdentity, digest, note_on_missing_source
from headrace.checkpoint.inputs import InputFiles, sample_of, tree_of
from headrace.checkpoint.journal import JobSpec
from headrace.checkpoint.staging import Staging
from headrace.datasets.items import SequenceSource
from headrace.datasets.iterables import IterableSource
from headrace.datasets.logical_plan import Batch, LogicalPlan, Mixture, Pack, PlanSource, Step
from headrace.datasets.physical_plan import PhysicalPlan
from headrace.datasets.sections import Grid
from headrace.datasets.selection import base_of
from headrace.engine.item_paths import paths_among
from headrace.engine.plan import Stage
from headrace.engine.trace import Trace
from headrace.errors import InputError
from headrace.storage.local import path_resolver
from headrace.storage.urls import is_object
from headrace.tables.encoders import SinkEncoder
from headrace.tables.fragments import FORMAT
from headrace.tables.sink import RecordSink
from headrace.tables.source import Records


def input_files(logical_plan: LogicalPlan) -> InputFiles:
    """Return the files and folders of a recipe's sources."""
    sources = [base_of(source) for source, _ in logical_plan.sources()]
    named = (text for source in sources for text in _named_by(source))
    # A write of records cannot have the name of an image or a sound, so a few stand for a folder of millions.
    return InputFiles((file for each in sources for file in getattr(each, "sampled_files", each.files)), named)


def versioned(logical_plan: LogicalPlan, version: str | int | None) -> LogicalPlan:
    """Return the recipe with a write's version on each of the user's stages."""
    if version is None:
        return logical_plan
    if isinstance(source := logical_plan.source, Mixture):
        source = dataclasses.replace(
            source, logical_plans=tuple(versioned(each, version) for each in source.logical_plans)
        )
    steps = (with_version(it, version) if isinstance(it, Stage) and not it.builtin else it for it in logical_plan.steps)
    return dataclasses.replace(logical_plan, source=source, steps=tuple(steps))


class WriteIdentity:
    """The `job` of one write. Its `version` stands for all of the user's code, as a stage's does for that stage."""

    def __init__(
        self,
        logical_plan: LogicalPlan,
        stream: PhysicalPlan,
        grid: Grid,
        sink: RecordSink,
        version: str | int | None,
        trace: Trace,
    ) -> None:
        self._sink, self._trace = sink, trace
        self._has_version, self._code = version is not None, list[CodeIdentity]()
        self._stored: list[tuple[PlanSource, Any]] = []  # The sources that have files, with their identities.
        self._in_the_way: list[Path] = []
        self.files = input_files(logical_plan)
        inputs = [self._source(base_of(source)) for source, _ in logical_plan.sources()]
        self._statuses, content = self._look_at_named(sampled=True)
        if self._in_the_way and not sink.stored():  # Or else they are an earlier output, in an input folder.
            self.files.paths += self._in_the_way
        steps = [(list(map(self._step, each.steps)), each.ordering.shard) for each in logical_plan.walk()]
        plugin = []
        if isinstance(sink.encoder, SinkEncoder) and version is None:
            self._code.append(code := CodeIdentity(sink.encoder.kind))
            plugin.append(code.digest)

        def fingerprint(which: int, *more: str) -> dict[str, str]:
            chosen = [[step[which] for step in each] + [shard] for each, shard in steps]
            return {
                "input": digest([*(each[which] for each in inputs), *more]),
                "steps": digest([repr(chosen), stream.fingerprint["order"], *_rules_of(logical_plan)]),
                "tasks": digest(list(grid)),
                "format": digest([sink.suffix, sink.shard_bytes, FORMAT.version, *plugin]),
            } | ({} if version is None else {"version": digest(str(version))})

        current = fingerprint(0, *[content] * bool(self.files.named))
        self.job = JobSpec(current, grid.length, code=self._code, former=fingerprint(1))

    def verify(self) -> None:
        """Raise if an input file is no longer what it was when the write began."""
        changed = any(source.identity() != identity for source, identity in self._stored)
        if changed or self._look_at_named(sampled=False)[0] != self._statuses:
            raise InputError("An input changed while it was being read. Run the job again, with overwrite=True.")

    def _source(self, source: PlanSource) -> tuple[Any, Any]:
        """Return what stands for a source now, and what did in the former fingerprint."""
        if isinstance(source, IterableSource):
            code = CodeIdentity(source.origin)
            refuse_inputs(self._sink, Staging(self._sink.path).folder, code.open_files, whole_folders=False)
            self._code += [code] * (not self._has_version)
            return (None, None) if self._has_version else (code.digest, code.digest)
        if not isinstance(source, SequenceSource):
            identity = source.identity()
            self._stored += [(source, identity)] * bool(source.files)
            return identity, identity
        if hasattr(rows := source.rows(), "as_released"):  # The list of `hr.files`, which may be moved with its folder.
            return digest(rows.texts), CodeIdentity(rows.as_released()).former_digest
        code = CodeIdentity(rows)
        if source.fallible:  # A data set holds no path but those of its data.
            refuse_inputs(self._sink, Staging(self._sink.path).folder, code.files, whole_folders=False)
        if not self._has_version and (source.fallible or code.unidentified):
            self._code.append(code)
        return code.digest, code.former_digest

    def _step(self, step: Step) -> tuple[Any, Any]:
        """Return what stands for a step now, and what did in the former fingerprint."""
        if isinstance(step, Stage) and step.builtin:
            if step.calls_user and not self._has_version:  # The files that it opens count, as a function's do.
                self._code.append(CodeIdentity(step.version))
            return (step.name if step.version is None else [step.name, step.version],) * 2
        if isinstance(step, Stage) and step.version is not None:
            return ([step.kind, step.rng, "version", step.version],) * 2
        runs_code = isinstance(step, Stage) or any(map(callable, vars(step).values()))
        if isinstance(step, Batch) and self._has_version:
            bucket_by = None if callable(step.bucket_by) else step.bucket_by
            step = dataclasses.replace(step, collate=None, bucket_by=bucket_by)
        code = CodeIdentity(
            step.function
            if isinstance(step, Stage)
            else step.settings
            if isinstance(step, Pack)
            else list(vars(step).values())
        )
        if runs_code and not self._has_version:
            self._code.append(code)
        for name in code.without_source[:1]:
            self._trace.note(note_on_missing_source(name))
        if isinstance(step, Stage):
            return [step.kind, step.rng, code.digest], [step.kind, step.rng, code.former_digest]
        return code.digest, code.former_digest

    def _look_at_named(self, *, sampled: bool) -> tuple[str, str]:
        """Return a digest of the sizes and times of the files that items name, and one with samples of them too."""
        statuses, content = hashlib.sha256(), hashlib.sha256()
        for text in self.files.named:
            try:
                status = os.stat(text)
                facts = self._tree(text) if stat.S_ISDIR(status.st_mode) else f"{status.st_size} {status.st_mtime_ns}"
            except (OSError, ValueError):  # The stage that reads it will say why.
                content.update(b"missing\n")
                continue
            statuses.update(f"{facts}\n".encode())
            if sampled and stat.S_ISREG(status.st_mode) and os.access(text, os.R_OK):
                facts += sample_of(text, status.st_size)
            content.update(f"{facts}\n".encode())
        return statuses.hexdigest(), content.hexdigest()

    def _tree(self, folder: str) -> str:
        """Return a digest of a folder's files, without the output if that lies in it."""
        entries, output = sorted(tree_of(folder)), self._sink.path
        if not is_object(output) and output.is_relative_to(os.path.realpath(folder)):
            is_ours = functools.partial(is_own_path, self._sink, path_resolver())
            ours = {name for name, _, _ in entries if is_ours(os.path.join(folder, name))}
            self._in_the_way += [Path(folder, name) for name in ours if self._sink.has_name(os.path.basename(name))]
            self._in_the_way[:] = [path for path in self._in_the_way if path.resolve().parent == output.parent]
            entries = [entry for entry in entries if entry[0] not in ours]
        return digest(entries)


def _rules_of(logical_plan: LogicalPlan) -> Iterator[str]:
    """Yield the rules that shape a plan's rows though no step states them. A journal must have the same rules."""
    is_packed = any(isinstance(step, Pack) for step in logical_plan.all_steps())
    for source, ordering in logical_plan.sources():
        if not isinstance(records := base_of(source), Records):
            continue
        if ordering.shuffle and records.layout and ordering.place()[1] > 1:
            yield "ranks share blocks"
        if records.data.partitions:
            yield "partitions are columns"
        if is_packed and sum(hasattr(field.type, "value_field") for field in records.row_types.schema or ()) > 1:
            yield "lists are packed in step"


def _named_by(source: PlanSource) -> Iterator[str]:
    if isinstance(source, SequenceSource) and not source.fallible:
        rows = source.rows()
        yield from map(rows.text, range(len(rows))) if hasattr(rows, "as_released") else paths_among(rows)
