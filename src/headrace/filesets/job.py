"""One call of `write_each`, from its arguments to its report.

items --> the user's stages --> save --> publish
(stamped)                       (staged) (synced, journalled, renamed)
"""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from headrace.checkpoint.dependencies import with_version
from headrace.checkpoint.leases import Backoff
from headrace.datasets.stream import Listed, warn_of_skipped
from headrace.engine.cluster_protocol import Errand
from headrace.engine.items import is_plain, source_stage
from headrace.engine.options import Options
from headrace.engine.parts import WHOLE
from headrace.engine.plan import Failure, Stage, Task, Work, named_by
from headrace.engine.reads import ReadEvent, Reads
from headrace.engine.reports.progress import showing_progress
from headrace.engine.reports.report import Report, ReportRecorder
from headrace.engine.runner import Run
from headrace.engine.trace import CarriesState, TaskEnded, Trace
from headrace.errors import UsageError
from headrace.filesets.commit import Publisher, explaining
from headrace.filesets.dependencies import ItemReads
from headrace.filesets.destinations import Places
from headrace.filesets.fingerprint import Code, code_of
from headrace.filesets.journal import Ledger
from headrace.filesets.leases import owning, staged
from headrace.filesets.listing import FileList, common_base
from headrace.filesets.planning import ItemSurvey
from headrace.filesets.saving import stage_output
from headrace.filesets.status import is_finished
from headrace.filesets.template import ItemKeys, NameTemplate
from headrace.storage.local import file_system
from headrace.storage.objects.urls import is_object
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
    places: Places
    todo: Sequence[int]
    stages: Sequence[Stage]
    save: Stage
    seed: tuple[int, ...]
    held: int

    def work(self, ledger: Ledger, publisher: Publisher, trace: Trace) -> Work:
        places = self.places
        trace.listen(Failure, publisher.fail)
        trace.listen(ReadEvent, publisher.see_reads)
        trace.listen(CarriesState, publisher.see_state)
        stages = _all_stages(places.sequence, self.stages, self.save, places.template, ledger, publisher)
        return Work(
            _Left(self.todo),
            stages,
            publisher.begin,
            fixed_memory=self.held,
            seed=self.seed,
            name=_naming(places.sequence),
        )


def run_each(
    listed: Listed,
    template: NameTemplate,
    save: Callable[..., Any],
    options: Options,
    version: str | None,
    inputs: Sequence[Path],
) -> Report:
    """Write the items that are left. `version` stands for all the code, and `inputs` are the source's own files."""
    sequence, indices, stages, seed, held = listed[:5]
    if version is not None:
        stages = [with_version(each, version) for each in stages]
    trace = Trace()
    recorder, files = ReportRecorder(trace), _files_of(sequence, template)
    if files is not None:
        template.anchor(files)
    ledger, code = Ledger.of(template.root, template.rest), code_of(stages, save, version, seed, trace)
    known = [*inputs, *(file for function in code.functions for file in function.open_files)]
    places = Places(
        sequence,
        ItemKeys(files),
        template,
        [str(file) for file in known if not is_object(file)],
        [os.path.realpath(file) for function in code.functions for file in function.files],
        by_place=any(stage.rng is not None for stage in stages),
    )
    for note in options.notes:
        trace.note(note)
    part = options.part or WHOLE
    if len(indices) < len(sequence):  # Shards of one job do not meet, and each is known by its first item.
        part = (min(indices, default=0) * part[1] + part[0], len(sequence) * part[1])
    with owning(ledger, part, template.text, Backoff(trace, unattended=options.is_shared)) as claim:
        with explaining(template.text):
            if (earlier := ledger.job()) and earlier.code == code.former_digest:
                code = code._replace(digest=code.former_digest)
            survey = ItemSurvey(places, ledger, code, options, trace)
            survey.take(indices)
        publisher = Publisher(places, ledger, survey.reads, options)
        publisher.check, publisher.leaves_gaps = claim.check, survey.leaves_gaps
        if survey.todo:
            job = _Job(places, survey.todo, stages, Stage("save", save, version=version), seed, held)
            total, speed = survey.reused + len(survey.todo), lambda rate: f"{rate:,.{1 if rate >= 1 else 3}f} items/s"
            with showing_progress(publisher.progress, options.progress, template.text, total, speed):
                publisher.progress.emit(TaskEnded(survey.reused, reused=True))
                if options.cluster:
                    again = functools.partial(
                        _on_worker, job, ledger.staging, code.digest, ledger.order + 1, survey.held
                    )
                    publisher.count_from(trace)
                    remote_task = Errand(again, claim.path, template.text, files or ())
                    options.cluster.run(remote_task, range(len(survey.todo)), options, trace)
                else:
                    with _settling(code, publisher):
                        Run(job.work(ledger, publisher, trace), options, trace, collect=publisher.collect).complete()
        places.history.close()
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
    summary += f", beside {count(survey.strays, 'output')} of other items" * bool(survey.strays)
    report = recorder.report(storage=file_system(Path(template.root)))
    with explaining(template.text):
        finished = not publisher.failed and (not options.part or _are_all_parts_done(survey, Ledger(ledger.folder)))
    return dataclasses.replace(report, done=publisher.done, reused=survey.reused, summary=summary, finished=finished)


