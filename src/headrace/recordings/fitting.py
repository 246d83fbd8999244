"""Fits a step's statistics: chooses excerpts of its input by the seed, and runs them through the engine."""

import dataclasses
import random
import time
from collections.abc import Sequence
from typing import Any

from headrace.engine.options import Options
from headrace.engine.plan import Stage, Task, Work
from headrace.engine.reads import ReadEvent
from headrace.engine.runner import Run
from headrace.engine.trace import Trace
from headrace.engine.workers.native_threads import capped
from headrace.recordings import geometry, tasks
from headrace.recordings import steps as asked
from headrace.recordings.chain import Chain
from headrace.recordings.fitted_state import recalled
from headrace.recordings.operations import Span
from headrace.recordings.source import SignalSource
from headrace.recordings.spatial_steps import Blanking, LocalReferencing, listed, out_of_reach
from headrace.recordings.statistics import LOWEST_SPIKE_RATE, BadChannels, Estimator, Whitening
from headrace.recordings.workspace import Workspaces
from headrace.system.process import release_freed_memory
from headrace.units import count, format_seconds

_LINGERING = 16_000_000  # What BLAS keeps for itself afterwards.


@dataclasses.dataclass(frozen=True)
class _Excerpts:
    spans: Sequence[Span]

    @property
    def length(self) -> int:
        return len(self.spans)

    def task(self, position: int, span: int) -> Task:
        return Task("{}-{}".format(*self.spans[position]), self.spans[position])


def fit_steps(
    places: Sequence[tuple[Chain, int]], options: Options, trace: Trace, task_memory: int, known: Sequence[Any] | None
) -> int:
    """Each place is a chain and the index of a step in it. Each step comes after those that it depends on.

    It raises `Misfit` if `known` is not what these steps fit.
    """
    fits = [fit for chain, at in places if (fit := chain.steps[at].fit)]
    if known is not None:
        for fit, found in zip(fits, recalled(known, [chain.steps[at] for chain, at in places]), strict=True):
            fit.found = found
    waiting = [
        _Fitting(fit, chain.source, chain.steps[:at])
        for fit, (chain, at) in zip(fits, places, strict=True)
        if fit.found is None
    ]
    kept = sum(each.kept for each in waiting)
    # The first to run asks for what any needs, so that the figure in a budget's refusal serves for the whole job.
    least = max([task_memory, *(each.task_memory for each in waiting)]) + kept
    began = time.perf_counter()
    for each in waiting:
        each.run(options, least, trace)
        least -= each.kept
    if waiting:
        trace.note(f"Fitting statistics took {format_seconds(time.perf_counter() - began)}, before the first task.")
    for chain, at in places:
        _tell(chain.steps[at], trace)
    return 0 if options.whole_process else kept  # A budget for the whole process sees that for itself.


class _Fitting:
    def __init__(self, fit: asked.Fit, source: SignalSource, before: Sequence[asked.Step]) -> None:
        self._fit = fit
        self._estimator: Estimator
        if fit.kind == "whitening":
            self._chain = Chain(source, asked.unrounded(before))
            self._estimator = Whitening(self._chain.metadata, fit.settings["radius"], fit.settings["scale"])
        else:
            kept = _for_detection(source, before)
            metadata = kept[-1].after if kept else source.metadata
            self._chain = Chain(source, [*kept, asked.astype(metadata, "float32")])
            self._estimator = BadChannels(metadata, integers=metadata.dtype.kind != "f")
        self._spans = _choose(self._chain, self._estimator.excerpts, self._estimator.rows, fit.settings["seed"])
        self._chain.prepare()
        self._room = self._chain.room(self._estimator.rows, aligned=True)
        each, once = self._estimator.memory()
        tables = [table for table in tasks.tables_of(self._chain) if table.compressed]
        decoding = max((it.scratch + it.chunk_rows * it.columns * it.dtype.itemsize for it in tables), default=0)
        self.task_memory, self.kept = self._room + decoding + each, once + _LINGERING

    def run(self, options: Options, least: int, job: Trace) -> None:
        if self._fit.found is not None:  # The same step, in two parts of a join.
            return
        chain, estimator, workspaces = self._chain, self._estimator, Workspaces(self._room)

        def measure(span: Span) -> Any:
            space = workspaces.take()
            return estimator.measure(chain.read(*span, space).samples)

        theirs = chain.runs_user_code or tasks.is_foreign(chain)
        needs: dict[str, Any] = {} if theirs else {"memory": 0, "builtin": True}
        stage = Stage("fit", measure, executor="thread", weighed=False, **needs)
        memory: dict[str, Any] = {"task_memory": self.task_memory, "fixed_memory": least - self.task_memory}
        work = Work(_Excerpts(self._spans), [stage], fixed_grid=True, **memory)
        trace = Trace()
        if chain.unversioned and job.is_heard(ReadEvent):  # What the function reads here counts for the job too.
            trace.listen(ReadEvent, job.emit)
        with capped(1):  # How BLAS rounds depends on its number of threads.
            for chunk in Run(work, dataclasses.replace(options, on_error="raise"), trace):
                for measured in chunk.values:
                    estimator.add(measured)
            self._fit.found = {**self._fit.settings, "excerpts": list(map(list, self._spans)), **estimator.result()}
        workspaces.release()
        release_freed_memory()


