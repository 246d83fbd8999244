"""One call of `write_each`, from its arguments to its report.

items --> the user's stages --> save --> publish
(stamped)                       (staged) (synced, journalled, renamed)
"""

import contextlib
import dataclasses
import functools
import inspect
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from headrace.checkpoint.dependencies import with_version
from headrace.checkpoint.journal import ITEM_LOGS, Journal
from headrace.checkpoint.leases import Backoff, Busy, Lease
from headrace.checkpoint.write_job import Destination, WriteJob
from headrace.datasets.listed import ListedItems
from headrace.datasets.physical_plan import warn_of_skipped
from headrace.engine.cluster_protocol import RemoteWrite
from headrace.engine.items import is_plain, source_stage
from headrace.engine.options import Options
from headrace.engine.parts import WHOLE, Part
from headrace.engine.plan import Failure, Stage, Task, Work, named_by
from headrace.engine.reads import ReadEvent, Reads
from headrace.engine.reports.progress import showing_progress
from headrace.engine.reports.report import Report, ReportRecorder
from headrace.engine.trace import CarriesState, TaskEnded, Trace
from headrace.errors import InputError, UsageError
from headrace.filesets.commit import Publisher, explaining
from headrace.filesets.dependencies import ItemReads
from headrace.filesets.destinations import OutputPlaces
from headrace.filesets.fingerprint import ItemsCode, code_of
from headrace.filesets.history import ItemHistory, close_log, journal_of, open_log
from headrace.filesets.listing import FileList, common_base
from headrace.filesets.planning import ItemSurvey
from headrace.filesets.saving import stage_output
from headrace.filesets.status import is_finished
from headrace.filesets.template import ItemKeys, NameTemplate
from headrace.storage import revalidation
from headrace.storage.local import file_system
from headrace.storage.urls import is_object
from headrace.units import count


def write_each(
    listed: ListedItems,
    names: str | os.PathLike[str],
    save: Callable[..., Any],
    options: Options,
    version: str | None,
    inputs: Sequence[Path],
) -> Report:
    """Write the items that are left. `version` stands for all the code, and `inputs` are the source's own files."""
    if not callable(save) or inspect.iscoroutinefunction(save):
        raise UsageError(f"write_each needs a plain function save(value, path) after the template, and got {save!r}.")
    sequence, indices, stages, seed, held = listed[:5]
    template = NameTemplate(names, fans_out=any(stage.kind == "flat_map" for stage in stages))
    if version is not None:
        stages = [with_version(each, version) for each in stages]
    trace = Trace()
    recorder, files = ReportRecorder(trace), _files_of(sequence, template)
    if files is not None:
        template.anchor(files)
    code = code_of(stages, save, version, seed, trace)
    known = [*inputs, *(file for function in code.functions for file in function.open_files)]
    places = OutputPlaces(
        sequence,
        ItemKeys(files),
        template,
        [str(file) for file in known if not is_object(file)],
        [os.path.realpath(file) for function in code.functions for file in function.files],
        by_place=any(stage.rng is not None for stage in stages),
    )
    job = _ItemsJob(places, stages, Stage("save", save, version=version), seed, held)
    destination = _LeasedItems(job, indices, code, options, trace)
    WriteJob(destination, options, trace).run()
    recorder.stop()
    survey, publisher = destination.survey, destination.publisher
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
        finished = not publisher.failed and (not options.part or destination.are_all_parts_done())
    return dataclasses.replace(report, done=publisher.done, reused=survey.reused, summary=summary, finished=finished)


class _ItemsJob(NamedTuple):
    """What a `write_each` does. It travels to a cluster's workers."""

    places: OutputPlaces
    stages: Sequence[Stage]
    save: Stage
    seed: tuple[int, ...]
    held: int  # The memory that opening the source has taken.
    todo: Sequence[int] = ()  # The indices of the items that are left.


