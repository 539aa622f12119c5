"""Plans the batches that run through host memory without Python."""

from __future__ import annotations

import enum

from kvstore_hvd._native import Replay, Route, host_plan
from kvstore_hvd.backends.group import Group
from kvstore_hvd.backends.host_route import make_route
from kvstore_hvd.backends.shared_memory import SharedWindow
from kvstore_hvd.backends.tiers import Tier, flat_tiers, host_tiers, sized_tiers
from kvstore_hvd.control.batch import Batch
from kvstore_hvd.control.names import GLOBAL_SET
from kvstore_hvd.control.operation import Kind, share_of_rows
from kvstore_hvd.settings import Hierarchy, Settings

# Between two slices of a long batch the ranks hold a round, which costs a few percent of these.
_NETWORK_SLICE_BYTES = 2 * 2**20
_HOST_SLICE_BYTES = 16 * 2**20


class _Flow(enum.IntEnum):
    """ops/host/job.h has the same numbers."""

    ALLREDUCE = 0
    REDUCESCATTER = 1
    ALLGATHER = 2
    SUM_AND_UPDATE = 3
    UPDATE = 4


class HostPlanner:
    """Holds one group's routes."""

    def __init__(self, group: Group, settings: Settings, shared: SharedWindow | None) -> None:
        self._group, self._shared = group, shared
        self.window = shared.window if shared else None
        self._on_one_host = bool(self.window) and len(group.hosts) == 1
        sized = settings.hierarchy is Hierarchy.DDL
        self._flat = self._route(flat_tiers(group))
        self.tiered = self._route(sized_tiers(group, settings.ddl_tiers) if sized else host_tiers(group))
        # Where each member has a share of its own, tiers must cut a piece evenly, into this order of members.
        if group.is_uniform and settings.hierarchy is not Hierarchy.FLAT:
            self._sharing = self._route(host_tiers(group))
            self._order = [member for column in zip(*group.hosts) for member in column]
        else:
            self._sharing, self._order = self._flat, list(range(group.size))

    def _route(self, tiers: list[Tier]) -> Route:
        return make_route(
            self._group.comm, tiers, self.window if tiers[0].peers == self._group.local else None
        )

    def plan(self, batch: Batch) -> Replay | None:
        op, size = batch.operation, self._group.size
        scales = op.prescale, op.postscale, batch.divisor
        recipes = [
            (dtype, op.wire_dtype(dtype, size), op.combiner(dtype), *scales, op.threshold_for(dtype))
            for dtype in batch.dtypes
        ]
        route, sizes = self._sharing, []
        if op.kind in (Kind.ALLREDUCE, Kind.REDUCE):
            flow, route = _Flow.ALLREDUCE, self.tiered if batch.tiered else self._flat
        elif op.kind is Kind.UPDATE:
            flow = _Flow.UPDATE if op.is_summed else _Flow.SUM_AND_UPDATE
        elif op.kind is Kind.REDUCESCATTER:
            flow = _Flow.REDUCESCATTER
            sizes = [
                [rows * tensor.row_bytes for rows in share_of_rows(tensor.shape[0], size)]
                for tensor in batch.entries[0].tensors
            ]
        elif op.kind is Kind.ALLGATHER and self._on_one_host:  # padding unequal shares would load a network
            flow, recipes = _Flow.ALLGATHER, recipes[:1]
            sizes = [
                [count * tensor.row_bytes for count in counts]
                for entry in batch.entries
                for tensor, counts in zip(entry.tensors, zip(*entry.rows))
            ]
        else:
            return None
        slice_bytes = _HOST_SLICE_BYTES if self._on_one_host else _NETWORK_SLICE_BYTES
        # Ranks outside a process set would not come to those rounds in time.
        slice_bytes *= batch.process_set == GLOBAL_SET and size > 1
        return host_plan(route, flow, recipes, slice_bytes, self._order, self._group.position, sizes)
