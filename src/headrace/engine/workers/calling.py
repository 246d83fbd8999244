"""Calls the functions that need their values' keys: those that take one, draw by it, or get a batch's members."""

import contextlib
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from headrace.engine.plan import Stage


class _MemberFailed(Exception):
    def __init__(self, key: Any, error: BaseException) -> None:
        self.key, self.error = key, error


def with_keys(
    stage: Stage,
    function: Callable[..., Any],
    keys: Sequence[Any],
    seed: tuple[int, ...],
    reseed: Callable[[str], None] | None = None,
) -> Callable[[Any], Any]:
    """Return a function of one value, to be called once for each of `keys` in turn. `reseed` is told each key first."""
    if stage.rng is None and not stage.grouped and not stage.takes_key and not reseed:
        return function
    upcoming = iter(keys)

    def call(key: Any, value: Any) -> Any:
        if reseed:
            reseed(_path_of(key))
        if stage.takes_key:
            return function(key, value)
        return function(value) if stage.rng is None else function(value, generator((*seed, stage.rng), key))

    def call_within(values: Sequence[Any]) -> list[Any]:
        members, results = next(upcoming).members, []
        if stage.takes_groups:
            with contextlib.suppress(Exception):  # One at a time, below, finds the member that is to blame.
                rngs = [None if stage.rng is None else generator((*seed, stage.rng), key) for key in members]
                return function.of_group(values, rngs)  # type: ignore[attr-defined, no-any-return]
        for key, value in zip(members, values, strict=True):
            try:
                results.append(call(key, value))
            except Exception as error:
                raise _MemberFailed(key, error) from None
        return results

    return call_within if stage.grouped else lambda value: call(next(upcoming), value)


def blame(key: Any, error: BaseException) -> tuple[Any, BaseException]:
    return (error.key, error.error) if isinstance(error, _MemberFailed) else (key, error)


def generator(seed: tuple[int, ...], key: Any) -> Any:
    """Return the generator for `rng=True`. Users' results rest on this, so it never changes."""
    import numpy as np

    text = f"{','.join(map(str, seed))}:{_path_of(key)}"
    entropy = hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=16)
    return np.random.Generator(np.random.PCG64(int.from_bytes(entropy.digest(), "little")))


def _path_of(key: Any) -> str:
    return "/".join(map(str, key)) if isinstance(key, tuple) else str(key)
