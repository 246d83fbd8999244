"""`Loader`: iterates a pipeline epoch after epoch, and knows its place."""

import contextlib
import dataclasses
import functools
import itertools
import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, Literal, Self

from headrace.datasets import states
from headrace.datasets.epochs import group_to_agree_in, rest_of_epoch
from headrace.datasets.logical_plan import Batch, LogicalPlan, Shape
from headrace.datasets.nodes import Cursor
from headrace.datasets.physical_plan import PhysicalPlan, warn_of_skipped
from headrace.datasets.states import LoaderPosition
from headrace.datasets.tensors import Tensors
from headrace.engine.options import Options, one_of, whole_number
from headrace.engine.plan import Failure, Stage
from headrace.engine.reports.progress import showing_progress
from headrace.engine.reports.report import Report, ReportRecorder
from headrace.engine.trace import Holding, Trace
from headrace.errors import UsageError
from headrace.system import compat, launchers

Format = Literal["numpy", "torch", "arrow"]
_inherited: list[object] = []  # What came with a fork. To finalize it would wait for threads that only the parent has.


class _Unsupported(UsageError, TypeError):
    """A usage error that is also the TypeError that Python's protocols expect."""


class Loader:
    """A pipeline's values, epoch after epoch: each `for` is the next one. Make one with `Pipeline.loader`.

    Workers are kept from one epoch to the next. They end at a `break`, at `close`, or with the loader.
    """

    def __init__(
        self, logical_plan: LogicalPlan, options: Options, format: Format, device: Any, steps: int | None
    ) -> None:
        one_of(format, "format", ("numpy", "torch", "arrow"))
        if device is not None and format != "torch":
            raise UsageError('Only tensors can go to a device. Pass format="torch" as well.')
        self._options, self._steps = options, None if steps is None else whole_number(steps, "steps", least=1)
        self._tensors = Tensors(device, logical_plan) if format == "torch" else None
        last = [self._tensors.stage] if self._tensors else _arrow_stages(logical_plan) if format == "arrow" else []
        self._logical_plan = logical_plan
        self._make_plan = functools.partial(
            PhysicalPlan, options=options, shape=Shape(format), last=last, for_loop=device is None
        )
        self._place: Callable[[], LoaderPosition] = LoaderPosition
        self._resumes = True  # Whether the next pass goes on from the place, rather than to the next epoch.
        self._loaded = False  # Whether the place is from `load_state_dict`.
        self._least_epoch = 0  # The one that a trainer has said it is in.
        self._epoch_is_named = False  # Whether it has said so since a state was last loaded.
        self._read_ahead = False  # Whether that trainer draws each value one step before it trains on it.
        self._pass: _Pass | None = None
        self._recorder = ReportRecorder(Trace())
        self._recorder.stop()
        self._open_plan()
        # This warns early where it can. A launcher's ranks may have no process group until the loop begins.
        if not self._steps and all(shard.world for shard in logical_plan.shards()):
            group_to_agree_in(self._physical_plan)

    def __iter__(self) -> Iterator[Any]:
        self._end_pass("another loop over the loader began")
        if self._circumstances != _circumstances():
            self._reopen_plan()
        trainers_epoch = compat.lightning_epoch(sys._getframe().f_back)
        if trainers_epoch is not None and not self._epoch_is_named:
            self._least_epoch = trainers_epoch
        follows_look = self._only_looked()
        self._undo_look(for_trainer=trainers_epoch is not None)
        place = self._place()
        if not self._resumes:
            place = LoaderPosition(place.epoch + 1)
        self._settle(place, resumes=True)  # Lightning makes an iterator only to see that it can, and drops it.
        self._pass = _Pass(follows_look=follows_look)
        iterators = self._iterators(place, self._pass)
        self._pass.generator = weakref.ref(iterators)
        weakref.finalize(iterators, self._pass.end, None)  # At exit, while the modules that it needs still exist.
        in_turn = iter(functools.partial(self._pass.advance, iterators), None)
        return itertools.chain.from_iterable(itertools.chain(in_turn, self._pass.objection()))

    def __len__(self) -> int:
        """Return the number of values in a whole epoch on this rank."""
        if self._steps is None and (cause := self._physical_plan.logical_plan.uncounted()):
            # A TypeError, as for any object with no length: `list(loader)` asks, and expects that.
            raise _Unsupported(f"The length is not known before the run, because of {cause}. loader(steps=N) sets one.")
        return self._steps or self._physical_plan.length()

    def __repr__(self) -> str:
        return f"<Loader of {self._physical_plan.logical_plan!r}, at epoch {self.epoch}>"

    def __bool__(self) -> bool:
        return True  # Or Python would ask for the length, which may be unknown.

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or else the one that the next loop will run."""
        place = self._place()
        goes_on = self._resumes or (self._pass and self._pass.is_open()) or self._start_of_look()
        return place.epoch + (not goes_on)

    @property
    def sampler(self) -> "_Sampler":
        """An object with a `set_epoch`, by which Lightning says which epoch it has reached."""
        return _Sampler(self._follow_trainer)

    @property
    def batch_sampler(self) -> "_Batches":
        """Accelerate uses this, `dataset` and `collate_fn` to make a DataLoader that skips the first batches."""
        return _Batches(self)

    @property
    def dataset(self) -> "_Identity":
        return _Identity()

    @property
    def collate_fn(self) -> Callable[[list[Any]], Any]:
        return operator.itemgetter(0)

    prefetch_factor = None  # Accelerate's own default is one that a DataLoader with no workers refuses.

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's epoch. The current one goes on from where it was left; a finished one runs again."""
        epoch, place, self._least_epoch = whole_number(epoch, "epoch"), self._place(), 0
        if epoch == place.epoch and self._pass and self._pass.is_open():
            self._resumes = True
            return
        self._end_pass("set_epoch chose another epoch")
        self._undo_look()
        place = self._place()
        keep, loaded = epoch == place.epoch and (self._loaded or not place.finished), self._loaded
        self._settle(place if keep else LoaderPosition(epoch), resumes=True)
        self._loaded = loaded and keep

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's place after the last value that it gave, in plain JSON types."""
        current = self._pass
        if self._read_ahead and current and current.is_open() and current.progress:
            return states.stored(self._physical_plan, current.progress.place(back=1))
        return states.stored(self._physical_plan, self._place())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next loop give what the saved loader had left, or the next epoch if its loop had ended."""
        if earlier := self._plan_of_earlier_pack(state):
            self._end_pass("a state was loaded")
            self._logical_plan = earlier
            self._reopen_plan()
        place = states.restored(self._physical_plan, state)
        self._end_pass("a state was loaded")
        if self._physical_plan.is_uncounted:  # To check the state, its sources have now been counted.
            self._reopen_plan()
        self._settle(place, resumes=not place.finished)
        self._loaded, self._least_epoch, self._epoch_is_named = True, 0, False

    def report(self) -> Report:
        """Return the report on the epoch that is under way, or else the last one."""
        return self._recorder.report()

    def close(self) -> None:
        """End any loop that is under way, and the workers."""
        self._end_pass(None)
        _close(self._physical_plan, self._circumstances[0])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise _Unsupported("A loader cannot be pickled. Pickle its pipeline, and save its state_dict().")

    def _follow_trainer(self, epoch: int) -> None:
        """Skip ahead to a trainer's epoch when the next loop draws its first value.

        Lightning loads no state from a checkpoint at an epoch's end. Only the first epoch that it names counts, since
        under `max_steps` it counts that epoch's end twice. Where a loader has no length, Lightning draws one value
        ahead, which shows in its having drawn the first before it names the epoch.
        """
        if not self._epoch_is_named:
            self._least_epoch, self._epoch_is_named = whole_number(epoch, "epoch"), True
        current = self._pass
        if current and current.is_open() and not self._steps and self._physical_plan.logical_plan.uncounted():
            self._read_ahead |= self._only_looked()

    def _only_looked(self) -> bool:
        """Tell whether the last loop has taken exactly one value, as `next(iter(loader))` does."""
        last = self._pass
        is_current = last and last.progress and self._place == last.progress.place
        return bool(last and is_current and self._place().steps == last.start.steps + 1)

    def _start_of_look(self, *, for_trainer: bool = False) -> LoaderPosition | None:
        """Return where the last loop began, if it was a look that does not count.

        One rank's look must not put it an epoch ahead of the others. Look after look is a way to train, so those count.
        """
        last = self._pass
        if not last or last.follows_look or not self._only_looked():
            return None
        if not (for_trainer or (launchers.process_group() and self._physical_plan.training_shards())):
            return None
        return None if operator.length_hint(self) == last.start.steps + 1 else last.start  # It was the epoch's last.

    def _undo_look(self, *, for_trainer: bool = False) -> None:
        if start := self._start_of_look(for_trainer=for_trainer):
            self._settle(start, resumes=True)

    def _open_plan(self) -> None:
        self._physical_plan, self._circumstances = self._make_plan(self._logical_plan), _circumstances()
        self._physical_plan.sample_items()
        self._close_plan = weakref.finalize(self, _close, self._physical_plan, os.getpid())

    def _reopen_plan(self) -> None:
        seeds = self._physical_plan.draw_seeds()
        self._close_plan()
        self._open_plan()
        self._physical_plan.set_draw_seeds(seeds)

    def _plan_of_earlier_pack(self, state: Mapping[str, Any]) -> LogicalPlan | None:
        """Return the plan with `pack` as a step, if a state is from that. The first release had no other kind."""
        unrolled = self._logical_plan.with_pack_as_step()
        return unrolled if unrolled is not self._logical_plan and states.has_order_of(state, unrolled) else None

    def _settle(self, place: LoaderPosition, *, resumes: bool) -> None:
        self._place, self._resumes, self._loaded = (lambda: place), resumes, False

    def _end_pass(self, because: str | None) -> None:
        if self._pass:
            self._pass.end(because)

    def _iterators(self, place: LoaderPosition, current: "_Pass") -> Generator[Iterator[Any], None, None]:
        """Yield an iterator over each chunk, so that only the plan's finishers run between two of its values."""
        place = place if place.epoch >= self._least_epoch else LoaderPosition(self._least_epoch)
        self._settle(place, resumes=False)
        current.start = place
        trace, skipped, physical_plan = Trace(), list[Failure](), self._physical_plan
        recorder = self._recorder = ReportRecorder(trace)
        trace.listen(Failure, skipped.append)
        physical_plan.relay.switch(trace)
        wanted = bool(self._options.progress)  # A loop usually has a bar of its own.
        total = physical_plan.positions() if wanted else None
        try:
            with (
                showing_progress(trace, wanted, "items", total, lambda rate: f"{rate:,.1f} items/s"),
                contextlib.closing(rest_of_epoch(physical_plan, place, self._steps)) as chunks,
            ):
                steps = place.steps
                for values, after in chunks:
                    if current.over:
                        break
                    given = self._tensors.sent(values) if self._tensors else values
                    progress = current.progress = _Progress(self._place, given, after, place.epoch, steps)
                    self._place, steps = progress.place, steps + len(given)
                    trace.emit(Holding(True))
                    try:
                        yield functools.reduce(_mapped, physical_plan.finishers, progress.iterator)
                        trace.emit(Holding(False))
                    finally:
                        progress.stop()
                        # Their memory goes to the next task, and a loop that has been ended gives no more.
                        values.clear()
                        given.clear()
                    progress.forget_earlier()
            if not current.over:
                self._settle(dataclasses.replace(self._place(), finished=True), resumes=False)
        except BaseException:
            physical_plan.node.close()  # A part that had reached its end has kept its workers.
            raise
        finally:
            current.over = True
            recorder.stop()
        if skipped:
            warn_of_skipped(trace, recorder.report().failures, "loader.report().failures")


