"""What `Pipeline.write_each` does."""

import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from headrace.datasets.physical_plan import Listed
from headrace.engine.options import Options
from headrace.engine.reports.report import Report
from headrace.errors import UsageError
from headrace.filesets.job import run_each
from headrace.filesets.template import NameTemplate


def write_each(
    listed: Listed,
    template: str | os.PathLike[str],
    save: Callable[..., Any],
    options: Options,
    *,
    version: str | int | None = None,
    inputs: Sequence[Path] = (),
) -> Report:
    if not callable(save) or inspect.iscoroutinefunction(save):
        raise UsageError(f"write_each needs a plain function save(value, path) after the template, and got {save!r}.")
    parsed = NameTemplate(template, fans_out=any(stage.kind == "flat_map" for stage in listed.stages))
    return run_each(listed, parsed, save, options, None if version is None else str(version), inputs)
