"""Gives every rank as many steps where ranks have different numbers of values, as after `filter` or `pack`.

    rank 0 has  a b c d e f        rank 0 takes  a b c e
    rank 1 has  x y                rank 1 takes  x y d f

A rank takes its own values while it has any. After that, it is sent those of the ranks that still have some. The epoch
ends when there are too few for one more step on every rank. So no value comes twice, and fewer than `world` are left
out. Who takes what depends on the ranks' totals alone, and never on timing.

Ranks agree on a run of steps at a time. Each tells the others how many values it holds, and its place in its data, so
that any rank's state can resume them all. `EqualSteps` is one rank's loop.

The messages go through a `SideGroup`, a gloo group of the loop's own, so that they cannot cross the training's
collectives. It is built straight on the default group's store. `torch.distributed.new_group` would need every rank to
call it in the same order, and would renumber the user's own groups where one rank loops alone.

Ranks meet on a roster in that store, and build the group only once all are waiting at the same step. A rank that has
waited for `PATIENCE_SECONDS` takes steps by itself meanwhile, and records how many, so that a late one does the same.
"""

import collections
import contextlib
import datetime
import functools
import importlib
import itertools
import json
import os
import pickle
import random
import struct
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from headrace.datasets.nodes import Cursor, Mark, State, StreamChunk, StreamChunks
from headrace.datasets.ordering import Membership
from headrace.datasets.physical_plan import PhysicalPlan
from headrace.engine.sizes import size_of
from headrace.errors import InputError, UsageError
from headrace.system import compat, launchers

PATIENCE_SECONDS = 20.0
_TIMEOUT = datetime.timedelta(minutes=30)  # As for torch's own collectives.
_LONGEST_PAUSE_SECONDS = 0.05
_LENGTH_BYTES = 8
_HEADER = struct.Struct("<qq")  # A message's number, and the length of its text.
_inherited: list[Any] = []  # Process groups that came with a fork. Their sockets are the parent's.
_MOST_STEPS, _MOST_BYTES = 64, 16 << 20  # That a rank holds in reserve, so that one message covers many steps.
_MOST_GROUPS = 8  # For one loop, so that a network that fails each of them is given up on.
_WAY_OUT = 'For a loop that only some ranks run, use shard(mode="eval"), or leave shard out.'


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


class Steps(NamedTuple):
    values: list[Any]
    after: Callable[[int], Cursor]  # The place once so many of them, one or more, have been consumed.


class Reserve:
    """The values that a rank has read and not yet given. A failure is raised only when its place is reached."""

    def __init__(self, chunks: StreamChunks, start: State) -> None:
        self.count, self.ended, self.value_bytes = 0, False, 1
        self.mark: Mark = lambda: start  # The state after what has been taken.
        self._chunks, self._held, self._taken = chunks, collections.deque[StreamChunk](), 0
        self._problem: Exception | None = None

    def fill(self, needed: int, wanted: int = 0) -> int:
        """Read until it holds `needed` values, and on to `wanted` unless that fails. Return how many it holds."""
        while self.count < max(needed, wanted) and not self.ended and not self._problem:
            try:
                self._held.append(chunk := next(self._chunks))
            except StopIteration:
                self.ended = True
            except Exception as error:
                self._problem = error
            else:
                self.count, self.value_bytes = self.count + len(chunk.values), size_of(chunk.values[0]) or 1
                del chunk
        if self._problem and self.count < needed:
            raise self._problem
        return self.count

    def take(self, most: int) -> tuple[list[Any], Callable[[int], State]]:
        """Return one or more values, and a function that gives the state after so many of them."""
        start, (_, values, after) = self._taken, self._held[0]
        stop = self._taken = min(start + most, len(values))
        taken, values[start:stop] = values[start:stop], [None] * (stop - start)
        self.count, self.mark = self.count - len(taken), functools.partial(after, stop)
        if stop == len(values):
            self._held.popleft()
            self._taken = 0
        return taken, lambda count: after(start + count)

    def skip(self, count: int) -> None:
        while count and self.fill(1):
            count -= len(self.take(count)[0])


