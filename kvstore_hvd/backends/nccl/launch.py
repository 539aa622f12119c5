"""Puts one run of a plan on its ring's streams: pack, exchange, unpack, and any update."""

from __future__ import annotations

from typing import Any, NamedTuple

from kvstore_hvd import _native
from kvstore_hvd.backends.base import Phase, Work
from kvstore_hvd.backends.nccl.api import Nccl
from kvstore_hvd.backends.nccl.contexts import Context
from kvstore_hvd.backends.nccl.cuda import Cuda
from kvstore_hvd.backends.nccl.packer import Launch
from kvstore_hvd.backends.nccl.plan import Call, HostStage, Places, Plan, jobs, place
from kvstore_hvd.backends.nccl.set_up import SetUpLimit
from kvstore_hvd.backends.nccl.staging import HostLink
from kvstore_hvd.backends.nccl.two_bit import Coder, make_coders
from kvstore_hvd.control.operation import Kind

_PHASES = ("pack", "reduce", "unpack")


class Shared(NamedTuple):
    """What all flights of a process use."""

    cuda: Cuda
    nccl: Nccl
    limit: SetUpLimit
    # By device: the stream of its latest exchange, and the event at that exchange's end.
    latest: dict[int, tuple[int, Any]]


class Flight:
    def __init__(self, shared: Shared, work: Work, plan: Plan, contexts: tuple[Context, ...]) -> None:
        self.work = work
        self._cuda, self._nccl, self._limit, self._latest = shared
        self._plan, self._contexts = plan, contexts
        self._sends: list[int] = []  # by device, the addresses that the plan's offsets count from
        self._receives: list[int] = []
        self._keep: list[Any] = []  # host memory that the streams still read
        self._marks: list[Any] = []  # events around the phases, on the first device
        self._awaited: list[tuple[int, Any]] = []  # devices and their events
        self._coders: list[Coder] = []
        self._update_bytes = 0  # of its table, if this flight runs an update

    def launch(self, host_link: HostLink | None) -> None:
        transfer, is_sharded = self.work.transfer, self.work.batch.operation.kind is Kind.UPDATE
        table, events = (
            _native.table_of_weights(transfer) if is_sharded else transfer.table(),
            transfer.ready_events(),
        )
        if is_sharded or self._plan.may_update:
            self._update_bytes = _native.update_bytes(transfer)
        unpacks = [self._pack(slot, table, events) for slot in range(len(self._contexts))]
        self._mark()
        if self._plan.alone:
            self._copy_across()
        else:
            self._await_turn()
        for stage in self._plan.stages:
            if isinstance(stage, HostStage):
                assert host_link
                host_link.allreduce(stage.calls, self._contexts, self._sends, self._keep)
            elif isinstance(stage, Places):
                self._update(stage)
            elif stage:
                with self._limit.around(self.work.group), self._nccl.group():
                    for call in stage:
                        self._call(call)
        self._mark()
        for slot, launches in enumerate(unpacks):
            self._unpack(slot, launches)

    def ends_while_idle(self) -> bool:
        """Spin on the coordinator's thread, which saves waking the watcher. Errors are left to `wait`."""
        spin = self.work.spin_for_events
        if spin is None or self.work.report:
            return False
        return spin(self._cuda.event_query, [event.ptr for _, event in self._awaited])

    def wait(self) -> list[Phase]:
        """Wait for the streams. Returns the phases if the work asked for them."""
        for device, event in self._awaited:
            self._cuda.use(device)
            event.synchronize()
        bounds = zip(_PHASES, self._marks, self._marks[1:])
        return [(name, self._cuda.seconds_between(first, last)) for name, first, last in bounds]

    def _pack(self, slot: int, table: bytes, events: list[int]) -> list[Launch]:
        """Start one device's pack, and return its unpack."""
        plan, context = self._plan, self._contexts[slot]
        self._cuda.use(context.device)
        placement = place(plan, table, slot)
        key = plan, table
        packs, unpacks = context.packer.cached(key) or context.packer.prepare(
            key, *jobs(plan, table, slot, placement), self._keep
        )
        send, receive = placement[:2]
        if send is None or receive is None:
            untouched = plan.alone and not (packs or unpacks or plan.coded)
            buffer = 0 if untouched else context.buffer(plan.nbytes)
            send, receive = buffer if send is None else send, buffer if receive is None else receive
        self._sends.append(send)
        self._receives.append(receive)
        context.scratch(self._update_bytes)  # it must not grow in mid-flight
        if plan.coded:
            residuals = _native.residuals_of(self.work.transfer)
            self._coders = make_coders(plan.coded, context, table, residuals, send, self._keep)
        for event in events:
            self._cuda.wait_event(context.stream, event)
        if slot == 0:
            self._mark()
        context.packer.launch(packs, 0, send)
        for coder in self._coders:
            coder.encode()
        return unpacks

    def _unpack(self, slot: int, launches: list[Launch]) -> None:
        cuda, context = self._cuda, self._contexts[slot]
        cuda.use(context.device)
        # Waking takes about as long as an unpack. So the watcher sleeps through the exchange, which may
        # wait for other ranks, and spins through the unpack, which cannot.
        updates = self._plan.may_update and self._update_bytes
        events = [cuda.record(context.stream)] if launches or updates or self._coders else []
        if updates and launches and self._plan.sums:
            self._update(self._plan.sums)
        else:
            context.packer.launch(launches, self._receives[slot], 0)
            for coder in self._coders:
                coder.decode()
            if updates:
                self._update(Places())
        if slot == 0:
            self._mark()
        events.append(cuda.record(context.stream, spin=bool(events)))
        self._awaited += [(context.device, event) for event in events]
        if not self._plan.alone:
            self._latest[context.device] = context.stream.ptr, events[0]

    def _update(self, places: Places) -> None:
        (context,), staging = self._contexts, self._cuda.allocate_pinned(self._update_bytes)
        self._keep.append(staging)
        memory = staging.ptr, context.scratch(self._update_bytes), self._receives[0]
        offsets, hold_sums, are_half = places
        _native.launch_updates(self.work.transfer, context.stream.ptr, *memory, offsets, hold_sums, are_half)

    def _await_turn(self) -> None:
        """NCCL can deadlock unless each GPU runs the calls of all its communicators in one order."""
        for context in self._contexts:
            stream, event = self._latest.get(context.device, (None, None))
            if event and stream != context.stream.ptr:
                self._cuda.use(context.device)
                self._cuda.wait_event(context.stream, event.ptr)

    def _call(self, call: Call) -> None:
        method, link, send, receive, arguments, slot = call
        context = self._contexts[slot]
        # NCCL ignores the side that a rank has no part in, so it gets the other side's address.
        source = None if send is None else self._sends[slot] + send
        target = None if receive is None else self._receives[slot] + receive
        where = context.comms[link.name], context.stream.ptr
        getattr(self._nccl, method)(source or target, target or source, *where, *arguments)

    def _copy_across(self) -> None:
        """Do what NCCL would do with one rank."""
        (start, end), receive = self._plan.packed, self._receives[0]
        source, target = self._sends[0] + start, receive + self._plan.unpacked.start
        if receive and end and source != target:
            self._cuda.copy(target, source, end - start, self._contexts[0].stream)

    def _mark(self) -> None:
        if self.work.report:
            self._cuda.use(self._contexts[0].device)
            self._marks.append(self._cuda.record(self._contexts[0].stream, timed=True))
