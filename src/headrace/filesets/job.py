"""One call of `write_each`, from its arguments to its report.

items --> the user's stages --> save --> publish
(stamped)                       (staged) (synced, journalled, renamed)
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from headrace.engine.fingerprint import CodeIdentity, digest
from headrace.engine.items import is_plain, source_stage
from headrace.engine.options import Options
from headrace.engine.outputs.ownership import Patience
from headrace.engine.parts import WHOLE
from headrace.engine.plan import Failure, Stage, Task, Work, named_by
from headrace.engine.reports.progress import showing_progress
from headrace.engine.reports.report import Recorder, Report
from headrace.engine.runner import Run
from headrace.engine.sharing import Errand
from headrace.engine.trace import TaskEnded, Trace
from headrace.errors import UsageError
from headrace.filesets.ledger import Ledger
from headrace.filesets.listing import FileList, common_base
from headrace.filesets.owning import owning, staged
from headrace.filesets.publishing import Publisher, explaining
from headrace.filesets.saving import stage_output
from headrace.filesets.status import is_finished
from headrace.filesets.survey import Survey
from headrace.filesets.template import Items, Template
from headrace.host.storage import file_system
from headrace.streams.stream import Listed, warn_of_skipped
from headrace.units import count


@dataclasses.dataclass(frozen=True)
class _Left:
    """The plan: a position for each item that is left to do."""

    indices: Sequence[int]

    @property
    def length(self) -> int:
        return len(self.indices)

    def task(self, position: int, span: int) -> Task:
        indices = self.indices[position : position + span]
        return Task(str(indices[0]), indices, len(indices))


class _Job(NamedTuple):
    survey: Survey
    stages: Sequence[Stage]
    save: Callable[..., Any]
    seed: tuple[int, ...]
    held: int

    def work(self, ledger: Ledger, publisher: Publisher, trace: Trace) -> Work:
        survey = self.survey
        trace.listen(Failure, publisher.fail)
        stages = _all_stages(survey.sequence, self.stages, self.save, survey.template, ledger, publisher)
        return Work(
            _Left(survey.todo),
            stages,
            publisher.begin,
            fixed_memory=self.held,
            seed=self.seed,
            name=_naming(survey.sequence),
        )


def run_each(
    listed: Listed, template: Template, save: Callable[..., Any], options: Options, version: str | None
) -> Report:
    sequence, indices, stages, seed, held, _ = listed
    trace = Trace()
    recorder, files = Recorder(trace), _files_of(sequence, template)
    if files is not None:
        template.anchor(files)
    ledger = Ledger.of(template.root, template.rest)
    survey = Survey(sequence, Items(files), template, by_place=any(stage.rng is not None for stage in stages))
    job, code = _Job(survey, stages, save, seed, held), _code_of(stages, save, seed, version, trace)
    publisher = Publisher(survey, ledger, options)
    for note in options.notes:
        trace.note(note)
    part = options.part or WHOLE
    if len(indices) < len(sequence):  # Shards of one job do not meet, and each is known by its first item.
        part = (min(indices, default=0) * part[1] + part[0], len(sequence) * part[1])
    with owning(ledger, part, template.text, Patience(trace, unattended=options.is_shared)) as claim:
        publisher.check = claim.check
        with explaining(template.text):
            survey.take(indices, ledger, code, options, trace)
        if survey.todo:
            total, speed = survey.reused + len(survey.todo), lambda rate: f"{rate:,.{1 if rate >= 1 else 3}f} items/s"
            with showing_progress(publisher.progress, options.progress, template.text, total, speed):
                publisher.progress.emit(TaskEnded(survey.reused, reused=True))
                if options.cluster:
                    again = functools.partial(_on_worker, job, ledger.staging, code, ledger.order + 1)
                    publisher.count_from(trace)
                    errand = Errand(again, claim.path, template.text, files or ())
                    options.cluster.run(errand, range(len(survey.todo)), options, trace)
                else:
                    Run(job.work(ledger, publisher, trace), options, trace, collect=publisher.collect).complete()
    recorder.stop()
    if publisher.failed:
        warn_of_skipped(
            trace,
            recorder.report().failures,
            f"The next run tries only those, and `headrace status` on {template.root}",
        )
    part_of = f", part {options.part[0]}/{options.part[1]}" if options.part else ""
    summary = f"{template.text}{part_of}: {count(publisher.done, 'item')} done"
    summary += f", {survey.reused:,} found finished" * bool(survey.reused)
    summary += f", {publisher.failed:,} failed" * bool(publisher.failed)
    report = recorder.report(storage=file_system(Path(template.root)))
    with explaining(template.text):
        finished = not publisher.failed and (
            not options.part or _are_all_parts_done(survey, Ledger(ledger.folder), code)
        )
    return dataclasses.replace(report, done=publisher.done, reused=survey.reused, summary=summary, finished=finished)


def _are_all_parts_done(survey: Survey, ledger: Ledger, code: str) -> bool:
    """The journal still lists an item whose input has changed, until the part that owns it has begun."""
    return is_finished(ledger) and survey.is_all_current(ledger.records(), code)


def _on_worker(job: _Job, staging: Path, code: str, order: int, options: Options, trace: Trace) -> None:
    """It has its own log, and saves within the driver's staging folder, which goes when the driver's claim does."""
    assert options.share
    ledger = Ledger(staging.parent)
    ledger.staging = staging / ledger.attempt
    ledger.join(code, order, durable=options.durable)
    publisher, text = Publisher(job.survey, ledger, options), job.survey.template.text
    publisher.check = options.share.check

    def settle() -> None:
        with explaining(text):
            ledger.sync()

    with staged(ledger, text):
        options.share.run(job.work(ledger, publisher, trace), options, trace, collect=publisher.collect, settle=settle)


def _files_of(sequence: Any, template: Template) -> FileList | None:
    """The items as paths, if the template needs that or they plainly are."""
    if isinstance(sequence, FileList):
        return sequence
    texts = []
    for index in range(len(sequence)) if template.needs_paths or is_plain(sequence) else ():
        if isinstance(item := sequence[index], (str, os.PathLike) if template.needs_paths else os.PathLike):
            texts.append(os.fsdecode(item))
        elif template.needs_paths:
            raise UsageError(
                f"The template {template.text} names outputs after paths, and item {index} is a {type(item).__name__}. "
                "Use {index}, or start from hr.files."
            )
        else:
            return None
    return FileList(texts, common_base(texts)) if texts else None


def _code_of(
    stages: Sequence[Stage], save: Callable[..., Any], seed: tuple[int, ...], version: str | None, trace: Trace
) -> str:
    """What a stage needs, and where it runs, change no result."""

    def identity(function: Any) -> str:
        if version is not None:
            return f"version {version}"
        code = CodeIdentity(function)
        for name in code.without_source:
            trace.note(f"{name} has no source, so it is known by its bytecode, which an upgrade of Python changes.")
        return code.digest

    return digest(
        [
            [
                stage.kind,
                identity(stage.function) if stage.version is None else ["version", stage.version],
                stage.rng is not None and [*seed, stage.rng],
            ]
            for stage in stages
        ]
        + [[identity(save)]]
    )


def _all_stages(
    sequence: Any,
    stages: Sequence[Stage],
    save: Callable[..., Any],
    template: Template,
    ledger: Ledger,
    publisher: Publisher,
) -> list[Stage]:
    ours = functools.partial(Stage, cpus=0, memory=0, executor="thread", builtin=True)

    def unused(name: str) -> str:
        return name if all(stage.name != name for stage in stages) else unused(f"{name}'")

    if is_plain(sequence):
        first = [ours("items", lambda key, index: publisher.stamp(key, sequence[index]), takes_key=True)]
    else:
        first = [source_stage(sequence), ours(unused("stamp"), publisher.stamp, takes_key=True)]
    # It stays with a value that the user has kept in this process, which may be unable to leave.
    executor = stages[-1].executor if stages and not stages[-1].gpus else "auto"
    saving = functools.partial(stage_output, save, template, str(ledger.staging))
    name = str(getattr(save, "__name__", "save")).replace("<lambda>", "save")
    theirs = [*stages, Stage(unused(name), saving, executor=executor, takes_key=True)]
    last = ours(unused("publish"), publisher.publish, "chunk")
    return [*first, *(dataclasses.replace(stage, isolated=True) for stage in theirs), last]


def _naming(sequence: Any) -> Callable[[Any], Any]:
    name = named_by(sequence)
    return lambda key: name((int(key[0]), *key[1:]) if isinstance(key, tuple) else int(key))
