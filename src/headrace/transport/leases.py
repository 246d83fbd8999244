"""Ties a block of the arena to the arrays that view it, and says when the last of them is gone.

That happens in any thread, at any moment, even inside the channel's own code, so it takes no lock and never waits.
"""

import os
from collections import deque
from collections.abc import Callable
from typing import Any

from headrace.system.shared_memory import SharedMapping
from headrace.transport.arena import ArenaBlock, Descriptor
from headrace.transport.links import quiet_at_exit
from headrace.transport.pickling import numpy

Release = Callable[[ArenaBlock, SharedMapping], None]


class _Fork:
    """A forked child, which inherited every view. It holds a pipe open until it ends or runs another program."""

    def __init__(self) -> None:
        self._reader: Descriptor | None = None
        self.writer: Descriptor | None = None
        try:
            self._reader, self.writer = map(Descriptor, os.pipe())
        except OSError:  # With no descriptor to spare, the child counts as running for ever.
            return
        os.set_blocking(self._reader.number, False)

    def running(self) -> bool:
        try:
            return self._reader is None or bool(os.read(self._reader.number, 1))
        except BlockingIOError:
            return True


_live: dict[int, list[_Fork]] = {}  # For each lease that this process made, the children that inherited it.
_postponed: deque[tuple[list[_Fork], Release, ArenaBlock, SharedMapping]] = deque()
_forking: list[_Fork] = []
_inherited: list[_Fork] = []


class _LeasedBlock:
    __slots__ = ("__array_interface__", "_block", "_mapping", "_release")

    def __init__(self, block: ArenaBlock, mapping: SharedMapping, size: int, release: Release) -> None:
        address = mapping.address + block.offset
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
        self._block, self._mapping, self._release = block, mapping, release
        _live[id(self)] = []

    @quiet_at_exit
    def __del__(self) -> None:
        forks = _live.pop(id(self), None)
        if forks is None:  # Inherited: the block is the parent's to release.
            return
        if forks:
            _postponed.append((forks, self._release, self._block, self._mapping))
        else:
            self._release(self._block, self._mapping)
        # The oldest are tried until one must still wait, which goes to the back.
        while _postponed:
            try:
                entry = forks, release, block, mapping = _postponed.popleft()
            except IndexError:
                return
            if any(fork.running() for fork in forks):
                _postponed.append(entry)
                return
            release(block, mapping)


def lease(block: ArenaBlock, mapping: SharedMapping, size: int, release: Release) -> Any:
    """Return a block's first bytes as an array. `release` is called once nothing views them, here or in a fork."""
    return numpy().asarray(_LeasedBlock(block, mapping, size, release))


def _before_fork() -> None:
    if leases := list(_live.values()):
        ended = {fork for fork in set().union(*leases) if not fork.running()}
        _forking.append(fork := _Fork())
        for forks in leases:
            forks[:] = [*(earlier for earlier in forks if earlier not in ended), fork]


def _in_parent() -> None:
    if _forking:
        _forking.pop(0).writer = None


def _in_child() -> None:
    _inherited.extend(_forking)
    _forking.clear()
    _live.clear()
    _postponed.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
