"""Context maps: a communicator, a stream and a fusion buffer for each of an ordered tuple of devices."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kvstore_hvd._native import Lane, Launcher, Rings
from kvstore_hvd.backends import mpi
from kvstore_hvd.backends.group import Group
from kvstore_hvd.backends.nccl.api import Nccl, Seat
from kvstore_hvd.backends.nccl.cuda import Cuda
from kvstore_hvd.backends.nccl.layout import round_up
from kvstore_hvd.backends.nccl.plan import Link
from kvstore_hvd.backends.nccl.set_up import places_of, shared_gpu
from kvstore_hvd.errors import CollectiveError
from kvstore_hvd.settings import Settings

Devices = tuple[tuple[int, ...], ...]  # by member

_BUFFER_STEP = 2**21
_BUFFER = 0  # among the kinds of memory in ops/gpu/lane.h
_Grow = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(ctypes.c_size_t))


class Context:
    """One device's part of a ring. It owns what its native `lane` works with."""

    def __init__(
        self,
        cuda: Cuda,
        device: int,
        settings: Settings,
        settle: Callable[[], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        """`settle` waits until nothing is in flight: freeing memory or loading a kernel can deadlock else."""
        cuda.use(device)
        self._cuda, self._settle, self._on_error = cuda, settle, on_error
        self._most_doubled = settings.fusion_threshold
        self.device, self.stream = device, cuda.stream()
        self.comms: dict[str, int] = {}  # by the link's name
        self._kernels: dict[str, int] = {}
        self._memory: dict[int, tuple[int, Any]] = {}  # by kind, with its size
        self._callback = _Grow(self._grow)
        grow = ctypes.cast(self._callback, ctypes.c_void_p).value or 0
        self.lane = Lane(cuda.device(device), self.stream.ptr, grow, settings.batch_d2d_memcopies)

    def kernel(self, name: str) -> int:
        if name not in self._kernels:
            self._settle()
            self._cuda.use(self.device)
            self._kernels[name] = self._cuda.kernel(name).ptr
        return self._kernels[name]

    def close(self) -> None:
        self._memory.clear()
        del self.stream, self._callback

    def _grow(self, kind: int, nbytes: Any) -> int:
        """The fusion buffer doubles as need be, though past the threshold only to the size asked for."""
        try:
            self._settle()
            old = self._memory.pop(kind, (0, None))[0]
            doubled = min(2 * old, self._most_doubled) if kind == _BUFFER else 0
            nbytes[0] = round_up(max(nbytes[0], doubled), _BUFFER_STEP)
            self._cuda.use(self.device)
            self._memory[kind] = nbytes[0], self._cuda.allocate(nbytes[0])
            return self._memory[kind][1].ptr
        except Exception as error:  # native code has called
            self._on_error(error)
            return 0


@dataclass
class RingSet:
    """The rings of one process set and ordering of devices."""

    contexts: list[list[Context]]  # by ring and slot
    native: Rings
    host_stage: int = 0  # the address of the function that sums between hosts, once it is needed


class ContextMaps:
    """The rings of every process set and device ordering. Other threads may `stop`, `poll` and `abort`."""

    def __init__(self, cuda: Cuda, nccl: Nccl, launcher: Launcher, settings: Settings) -> None:
        self._cuda, self._nccl, self._launcher, self._settings = cuda, nccl, launcher, settings
        self._rings: dict[tuple[int, Devices], RingSet] = {}
        self._comms: dict[int, tuple[Group, int]] = {}  # each with its device, oldest first
        self._lock = threading.Lock()  # a communicator must not be destroyed while it is polled

    def rings(self, group: Group, devices: Devices) -> RingSet:
        key, settings, launcher = (group.id, devices), self._settings, self._launcher
        if key not in self._rings:
            own = devices[group.position]
            contexts = [
                [Context(self._cuda, device, settings, launcher.settle, self.stop) for device in own]
                for _ in range(settings.max_rings)
            ]
            lanes = [[context.lane for context in ring] for ring in contexts]
            self._rings[key] = RingSet(contexts, launcher.add_rings(group.id, lanes))
        return self._rings[key]

    def stop(self, error: Exception) -> None:
        self._launcher.stop(f"An exchange of GPU arrays failed: {error}")

    def connect(self, group: Group, rings: RingSet, links: Sequence[Link]) -> None:
        """Make these links' communicators for all rings. Every member calls this, with nothing in flight."""
        copies = len(rings.contexts[0])
        places = [
            (link, slot, context, (link.name, index, 0 if link.all_devices else slot))
            for index, ring in enumerate(rings.contexts)
            for link in links
            for slot, context in enumerate(ring)
        ]
        led = {
            name: self._nccl.unique_id()
            for link, slot, _, name in places
            if link.rank(group.position, slot, copies) == 0
        }
        own = places_of(self._cuda, [context.device for context in rings.contexts[0]])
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
                    context.lane.add_comm(comm)
                    self._comms[comm] = group, context.device

    def release(self, group: Group) -> None:
        """Destroy the group's communicators in the order of their making, which all members share."""
        self._launcher.settle()
        with self._lock:
            mine = [(comm, device) for comm, (owner, device) in self._comms.items() if owner.id == group.id]
            for comm, _ in mine:
                del self._comms[comm]
        for comm, device in mine:
            self._cuda.use(device)
            self._nccl.destroy(comm)
        for key in [key for key in self._rings if key[0] == group.id]:
            rings = self._rings.pop(key)
            self._launcher.remove_rings(rings.native)
            for ring in rings.contexts:
                for context in ring:
                    context.close()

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
