"""`Pipeline`: a lazy sequence of items and the stages that they pass through."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Unpack

from headrace.api.loader import Loader
from headrace.api.pickling import pickled_by_value
from headrace.engine.items import Indexed, items_work
from headrace.engine.options import Options, RunArguments, one_of, positive_number, whole_number
from headrace.engine.plan import Executor, Stage, Work
from headrace.errors import UsageError
from headrace.units import parse_size


def items(sequence: Indexed) -> "Pipeline":
    """A pipeline over anything with `len` and indexing. It uses `__getitems__` where that exists."""
    try:
        usable = len(sequence) >= 0 and hasattr(sequence, "__getitem__")
    except TypeError:
        usable = False
    if not usable:
        raise UsageError(
            f"items needs something with len() and indexing, which a {type(sequence).__name__} lacks. "
            "Pass list(...) of it."
        )
    return Pipeline(sequence)


@dataclass(frozen=True, eq=False, repr=False)
class Pipeline:
    """Lazy, immutable and picklable: each method returns a new pipeline. Make one with `headrace.items`."""

    _sequence: Indexed
    _stages: tuple[Stage, ...] = ()

    def map(
        self,
        fn: Callable[..., Any],
        *,
        cpus: int = 1,
        memory: int | str | None = None,
        executor: Executor = "auto",
        timeout: float | None = None,
        name: str | None = None,
    ) -> "Pipeline":
        """`fn(item)` for each item, in the source's order. A class is built once for each worker.

        `cpus` is how many the function uses. `memory` is its peak for one item, which is otherwise measured.
        An item that runs for more than `timeout` seconds fails.
        """
        return self._with("map", fn, cpus, memory, executor, timeout, name)

    def flat_map(
        self,
        fn: Callable[..., Iterable[Any]] | type,
        *,
        cpus: int = 1,
        memory: int | str | None = None,
        executor: Executor = "auto",
        timeout: float | None = None,
        name: str | None = None,
    ) -> "Pipeline":
        """Like `map`, but each value that `fn` gives is an item, and later stages share them out."""
        return self._with("flat_map", fn, cpus, memory, executor, timeout, name)

    def filter(self, fn: Callable[..., Any]) -> "Pipeline":
        """The items for which `fn(item)` is true."""
        return self._with("filter", fn, 1, None, "auto", None, None)

    def loader(self, **options: Unpack[RunArguments]) -> Loader:
        """Something to iterate that takes run options and has a report."""
        return Loader(self._work, Options.parse(options))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader())

    def __repr__(self) -> str:
        stages = "".join(f".{stage.kind}({stage.name})" for stage in self._stages)
        return f"items({type(self._sequence).__name__} of {len(self._sequence):,}){stages}"

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled_by_value(Pipeline, self._sequence, self._stages)

    def _work(self) -> Work:
        return items_work(self._sequence, self._stages)

    def _with(
        self,
        kind: Literal["map", "filter", "flat_map"],
        fn: Callable[..., Any],
        cpus: int,
        memory: int | str | None,
        executor: Executor,
        timeout: float | None,
        name: str | None,
    ) -> "Pipeline":
        if not callable(fn):
            raise UsageError(f"{kind} needs a function, and got {fn!r}.")
        if inspect.iscoroutinefunction(fn):
            raise UsageError(f"{kind} does not await. Wrap {_name_of(fn)}, as in lambda x: asyncio.run(fn(x)).")
        one_of(executor, "executor", ("auto", "inline", "thread", "process"))
        if timeout is not None and executor in ("inline", "thread"):
            raise UsageError(f'Only a process can be stopped at a timeout. Leave out executor="{executor}".')
        stage = Stage(
            self._unused_name(str(name) if name else _name_of(fn)),
            fn,
            kind,
            cpus=whole_number(cpus, "cpus", least=1),
            memory=None if memory is None else parse_size(memory, "memory"),
            executor=executor,
            timeout=None if timeout is None else positive_number(timeout, "timeout"),
        )
        return replace(self, _stages=(*self._stages, stage))

    def _unused_name(self, name: str) -> str:
        taken = {"items", *(stage.name for stage in self._stages)}
        candidates = (name, *(f"{name} #{number}" for number in range(2, len(taken) + 2)))
        return next(candidate for candidate in candidates if candidate not in taken)


def _name_of(fn: Callable[..., Any]) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__)).strip("<>")
