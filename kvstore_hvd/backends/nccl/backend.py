"""Runs batches of GPU arrays, and finishes them from CUDA events so that the coordinator never waits."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial

from kvstore_hvd.backends.base import Backend, Work
from kvstore_hvd.backends.group import Group
from kvstore_hvd.backends.nccl import exchanges, loading, reductions
from kvstore_hvd.backends.nccl.api import Nccl
from kvstore_hvd.backends.nccl.contexts import ContextMaps, Ring
from kvstore_hvd.backends.nccl.cuda import Cuda
from kvstore_hvd.backends.nccl.launch import Flight, Shared
from kvstore_hvd.backends.nccl.plan import HostStage, Plan
from kvstore_hvd.backends.nccl.set_up import SetUpLimit
from kvstore_hvd.backends.nccl.staging import HostLink
from kvstore_hvd.backends.nccl.worker import Worker
from kvstore_hvd.control.batch import Batch
from kvstore_hvd.control.operation import Kind
from kvstore_hvd.errors import CollectiveError
from kvstore_hvd.settings import Settings

_PLANNERS = {
    Kind.ALLREDUCE: reductions.plan_allreduce,
    Kind.REDUCE: reductions.plan_reduce,
    Kind.REDUCESCATTER: reductions.plan_reducescatter,
    Kind.UPDATE: reductions.plan_update,
    Kind.BROADCAST: exchanges.plan_broadcast,
    Kind.ALLGATHER: exchanges.plan_allgather,
    Kind.ALLTOALL: exchanges.plan_alltoall,
}
_ABORT_SECONDS = 2.0  # an abort can hang too, and the job must end all the same


def _load() -> tuple[Cuda, Nccl]:
    return loading.load_cuda(), loading.load_nccl()


class NcclBackend(Backend):
    def __init__(
        self,
        settings: Settings,
        load: Callable[[], tuple[Cuda, Nccl]] = _load,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._settings, self._load = settings, load
        self._maps: ContextMaps | None = None
        self._host_links: dict[int, HostLink] = {}
        # A host stage waits for the stream in mid-launch. From the first one on, all launches move to
        # this thread, which keeps them in the agreed order.
        self._launcher: Worker | None = None
        self._flights: set[Flight] = set()
        self._limit = SetUpLimit(settings.stall_shutdown_seconds, clock)
        self._failure = ""
        self._fault_lock = threading.Lock()

    def accepts(self, batch: Batch) -> bool:
        return bool(batch.devices) and batch.operation.kind in _PLANNERS

    def run(self, work: Work) -> None:
        if self._maps is None:
            self._cuda, self._nccl = self._load()
            self._shared = Shared(self._cuda, self._nccl, self._limit, {})
            self._maps = ContextMaps(self._cuda, self._nccl, self._settings, self._note_error)
        batch, group = work.batch, work.group
        plan = batch.prepared = batch.prepared or self._plan(batch, group)
        rings = self._maps.rings(group, batch.devices)
        ring = rings[work.ring]
        flight = Flight(self._shared, work, plan, ring.contexts)
        self._flights.add(flight)
        try:
            if not self._failure:
                self._connect(self._maps, group, rings, plan)
            if self._launcher:
                self._launcher.submit(partial(self._launch, flight, ring))
            else:
                self._launch(flight, ring)
        except CollectiveError as error:
            self._note_error(error)  # the watchdog ends the job with it

    def release(self, group: Group) -> None:
        # After a failure the streams may never drain, and the job is ending anyway.
        if self._maps and self._maps.has(group) and not self._failure:
            if self._launcher:
                self._launcher.drain()
            self._maps.release(group)
            if group.id in self._host_links:
                self._host_links.pop(group.id).free()

    def close(self) -> None:
        if self._maps and not self._failure:
            if self._launcher:
                self._launcher.stop()
            self._cuda.free_pinned()
            self._maps = self._launcher = None

    def fault(self) -> str:
        maps = self._maps
        if maps is None:
            return ""
        with self._fault_lock:
            failure = self._failure or maps.poll() or self._limit.overdue()
            if failure:
                # Aborting lets the events happen, and the watchers must not take that for success.
                self._failure = failure
                limit = time.monotonic() + _ABORT_SECONDS
                for thread in maps.abort():
                    thread.join(max(limit - time.monotonic(), 0))
                for flight in self._flights.copy():
                    self._finish(flight)
            return failure

    def _plan(self, batch: Batch, group: Group) -> Plan:
        plan = _PLANNERS[batch.operation.kind](batch, group, self._settings)
        if group.size == plan.copies == 1 and not self._settings.force_exchange:
            plan.alone, plan.links, plan.stages = True, [], []
        return plan

    def _connect(self, maps: ContextMaps, group: Group, rings: list[Ring], plan: Plan) -> None:
        missing = [link for link in plan.links if link.name not in rings[0].contexts[0].comms]
        if missing:
            with self._setting_up(maps, group):
                maps.connect(group, rings, missing)
        for stage in plan.stages:
            if isinstance(stage, HostStage) and group.id not in self._host_links:
                with self._setting_up(maps, group):
                    self._host_links[group.id] = HostLink(self._cuda, group, stage.peers)
                self._launcher = self._launcher or Worker("launcher", self._note_error)

    @contextlib.contextmanager
    def _setting_up(self, maps: ContextMaps, group: Group) -> Iterator[None]:
        if self._launcher:
            self._launcher.drain()
        maps.settle()
        with self._limit.around(group):
            yield

    def _launch(self, flight: Flight, ring: Ring) -> None:
        if self._failure:
            self._finish(flight)
        else:
            flight.launch(self._host_links.get(flight.work.group.id))
            if not self._launcher and flight.ends_while_idle():
                self._finish(flight)
            else:
                ring.watcher.submit(partial(self._watch, flight))

    def _watch(self, flight: Flight) -> None:
        phases = flight.wait()
        if flight.work.report:
            flight.work.report(phases)
        self._finish(flight)

    def _finish(self, flight: Flight) -> None:
        flight.work.transfer.finish(self._failure)
        self._flights.discard(flight)

    def _note_error(self, error: Exception) -> None:
        self._failure = self._failure or f"An exchange of GPU arrays failed: {error}"
