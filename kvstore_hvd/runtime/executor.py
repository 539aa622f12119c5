"""Takes agreed batches out of the queue and hands each to the back end that fits."""

from __future__ import annotations

import time
from array import array
from collections.abc import Callable
from functools import partial
from itertools import chain

from kvstore_hvd._native import Cycle, Queue, Replay, Replays, Transfer
from kvstore_hvd.backends.base import Backend, Work
from kvstore_hvd.backends.group import Group
from kvstore_hvd.backends.host import HostBackend
from kvstore_hvd.backends.nccl import NcclBackend
from kvstore_hvd.control.batch import Batch
from kvstore_hvd.control.fusion import traits_of
from kvstore_hvd.control.operation import CPU, RAGGED, Kind
from kvstore_hvd.runtime.history import History
from kvstore_hvd.runtime.reply import Replies
from kvstore_hvd.runtime.spaces import Spaces
from kvstore_hvd.runtime.timeline import Timeline
from kvstore_hvd.settings import Settings


class Executor:
    def __init__(
        self,
        world: Group,
        settings: Settings,
        queue: Queue,
        cycle: Cycle,
        replays: Replays,
        host: HostBackend,
        timeline: Timeline,
        spaces: Spaces,
    ) -> None:
        self.history = History(replays)
        self.replies = Replies()
        self.used_gpus = False
        self._world = world
        self._queue = queue
        self._cycle = cycle
        self._replays = replays
        self._host = host
        self._backends: list[Backend] = [host, NcclBackend(settings, queue.gpu_spin())]
        self._timeline = timeline
        self._spaces = spaces
        self._groups = {world.id: world}

    @property
    def nbytes(self) -> int:
        return self.history.bytes - self._host.spared_bytes

    def run(self, runs: list[Batch]) -> None:
        agreed_at = time.monotonic() if self._timeline.recording else None
        for batch in runs:
            self.history.add(batch)
            standing_in = batch.absent >> self._world.position & 1
            transfer = self._stand_in(batch) if standing_in else self._queue.take(batch.bits or batch.names)
            if batch.error or not batch.operation.kind.moves_tensors:
                self._cycle.flush()
                if batch.operation.kind is Kind.POLL and batch.bits and not (batch.absent or batch.error):
                    group = self._groups[batch.process_set]
                    self._remember(batch, self._host.poll_plan(group, partial(self._conclude, batch)))
                self._conclude(batch, transfer)
                continue
            if batch.operation.kind in RAGGED and not standing_in:
                self._allocate_outputs(batch, transfer)
            if batch.devices:
                self.used_gpus = True
                self._cycle.flush()  # planning may wait for ranks that wait for those jobs
            group = self._groups[batch.process_set]
            backend = next(backend for backend in self._backends if backend.accepts(batch))
            if plan := backend.native_plan(batch, group):
                if agreed_at is not None:
                    self._timeline.follow(batch, transfer, agreed_at)
                elif batch.bits and not standing_in and batch.operation.kind not in RAGGED:
                    self._remember(batch, plan)
                self._cycle.start(plan, transfer, batch.entries[0].priority, batch.nbytes)
                continue
            self._cycle.flush()
            report = None if agreed_at is None else self._timeline.reporter(batch, transfer, agreed_at)
            self._host.run(Work(batch, group, transfer, report))

    def _remember(self, batch: Batch, plan: Replay) -> None:
        self._replays.remember(batch.bits, traits_of(batch.entries).tobytes(), plan)
        self.history.name_bits(batch)

    def _stand_in(self, batch: Batch) -> Transfer:
        devices = batch.devices[self._groups[batch.process_set].position] if batch.devices else (CPU,)
        tensors = [tensor for entry in batch.entries for tensor in entry.tensors]
        sizes = [0 if batch.operation.kind is Kind.ALLGATHER else tensor.nbytes for tensor in tensors]
        rows = [
            (0, 0, size, tensor.dtype, device) for tensor, size in zip(tensors, sizes) for device in devices
        ]
        return Transfer(array("q", chain.from_iterable(rows)).tobytes())

    def _allocate_outputs(self, batch: Batch, transfer: Transfer) -> None:
        pairs = zip(self.replies.take(transfer), batch.entries)
        transfer.set_outputs(
            [address for reply, entry in pairs for address in reply.prepare(entry, transfer)]
        )

    def _conclude(self, batch: Batch, transfer: Transfer, summed: bytes = b"") -> None:
        """Finish a batch that moves no tensors. It has one entry. A replayed poll may have been `summed`."""
        op, entry, replies = batch.operation, batch.entries[0], self.replies.take(transfer)
        value: object = None
        error = ""
        if entry.failure:
            error = self._spaces.error_for(entry.name, entry.failure, op.quiet)
        elif op.kind is Kind.POLL:
            group = self._groups[batch.process_set]
            vote = replies[0].prepare(entry, transfer) if replies else ()
            value = self._host.poll(group, group.mask & ~batch.absent, summed, *vote)
            error = self._spaces.failure_of(entry.name)
        elif op.kind is Kind.JOIN:
            value = op.root
        elif op.kind is Kind.ADD_PROCESS_SET:
            if self._world.position in op.detail:
                self._groups[batch.outcome] = group = self._world.subgroup(batch.outcome, op.detail)
                self._host.open(group)
            value = batch.outcome
        elif op.kind is Kind.REMOVE_PROCESS_SET and op.detail[0] in self._groups:
            self._release(self._groups.pop(op.detail[0]))
        for reply in replies:
            reply.on_error(error) if error else reply.give(value)
        transfer.finish(error or self._spaces.failure_of(entry.name))  # the callback may have failed it

    def _release(self, group: Group) -> None:
        for backend in self._backends:
            backend.release(group)
        group.comm.Free()

    def close(self) -> None:
        self._cycle.drain()
        self._replays.reset(0)
        self.replies.close()
        while self._groups:
            self._release(self._groups.popitem()[1])
        for backend in self._backends:
            backend.close()

    def fault(self, explain: Callable[[str], str]) -> str:
        return next(filter(None, (backend.fault(explain) for backend in self._backends)), "")
