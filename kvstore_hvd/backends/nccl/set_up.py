"""What goes wrong while NCCL's ranks find each other, in words that name the remedy."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence

from kvstore_hvd.backends.group import Group
from kvstore_hvd.backends.nccl.cuda import Cuda

_SECONDS = 600.0


class SetUpLimit:
    """Peers connect inside whichever call first needs them, so the limit is around every call."""

    def __init__(self, seconds: float, clock: Callable[[], float]) -> None:
        self._seconds, self._clock = seconds or _SECONDS, clock
        self._under_way: tuple[float, Group] | None = None
        self._call: tuple[object, float] = None, 0.0  # a launch's, and when it was first seen

    @contextlib.contextmanager
    def around(self, group: Group) -> Iterator[None]:
        self._under_way = self._clock(), group
        try:
            yield
        finally:
            self._under_way = None

    def overdue(self, call: object, its_group: Group | None) -> str:
        """For the watchdog. `call` identifies the call that a launch is in now, if any."""
        if call != self._call[0]:
            self._call = call, self._clock()
        under_way = (self._call[1], its_group) if its_group else self._under_way
        if under_way is None or self._clock() - under_way[0] <= self._seconds:
            return ""
        return (
            f"NCCL's set-up among ranks {list(under_way[1].ranks)} has not ended after {self._seconds:g} s. "
            "Set NCCL_DEBUG=INFO to see where it waits, and NCCL_SOCKET_IFNAME to a network that all hosts "
            "share."
        )


def places_of(cuda: Cuda, devices: Sequence[int]) -> set[tuple[str, str]]:
    """What NCCL tells the GPUs of one host apart by. Their numbers depend on CUDA_VISIBLE_DEVICES."""
    return {(os.environ.get("NCCL_HOSTID", ""), cuda.bus_id(device)) for device in devices}


def shared_gpu(group: Group, places: Sequence[set[tuple[str, str]]]) -> str:
    """The message for ranks that use the same GPU, if any do. `places` is by member."""
    for host in group.hosts:
        for place in sorted(set().union(*(places[member] for member in host))):
            ranks = [group.ranks[member] for member in host if place in places[member]]
            if len(ranks) > 1:
                return (
                    f"Ranks {ranks} use the same GPU ({place[1]}), which NCCL refuses. Give each rank its "
                    "own, usually with mx.gpu(hvd.local_rank()), and start no more ranks on a host than it "
                    "has GPUs."
                )
    return ""
