"""Holds very many names in little memory, as hashes."""

import bisect
import hashlib
from collections.abc import Iterable

import numpy as np


def name_hash(name: str) -> int:
    """Return 64 bits that stand for a name, in any process."""
    return int.from_bytes(hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest(), signed=True)


class NameSet:
    """A set of names that takes 8 bytes for each, and cannot list them."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.hashes = np.fromiter(map(name_hash, names), np.int64)
        self.hashes.sort()

    def __len__(self) -> int:
        return len(self.hashes)

    def __contains__(self, name: str) -> bool:
        hashes = self.hashes.data  # A view, which indexes faster than the array.
        at = bisect.bisect_left(hashes, wanted := name_hash(name))
        return at < len(hashes) and hashes[at] == wanted

    def repeated(self) -> set[int]:
        """Return the hashes of the names that were given more than once."""
        return set(self.hashes[1:][self.hashes[1:] == self.hashes[:-1]].tolist())
