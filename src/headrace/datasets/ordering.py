"""What `shuffle` and `shard` mean: the order in which one rank reads a source in one epoch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from headrace.datasets.orders import Among, Base, Natural, Order, OrderSegment, Rounds, share_of
from headrace.datasets.permutation import Permutation, key_of
from headrace.datasets.windows import BlockLayout, windowed
from headrace.system import launchers

_ENDLESS = 1 << 60


def epoch_of_round(epoch: int, times: int | None, number: int) -> int:
    """Return the epoch whose order one round of a `repeat` has."""
    return epoch * (times or 1 << 20) + number


@dataclass(frozen=True)
class Shuffle:
    seed: int
    window: int | None


class Membership(NamedTuple):
    """A process's place in a torch.distributed process group."""

    rank: int
    world: int
    store: launchers.StoreAddress | None
    process: int | None = (
        None  # Its own rank, where `rank` and `world` are a shard's that other processes may have too.
    )


@dataclass(frozen=True)
class Shard:
    rank: int | None
    world: int | None
    equal: bool  # Whether the tail is dropped, so that all ranks take as many steps.
    # A DataLoader's spawned worker has no process group, so it learns of its parent's with the pickled pipeline.
    sender: Membership | None = field(default=None, repr=False, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.rank, self.world, self.equal, self.membership())

    def membership(self) -> Membership | None:
        """Return the place of this process in its process group, or in a DataLoader's worker that of its parent."""
        if group := launchers.process_group():
            return Membership(group.rank(), group.size(), launchers.store_address())
        if not launchers.dataloader_worker():
            return None
        if not self.sender and (address := launchers.store_address()):
            return Membership(*launchers.rank_and_world(), address)
        return self.sender

    def rank_and_world(self) -> tuple[int, int]:
        if self.rank is not None and self.world is not None:
            return self.rank, self.world
        if self.sender and (member := self.membership()):
            return member.rank, member.world
        return launchers.rank_and_world()

    def worker_and_workers(self) -> tuple[int, int]:
        """Return which of a DataLoader's workers this is, where they divide the rank's share, and else 0 of 1."""
        worker = launchers.dataloader_worker() if self.world is None else None
        return (worker.id, worker.workers) if worker and worker.iterable else (0, 1)


@dataclass(frozen=True)
class Ordering:
    shuffle: Shuffle | None = None
    shard: Shard | None = None
    fixed_share: bool = False  # The shard came first, so a rank has the same records in every epoch.
    rounds: int | None = 1  # Of a `repeat` that is done by arithmetic. None is endless.

    def total(self, length: int) -> int:
        """Return how many positions all the rounds have."""
        return length * (self.rounds or _ENDLESS // max(1, length))

    def place(self) -> tuple[int, int]:
        """Return the number of this process's share, and how many shares there are."""
        if not self.shard:
            return 0, 1
        (rank, world), (worker, workers) = self.shard.rank_and_world(), self.shard.worker_and_workers()
        return worker * world + rank, workers * world

    def window(self, layout: BlockLayout) -> int:
        return (self.shuffle and self.shuffle.window) or layout.default_window()

    def count(self, length: int, rank: int, world: int) -> int:
        """Return how many of `length` records a share has. Only ranks must be equal, not one rank's workers."""
        if self.shard and self.shard.equal:
            length -= length % max(1, world // self.shard.worker_and_workers()[1])
        start, stop = share_of(length, rank, world)
        return stop - start

    def order(
        self,
        length: int,
        layout: BlockLayout | None,
        epoch: int,
        place: tuple[int, int],
        earlier: Sequence[Sequence[int]],
        *,
        shares_blocks: bool = True,
    ) -> Order:
        """Return the records that one share has left to read in an epoch.

        `earlier` holds, for each number of ranks that has worked on this epoch, how many records each consumed.
        `shares_blocks` is false for the rest of an epoch that a state of the first release is in.
        """
        key = key_of(self.shuffle.seed, epoch) if self.shuffle else None
        if not layout and not self.fixed_share:
            # Ranks take turns, so what all of them have consumed is a prefix of one order, however many they are.
            rest = range(sum(world * consumed for world, consumed in earlier), self.total(length))
            turns = rest[place[0] :: place[1]][: self.count(len(rest), *place)]
            base_of = functools.partial(self._base_of_round, length, epoch)
            return Order([OrderSegment(base_of(0) if self.rounds == 1 else Rounds(length, base_of), turns)])

        def first_share(rank: int, world: int) -> Order:
            if layout:
                mixed = shares_blocks and world > 1
                return windowed(
                    layout, rank, world, self.window(layout), key, fixed_share=self.fixed_share, mixed=mixed
                )
            records = range(rank, length, world)
            base = Among(records, Permutation(len(records), key_of(key or 0, rank)))
            return Order([OrderSegment(base, range(len(records)))])

        share: Callable[[int, int], Order] = first_share
        left = length
        for world, consumed in earlier:
            unread = Order(stretch for rank in range(world) for stretch in share(rank, world).cut(consumed).stretches)
            share, left = _dividing(unread), unread.length
        return share(*place).cut(0, self.count(left, *place))

    def _base_of_round(self, length: int, epoch: int, number: int) -> Base:
        if not self.shuffle:
            return Natural()
        return Permutation(length, key_of(self.shuffle.seed, epoch_of_round(epoch, self.rounds, number)))


def _dividing(order: Order) -> Callable[[int, int], Order]:
    return lambda rank, world: order.cut(*share_of(order.length, rank, world))