class _Sampler:
    """What a loader offers in place of a DataLoader's sampler."""

    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self.set_epoch = set_epoch


class _Batches:
    """A loader as a DataLoader's batch sampler. Each batch is its own index, and `_Identity` looks that up."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self.set_epoch = loader, loader.set_epoch

    def __iter__(self) -> Iterator[list[Any]]:
        return ([batch] for batch in self._loader)

    def __len__(self) -> int:
        return len(self._loader)


class _Identity:
    def __getitem__(self, batch: Any) -> Any:
        return batch


def _mapped(values: Iterator[Any], function: Callable[[Any], Any]) -> Iterator[Any]:
    return map(function, values)


def _circumstances() -> tuple[int, int]:
    """Return what a physical plan is built for: a process, and its share of the machine.

    A fork has none of its parent's threads, and Lightning starts the other ranks after the first has made its loader.
    """
    return os.getpid(), launchers.local_ranks()


def _close(physical_plan: PhysicalPlan, pid: int) -> None:
    if pid == os.getpid():
        physical_plan.node.close()
    else:
        _inherited.append(physical_plan)


class _Progress:
    """How far the loop is through one chunk, read off the list's own iterator."""

    def __init__(
        self,
        earlier: Callable[[], LoaderPosition],
        values: list[Any],
        after: Callable[[int], Cursor],
        epoch: int,
        steps: int,
    ) -> None:
        self.iterator = iter(values)
        self._earlier, self._after, self._epoch, self._steps = earlier, after, epoch, steps
        self._size, self._left = len(values), -1

    def stop(self) -> None:
        self._left = operator.length_hint(self.iterator)

    def forget_earlier(self) -> None:
        self._earlier = LoaderPosition

    def place(self, back: int = 0) -> LoaderPosition:
        """Return the place after the last value that was given, or `back` values before that."""
        used = self._size - (self._left if self._left >= 0 else operator.length_hint(self.iterator)) - back
        return LoaderPosition(self._epoch, self._after(used), self._steps + used) if used > 0 else self._earlier()


