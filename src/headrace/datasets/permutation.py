"""Shuffles as arithmetic on positions. Saved states rest on these numbers, so they never change."""

import hashlib
import math

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_ROUNDS = 6
_SORTED = 1 << 14  # An order no longer than this is sorted whole, which is exactly uniform.
_PAGE = 1 << 15  # Positions that are worked out at once.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def key_of(*parts: int | str) -> int:
    """Return a key made of seeds and epochs. It is a digest, so that neighbouring ones have nothing in common."""
    return int.from_bytes(hashlib.blake2b(",".join(map(str, parts)).encode(), digest_size=8).digest(), "little")


def hashes(key: int, values: NDArray[np.integer]) -> NDArray[np.uint64]:
    """Return the SplitMix64 hash of each value, started from `key`."""
    mixed = values.astype(np.uint64)
    mixed *= _GOLDEN
    mixed += np.uint64(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def fractions(key: int, start: int, stop: int) -> NDArray[np.float64]:
    """Return a pseudo-random number in [0, 1) for each position."""
    return (hashes(key, np.arange(start, stop)) >> np.uint64(11)) * 2.0**-53


def shuffled(length: int, key: int) -> Indices:
    return np.argsort(hashes(key, np.arange(length)))  # The hash is one to one, so there are no ties to break.


class Permutation:
    """A permutation of any length in constant memory: a Feistel network on the two digits of a position."""

    def __init__(self, length: int, key: int) -> None:
        self.length, self._key = length, key
        self._pages: dict[int, Indices] = {}

    def at(self, positions: range) -> Indices:
        if not positions:
            return np.empty(0, np.int64)
        if self.length <= _SORTED:
            return self._page(0)[positions.start : positions.stop : positions.step]
        first, last = positions[0] // _PAGE, positions[-1] // _PAGE
        if positions.step > 8:  # Most of a page would be wasted.
            return self._permute(np.arange(positions.start, positions.stop, positions.step))
        pages = [self._page(number) for number in range(first, last + 1)]
        if positions.start <= last * _PAGE + _PAGE // 2 < positions.stop and (last + 1) * _PAGE < self.length:
            self._page(last + 1)  # One thread gets here. At the page's edge, several would each work out the next.
        whole, base = pages[0] if first == last else np.concatenate(pages), first * _PAGE
        return whole[positions.start - base : positions.stop - base : positions.step]

    def _page(self, number: int) -> Indices:
        pages = self._pages
        if (page := pages.get(number)) is None:
            if self.length <= _SORTED:
                page = shuffled(self.length, self._key)
            else:
                page = self._permute(np.arange(number * _PAGE, min((number + 1) * _PAGE, self.length)))
            self._pages = {**dict(list(pages.items())[-1:]), number: page}  # Replaced whole, since threads share it.
        return page

    def _permute(self, positions: Indices) -> Indices:
        across = math.isqrt(self.length - 1) + 1
        bases = [np.uint64(-(-self.length // across)), np.uint64(across)]
        digits = list(np.divmod(positions.astype(np.uint64), bases[1]))
        for turn in range(_ROUNDS):
            side, base = turn % 2, bases[turn % 2]
            moved = hashes(key_of(self._key, turn), digits[1 - side])
            moved >>= np.uint64(32)
            moved *= base
            moved >>= np.uint64(32)
            moved += digits[side]
            digits[side] = np.minimum(moved, moved - base)  # Modulo the base: where it is too small, this wraps round.
        result: Indices = (digits[0] * bases[1] + digits[1]).view(np.int64)
        if len(outside := np.flatnonzero(result >= self.length)):  # The grid has a few more cells than there are items.
            result[outside] = self._permute(result[outside])
        return result
