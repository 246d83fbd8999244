"""The options that every run takes, checked and then set against what the machine has."""

import difflib
import math
import numbers
import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from headrace.engine.cluster_protocol import Cluster, WorkerShare
from headrace.engine.parts import Part
from headrace.engine.resource_pool import ResourcePool
from headrace.engine.trace import Trace
from headrace.errors import UsageError
from headrace.system.limits import cpu_limit, memory_limit
from headrace.units import count, format_size, parse_size

_CHOSEN = {  # Options of other libraries, which people bring with them.
    **dict.fromkeys(("n_jobs", "num_workers", "workers", "worker_count"), "the workers, within cpus="),
    **dict.fromkeys(("chunk_duration", "chunk_size", "total_memory"), "the size of tasks, within memory="),
    "prefetch_factor": "how far to read ahead, within memory=",
}
_DEFAULT_SHARE = 0.75  # Of the memory that is left: the rest is for the caller, and for what estimates miss.


class RunArguments(TypedDict, total=False):
    cpus: int | None
    memory: int | str | None
    gpus: int | None
    on_error: Literal["raise", "skip"]
    progress: bool | None
    stall: float


class WriteArguments(RunArguments, total=False):
    overwrite: bool
    durable: bool
    part: tuple[int, int] | Literal["auto"] | None
    cluster: Any


@dataclass(frozen=True)
class Options:
    cpus: int | None = None
    memory: int | None = None
    gpus: int | None = None
    on_error: str = "raise"
    progress: bool | None = None
    stall: float = 30.0
    overwrite: bool = False
    durable: bool = True
    whole_process: bool = False  # On the command line, `memory` also covers what the process held before the run.
    code: int = 0  # Where `memory` is one run's share of such a budget: the most of it that libraries' code may take.
    part: Part | None = None
    cluster: Cluster["Options"] | None = None  # On a cluster's driver,
    share: WorkerShare["Options"] | None = None  # and on one of its workers.
    pool: ResourcePool | None = None  # Where it is one of several runs of a pipeline.
    notes: tuple[str, ...] = ()  # On how these were understood.

    @property
    def is_shared(self) -> bool:
        """Whether other machines may write the same output."""
        return bool(self.part or self.cluster or self.share)

    @classmethod
    def parse(cls, given: Mapping[str, Any], *, writing: bool = False) -> "Options":
        """Check the options that a user gave. `part` and `cluster` are left to `headrace.cluster.options`."""
        known = (WriteArguments if writing else RunArguments).__optional_keys__
        checked = {}
        for name, value in given.items():
            if name not in known:
                guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, known, 1))
                guess = f" Headrace chooses {_CHOSEN[name]}." if name in _CHOSEN else guess
                raise UsageError(f"There is no option {name}.{guess} The options are {', '.join(sorted(known))}.")
            if value is not None and name not in ("part", "cluster"):
                checked[name] = _check(name, value)
        return cls(**checked)


def _check(name: str, value: Any) -> Any:
    if name in ("cpus", "gpus"):
        return whole_number(value, name, least=int(name == "cpus"))
    if name == "memory":
        return parse_size(value, name)
    if name == "stall":
        return positive_number(value, name)
    if name == "on_error":
        return one_of(value, name, ("raise", "skip"))
    return bool(one_of(value, name, (True, False)))


def whole_number(value: Any, name: str, *, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or operator.index(value) < least:
        raise UsageError(f"{name} is {value!r}. Give a whole number, {least} or more.")
    return operator.index(value)


def positive_number(value: Any, name: str) -> float:
    unfit = isinstance(value, bool) or (isinstance(value, int) and value.bit_length() > 1023)  # For a float.
    if unfit or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise UsageError(f"{name} is {value!r}. Give a number above zero.")
    return float(value)


def gpu_share(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise UsageError(
            f"gpus is {value!r}. Give 1 for a device to itself, or a fraction such as 0.5 to share one. "
            "A stage's items are spread over all the run's devices."
        )
    return float(value)


def one_of(value: Any, name: str, choices: Collection[Any]) -> Any:
    if value not in tuple(choices):
        raise UsageError(f"{name} is {value!r}. Give one of {', '.join(map(repr, choices))}.")
    return value


@dataclass(frozen=True)
class Allowance:
    """The CPUs and the memory that a run may use."""

    cpus: int
    memory: int
    memory_source: str | None  # The limit that a default budget came from.

    @classmethod
    def of(cls, options: Options, trace: Trace) -> "Allowance":
        cpus, memory = cpu_limit(), memory_limit()
        if options.cpus and options.cpus > cpus.amount:
            trace.warn(
                f"cpus={options.cpus} is more than the {count(cpus.amount, 'CPU')} that this job has ({cpus.source}), "
                "so workers will take turns."
            )
        if options.memory is None:
            return cls(options.cpus or cpus.amount, int(memory.amount * _DEFAULT_SHARE), memory.source)
        if options.memory > memory.amount:
            trace.note(f"The budget is above the {format_size(memory.amount)} that is left ({memory.source}).")
        return cls(options.cpus or cpus.amount, options.memory, None)
