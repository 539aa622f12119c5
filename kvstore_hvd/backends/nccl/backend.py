"""Plans batches of GPU arrays. Native code launches and finishes them, so the coordinator never waits."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from kvstore_hvd._native import Launcher, Replay
from kvstore_hvd.backends.base import Backend
from kvstore_hvd.backends.group import Group
from kvstore_hvd.backends.nccl import aborts, exchanges, loading, reductions
from kvstore_hvd.backends.nccl.api import Nccl
from kvstore_hvd.backends.nccl.contexts import ContextMaps, RingSet
from kvstore_hvd.backends.nccl.cuda import Cuda
from kvstore_hvd.backends.nccl.plan import HostStage, Kernel, Plan
from kvstore_hvd.backends.nccl.program import compile_plan
from kvstore_hvd.backends.nccl.set_up import SetUpLimit
from kvstore_hvd.backends.nccl.staging import HostLink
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
        spin_seconds: float = 0.0,
        load: Callable[[], tuple[Cuda, Nccl]] = _load,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """A thread that waits for a batch spins for `spin_seconds` before it sleeps."""
        self._settings, self._spin_seconds, self._load = settings, spin_seconds, load
        self._maps: ContextMaps | None = None
        self._host_links: dict[int, HostLink] = {}
        self._groups: dict[int, Group] = {}
        self._limit = SetUpLimit(settings.stall_shutdown_seconds, clock)
        self._fault = ""
        self._fault_lock = threading.Lock()

    def accepts(self, batch: Batch) -> bool:
        return bool(batch.devices)

    def native_plan(self, batch: Batch, group: Group) -> Replay:
        """Every batch has one. The first call for a batch may wait for the other members."""
        if batch.prepared is None:
            batch.prepared = self._compile(batch, group)
        return batch.prepared

    def release(self, group: Group) -> None:
        # After a failure the streams may never drain, and the job is ending anyway.
        if self._maps and group.id in self._groups and not self._launcher.reason_to_stop():
            self._maps.release(self._groups.pop(group.id))
            if group.id in self._host_links:
                self._host_links.pop(group.id).free()

    def close(self) -> None:
        if self._maps and not self._launcher.reason_to_stop():
            self._launcher.close()
            self._cuda.free_pinned()
            self._maps = None

    def fault(self, explain: Callable[[str], str] = str) -> str:
        maps = self._maps
        if maps is None:
            return ""
        with self._fault_lock:
            if not self._fault and (reason := self._reason_to_stop(maps)):
                self._launcher.stop(reason)
                self._fault = explain(reason)
                limit = time.monotonic() + _ABORT_SECONDS
                for thread in maps.abort() if aborts.may_abort() else ():
                    thread.join(max(limit - time.monotonic(), 0))
                self._launcher.fail_flights(self._fault)
            return self._fault

    def _reason_to_stop(self, maps: ContextMaps) -> str:
        call = self._launcher.call_under_way()
        group = call and self._groups.get(call[1])
        return self._launcher.reason_to_stop() or maps.poll() or self._limit.overdue(call, group)

    def _compile(self, batch: Batch, group: Group) -> Replay:
        if self._maps is None:
            self._cuda, nccl = self._load()
            self._launcher = Launcher(nccl.functions, self._spin_seconds)
            self._maps = ContextMaps(self._cuda, nccl, self._launcher, self._settings)
        self._groups[group.id] = group
        plan, rings = self._plan(batch, group), self._maps.rings(group, batch.devices)
        try:
            if not self._launcher.reason_to_stop():
                self._connect(self._maps, group, rings, plan)
                return compile_plan(plan, self._launcher, rings, batch.rings)
        except CollectiveError as error:
            self._maps.stop(error)
        return compile_plan(Plan(False, []), self._launcher, rings, 1)  # `fault` will fail its transfers

    def _plan(self, batch: Batch, group: Group) -> Plan:
        plan = _PLANNERS[batch.operation.kind](batch, group, self._settings)
        if group.size == plan.copies == 1 and not self._settings.force_exchange:
            plan.alone, plan.links = True, []
            plan.stages = [each for each in plan.stages if isinstance(each, Kernel)]
        return plan

    def _connect(self, maps: ContextMaps, group: Group, rings: RingSet, plan: Plan) -> None:
        missing = [link for link in plan.links if link.name not in rings.contexts[0][0].comms]
        if missing:
            with self._setting_up(group):
                maps.connect(group, rings, missing)
        for stage in plan.stages:
            if isinstance(stage, HostStage) and not rings.host_stage:
                with self._setting_up(group):
                    if group.id not in self._host_links:
                        self._host_links[group.id] = HostLink(self._cuda, group, stage.peers, maps.stop)
                rings.host_stage = self._host_links[group.id].function_for(rings.contexts)
                self._launcher.launch_on_a_thread()  # a host stage waits for the stream in mid-launch

    @contextlib.contextmanager
    def _setting_up(self, group: Group) -> Iterator[None]:
        self._launcher.settle()
        with self._limit.around(group):
            yield
