"""`Pipeline`: a lazy sequence of items, the order to take them in, and the steps that they pass through."""

import functools
import inspect
import itertools
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Unpack, cast

import numpy as np

from headrace.api.loader import Format, Loader
from headrace.api.storage_options import warn_if_unused
from headrace.cluster.options import write_options
from headrace.datasets import subsets
from headrace.datasets.collate import rows_of
from headrace.datasets.items import SequenceSource
from headrace.datasets.iterables import IterableSource
from headrace.datasets.logical_plan import Batch, LogicalPlan, Mixture, Pack, Pad, Repeat, Step
from headrace.datasets.ordering import Ordering, Shard, Shuffle
from headrace.datasets.selection import Draws, Listed, base_of, checked_weights
from headrace.datasets.sources import (
    IndexedAdapter,
    IndexedSource,
    StreamAdapter,
    StreamSource,
    is_indexed_source,
    is_stream_source,
)
from headrace.datasets.tokenizing import tokenizing_stage
from headrace.engine.items import Indexed
from headrace.engine.options import (
    Options,
    RunArguments,
    WriteArguments,
    gpu_share,
    one_of,
    positive_number,
    whole_number,
)
from headrace.engine.plan import Executor, Stage
from headrace.engine.reports.report import Report
from headrace.errors import UsageError, warn
from headrace.media.crops import Cropping
from headrace.storage.objects.paths import locate
from headrace.storage.urls import is_url
from headrace.transport.pickling import pickled_by_value
from headrace.units import parse_size


def items(sequence: Indexed | IndexedSource) -> "Pipeline":
    """Return a pipeline over an `IndexedSource`, or anything with `len` and indexing (or `__getitems__`)."""
    if is_indexed_source(sequence):
        return Pipeline(LogicalPlan(IndexedAdapter(cast(IndexedSource, sequence))))
    try:
        usable = len(sequence) >= 0 and hasattr(sequence, "__getitem__")
    except TypeError:
        usable = False
    if not usable:
        raise UsageError(
            f"items needs something with len() and indexing, which a {type(sequence).__name__} lacks. "
            "Pass list(...) of it, or use hr.stream."
        )
    return Pipeline(LogicalPlan(SequenceSource(cast(Indexed, sequence))))


def stream(source: StreamSource | Iterable[Any] | Callable[[], Iterable[Any]]) -> "Pipeline":
    """Return a pipeline over an iterable, a function that returns one, or a `StreamSource`.

    An iterable resumes by its own `state_dict` where it has one, and else by passing over the rows that were consumed.
    """
    if is_stream_source(source):
        return Pipeline(LogicalPlan(StreamAdapter(cast(StreamSource, source))))
    if isinstance(source, (str, bytes, os.PathLike)):
        raise UsageError(f"stream needs rows, and got the text or path {source!r:.80}. Use hr.records to read files.")
    if not isinstance(source, Iterable) and not callable(source):
        raise UsageError(f"stream needs an iterable, a function that gives one or a StreamSource, not {source!r:.80}.")
    return Pipeline(LogicalPlan(IterableSource(source)))


def mix(
    pipelines: Iterable["Pipeline"],
    weights: Iterable[float],
    seed: int = 0,
    *,
    until: Literal["first", "all"] = "first",
) -> "Pipeline":
    """Return a pipeline that draws each value from one of `pipelines`, by weight, until the first or all have ended."""
    parts = list(pipelines) if isinstance(pipelines, Iterable) and not isinstance(pipelines, Pipeline) else []
    shares = list(weights) if isinstance(weights, Iterable) else []
    if not parts or not all(isinstance(part, Pipeline) for part in parts) or len(parts) != len(shares):
        raise UsageError("mix needs a list of pipelines, and one weight for each, as in mix([a, b], [0.7, 0.3]).")
    if not all(isinstance(each, numbers.Real) and 0 <= each < math.inf for each in shares) or not any(shares):
        raise UsageError(f"The weights are {shares}. Give numbers that are zero or more, and not all zero.")
    logical_plans, kept = zip(
        *((part._logical_plan, float(each)) for part, each in zip(parts, shares, strict=True) if each), strict=True
    )
    if len({logical_plan.batched() for logical_plan in logical_plans}) > 1:
        raise UsageError("Some of these pipelines give batches and some give rows. Batch all of them, or the mix.")
    return Pipeline(
        LogicalPlan(Mixture(logical_plans, kept, whole_number(seed, "seed"), one_of(until, "until", ("first", "all"))))
    )


