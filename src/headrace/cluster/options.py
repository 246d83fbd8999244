"""The options of a write, with the two that share it among machines."""

import dataclasses
import numbers
import os
from collections.abc import Mapping
from typing import Any

from headrace.engine.options import Options
from headrace.engine.parts import MOST_PARTS, Part
from headrace.errors import UsageError
from headrace.system.batch_schedulers import array_part


def write_options(given: Mapping[str, Any]) -> Options:
    options, notes = Options.parse(given, writing=True), []
    if (asked := given.get("part")) is not None:
        if options.overwrite:
            raise UsageError(
                "overwrite cannot go with part: each part would discard the others' work. Remove the old output, "
                "and its .partial folder if there is one, and then run the parts."
            )
        options = dataclasses.replace(options, part=_part(asked))
        notes += ['This is no job array, so part="auto" does the whole job.'] * (not options.part)
    if (cluster := given.get("cluster")) is not None:
        from headrace.cluster.driver import DaskCluster

        options = dataclasses.replace(options, cluster=DaskCluster(cluster))
    if options.is_shared and not options.durable:
        options = dataclasses.replace(options, durable=True)
        notes.append("The output is synced despite durable=False: until then, one machine's bytes reach no other.")
    return dataclasses.replace(options, notes=tuple(notes))


def _part(value: Any) -> Part | None:
    if isinstance(value, str) and value == "auto":
        return array_part(os.environ)
    pair = list(value) if isinstance(value, (tuple, list)) else []
    if len(pair) != 2 or any(isinstance(each, bool) or not isinstance(each, numbers.Integral) for each in pair):
        raise UsageError(
            f'part is {value!r}. Give (i, n) for the i-th of n parts, from zero, or "auto" in a job array.'
        )
    if not 1 <= pair[1] <= MOST_PARTS:
        raise UsageError(f"There cannot be {pair[1]:,} parts. Give from 1 to {MOST_PARTS:,}.")
    if not 0 <= pair[0] < pair[1]:
        raise UsageError(f"There is no part {pair[0]} of {pair[1]}. They count from 0 to {pair[1] - 1}.")
    return int(pair[0]), int(pair[1])
