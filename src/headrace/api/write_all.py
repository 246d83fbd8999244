"""`write_all`: several outputs, in one pass over the input that they share."""

from collections.abc import Mapping
from typing import Any, Literal, Unpack

from headrace.api.recording import Recording, _path
from headrace.api.storage_options import warn_if_unused
from headrace.cluster.options import write_options
from headrace.engine.options import Options, WriteArguments
from headrace.engine.reports.report import Report
from headrace.errors import UsageError
from headrace.recordings.sidecar import Encoding, FormatName


def write_all(
    jobs: Mapping[Any, Recording],
    *,
    format: FormatName | None = None,
    codec: Any = None,
    zarr_format: Literal[2, 3] | None = None,
    metadata: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **options: Unpack[WriteArguments],
) -> Report:
    """Writes each recording to its path, reading what they share once, under one budget.

    Each output is what its own `write` would give, and either call resumes the other's work.
    """
    return write_with(jobs, Encoding(format, codec, zarr_format, metadata), write_options(options), storage_options)


def write_with(
    jobs: Mapping[Any, Recording],
    encoding: Encoding,
    options: Options,
    storage_options: Mapping[str, Any] | None = None,
) -> Report:
    from headrace.recordings.jobs import write_all as write_chains

    if not isinstance(jobs, Mapping) or not jobs:
        raise UsageError('write_all needs paths and their recordings, as in {"ap.bin": spikes, "lfp.bin": slow}.')
    for path, job in jobs.items():
        if not isinstance(job, Recording):
            raise UsageError(
                f"write_all writes recordings, and the job for {path} is a {type(job).__name__}. Give a SpikeInterface "
                "recording as hr.recording(it), and write a pipeline with its own write."
            )
    warn_if_unused(storage_options, jobs)
    return write_chains([(_path(path, storage_options), job._chain()) for path, job in jobs.items()], encoding, options)
