"""Runs a job as one small job for each of its values."""

import itertools
from collections.abc import Callable
from typing import Any

from headrace.engine.plan import Chunk, Failure
from headrace.engine.trace import Timing
from headrace.engine.workers.base import Limits, Outcome, StateCheck, pass_on
from headrace.engine.workers.local import LocalWorker


def item_by_item(whole: Outcome, stage: int, run: Callable[[Chunk], Outcome], limits: Limits, *, skip: bool) -> Outcome:
    """Take `whole.chunk` onward from `stage`, as far as `run` takes one value, and add the outcome to `whole`."""
    given, tried = whole.chunk, 0
    keys, values, failures, totals = list[Any](), list[Any](), list[Failure](), list[Timing]()
    while tried < len(given.keys):
        part = run(Chunk(given.keys[tried : tried + 1], given.values[tried : tried + 1]))
        tried += 1
        keys += part.chunk.keys
        values += part.chunk.values
        failures += part.chunk.failures
        totals = [_sum(*pair) for pair in itertools.zip_longest(totals, part.timings, fillvalue=Timing(0, 0.0, 0.0))]
        whole.queued += part.queued
        whole.source_ended |= part.source_ended
        whole.drew |= part.drew
        whole.paused = whole.paused or part.paused
        for index, look in part.looks.items():
            first = whole.looks.get(index, look._replace(seconds=0.0))
            whole.looks[index] = StateCheck(first.before, look.after, max(first.seconds, look.seconds))
        whole.reads |= part.reads
        whole.built |= part.built
        whole.resident = max(whole.resident, part.resident)
        if part.scratch is not None:
            whole.scratch = max(whole.scratch or 0, part.scratch)
        seconds, size = sum(total.seconds for total in totals), totals[-1].size if totals else 0
        if (failures and not skip) or whole.paused or seconds > limits.seconds or size > limits.size:
            break
    whole.chunk = Chunk(keys, values, failures)
    whole.timings += totals
    pass_on(whole, stage, given, tried, skip=skip)
    return whole


def one_by_one(
    worker: LocalWorker,
    stages: range,
    chunk: Chunk,
    limits: Limits,
    *,
    skip: bool,
    then: Callable[[Any], Any] | None = None,
) -> Outcome:
    """Take each value through all the stages before the next, and look at their state once. `then` gets each result."""
    kept = {
        index: precautions._replace(verifies=False, pauses=precautions.gives_up)
        for index, precautions in limits.precautions.items()
    }
    unverified = limits._replace(precautions=kept)
    watches = {
        index: worker.watch(index)
        for index in stages
        if index in limits.precautions and limits.precautions[index].verifies
    }

    def run(one: Chunk) -> Outcome:
        outcome = worker.run(stages, one, unverified)
        if then:
            outcome.chunk.values = [*map(then, outcome.chunk.values)]
        return outcome

    whole = item_by_item(Outcome(chunk), stages.start, run, limits, skip=skip)
    whole.looks = {index: StateCheck.after_job(watch) for index, watch in watches.items()}
    return whole


def _sum(total: Timing, one: Timing) -> Timing:
    return Timing(
        total.values + one.values,
        total.seconds + one.seconds,
        total.cpu + one.cpu,
        total.size + one.size,
        max(total.largest, one.size),
    )