class EqualSteps:
    """One loop of one rank, in step with the same loop of the others."""

    def __init__(self, reserve: Reserve, member: Membership, name: str, step: int, physical_plan: PhysicalPlan) -> None:
        self._reserve, self._member, self._name, self._step = reserve, member, name, step
        self._trace, self._seeds = physical_plan.relay.notes, physical_plan.draw_seeds
        self._first_step = step
        self._groups = 0  # That this loop has been in.

    def steps(self) -> Generator[Steps, None, None]:
        """Yield the rest of the epoch. Once another rank has left, this one goes on with its own values."""
        while True:
            groups_before = self._groups
            try:
                group = SideGroup(self._member, self._name, patient=not groups_before)
                with contextlib.closing(group):
                    if (yield from self._until_all_meet(group)):
                        self._groups += 1
                        yield from self._in_step(group)
                return
            except RankLeft as why:
                self._trace.warn(
                    f"Rank {self._member.rank} goes on by itself from step {self._step}, because another rank left "
                    f"the loop or cannot be reached ({str(why).strip().splitlines()[0]:.200}). {_WAY_OUT}"
                )
                # The rank may come back, as when it only looked at a first batch with another loader.
                if self._groups in (groups_before, _MOST_GROUPS):
                    break
        while self._reserve.fill(1):
            yield self._own(self._reserve.count)

    def _until_all_meet(self, group: SideGroup) -> Generator[Steps, None, bool]:
        """Yield the steps that this rank takes by itself. Return whether the others came before its values ended."""
        reserve = self._reserve
        while True:
            if group.meet(self._step, has_value=bool(reserve.fill(1))):
                return True
            if reserve.count:
                yield self._own(1)
            elif group.all_present:
                raise InputError(
                    f"Rank {group.rank} began this loop more than {PATIENCE_SECONDS:.0f} s after another, and has too "
                    "few values to catch up. Call torch.distributed.barrier() before the loop."
                )
            else:
                if not self._groups:
                    self._trace.warn(
                        f"Rank {group.rank} waited {PATIENCE_SECONDS:.0f} s for the other ranks to begin the same "
                        f"epoch, and then gave its own share alone. {_WAY_OUT}"
                    )
                return False

    def _in_step(self, group: SideGroup) -> Generator[Steps, None, None]:
        reserve, depth = self._reserve, 1
        while True:
            reserve.fill(depth)
            state = json.dumps([reserve.mark(), self._seeds()], separators=(",", ":")).encode()
            messages = group.gather(2 * reserve.count + reserve.ended, state)
            counts, ended = (messages.numbers // 2).tolist(), (messages.numbers % 2).tolist()
            if agreed := min(counts):
                given = 0
                while given < agreed:
                    values, after = reserve.take(agreed - given)
                    before, given, self._step = given, given + len(values), self._step + len(values)
                    yield Steps(values, functools.partial(_after_agreed, messages, group.rank, after, before))
                    del values
                    # It grows slowly, so that the first steps do not wait for it.
                    grown = 1 + (self._step - self._first_step) // 4
                    reserve.fill(0, min(grown, _MOST_STEPS, _MOST_BYTES // reserve.value_bytes))
            elif (owners := owners_of_step(counts, ended, self._step)) is None:
                depth *= 2
            elif owners:
                yield self._shared_step(group, messages, owners)
            else:
                group.finish()
                if sum(counts) and not self._step:
                    self._trace.warn(f"The pipeline gives fewer values than its {group.world} ranks, so none took any.")
                return

    def _shared_step(self, group: SideGroup, messages: Messages, owners: Sequence[int]) -> Steps:
        """Return a step in which some ranks take another's value."""
        reserve, rank = self._reserve, group.rank
        self._trace.note("Ranks that ran out of values took those of the others, so that all took as many steps.")
        if owners[rank] == rank:
            values = reserve.take(1)[0]
            takers = [taker for taker, owner in enumerate(owners) if owner == rank != taker]
            group.send({taker: reserve.take(1)[0][0] for taker in takers})
        else:
            values = [group.receive(owners[rank])]
        mark, taken = reserve.mark, collections.Counter(owners)
        self._step += 1
        return Steps(values, lambda _: _cursor(messages, rank, mark(), taken.__getitem__))

    def _own(self, most: int) -> Steps:
        values, after = self._reserve.take(most)
        self._step += len(values)
        return Steps(values, lambda count: Cursor(after(count)))


def owners_of_step(counts: Sequence[int], ended: Sequence[int], step: int) -> list[int] | None:
    """Return whose value each rank takes, given how many each holds and whether that is all it has.

    The list is empty where there are too few values for a step. It is None where ranks must first read further.
    """
    owners, takers = list(range(len(counts))), [rank for rank, count in enumerate(counts) if not count]
    held = 1
    while takers:
        if any(count <= held and not is_all for count, is_all in zip(counts, ended, strict=True)):
            return None
        if not (givers := [rank for rank, count in enumerate(counts) if count > held]):
            return []
        first = step % len(givers)  # They take turns.
        for giver in (givers[first:] + givers[:first])[: len(takers)]:
            owners[takers.pop()] = giver
        held += 1
    return owners


def _after_agreed(messages: Messages, rank: int, after: Callable[[int], State], before: int, count: int) -> Cursor:
    return _cursor(messages, rank, after(count), lambda _: before + count)


def _cursor(messages: Messages, rank: int, at: State, taken: Callable[[int], int]) -> Cursor:
    """Return this rank's exact place. Each other's is the one that it last told, and how many it has taken since."""
    told = (json.loads(messages.text(peer)) for peer in range(len(messages.numbers)))
    peers = [[state, taken(peer), seeds] for peer, (state, seeds) in enumerate(told)]
    peers[rank][:2] = at, 0
    return Cursor(at, 0, peers)