class _ItemFiles(Destination):
    """The destination of a `write_each`: each item's files are published as soon as they are saved."""

    publisher: Publisher

    def __init__(self, job: _ItemsJob, journal: Journal, staging: Path, options: Options, trace: Trace) -> None:
        self._job, self._journal, self._staging, self._options, self._trace = job, journal, staging, options, trace
        self._template = job.places.template.text

    def work(self) -> Work:
        job, publisher = self._job, self.publisher
        self._trace.listen(Failure, publisher.fail)
        self._trace.listen(ReadEvent, publisher.see_reads)
        self._trace.listen(CarriesState, publisher.see_state)
        sequence = job.places.sequence
        stages = _all_stages(sequence, job.stages, job.save, job.places.template, self._staging, publisher)
        return Work(
            _Left(job.todo), stages, publisher.begin, fixed_memory=job.held, seed=job.seed, name=_naming(sequence)
        )

    def collect(self, task: Task, ended: TaskEnded | None) -> None:
        self.publisher.collect(task, ended)

    def checkpoint(self) -> None:
        with explaining(self._template):
            self._journal.sync()

    def _make_staging(self, cleanup: contextlib.ExitStack) -> None:
        cleanup.callback(shutil.rmtree, self._staging, ignore_errors=True)
        cleanup.callback(self._close_logs)
        with explaining(self._template):
            revalidation.exists(self._staging.parent)  # On a cluster's worker it is the driver's, and new.
            self._staging.mkdir()

    def _close_logs(self) -> None:
        self._job.places.history.close()
        with explaining(self._template):
            close_log(self._journal)


class _LeasedItems(_ItemFiles):
    """The items of the process that the user started. If it is refused or does nothing, it leaves nothing behind."""

    survey: ItemSurvey

    def __init__(self, job: _ItemsJob, indices: Sequence[int], code: ItemsCode, options: Options, trace: Trace) -> None:
        journal = journal_of(job.places.template.root, job.places.template.rest)
        super().__init__(job, journal, journal.folder / f"staging-{journal.attempt}", options, trace)
        self._indices, self._code = indices, code
        self._part: Part = options.part or WHOLE
        self._lease: Lease | None = None

    def plan(self) -> None:
        part, items = self._part, len(self._job.places.sequence)
        if len(self._indices) < items:  # Shards of one job do not meet, and each is known by its first item.
            self._part = (min(self._indices, default=0) * part[1] + part[0], items * part[1])

    def claim(self, cleanup: contextlib.ExitStack) -> None:
        folder, backoff = self._journal.folder, Backoff(self._trace, unattended=self._options.is_shared)
        with explaining(self._template):
            cleanup.callback(self._tidy, [each for each in (folder, *folder.parents) if not each.exists()])
            while not self._lease:
                try:
                    self._lease = Lease(folder, self._journal.attempt, self._part, self._template)
                except Busy as busy:
                    backoff.wait(busy)
            cleanup.callback(self._release, self._lease)
            # A lease is made before its staging folder, so that one is listed first.
            for name in [name for name in revalidation.names(folder) if name.startswith("staging-")]:
                if not revalidation.exists(folder / f"owner-{name.partition('-')[2]}.json"):
                    shutil.rmtree(folder / name, ignore_errors=True)
        self._make_staging(cleanup)

    def resume(self) -> range | None:
        assert self._lease
        places, journal, options = self._job.places, self._journal, self._options
        with explaining(self._template):
            if (earlier := journal.job()) and earlier.fingerprint == {"code": self._code.former_digest}:
                self._code = self._code._replace(digest=self._code.former_digest)
            survey = self.survey = ItemSurvey(places, journal, self._staging, self._code, options, self._trace)
            survey.take(self._indices)
        self._job = self._job._replace(todo=survey.todo)
        self.publisher = Publisher(places, journal, self._staging, survey.reads, options)
        self.publisher.check, self.publisher.leaves_gaps = self._lease.check, survey.leaves_gaps
        return range(len(survey.todo)) or None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        survey, publisher, ended = self.survey, self.publisher, False
        total, speed = survey.reused + len(survey.todo), lambda rate: f"{rate:,.{1 if rate >= 1 else 3}f} items/s"
        with showing_progress(publisher.progress, self._options.progress, self._template, total, speed):
            publisher.progress.emit(TaskEnded(survey.reused, reused=True))
            try:
                yield
                ended = True
            finally:  # What a run does to the code's caches is no change, unless it leaves a state half way.
                for function in self._code.functions if ended or not publisher.stateful else ():
                    function.settle()

    def delegate(self) -> RemoteWrite:
        assert self._lease
        survey = self.survey
        self.publisher.count_from(self._trace)
        on_worker = functools.partial(
            _on_worker, self._job, self._staging, self._code.digest, survey.order + 1, survey.held
        )
        return RemoteWrite(on_worker, self._lease.path, self._template, self._job.places.items.files or ())

    def let_go(self) -> None:
        if self._lease:
            self._lease.path.unlink()

    def are_all_parts_done(self) -> bool:
        """Check the inputs too: the journal lists an item that has changed as done, until its own part has begun."""
        return is_finished(self._journal) and self.survey.is_all_current(ItemHistory.read(self._journal.folder))

    def _release(self, lease: Lease) -> None:
        with explaining(self._template):
            lease.release()

    def _tidy(self, made: Sequence[Path]) -> None:
        folder = self._journal.folder
        with contextlib.suppress(OSError, InputError):
            # What a kill left half made. Until all is done, it may be what another part is making just now.
            drafts = [*folder.glob(".owner-*"), *folder.glob(".job.json.*")]
            for draft in drafts if drafts and is_finished(self._journal) else ():
                draft.unlink(missing_ok=True)
            # A part with no items leaves it, since without it the job would count as finished.
            if self._part == WHOLE and os.listdir(folder) == ["job.json"]:
                (folder / "job.json").unlink()
            for each in made:
                each.rmdir()