class _Pass:
    """One loop over a loader. The loader holds it weakly, so that a `break` ends it."""

    generator: "weakref.ref[Generator[Any, None, None]]"

    def __init__(self, *, follows_look: bool) -> None:
        self.over, self.start, self.follows_look = False, LoaderPosition(), follows_look
        self.progress: _Progress | None = None
        self._because: str | None = None
        self._entered, self._pid = threading.RLock(), os.getpid()

    def advance(self, iterators: Iterator[Iterator[Any]]) -> Iterator[Any] | None:
        if self._pid != os.getpid():
            _inherited.append(iterators)
            raise UsageError("This loop began before a fork, and its workers are the parent's. Begin a new one here.")
        with self._entered:  # Another thread may be ending it.
            return next(iterators, None)

    def is_open(self) -> bool:
        return not self.over and self.generator() is not None

    def end(self, because: str | None) -> None:
        if not self.over and (generator := self.generator()):
            self.over, self._because = True, because
            if self._pid != os.getpid():
                _inherited.append(generator)
            elif self._entered.acquire(blocking=False):  # A thread that is in it leaves when it sees that it is over.
                try:
                    with contextlib.suppress(ValueError):  # So does this one, if a stage has called.
                        generator.close()
                finally:
                    self._entered.release()

    def objection(self) -> Iterator[Any]:
        """Raise at the end of a loop that was cut short, which must not look complete."""
        if self._because:
            raise UsageError(f"This loop cannot go on, because {self._because}. Give each loop a loader of its own.")
        yield from ()


def _arrow_stages(logical_plan: LogicalPlan) -> list[Stage]:
    """Return the stages that make record batches of the dicts that a function has returned."""
    from headrace.datasets.arrow import as_record_batch

    makers = [step for step in logical_plan.all_steps() if isinstance(step, (Batch, Stage))]
    if not logical_plan.batched() or isinstance(makers[-1], Batch):
        return []
    return [Stage("arrow", as_record_batch, memory=0, executor="inline", builtin=True)]
