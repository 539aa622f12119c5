"""The back end for CPU arrays: shared memory within a host, and MPI between hosts."""

from __future__ import annotations

import time
from typing import Any

from kvstore_hvd._native import Replay, Window
from kvstore_hvd.backends.base import Backend, Work
from kvstore_hvd.backends.group import Group
from kvstore_hvd.backends.host_collectives import HostCollectives
from kvstore_hvd.backends.host_plan import HostPlanner
from kvstore_hvd.backends.host_route import PIECE_BYTES
from kvstore_hvd.backends.poll import run_poll
from kvstore_hvd.backends.shared_memory import SharedWindow
from kvstore_hvd.control.batch import Batch
from kvstore_hvd.log import logger
from kvstore_hvd.settings import Settings

# The slots in play fit into a core's L2 cache.
_STREAMING_SLOT_BYTES = 128 * 1024


class HostBackend(Backend):
    _warned = False  # once in a process, however many windows fail

    def __init__(self, settings: Settings) -> None:
        self.spared_bytes = 0  # of broadcasts that turned out not to be needed
        self._settings = settings
        self._planners: dict[int, HostPlanner] = {}
        self._collectives: dict[int, HostCollectives] = {}

    def open(self, group: Group) -> Window | None:
        """All members call this before the group's first batch. Returns this host's window, if it has one."""
        shared = None
        if self._settings.shared_memory and len(group.hosts) < group.size:
            try:
                shared = SharedWindow(group, _STREAMING_SLOT_BYTES if len(group.hosts) == 1 else PIECE_BYTES)
            except OSError as error:
                if group.position == 0 and not HostBackend._warned:
                    HostBackend._warned = True
                    logger.warning(
                        "No shared memory: %s. MPI will carry the data, which is slower. "
                        "Enlarge /dev/shm (in Docker, with --shm-size).",
                        error,
                    )
        self._planners[group.id] = HostPlanner(group, self._settings, shared)
        self._collectives[group.id] = HostCollectives(group, self._settings.hierarchical_allgather)
        return self._planners[group.id].window

    def accepts(self, batch: Batch) -> bool:
        return not batch.devices

    def native_plan(self, batch: Batch, group: Group) -> Replay | None:
        if batch.prepared is None:
            batch.prepared = self._planners[group.id].plan(batch)
        return batch.prepared

    def run(self, work: Work) -> None:
        start = time.monotonic()
        self.spared_bytes += self._collectives[work.group.id].run(work.batch, work.transfer) or 0
        if work.report:
            work.report([("reduce", time.monotonic() - start)])
        work.transfer.finish()

    def poll(self, group: Group, voters: int, *vote: Any) -> tuple[float, dict[bytes, int]]:
        return run_poll(group, self._planners[group.id].tiered, voters, *vote)

    def release(self, group: Group) -> None:
        del self._planners[group.id]
        self._collectives.pop(group.id).free()

    def close(self) -> None:
        """It has no threads."""
