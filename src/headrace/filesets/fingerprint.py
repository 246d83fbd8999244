"""Says what code a `write_each` runs. What a stage needs, and where it runs, change no result."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from headrace.checkpoint.fingerprints.digests import CodeIdentity, digest
from headrace.engine.plan import Stage
from headrace.engine.reads import Reads
from headrace.engine.trace import Trace


class Code(NamedTuple):
    digest: str
    former_digest: str  # What an earlier Headrace gave the same code.
    functions: Sequence[CodeIdentity]  # Those that have no version.

    @property
    def reads(self) -> Reads:
        """The files, variables and packages that the code names."""
        return {key: seen for function in self.functions for key, seen in function.reads.items()}

    @property
    def patterns(self) -> list[str]:
        return [pattern for function in self.functions for pattern in function.patterns]

    @property
    def unidentified(self) -> str | None:
        return next((name for function in self.functions for name in function.unidentified), None)


def code_of(
    stages: Sequence[Stage], save: Callable[..., Any], version: str | None, seed: tuple[int, ...], trace: Trace
) -> Code:
    """Identify the stages and `save`, which `version` stands for."""
    functions: list[CodeIdentity] = []

    def identity(function: Any, version: str | None) -> tuple[Any, Any]:
        if version is not None:
            return (["version", version],) * 2
        functions.append(code := CodeIdentity(function))
        for name in code.without_source:
            trace.note(f"{name} has no source, so it is known by its bytecode, which an upgrade of Python changes.")
        return code.digest, code.former_digest

    of_stages, of_save = [identity(stage.function, stage.version) for stage in stages], identity(save, version)

    def whole(which: int) -> str:
        pairs = zip(stages, of_stages, strict=True)
        steps = [[stage.kind, both[which], stage.rng is not None and [*seed, stage.rng]] for stage, both in pairs]
        return digest([*steps, [of_save[which]]])

    return Code(whole(0), whole(1), functions)
