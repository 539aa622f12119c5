"""The one tiered allreduce: reduce-scatter down the tiers, allreduce in the last, allgather back up.

The settings only choose the tiers. Each back end carries out the steps in its own way.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

from kvstore_hvd.backends.group import Group, Peers

SHARD_ALIGNMENT = 128  # bytes


class Step(enum.Enum):
    REDUCE_SCATTER = enum.auto()
    ALLREDUCE = enum.auto()
    ALLGATHER = enum.auto()


class Tier(NamedTuple):
    peers: Peers  # this rank and those that it exchanges with, in the order of their shards
    owners: int  # the first so many get a shard: fewer than all only on hosts with unequal rank counts
    most_peers: int  # of this tier on any rank


def steps(tier_count: int) -> list[tuple[Step, int]]:
    """The steps of an allreduce, each with the index of its tier."""
    upper = range(tier_count - 1)
    return [
        *((Step.REDUCE_SCATTER, tier) for tier in upper),
        (Step.ALLREDUCE, tier_count - 1),
        *((Step.ALLGATHER, tier) for tier in reversed(upper)),
    ]


def flat_tiers(group: Group) -> list[Tier]:
    return [Tier(tuple(range(group.size)), group.size, group.size)]


def host_tiers(group: Group) -> list[Tier]:
    """Within the host, and then between the ranks that own the same shard."""
    if len(group.hosts) in (1, group.size):
        return flat_tiers(group)
    return tiers_by_host(group, min(map(len, group.hosts)))


def tiers_by_host(group: Group, owners: int) -> list[Tier]:
    """Two tiers, in which the first so many ranks of each host talk to the other hosts."""
    across = group.cross if group.local_position < owners else (group.position,)
    return [
        Tier(group.local, owners, max(map(len, group.hosts))),
        Tier(across, len(across), len(group.hosts)),
    ]


def sized_tiers(group: Group, sizes: Sequence[int]) -> list[Tier]:
    """Tiers of the given sizes, nearest ranks first. A process set that they do not fit is flat."""
    if math.prod(sizes) != group.size:
        return flat_tiers(group)
    order = [position for host in group.hosts for position in host]
    place, stride, tiers = order.index(group.position), 1, []
    for size in sizes:
        first = place - place // stride % size * stride
        if size > 1:
            tiers.append(Tier(tuple(order[first : first + size * stride : stride]), size, size))
        stride *= size
    return tiers or flat_tiers(group)
