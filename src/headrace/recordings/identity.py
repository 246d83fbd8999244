"""The fingerprint of a recording's write: digests of all that its samples depend on."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from headrace.checkpoint.fingerprints.digests import CodeIdentity, digest
from headrace.checkpoint.sink import Fingerprint
from headrace.errors import InputError
from headrace.recordings.chain import Chain, code_digests
from headrace.recordings.metadata import DESCRIPTIVE
from headrace.recordings.source import Relabelled
from headrace.recordings.steps.base import SignalStep

# Raise this with any change to the kernels or the grid that can alter a byte, so that no output mixes old and new.
_ARITHMETIC = 1


class ChainIdentity(NamedTuple):
    fingerprint: Fingerprint
    former: Fingerprint  # What an earlier Headrace gave the same job.
    code: list[CodeIdentity]


def identify(chain: Chain, storage: Any) -> ChainIdentity:
    """Return the identity of writing a chain. `storage` is JSON for how its samples are stored."""
    code = {step: CodeIdentity(step.code) for step in chain.unversioned if step.code}

    def fingerprint(digests: dict[SignalStep, str]) -> Fingerprint:
        token = code_digests.set(digests)
        try:
            steps = digest([chain.recipe(), _ARITHMETIC])
            return {"input": _input_digest(chain), "steps": steps, "format": digest(storage)}
        finally:
            code_digests.reset(token)

    present = {step: each.digest for step, each in code.items()}
    former = {step: each.former_digest for step, each in code.items()}
    ours = fingerprint(present)
    return ChainIdentity(ours, ours if former == present else fingerprint(former), list(code.values()))


def _input_digest(chain: Chain) -> str:
    metadata = {name: value for name, value in chain.source.metadata.to_json().items() if name not in DESCRIPTIVE}
    del metadata[
        "probe"
    ]  # Its annotations vary with probeinterface's version. What we use of it is in the other metadata.
    labelled = (source for source in chain.walk() if not source.parts or isinstance(source, Relabelled))
    if all(source.metadata.start_time is None or source.clock for source in labelled):
        metadata.pop("start_time", None)  # It follows from the files and the steps.
    with _reading(chain):
        return digest([chain.source.identity(), metadata])


def files_digest(chain: Chain) -> str:
    """Return a digest of the input files alone, since running a function may change what that has captured."""
    with _reading(chain):
        return digest([source.identity() for source in chain.walk() if source.files and not source.parts])


@contextlib.contextmanager
def _reading(chain: Chain) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or chain.name}: {error.strerror}.") from error
