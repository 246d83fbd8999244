"""What a pipeline asks of its sources about images, audio and their labels."""

import dataclasses
from typing import Any

import pyarrow as pa

from headrace.datasets.logical_plan import LogicalPlan, Mixture
from headrace.datasets.selection import SelectedSource, base_of
from headrace.tables.features import classes_by_column, classes_in
from headrace.tables.live import runs_code, with_encoded
from headrace.tables.source import Records, TransformedRecords


def with_encoded_column(plan: LogicalPlan, column: Any) -> LogicalPlan:
    """Return the plan with a `datasets.Dataset` giving a column as its stored files, for a step that decodes them.

    The plan is left as it is once it has a step, since a function expects what the data set shows.
    """
    if plan.steps:
        return plan
    if isinstance(source := plan.source, Mixture):
        parts = tuple(with_encoded_column(each, column) for each in source.logical_plans)
        return dataclasses.replace(plan, source=dataclasses.replace(source, logical_plans=parts))
    return dataclasses.replace(plan, source=_encoded(source, column))


def declared_rate(plan: LogicalPlan, column: Any) -> int | None:
    """Return the rate to which a `datasets.Dataset` would resample a column of audio, if it has one."""
    sources = (base_of(source) for source, _ in plan.sources())
    features = (each.dataset.features.get(column) for each in sources if isinstance(each, TransformedRecords))
    return next(filter(None, (getattr(feature, "sampling_rate", None) for feature in features)), None)


def class_names(plan: LogicalPlan) -> list[str] | None:
    """Return the names that a plan's labels stand for, if all its sources have the same."""
    first, *others = map(classes_in, _schemas(plan))
    return first if all(each == first for each in others) else None


def class_names_by_column(plan: LogicalPlan) -> dict[str, list[str]]:
    """Return those names for each column of labels on which the sources agree."""
    first, *others = map(classes_by_column, _schemas(plan))
    return {name: names for name, names in first.items() if all(each.get(name) == names for each in others)}


def _schemas(plan: LogicalPlan) -> list[pa.Schema | None]:
    sources = (base_of(source) for source, _ in plan.sources())
    return [
        it.dataset.features.arrow_schema if isinstance(it, TransformedRecords) else it.row_types.schema
        for it in sources
    ]


def _encoded(source: Any, column: Any) -> Any:
    if isinstance(source, SelectedSource):
        inner = _encoded(source.source, column)
        return (
            source if inner is source.source else SelectedSource(inner, source.choice, in_any_order=source.in_any_order)
        )
    if not isinstance(source, TransformedRecords) or (dataset := with_encoded(source.dataset, column)) is None:
        return source
    columns = source.columns
    return TransformedRecords(dataset, columns) if runs_code(dataset, columns) else Records(dataset, columns, None)