class _WorkerItems(_ItemFiles):
    """The items of a cluster's worker. It saves within the driver's staging folder, which goes when its lease does."""

    def __init__(
        self, job: _ItemsJob, staging: Path, code: str, order: int, held: Reads, options: Options, trace: Trace
    ) -> None:
        journal = Journal(staging.parent, ITEM_LOGS)
        super().__init__(job, journal, staging / journal.attempt, options, trace)
        self._code, self._order, self._held = code, order, held

    def claim(self, cleanup: contextlib.ExitStack) -> None:
        self._make_staging(cleanup)

    def resume(self) -> range:
        assert self._options.share
        places, journal = self._job.places, self._journal
        reads = ItemReads(places.is_output, journal.append)
        with explaining(self._template):
            places.history = ItemHistory.read(journal.folder)
            open_log(journal, self._code, self._order, durable=self._options.durable)
            reads.carry(self._held)
        self.publisher = Publisher(places, journal, self._staging, reads, self._options)
        self.publisher.check = self._options.share.check
        return range(len(self._job.todo))

    def running(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def delegate(self) -> RemoteWrite:
        raise NotImplementedError("A worker runs its own tasks.")

    def let_go(self) -> None:
        """The lease is the driver's."""


def _on_worker(
    job: _ItemsJob, staging: Path, code: str, order: int, held: Reads, options: Options, trace: Trace
) -> None:
    WriteJob(_WorkerItems(job, staging, code, order, held, options, trace), options, trace).run()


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


def _files_of(sequence: Any, template: NameTemplate) -> FileList | None:
    """Return the items as paths, if the template needs that or they plainly are."""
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
    staging: Path,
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
    saving = functools.partial(stage_output, save.function, template, str(staging))
    name = str(getattr(save.function, "__name__", "save")).replace("<lambda>", "save")
    theirs = [*stages, Stage(unused(name), saving, executor=executor, takes_key=True, version=save.version)]
    last = ours(unused("publish"), publisher.publish, "chunk")
    return [*first, *(dataclasses.replace(stage, isolated=True) for stage in theirs), last]


def _naming(sequence: Any) -> Callable[[Any], Any]:
    name = named_by(sequence)
    return lambda key: name((int(key[0]), *key[1:]) if isinstance(key, tuple) else int(key))
