"""`Loader`: iterates a pipeline under run options, and reports on it."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Self

from headrace.engine.options import Options
from headrace.engine.plan import Failure, Work
from headrace.engine.progress import showing_progress
from headrace.engine.report import Recorder, Report
from headrace.engine.runner import Run
from headrace.engine.trace import Trace
from headrace.engine.workers import describe
from headrace.units import count


class Loader:
    """Each `for` is one pass. Leaving it, by `break` too, ends its workers. Make one with `Pipeline.loader`."""

    def __init__(self, work: Callable[[], Work], options: Options) -> None:
        self._work, self._options = work, options
        self._recorder = Recorder(Trace())
        self._recorder.stop()
        self._passes: weakref.WeakSet[Generator[Sequence[Any], None, None]] = weakref.WeakSet()

    def __iter__(self) -> Iterator[Any]:
        chunks = self._chunks()
        self._passes.add(chunks)
        return itertools.chain.from_iterable(chunks)

    def __len__(self) -> int:
        work = self._work()
        changing = [stage.name for stage in work.stages if stage.kind in ("filter", "flat_map")]
        if changing or work.plan.length is None:
            # A TypeError, as for any object with no length: `list(loader)` asks, and expects that.
            raise TypeError(f"The length is not known before the run, because of stage {changing[0]}.")
        return work.plan.length

    def __bool__(self) -> bool:
        return True  # Or Python would ask for the length, which may be unknown.

    def report(self) -> Report:
        """On the pass that is under way, or else the last one."""
        return self._recorder.report()

    def close(self) -> None:
        """Ends any pass that is under way."""
        for chunks in list(self._passes):
            chunks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _chunks(self) -> Generator[Sequence[Any], None, None]:
        work, trace, skipped = self._work(), Trace(), list[Failure]()
        recorder = self._recorder = Recorder(trace)
        trace.listen(Failure, skipped.append)
        wanted = bool(self._options.progress)  # A loop usually has a bar of its own.
        try:
            with (
                showing_progress(trace, wanted, "items", work.plan.length, lambda rate: f"{rate:,.1f} items/s"),
                contextlib.closing(iter(Run(work, self._options, trace))) as run,
            ):
                for chunk in run:
                    values = list(chunk.values)
                    del chunk
                    try:
                        yield values
                    finally:
                        values.clear()  # Its memory goes to the next task, and a pass that is closed gives no more.
        finally:
            recorder.stop()
        if skipped:
            first = recorder.report().failures[0]
            trace.warn(
                f"Skipped {count(len(skipped), 'item')} that failed. The first was item {first.item}, in stage "
                f"{first.stage}: {describe(first.error)}\nloader.report().failures lists them all."
            )