def _choose(chain: Chain, limits: tuple[int, int], rows: int, seed: int) -> list[Span]:
    """One excerpt from each of some equal parts, or the whole of a short recording. None straddles two blocks.

    Within the limits on their number, they cost a twentieth of the job.
    """
    samples, offset = chain.metadata.samples, chain.grid_offset
    block = chain.block_rows if chain.has_grid else rows
    each, wanted = -(-block // rows), min(max(samples // (20 * block), limits[0]), limits[1])

    def excerpt_at(sample: int) -> int:
        return (sample + offset) // block * each + (sample + offset) % block // rows

    def start_of(excerpt: int) -> int:
        return min(max(excerpt // each * block + excerpt % each * rows - offset, 0), samples)

    chosen: Sequence[int] = range(excerpt_at(0), excerpt_at(samples - 1) + 1)
    if len(chosen) > wanted:
        draw = random.Random(seed).random  # Python promises this sequence for every version. NumPy does not.
        parts = [chosen[len(chosen) * part // wanted : len(chosen) * (part + 1) // wanted] for part in range(wanted)]
        chosen = [part[int(draw() * len(part))] for part in parts]
    return [(start_of(excerpt), start_of(excerpt + 1)) for excerpt in chosen]


def _for_detection(source: SignalSource, before: Sequence[asked.Step]) -> list[asked.Step]:
    """Filters and references just before the step are left out, since they remove the evidence."""
    hiding = (asked.Filtering, asked.Shifting, asked.Referencing, LocalReferencing, asked.Casting, Blanking)
    kept, choosing = list(before), list[asked.Step]()
    while kept and isinstance(kept[-1], (*hiding, asked.Selecting, asked.Slicing, asked.Placing)):
        if not isinstance(step := kept.pop(), hiding):
            choosing.insert(0, step)
    kept += choosing
    metadata = kept[-1].after if kept else source.metadata
    if metadata.rate > LOWEST_SPIKE_RATE:
        kept.append(asked.butterworth(metadata, "highpass", (300,), 3))
    return kept


def _tell(step: asked.Step, trace: Trace) -> None:
    """Says what a fit found."""
    found = (step.fit and step.fit.found) or {}
    if "bad_channels" in found:
        _tell_of_detection(step, found, trace)
    elif silent := found.get("silent_channels"):
        say = trace.warn if 3 * len(silent) > step.after.channels else trace.note
        say(
            f"{step.text} leaves {count(len(silent), 'channel')} near zero ({listed(silent)}): flat, or tens of "
            "thousands of times weaker than another. If one is that loud, leave it out with select()."
        )


def _tell_of_detection(step: asked.Step, found: dict[str, Any], trace: Trace) -> None:
    bad, ids, groups = found["bad_channels"], step.after.channel_ids, []
    for label, meaning in {"dead": "dead", "noise": "noisy", "out": "outside the brain"}.items():
        if names := [name for name, each in bad.items() if each == label]:
            groups.append(f"{len(names)} {meaning} ({listed(names)})")
    text = f"{step.text} found {count(len(bad), 'bad channel')}{': ' * bool(bad)}{', '.join(groups)}."
    if found["noise_limit_is_relative"]:
        why = "no gains" if step.after.gains is None else "more noise than IBL's limit allows"
        text += f" The recording has {why}, so noisy means four times the usual power."
    if 3 * sum(label != "out" for label in bad.values()) > step.after.channels:
        trace.warn(f"{text} That is over a third of them. Look at a preview, or name them with bad=.")
    elif any(all(ids[channel] in bad for channel in line) for line in geometry.along_shanks(step.after)):
        trace.warn(
            f"{text} That is all of a shank. If the input was already referenced, detection cannot work on it: "
            "name the bad channels with bad=."
        )
    else:
        trace.note(text)
    if stranded := out_of_reach(step):
        trace.warn(stranded)
