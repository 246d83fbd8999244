"""The fingerprint of a recording's write: digests of all that its samples depend on."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from headrace.checkpoint.fingerprints.digests import CodeIdentity, digest
from headrace.checkpoint.sink import Fingerprint
from headrace.errors import InputError
from headrace.recordings.metadata import DESCRIPTIVE
from headrace.recordings.source import Relabelled
from headrace.recordings.steps import MapStep

if TYPE_CHECKING:
    from headrace.recordings.chain import Chain

# Raise this with any change to the kernels or the grid that can alter a byte, so that no output mixes old and new.
_ARITHMETIC = 1
# While a job is identified, its functions' digests. Chains within other sources are reached only through `identity()`.
_digests: ContextVar[dict[MapStep, str] | None] = ContextVar("digests", default=None)


class ChainIdentity(NamedTuple):
    fingerprint: Fingerprint
    former: Fingerprint  # What an earlier Headrace gave the same job.
    code: list[CodeIdentity]


def identify(chain: "Chain", storage: Any) -> ChainIdentity:
    """Return the identity of writing a chain. `storage` is JSON for how its samples are stored."""
    code = {step: CodeIdentity(step.function) for step in chain.unversioned}

    def fingerprint(digests: dict[MapStep, str]) -> Fingerprint:
        token = _digests.set(digests)
        try:
            steps = digest([chain.recipe(), _ARITHMETIC])
            return {"input": _input_digest(chain), "steps": steps, "format": digest(storage)}
        finally:
            _digests.reset(token)

    present = {step: each.digest for step, each in code.items()}
    former = {step: each.former_digest for step, each in code.items()}
    ours = fingerprint(present)
    return ChainIdentity(ours, ours if former == present else fingerprint(former), list(code.values()))


def function_digest(step: MapStep) -> str:
    return (_digests.get() or {}).get(step) or CodeIdentity(step.function).digest


def _input_digest(chain: "Chain") -> str:
    metadata = {name: value for name, value in chain.source.metadata.to_json().items() if name not in DESCRIPTIVE}
    del metadata[
        "probe"
    ]  # Its annotations vary with probeinterface's version. What we use of it is in the other facts.
    labelled = (source for source in chain.walk() if not source.parts or isinstance(source, Relabelled))
    if all(source.metadata.start_time is None or source.clock for source in labelled):
        metadata.pop("start_time", None)  # It follows from the files and the steps.
    with _reading(chain):
        return digest([chain.source.identity(), metadata])


def files_digest(chain: "Chain") -> str:
    """Return a digest of the input files alone, since running a function may change what that has captured."""
    with _reading(chain):
        return digest([source.identity() for source in chain.walk() if source.files and not source.parts])


@contextlib.contextmanager
def _reading(chain: "Chain") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or chain.name}: {error.strerror}.") from error
