"""Context maps: a communicator, a stream and a fusion buffer for each of an ordered tuple of devices."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kvstore_hvd.backends import mpi
from kvstore_hvd.backends.group import Group
from kvstore_hvd.backends.nccl.api import Nccl, Seat
from kvstore_hvd.backends.nccl.cuda import Cuda
from kvstore_hvd.backends.nccl.layout import round_up
from kvstore_hvd.backends.nccl.packer import Packer
from kvstore_hvd.backends.nccl.plan import Link
from kvstore_hvd.backends.nccl.set_up import places_of, shared_gpu
from kvstore_hvd.backends.nccl.worker import Worker
from kvstore_hvd.errors import CollectiveError
from kvstore_hvd.settings import Settings

Devices = tuple[tuple[int, ...], ...]  # by member

_BUFFER_STEP = 2**21


class _Growing:
    """Device memory that doubles as need be, though past `most` only to the size asked for."""

    def __init__(self, cuda: Cuda, settle: Callable[[], None], most: int) -> None:
        self._cuda, self._settle, self._most = cuda, settle, most
        self._memory: Any = None
        self._capacity = 0

    def __call__(self, nbytes: int) -> int:
        if nbytes > self._capacity:
            capacity = round_up(max(nbytes, min(2 * self._capacity, self._most)), _BUFFER_STEP)
            self._settle()  # freeing memory during a collective can deadlock
            self._memory, self._capacity = None, 0
            self._memory, self._capacity = self._cuda.allocate(capacity), capacity
        return self._memory.ptr if self._capacity else 0


class Context:
    """One device's part of a ring."""

    def __init__(self, cuda: Cuda, device: int, settings: Settings, settle: Callable[[], None]) -> None:
        cuda.use(device)
        self.device = device
        self.stream = cuda.stream()
        self.packer = Packer(cuda, self.stream, settings.batch_d2d_memcopies, settle)
        self.comms: dict[str, int] = {}  # by the link's name
        # Each gives its address: the fusion buffer, and room for the tables of updates and 2bit codes.
        self.buffer = _Growing(cuda, settle, settings.fusion_threshold)
        self.scratch = _Growing(cuda, settle, 0)


class Ring(NamedTuple):
    contexts: tuple[Context, ...]
    watcher: Worker  # each ring has its own, so that a short batch never waits behind another ring's


class ContextMaps:
    """The rings of every process set and device ordering. Only `poll` and `abort` suit other threads."""

    def __init__(
        self, cuda: Cuda, nccl: Nccl, settings: Settings, on_error: Callable[[Exception], None]
    ) -> None:
        self._cuda, self._nccl, self._settings, self._on_error = cuda, nccl, settings, on_error
        self._rings: dict[tuple[int, Devices], list[Ring]] = {}
        self._comms: dict[int, tuple[Group, int]] = {}  # each with its device, oldest first
        self._lock = threading.Lock()  # a communicator must not be destroyed while it is polled

    def rings(self, group: Group, devices: Devices) -> list[Ring]:
        key = group.id, devices
        if key not in self._rings:
            own, rings = devices[group.position], []
            for index in range(self._settings.max_rings):
                contexts = tuple(Context(self._cuda, device, self._settings, self.settle) for device in own)
                rings.append(Ring(contexts, Worker(f"ring {index}", self._on_error)))
            self._rings[key] = rings
        return self._rings[key]

    def connect(self, group: Group, rings: list[Ring], links: Sequence[Link]) -> None:
        """Make these links' communicators for all rings. Every member calls this, with nothing in flight."""
        copies = len(rings[0].contexts)
        places = [
            (link, slot, context, (link.name, index, 0 if link.all_devices else slot))
            for index, ring in enumerate(rings)
            for link in links
            for slot, context in enumerate(ring.contexts)
        ]
        led = {
            name: self._nccl.unique_id()
            for link, slot, _, name in places
            if link.rank(group.position, slot, copies) == 0
        }
        own = places_of(self._cuda, [context.device for context in rings[0].contexts])
        ids, gpus = zip(*mpi.allgather_objects(group.comm, (led, own)))
        seats = [
            Seat(
                context.device,
                ids[link.peers[0]][name],
                link.size(copies),
                link.rank(group.position, slot, copies),
            )
            for link, slot, context, name in places
        ]
        for first in range(0, len(seats), copies):
            try:
                comms = self._nccl.create(seats[first : first + copies], self._cuda.use)
            except CollectiveError as error:
                raise CollectiveError(shared_gpu(group, gpus) or str(error)) from error
            with self._lock:
                for (link, _, context, _), comm in zip(places[first:], comms):
                    context.comms[link.name] = comm
                    self._comms[comm] = group, context.device

    def settle(self) -> None:
        """Wait until all that has been launched is finished."""
        for rings in list(self._rings.values()):
            for ring in rings:
                ring.watcher.drain()

    def has(self, group: Group) -> bool:
        return any(set_id == group.id for set_id, _ in self._rings)

    def release(self, group: Group) -> None:
        """Destroy the group's communicators in the order of their making, which all members share."""
        self.settle()
        with self._lock:
            mine = [(comm, device) for comm, (owner, device) in self._comms.items() if owner.id == group.id]
            for comm, _ in mine:
                del self._comms[comm]
        for comm, device in mine:
            self._cuda.use(device)
            self._nccl.destroy(comm)
        # Streams and buffers go only now, as their last references are dropped.
        for key in [key for key in self._rings if key[0] == group.id]:
            for ring in self._rings.pop(key):
                ring.watcher.stop()

    def poll(self) -> str:
        """The first asynchronous error of any communicator."""
        with self._lock:
            for comm, (group, device) in self._comms.items():
                if error := self._nccl.async_error(comm):
                    return f"NCCL failed on GPU {device}, among ranks {list(group.ranks)}: {error}"
        return ""

    def abort(self) -> list[threading.Thread]:
        """Start aborting every communicator. Each gets a thread, since one may wait for another's kernels."""
        with self._lock:
            comms, self._comms = self._comms, {}
        threads = [threading.Thread(target=self._nccl.abort, args=(comm,), daemon=True) for comm in comms]
        for thread in threads:
            thread.start()
        return threads
