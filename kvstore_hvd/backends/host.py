"""The back end for CPU arrays: shared memory within a host, and MPI between hosts."""

from __future__ import annotations

import time
from typing import Any

from kvstore_hvd._native import Route, Window
from kvstore_hvd.backends.base import Backend, Work
from kvstore_hvd.backends.group import Group
from kvstore_hvd.backends.host_collectives import HostCollectives
from kvstore_hvd.backends.host_route import PIECE_BYTES, Recipe, make_recipe, make_route
from kvstore_hvd.backends.poll import run_poll
from kvstore_hvd.backends.shared_memory import SharedWindow
from kvstore_hvd.backends.tiers import flat_tiers, host_tiers, sized_tiers
from kvstore_hvd.control.batch import Batch
from kvstore_hvd.control.operation import Kind
from kvstore_hvd.log import logger
from kvstore_hvd.settings import Hierarchy, Settings

# The slots in play fit into a core's L2 cache.
_STREAMING_SLOT_BYTES = 128 * 1024


class _Paths:
    """What a group's batches travel on."""

    def __init__(self, group: Group, settings: Settings, shared: SharedWindow | None) -> None:
        self._shared = shared
        self.window = shared.window if shared else None
        tiers = (
            sized_tiers(group, settings.ddl_tiers)
            if settings.hierarchy is Hierarchy.DDL
            else host_tiers(group)
        )
        self.flat, self.tiered = (
            make_route(group.comm, each, self.window if each[0].peers == group.local else None)
            for each in (flat_tiers(group), tiers)
        )
        self.collectives = HostCollectives(group, settings.hierarchical_allgather)


class HostBackend(Backend):
    _warned = False  # once in a process, however many windows fail

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._paths: dict[int, _Paths] = {}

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
        self._paths[group.id] = _Paths(group, self._settings, shared)
        return self._paths[group.id].window

    def accepts(self, batch: Batch) -> bool:
        return not batch.devices

    def native_job(self, batch: Batch) -> tuple[Route, Recipe] | None:
        """How the batch runs without Python, if it can."""
        if batch.devices:
            return None
        if batch.prepared is None and batch.operation.kind in (Kind.ALLREDUCE, Kind.REDUCE):
            paths = self._paths[batch.process_set]
            batch.prepared = paths.tiered if batch.tiered else paths.flat, make_recipe(batch)
        return batch.prepared

    def run(self, work: Work) -> None:
        if job := self.native_job(work.batch):
            route, recipe = job
            phases = list(zip(("pack", "reduce", "unpack"), route.allreduce(work.transfer, recipe)))
        else:
            start = time.monotonic()
            self._paths[work.group.id].collectives.run(work.batch, work.transfer)
            phases = [("reduce", time.monotonic() - start)]
        if work.report:
            work.report(phases)
        work.transfer.finish()

    def poll(self, group: Group, voters: int, *vote: Any) -> tuple[float, dict[bytes, int]]:
        return run_poll(group, self._paths[group.id].tiered, voters, *vote)

    def release(self, group: Group) -> None:
        self._paths.pop(group.id).collectives.free()

    def close(self) -> None:
        """It has no threads."""