@contextlib.contextmanager
def _settling(code: Code, publisher: Publisher) -> Iterator[None]:
    """Keep what a run does to the code's caches from counting as a change, unless it leaves a state half way."""
    ended = False
    try:
        yield
        ended = True
    finally:
        for function in code.functions if ended or not publisher.stateful else ():
            function.settle()


def _are_all_parts_done(survey: ItemSurvey, ledger: Ledger) -> bool:
    """The journal still lists an item whose input has changed, until the part that owns it has begun."""
    return is_finished(ledger) and survey.is_all_current(ledger.history())


def _on_worker(job: _Job, staging: Path, code: str, order: int, held: Reads, options: Options, trace: Trace) -> None:
    """Work with a log of its own, and save within the driver's staging folder, which goes when its claim does."""
    assert options.share
    ledger, places = Ledger(staging.parent), job.places
    ledger.staging = staging / ledger.attempt
    with explaining(text := places.template.text):
        places.history = ledger.history()
    ledger.join(code, order, durable=options.durable)
    publisher = Publisher(places, ledger, reads := ItemReads(places.is_output, ledger.append), options)
    publisher.check = options.share.check

    def settle() -> None:
        with explaining(text):
            ledger.sync()

    with staged(ledger, text), contextlib.closing(places.history):
        with explaining(text):
            reads.carry(held)
        options.share.run(job.work(ledger, publisher, trace), options, trace, collect=publisher.collect, settle=settle)


def _files_of(sequence: Any, template: NameTemplate) -> FileList | None:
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


def _all_stages(
    sequence: Any,
    stages: Sequence[Stage],
    save: Stage,
    template: NameTemplate,
    ledger: Ledger,
    publisher: Publisher,
) -> list[Stage]:
    ours = functools.partial(Stage, cpus=0, memory=0, executor="thread", builtin=True)

    def unused(name: str) -> str:
        return name if all(stage.name != name for stage in stages) else unused(f"{name}'")

    if is_plain(sequence):
        first = [
            ours("items", lambda key, index: publisher.stamp(key, sequence[index]), takes_key=True, lends_values=True)
        ]
    else:
        first = [source_stage(sequence), ours(unused("stamp"), publisher.stamp, takes_key=True)]
    # It stays with a value that the user has kept in this process, which may be unable to leave.
    executor = stages[-1].executor if stages and not stages[-1].gpus else "auto"
    saving = functools.partial(stage_output, save.function, template, str(ledger.staging))
    name = str(getattr(save.function, "__name__", "save")).replace("<lambda>", "save")
    theirs = [*stages, Stage(unused(name), saving, executor=executor, takes_key=True, version=save.version)]
    last = ours(unused("publish"), publisher.publish, "chunk")
    return [*first, *(dataclasses.replace(stage, isolated=True) for stage in theirs), last]


def _naming(sequence: Any) -> Callable[[Any], Any]:
    name = named_by(sequence)
    return lambda key: name((int(key[0]), *key[1:]) if isinstance(key, tuple) else int(key))
