"""Stores a report's fields as JSON, and opens them again."""

import dataclasses
import json
import traceback
import typing
from collections.abc import Iterable
from typing import Any, TypeVar

from headrace.engine.plan import Failure
from headrace.engine.workers.base import describe
from headrace.errors import InputError, UsageError
from headrace.storage.documents import INTEGER, NUMBER, Damaged, Format, Misfit, Rule, Shape, checked, parse_json

_Document = TypeVar("_Document")

FORMAT = Format("headrace-report", 1)
_FAILURE = {"item": object, "stage": str, "error": str, "traceback": str}
_FIGURE = Rule("a number below 1e18", lambda it: NUMBER.holds(it) and abs(it) < 1e18)
_PLAIN: dict[Any, Shape] = {int: INTEGER, float: _FIGURE, type(None): None}


class StoredError(Exception):
    """A stand-in for an exception of which a report has kept only the words."""

    traceback = ""


def to_json(fields: dict[str, object], failures: Iterable[Failure]) -> str:
    fields["failures"] = [
        {"item": each.item, "stage": each.stage, "error": describe(each.error), "traceback": _traceback(each.error)}
        for each in failures
    ]
    return json.dumps(FORMAT.stamped(fields), indent=2, default=str)


def from_json(kind: type[_Document], text: str | bytes) -> _Document:
    if not isinstance(text, (str, bytes)):
        raise UsageError(f"from_json takes the text of a report, and got a {type(text).__name__}. Read the file first.")
    try:
        if not (fields := FORMAT.opened(parse_json(text), "This report")):
            raise InputError("This JSON is not a report of Headrace. Give what Report.to_json or --json has made.")
        report: _Document = _made(kind, {**fields, "_details": None}, "")
    except Misfit as misfit:
        raise Damaged("This report", misfit, "Give all that Report.to_json or --json has made.") from None
    return report


def _made(kind: Any, value: Any, place: str) -> Any:
    """Return a value of that type from JSON. Unknown fields are passed over, and a dataclass's defaults fill in."""
    if kind is Failure:
        return _failure(**{name: checked(value, _FAILURE, place)[name] for name in _FAILURE})
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = dataclasses.fields(kind)
        needed = [each.name for each in fields if each.default is each.default_factory is dataclasses.MISSING]
        checked(value, dict.fromkeys(needed, object), place)
        given = [each for each in fields if each.name in value]
        return kind(**{it.name: _made(it.type, value[it.name], f"{place}.{it.name}".lstrip(".")) for it in given})
    if typing.get_origin(kind) is list:
        (inner,) = typing.get_args(kind)
        return [_made(inner, item, f"{place}[{at}]") for at, item in enumerate(checked(value, list, place))]
    choices = typing.get_args(kind) or (kind,)
    return checked(value, tuple(_PLAIN.get(each, each) for each in choices), place)


def _failure(item: Any, stage: str, error: str, traceback: str) -> Failure:
    name, _, message = error.partition(": ")
    named = name.isidentifier()  # `describe` then says of it what it said of the original.
    stored = type(name, (StoredError,), {})(message) if named else StoredError(error)
    stored.traceback = traceback
    return Failure(item, stage, stored)


def _traceback(error: BaseException) -> str:
    return error.traceback if isinstance(error, StoredError) else "".join(traceback.format_exception(error))
