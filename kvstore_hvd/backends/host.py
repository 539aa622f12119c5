"""The back end for CPU arrays: shared memory within a host, and MPI between hosts."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from kvstore_hvd._native import Pipeline, Replay, Transfer, Window, poll_plan
from kvstore_hvd.backends.base import Backend, Work
from kvstore_hvd.backends.group import Group
from kvstore_hvd.backends.host_collectives import alltoall, broadcast_unless_equal
from kvstore_hvd.backends.host_plan import HostPlanner
from kvstore_hvd.backends.poll import run_poll
from kvstore_hvd.backends.shared_memory import SharedWindows
from kvstore_hvd.control.batch import Batch
from kvstore_hvd.control.operation import Kind
from kvstore_hvd.log import logger
from kvstore_hvd.settings import Settings

# The slots in play fit into a core's L2 cache.
_SLOT_BYTES_ON_ONE_HOST = (128 * 1024,)
# Between hosts there are two windows for the tensors, to sum and to gather, and two for the rounds.
_SLOT_BYTES_BETWEEN_HOSTS = 256 * 1024, 128 * 1024, 4096, 4096


class HostBackend(Backend):
    _warned = False  # once in a process, however many windows fail

    def __init__(self, settings: Settings) -> None:
        self.spared_bytes = 0  # of broadcasts that turned out not to be needed
        self.pipeline = Pipeline()
        self._settings = settings
        self._planners: dict[int, HostPlanner] = {}

    def open(self, group: Group) -> list[Window] | None:
        """All members call this before the group's first batch.

        Returns the windows that rounds may use, or None if the group has no shared memory.
        """
        shared = None
        if self._settings.shared_memory and len(group.hosts) < group.size:
            try:
                shared = SharedWindows(
                    group, _SLOT_BYTES_ON_ONE_HOST if len(group.hosts) == 1 else _SLOT_BYTES_BETWEEN_HOSTS
                )
            except OSError as error:
                if group.position == 0 and not HostBackend._warned:
                    HostBackend._warned = True
                    logger.warning(
                        "No shared memory: %s. MPI will carry the data, which is slower. "
                        "Enlarge /dev/shm (in Docker, with --shm-size).",
                        error,
                    )
        self._planners[group.id] = HostPlanner(group, self._settings, self.pipeline, shared)
        return shared.windows[-2:] if shared else None

    def accepts(self, batch: Batch) -> bool:
        return not batch.devices

    def native_plan(self, batch: Batch, group: Group) -> Replay | None:
        if batch.prepared is None:
            batch.prepared = self._planners[group.id].plan(batch)
        return batch.prepared

    def run(self, work: Work) -> None:
        """An exception leaves the ranks out of step, so the runtime ends the job with its message."""
        start = time.monotonic()
        if work.batch.operation.kind is Kind.ALLTOALL:
            alltoall(work.group, work.batch, work.transfer)
        else:
            planner = self._planners[work.group.id]
            root = planner.root_of(work.batch)
            self.spared_bytes += broadcast_unless_equal(work.group, planner.broadcasting, root, work.transfer)
        if work.report:
            work.report([("reduce", time.monotonic() - start)])
        work.transfer.finish()

    def poll(self, group: Group, voters: int, summed: bytes, *vote: Any) -> tuple[float, dict[bytes, int]]:
        return run_poll(group, self._planners[group.id].tiered, voters, summed, *vote)

    def poll_plan(self, group: Group, conclude: Callable[[Transfer, bytes], None]) -> Replay:
        return poll_plan(self._planners[group.id].tiered, conclude)

    def release(self, group: Group) -> None:
        del self._planners[group.id]

    def close(self) -> None:
        """It has no threads."""
