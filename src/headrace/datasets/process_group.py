"""A gloo group of its own for one loop over a loader, so that its messages cannot cross the training's collectives.

It is built straight on the default group's store. `torch.distributed.new_group` would need every rank to call it in
the same order, and would renumber the user's own groups where one rank loops alone.

Ranks meet on a roster in that store, and build the group only once all are waiting at the same step. A rank that has
waited for `PATIENCE_SECONDS` takes steps by itself meanwhile, and records how many, so that a late one does the same.
"""

import contextlib
import datetime
import importlib
import itertools
import json
import os
import pickle
import random
import struct
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from headrace.datasets.ordering import Membership
from headrace.errors import UsageError
from headrace.system import compat, launchers

PATIENCE_SECONDS = 20.0
_TIMEOUT = datetime.timedelta(minutes=30)  # As for torch's own collectives.
_LONGEST_PAUSE_SECONDS = 0.05
_LENGTH_BYTES = 8
_HEADER = struct.Struct("<qq")  # A message's number, and the length of its text.
_inherited: list[Any] = []  # Process groups that came with a fork. Their sockets are the parent's.


class RankLeft(Exception):
    """Another rank has left the loop, has failed, or cannot be reached."""


@dataclass(frozen=True)
class _Roster:
    meeting: int = 0  # How many groups have been built under this name.
    present: int = 0  # A bit for each rank that is in the loop,
    waiting: int = 0  # and for each that is waiting for the others.
    unagreed: int = 0  # The steps that every rank takes by itself first.


class SideGroup:
    """One rank's end of the group. `name` is the same on every rank for the same loop."""

    def __init__(self, member: Membership, name: str, *, patient: bool) -> None:
        torch = importlib.import_module("torch")

        self.rank, self.world = member.rank, member.world
        self.all_present = False  # As of the last call of `meet`.
        self._torch, self._bit, self._everyone = torch, 1 << member.rank, (1 << member.world) - 1
        prefix = f"headrace/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{name}"
        try:
            store = torch.distributed.PrefixStore(prefix, _store_of(member))
            self._store = torch.distributed.PrefixStore(f"replica {_replica_of(member, store)}", store)
        except RuntimeError as error:
            raise RankLeft(str(error)) from error
        self._text_bytes, self._patient = 64, patient
        self._group: Any = None
        self._pid = os.getpid()

    def meet(self, step: int, *, has_value: bool) -> bool:
        """Wait for the other ranks and return True, or return False if this rank is to take `step` by itself."""
        if self._group:
            return True
        try:
            if (meeting := self._wait_on_roster(step, has_value=has_value)) is None:
                return False
            distributed = self._torch.distributed
            store = distributed.PrefixStore(str(meeting), self._store)
            self._group = distributed.ProcessGroupGloo(store, self.rank, self.world, _TIMEOUT)
        except RuntimeError as error:
            raise RankLeft(str(error)) from error
        return True

    def gather(self, number: int, text: bytes) -> "Messages":
        """Return every rank's number and short text. It takes one collective, and another when a text has grown."""
        while True:
            size = _HEADER.size + self._text_bytes
            ours = bytearray((_HEADER.pack(number, len(text)) + text)[:size].ljust(size, b"\0"))
            slots = np.empty((self.world, size), np.uint8)
            outputs = list(self._torch.from_numpy(slots).unbind())
            self._complete("allgather", [outputs], [self._tensor(ours)])
            messages = Messages(slots)
            if (longest := int(messages.lengths.max())) <= self._text_bytes:
                return messages
            self._text_bytes = -(-2 * longest // _HEADER.size) * _HEADER.size

    def send(self, values: Mapping[int, Any]) -> None:
        """Send each value to the rank that is its key."""
        import cloudpickle

        for rank, value in values.items():
            try:
                pickled = cloudpickle.dumps(value)
            except Exception as error:
                raise UsageError(
                    f"Rank {rank} has run out, and a value for it from rank {self.rank} cannot be pickled ({error}). "
                    "Give values that can be, or pass loader(steps=N)."
                ) from error
            for part in (len(pickled).to_bytes(_LENGTH_BYTES, "little"), pickled):
                self._complete("send", [self._tensor(bytearray(part))], rank, 0)

    def receive(self, rank: int) -> Any:
        def read(size: int) -> bytearray:
            buffer = bytearray(size)
            self._complete("recv", [self._tensor(buffer)], rank, 0)
            return buffer

        return pickle.loads(read(int.from_bytes(read(_LENGTH_BYTES), "little")))

    def finish(self) -> None:
        """Wait until every rank has had the last message, which closing the connections could otherwise discard."""
        with contextlib.suppress(RankLeft):
            self.gather(0, b"")

    def close(self) -> None:
        """Leave the roster and the group. Ranks that are waiting for this one are then told."""
        if os.getpid() != self._pid:
            _inherited.append(self._group)  # Its destructor would wait for threads that only the parent has.
        elif self._group:
            self._group = None
        else:
            with contextlib.suppress(RuntimeError):
                self._update(self._without_us)

    def _wait_on_roster(self, step: int, *, has_value: bool) -> int | None:
        """Return the number of the meeting at which all ranks have gathered, or None if `step` is unagreed."""

        def arrive(roster: _Roster) -> _Roster:
            roster = replace(roster, present=roster.present | self._bit)
            if step > roster.unagreed:
                roster = replace(roster, waiting=0, unagreed=step)
            if step < roster.unagreed:
                return roster
            if not (self._patient or roster.present == self._everyone):
                return give_up(roster)
            waiting = roster.waiting | self._bit
            return _Roster(roster.meeting + 1) if waiting == self._everyone else replace(roster, waiting=waiting)

        def give_up(roster: _Roster) -> _Roster:
            """Without a value, this rank's loop ends, and it takes no step that the others must match."""
            return replace(roster, waiting=0, unagreed=step + 1) if has_value else self._without_us(roster)

        def look(roster: _Roster) -> _Roster:
            if roster.meeting != before.meeting or not roster.waiting & self._bit:
                return roster
            # Ranks that are in the loop will come. And the others' first step needs a rank that has nothing at all.
            must_wait = roster.present == self._everyone or not (has_value or step)
            patience = _TIMEOUT.total_seconds() if must_wait else PATIENCE_SECONDS
            return give_up(roster) if time.monotonic() - arrived > patience else roster

        arrived = time.monotonic()
        before, roster = self._update(arrive)
        pause = 0.0005
        while roster.meeting == before.meeting and roster.waiting & self._bit:
            time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE_SECONDS))
            _, roster = self._update(look)
        self._patient, self.all_present = False, roster.present == self._everyone
        return before.meeting if roster.meeting != before.meeting else None

    def _without_us(self, roster: _Roster) -> _Roster:
        present = roster.present & ~self._bit
        return (
            replace(roster, present=present, waiting=roster.waiting & present) if present else _Roster(roster.meeting)
        )

    def _update(self, change: Callable[[_Roster], _Roster]) -> tuple[_Roster, _Roster]:
        """Change the roster atomically. Return it as it was, and as it now is."""
        # Unlike `get`, this does not wait for the key to exist.
        text, conflicts = self._store.compare_set("roster", "", _text_of(_Roster())).decode(), 0
        while True:
            before = _Roster(*(int(each, 16) for each in json.loads(text)[1:]))
            if (after := change(before)) == before:
                return before, after
            wanted = _text_of(after, self.rank)
            if (text := self._store.compare_set("roster", text, wanted).decode()) == wanted:
                return before, after
            if (conflicts := conflicts + 1) % 2 == 0:  # Many ranks arrive at once.
                time.sleep(random.SystemRandom().uniform(0, min(2 ** min(conflicts, 20), self.world) / 1000))

    def _tensor(self, buffer: bytearray) -> Any:
        return self._torch.from_numpy(np.frombuffer(buffer, np.uint8))

    def _complete(self, operation: str, *arguments: Any) -> None:
        try:
            getattr(self._group, operation)(*arguments).wait()
        except RuntimeError as error:
            problem = str(error)
        else:
            return
        self._group = None  # Closing our connections also tells the ranks that are waiting for us.
        raise RankLeft(problem)


