"""Gives every rank as many steps where ranks have different numbers of values, as after `filter` or `pack`.

    rank 0 has  a b c d e f        rank 0 takes  a b c e
    rank 1 has  x y                rank 1 takes  x y d f

A rank takes its own values while it has any. After that, it is sent those of the ranks that still have some. The epoch
ends when there are too few for one more step on every rank. So no value comes twice, and fewer than `world` are left
out. Who takes what depends on the ranks' totals alone, and never on timing.

Ranks agree on a run of steps at a time. Each tells the others how many values it holds, and its place in its data, so
that any rank's state can resume them all.
"""

import collections
import contextlib
import functools
import json
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

from headrace.datasets.chunks import Cursor, Mark, State, StreamChunk, StreamChunks
from headrace.datasets.ordering import Membership
from headrace.datasets.process_group import PATIENCE_SECONDS, Messages, RankLeft, SideGroup
from headrace.datasets.stream import Stream
from headrace.engine.sizes import size_of
from headrace.errors import InputError

_MOST_STEPS, _MOST_BYTES = 64, 16 << 20  # That a rank holds in reserve, so that one message covers many steps.
_MOST_GROUPS = 8  # For one loop, so that a network that fails each of them is given up on.
_WAY_OUT = 'For a loop that only some ranks run, use shard(mode="eval"), or leave shard out.'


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

    def __init__(self, reserve: Reserve, member: Membership, name: str, step: int, stream: Stream) -> None:
        self._reserve, self._member, self._name, self._step = reserve, member, name, step
        self._trace, self._seeds = stream.relay.notes, stream.draw_seeds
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