@dataclass(frozen=True, eq=False, repr=False)
class Pipeline:
    """A source and the steps that its items pass through. It is lazy and picklable, and each method returns a new one.

    Make one with `headrace.items`, `records`, `files`, `stream` or `mix`.
    """

    _logical_plan: LogicalPlan
    _loops: list[None] = field(default_factory=list, init=False)

    def shuffle(self, seed: int = 0, *, window: int | None = None) -> "Pipeline":
        """Give the values in a new order each epoch.

        `window` is how many are mixed at once where they cannot be read at random: records in blocks, a stream's rows,
        and what follows `flat_map`, `pack` or `batch`.
        """
        window = None if window is None else whole_number(window, "window", least=1)
        return Pipeline(subsets.in_any_order(self._logical_plan.shuffled(Shuffle(whole_number(seed, "seed"), window))))

    def shard(
        self, rank: int | None = None, world: int | None = None, *, mode: Literal["train", "eval"] = "train"
    ) -> "Pipeline":
        """Keep one rank's share. "train" gives every rank as many records, and "eval" gives every record to one.

        By default the rank is torch.distributed's, or the launcher's.
        """
        if (rank is None) != (world is None):
            raise UsageError("Give shard both rank and world, or neither.")
        if world is not None:
            rank, world = whole_number(rank, "rank"), whole_number(world, "world", least=1)
            if rank >= world:
                raise UsageError(f"rank is {rank} and world is {world}. Ranks count from 0 to {world - 1}.")
        return Pipeline(
            self._logical_plan.sharded(Shard(rank, world, one_of(mode, "mode", ("train", "eval")) == "train"))
        )

    def batch(
        self,
        size: int,
        *,
        pad: Pad = None,
        drop_last: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
        bucket_by: str | int | Callable[[Any], Any] | None = None,
    ) -> "Pipeline":
        """Group rows into a dict of columns, with arrays for numbers and lists for the rest, or by `collate(rows)`.

        `pad` is a value, or a dict of one for each column. `bucket_by` is a column, or a function that gives a row's
        length: rows of like length then share a batch.
        """
        values = pad.values() if isinstance(pad, Mapping) else () if pad is None else (pad,)
        if not all(isinstance(value, numbers.Real) for value in values):
            raise UsageError(f'pad is {pad!r}. Give a number, or one for each column, as in {{"labels": -100}}.')
        if collate is not None and (not callable(collate) or pad is not None):
            raise UsageError("collate must be a function of a list of rows, and then it does any padding itself.")
        pad, drop_last = (
            dict(pad) if isinstance(pad, Mapping) else pad,
            bool(one_of(drop_last, "drop_last", (True, False))),
        )
        return self._then(Batch(whole_number(size, "size", least=1), pad, drop_last, collate, bucket_by))

    def take(self, count: int) -> "Pipeline":
        """Keep the first `count` values. After `shuffle`, rows are those of epoch 0 in every epoch, in a new order."""
        return Pipeline(subsets.sliced(self._logical_plan, 0, whole_number(count, "count")))

    def skip(self, count: int) -> "Pipeline":
        """Leave out the first `count` values, which are exactly those that `take(count)` keeps."""
        return Pipeline(subsets.sliced(self._logical_plan, whole_number(count, "count"), None))

    def select(self, indices: Iterable[int]) -> "Pipeline":
        """Keep the records with these numbers, in this order. A negative number counts from the end."""
        listed = np.array(list(indices) if isinstance(indices, (Iterator, set)) else indices)
        if listed.ndim != 1 or (listed.size and listed.dtype.kind not in "iu"):
            raise UsageError(f"select needs a list of whole numbers, and got {indices!r:.60}. For a mask, use filter.")
        return Pipeline(subsets.selected(self._logical_plan, Listed(listed.astype(np.int64))))

    def split(self, fractions: Iterable[float], *, seed: int = 0) -> tuple["Pipeline", ...]:
        """Divide the source's records at random into disjoint parts, as in `train, valid = split([0.9, 0.1])`."""
        shares = list(fractions) if isinstance(fractions, Iterable) else []
        if not all(isinstance(each, numbers.Real) and each >= 0 for each in shares) or abs(sum(shares) - 1) > 1e-6:
            raise UsageError(
                f"fractions is {fractions!r:.60}. Give shares that add up to 1, as in split([0.95, 0.05])."
            )
        bounds = itertools.pairwise([0.0, *(min(1.0, float(each)) for each in itertools.accumulate(shares[:-1])), 1.0])
        return tuple(
            Pipeline(subsets.part_of(self._logical_plan, *pair, whole_number(seed, "seed"))) for pair in bounds
        )

    def sample(self, weights: Iterable[float] | str, *, count: int | None = None, seed: int = 0) -> "Pipeline":
        """Draw `count` records with replacement, anew in each epoch. `weights` has one for each, or names a column."""
        count = None if count is None else whole_number(count, "count")
        draws = Draws(
            weights if isinstance(weights, str) else checked_weights(weights), count, whole_number(seed, "seed")
        )
        return Pipeline(subsets.selected(self._logical_plan, draws))

    def repeat(self, times: int | None = None) -> "Pipeline":
        """Give the values so many times in each epoch, or for ever. After `shuffle`, each round has a new order."""
        return self._then(Repeat(None if times is None else whole_number(times, "times", least=1)))

    def tokenize(
        self, tokenizer: Any, *, column: str = "text", max_length: int | None = None, keep_text: bool = False
    ) -> "Pipeline":
        """Replace each row's text by `input_ids`, a list of the tokens that `tokenizer(text)` gives.

        `tokenizer` is a model's name on the Hugging Face Hub, a path, or an object of `tokenizers` or `transformers`.
        """
        if self._logical_plan.batched():
            raise UsageError("tokenize takes rows, and makes its own batches of them. Call it before batch.")
        max_length = None if max_length is None else whole_number(max_length, "max_length", least=1)
        name = _unused_name("tokenize", [step for step in self._logical_plan.all_steps() if isinstance(step, Stage)])
        return self._then(tokenizing_stage(name, tokenizer, column, max_length, keep_text=bool(keep_text)))

    def decode_image(
        self,
        column: str | int,
        *,
        size: int | tuple[int, int] | None = None,
        crop: Literal["random", "center"] | None = None,
        flip: bool = False,
        mode: Literal["RGB", "L"] = "RGB",
        layout: Literal["CHW", "HWC"] = "CHW",
        scale: tuple[float, float] | None = None,
        ratio: tuple[float, float] | None = None,
        resize: int | None = None,
    ) -> "Pipeline":
        """Replace each row's image, which is a file's bytes, a path or an array, by its upright pixels as uint8.

        `size` is a side or `(height, width)`. With no `crop`, the whole image is resized to it. "random" is
        torchvision's random resized crop, with its `scale` and `ratio`. "center" takes the middle, after the short
        side has become `resize`. `flip` mirrors half of the images. Draws are keyed as with `map(rng=True)`.
        """
        from headrace.media.images import image_stage

        name, rng = self._for_decoding("decode_image")
        cropping = Cropping.checked(size, crop, flip, scale, ratio, resize)
        mode, layout = one_of(mode, "mode", ("RGB", "L")), one_of(layout, "layout", ("CHW", "HWC"))
        return self._with_encoded(column)._then(image_stage(name, column, cropping, mode, layout, rng))

    def decode_audio(
        self, column: str | int, *, rate: int | None = None, mono: bool = True, seconds: float | None = None
    ) -> "Pipeline":
        """Replace each row's sound by float32 samples, and add the columns `{column}_length` and `{column}_rate`.

        `rate` resamples it, and `mono` takes the mean of its channels. `seconds` takes a random excerpt, which is all
        that is decoded, and fills a shorter sound up with zeros. Draws are keyed as with `map(rng=True)`.
        """
        from headrace.media.audio import audio_stage
        from headrace.tables.media_columns import declared_rate

        name, rng = self._for_decoding("decode_audio")
        rate = declared_rate(self._logical_plan, column) if rate is None else whole_number(rate, "rate", least=1)
        seconds = None if seconds is None else float(positive_number(seconds, "seconds"))
        stage = audio_stage(name, column, rate, bool(one_of(mono, "mono", (True, False))), seconds, rng)
        return self._with_encoded(column)._then(stage)

    def pack(
        self,
        length: int,
        *,
        column: str,
        separator: int | None = None,
        positions: bool = False,
        whole: bool = False,
        pad: int | None = None,
    ) -> "Pipeline":
        """Join the rows' tokens end to end, each with a `separator` after it, and cut them into rows of `length`.

        Other lists with a value for each token are kept in step. `positions` adds `position_ids`, which restart with
        each document. With `whole`, no document is cut, and rows are filled up with `pad` and get an `attention_mask`.
        """
        plan = self._logical_plan
        if plan.batched():
            raise UsageError("pack takes rows, not batches. Call it before batch, or after unbatch.")
        separator, pad = (None if each is None else whole_number(each, "A token") for each in (separator, pad))
        pack = Pack(whole_number(length, "length", least=1), column, separator, bool(positions), bool(whole), pad)
        source = base_of(plan.source)
        stored = source.as_tokens(column) if hasattr(source, "as_tokens") and not plan.steps else None
        if (are_runs := {stored[1]} if stored else _are_runs_of_tokens(plan)) != {False}:
            if whole or (positions and separator is None) or (False in are_runs and separator is not None):
                raise UsageError(
                    "A flat file is one run of tokens. Leave out whole=, for positions= name its separator=, and pack "
                    "it before you mix it with documents."
                )
            pack = replace(pack, is_separated=True)
        if not stored:
            return self._then(pack)
        if plan.ordering != Ordering() or plan.source is not source:
            return Pipeline(replace(plan, source=stored[0]) if plan.source is source else plan)._then(pack)
        from headrace.tables.packed import PackedRecords

        return Pipeline(LogicalPlan(PackedRecords(stored[0], pack)))

    def unbatch(self) -> "Pipeline":
        """Give the rows of each batch, as after a function that works on batches."""
        if not self._logical_plan.batched():
            raise UsageError("unbatch needs batches. Call batch first.")
        return self._then(Stage("unbatch", rows_of, "flat_map", memory=0, executor="inline", builtin=True))

    def map(
        self,
        fn: Callable[..., Any],
        *,
        cpus: int | None = None,
        gpus: float = 0,
        memory: int | str | None = None,
        executor: Executor = "auto",
        rng: bool = False,
        timeout: float | None = None,
        name: str | None = None,
        version: str | int | None = None,
    ) -> "Pipeline":
        """Give `fn(item)` for each item, in the source's order. A class is built once for each worker.

        `cpus` and `gpus` are what the function uses. `memory` is its peak for one item, which is otherwise measured.
        With `rng`, it is `fn(item, rng)`, with a NumPy generator keyed by seed, epoch, record and stage.
        An item that runs for more than `timeout` seconds fails. `version` stands for the code when a write resumes.
        """
        return self._with("map", fn, cpus, gpus, memory, executor, rng, timeout, name, version)

    def flat_map(
        self,
        fn: Callable[..., Iterable[Any]] | type,
        *,
        cpus: int | None = None,
        gpus: float = 0,
        memory: int | str | None = None,
        executor: Executor = "auto",
        rng: bool = False,
        timeout: float | None = None,
        name: str | None = None,
        version: str | int | None = None,
    ) -> "Pipeline":
        """Give each value that `fn(item)` yields or returns as an item. The options are those of `map`."""
        return self._with("flat_map", fn, cpus, gpus, memory, executor, rng, timeout, name, version)

    def filter(
        self,
        fn: Callable[..., Any],
        *,
        cpus: int | None = None,
        gpus: float = 0,
        memory: int | str | None = None,
        executor: Executor = "auto",
        rng: bool = False,
        timeout: float | None = None,
        name: str | None = None,
        version: str | int | None = None,
    ) -> "Pipeline":
        """Keep the items for which `fn(item)` is true. The options are those of `map`."""
        return self._with("filter", fn, cpus, gpus, memory, executor, rng, timeout, name, version)

    def loader(
        self, *, format: Format = "numpy", device: Any = None, steps: int | None = None, **options: Unpack[RunArguments]
    ) -> Loader:
        """Return a loader to iterate, epoch after epoch. With `steps`, each epoch gives exactly that many values."""
        return Loader(self._logical_plan, Options.parse(options), format, device, steps)

    def write(
        self,
        path: str | os.PathLike[str],
        *,
        shard_size: int | str | None = None,
        tasks: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        version: str | int | None = None,
        **options: Unpack[WriteArguments],
    ) -> Report:
        """Write the rows to `.parquet`, `.arrow` or `.array_record`. Run again, it does only what is left.

        Where the name holds `{shard}`, there is a file for about each `shard_size` (512 MB) before compression.
        `tasks` is how many runs of records the work is cut into, for machines to share and a rerun to skip. The
        path may be a URL, such as "s3://bucket/x.parquet", and `storage_options` go to fsspec.
        `version` stands for all the code, and for what it reads, when the write is run again.
        """
        from headrace.tables.writing import write

        warn_if_unused(storage_options, [path])
        if isinstance(path, (str, os.PathLike)) and is_url(path):
            path = locate(path, storage_options)
        size, checked = None if shard_size is None else parse_size(shard_size, "shard_size"), write_options(options)
        tasks = None if tasks is None else whole_number(tasks, "tasks", least=1)
        return write(self._logical_plan, path, size, checked, tasks, version=version)

    def write_each(
        self,
        template: str | os.PathLike[str],
        save: Callable[..., Any],
        *,
        version: str | int | None = None,
        **options: Unpack[WriteArguments],
    ) -> Report:
        """Write one output for each item, atomically, by `save(value, path)`. Run again, it does only what is left."""
        from headrace.datasets.listed import listed
        from headrace.filesets.job import write_each

        checked = write_options(options)
        inputs = [file for source, _ in self._logical_plan.sources() for file in source.files]
        return write_each(
            listed(self._logical_plan, checked),
            template,
            save,
            checked,
            None if version is None else str(version),
            inputs,
        )

    @property
    def classes(self) -> list[str] | None:
        """The name of each class, by its label in the source, or None if the source has no named classes."""
        from headrace.tables.media_columns import class_names

        return class_names(self._logical_plan)

    def preview(self, path: str | os.PathLike[str]) -> None:
        """Draw the first batch in a PNG file: its images, or the waveforms of its audio, with their labels."""
        from headrace.media import preview
        from headrace.tables.media_columns import class_names_by_column

        target, is_batched = preview.checked_path(path), self._logical_plan.batched()
        # Stored arrays get their shapes and types in a batch, and in a batch of one their shapes may differ.
        with (self if is_batched else self.batch(1)).loader() as loader:
            batches = list(itertools.islice(loader, 1 if is_batched else preview.UNBATCHED_ROWS))
        preview.draw(target, batches, class_names_by_column(self._logical_plan))

    def __iter__(self) -> Iterator[Any]:
        if self._loops and self._logical_plan.is_shuffled():
            warn(
                "Each loop over a shuffled pipeline runs epoch 0, so this one repeats the last one's order. "
                "For a new order each time, make loader = pipeline.loader() once, and loop over that."
            )
        self._loops[:] = [None]
        return iter(Pipeline(subsets.for_a_look(self._logical_plan)).loader())

    def __repr__(self) -> str:
        return repr(self._logical_plan)

    def _headrace_description(self) -> tuple[object, list[Path]]:
        """Return what stands for it in the fingerprint of a function that captures it, and its files."""
        return self._logical_plan, [file for source, _ in self._logical_plan.sources() for file in source.files]

    def __reduce__(self) -> tuple[Any, ...]:
        return pickled_by_value(Pipeline, self._logical_plan)

    def _with_encoded(self, column: str | int) -> "Pipeline":
        """Return the pipeline with a live data set giving that column as its stored files, for a decoding step."""
        from headrace.tables.media_columns import with_encoded_column

        return Pipeline(with_encoded_column(self._logical_plan, column))

    def _then(self, step: Step) -> "Pipeline":
        return Pipeline(replace(self._logical_plan, steps=(*self._logical_plan.steps, step)))

    def _for_decoding(self, method: str) -> tuple[str, int]:
        """Return the name of a new decoding stage, and the number that keys its draws."""
        if self._logical_plan.batched():
            raise UsageError(f"{method} takes rows, not batches. Call it before batch, or after unbatch.")
        earlier = [step for step in self._logical_plan.all_steps() if isinstance(step, Stage)]
        return _unused_name(method, earlier), sum(each.rng is not None for each in earlier)

    def _with(
        self,
        kind: Literal["map", "filter", "flat_map"],
        fn: Callable[..., Any],
        cpus: int | None = None,
        gpus: float = 0,
        memory: int | str | None = None,
        executor: Executor = "auto",
        rng: bool = False,
        timeout: float | None = None,
        name: str | None = None,
        version: str | int | None = None,
    ) -> "Pipeline":
        if not callable(fn):
            raise UsageError(f"{kind} needs a function, and got {fn!r}.")
        if inspect.iscoroutinefunction(fn):
            raise UsageError(f"{kind} does not await. Wrap {_name_of(fn)}, as in lambda x: asyncio.run(fn(x)).")
        one_of(executor, "executor", ("auto", "inline", "thread", "process"))
        if timeout is not None and executor in ("inline", "thread"):
            raise UsageError(f'Only a process can be stopped at a timeout. Leave out executor="{executor}".')
        if gpu_share(gpus) and executor in ("inline", "thread"):
            raise UsageError(f'A stage with gpus= runs in the process of its GPU. Leave out executor="{executor}".')
        earlier = [step for step in self._logical_plan.all_steps() if isinstance(step, Stage)]
        stage = Stage(
            _unused_name(str(name) if name else _name_of(fn), earlier),
            fn,
            kind,
            cpus=1 if cpus is None else whole_number(cpus, "cpus", least=1),
            pinned=cpus is not None,
            gpus=gpu_share(gpus),
            memory=None if memory is None else parse_size(memory, "memory"),
            executor=executor,
            timeout=None if timeout is None else positive_number(timeout, "timeout"),
            version=None if version is None else str(version),
            rng=sum(each.rng is not None for each in earlier) if one_of(rng, "rng", (True, False)) else None,
        )
        return self._then(stage)


def _are_runs_of_tokens(plan: LogicalPlan) -> set[bool]:
    """Return whether the plan's rows are stretches of a flat file of tokens, and no documents. A mix may be both."""
    if any(isinstance(step, Pack) or (isinstance(step, Stage) and step.kind == "flat_map") for step in plan.steps):
        return {False}
    if isinstance(plan.source, Mixture):
        return {each for part in plan.source.logical_plans for each in _are_runs_of_tokens(part)}
    return {getattr(base_of(plan.source), "is_run_of_tokens", False)}


def _unused_name(name: str, stages: Sequence[Stage]) -> str:
    taken = {"items", *(stage.name for stage in stages)}
    candidates = (name, *(f"{name} #{number}" for number in range(2, len(taken) + 2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def _name_of(fn: Callable[..., Any]) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__)).strip("<>")