class Messages:
    """The number and the text that each rank sent. A text is cut out only when it is asked for."""

    def __init__(self, slots: np.ndarray[Any, Any]) -> None:
        self._slots = slots
        self.numbers, self.lengths = slots.view("<i8")[:, :2].T

    def text(self, rank: int) -> bytes:
        return self._slots[rank, _HEADER.size : _HEADER.size + self.lengths[rank]].tobytes()


def _text_of(roster: _Roster, writer: int = -1) -> str:
    """Return the roster as text. It names its writer, who can then tell its own change from an equal one."""
    return json.dumps([writer, *(f"{number:x}" for number in vars(roster).values())])


def _replica_of(member: Membership, store: Any) -> int:
    """Return how many other processes asked for this shard before this one did.

    Under tensor parallelism, several processes read each shard. The first reader of every shard makes one group, the
    second another, and so on. All these groups take the same values, so it does not matter who is in which.
    """
    if member.process is None:
        return 0
    ours = str(member.process)
    claims = (
        store.compare_set(f"{member.rank} of {member.world}/{replica}", "", ours) for replica in itertools.count()
    )
    return next(replica for replica, claim in enumerate(claims) if claim.decode() == ours)


def _store_of(member: Membership) -> Any:
    """Return the default group's store, through a connection of our own in a child of the rank's process."""
    torch, group = importlib.import_module("torch"), launchers.process_group()
    if group and not launchers.dataloader_worker() and not any(group is each for each in _inherited):
        return compat.default_store()
    if not member.store:
        raise RankLeft("the process group's store cannot be reached from a child process")
    location, port = member.store
    if port is None:
        return torch.distributed.FileStore(location, -1)
    patience = datetime.timedelta(seconds=PATIENCE_SECONDS)
    store = torch.distributed.TCPStore(location, port, timeout=patience, wait_for_workers=False)
    store.set_timeout(_TIMEOUT)
    return store


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited.append(launchers.process_group()))
