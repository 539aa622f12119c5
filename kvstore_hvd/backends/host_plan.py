"""Plans the batches that run through host memory without Python."""

from __future__ import annotations

import enum

from kvstore_hvd._native import Pipeline, Replay, Route, host_plan, owners_of_parts
from kvstore_hvd.backends.group import Group
from kvstore_hvd.backends.host_route import Routes, piece_bytes
from kvstore_hvd.backends.shared_memory import SharedWindows
from kvstore_hvd.backends.tiers import Tier, flat_tiers, host_tiers, sized_tiers
from kvstore_hvd.control.batch import Batch
from kvstore_hvd.control.low_rank import as_matrix
from kvstore_hvd.control.names import GLOBAL_SET
from kvstore_hvd.control.operation import Kind, share_of_rows
from kvstore_hvd.settings import Hierarchy, Settings

# Between two slices of a long batch the ranks hold a round. On one host it costs a few percent of a slice.
_HOST_SLICE_BYTES = 16 * 2**20
_PIECES_IN_A_SLICE = 8
_NO_ROOT = 0, False, False


class _Flow(enum.IntEnum):
    """ops/host/job.h has the same numbers."""

    ALLREDUCE = 0
    REDUCESCATTER = 1
    ALLGATHER = 2
    SUM_AND_UPDATE = 3
    UPDATE = 4
    BROADCAST = 5
    POWER_SGD = 6


class HostPlanner:
    """Holds one group's routes."""

    def __init__(
        self, group: Group, settings: Settings, pipeline: Pipeline, shared: SharedWindows | None
    ) -> None:
        self._group, self._shared, self._routes = (
            group,
            shared,
            Routes(group.comm, pipeline, group.message_bytes),
        )
        sized = settings.hierarchy is Hierarchy.DDL
        self._flat, by_host = self._route(flat_tiers(group)), self._route(host_tiers(group))
        self.tiered = self._route(sized_tiers(group, settings.ddl_tiers)) if sized else by_host
        self.broadcasting = by_host if shared else self._flat
        # Where each member has a share of its own, tiers must cut a piece evenly, into this order of members.
        if shared and len(group.hosts) == 1:
            self._sharing, self._order = by_host, list(range(group.size))
        else:
            is_tiered = group.is_uniform and len(group.hosts) > 1 and settings.hierarchy is not Hierarchy.FLAT
            self._sharing = by_host if is_tiered else self._flat
            columns = list(zip(*group.hosts)) if is_tiered else [tuple(range(group.size))]
            self._order = [
                column[position] for column in columns for position in owners_of_parts(len(column))
            ]

    def _route(self, tiers: list[Tier]) -> Route:
        # Each rank sees only its own tier, so a tier counts as the host's only if it is that on every rank.
        group = self._group
        if (
            self._shared
            and tiers[0].peers == group.local
            and (group.is_uniform or tiers == host_tiers(group))
        ):
            return self._routes.through_windows(tiers, self._shared.windows[:2])
        return self._routes.through_mpi(tiers)

    def root_of(self, batch: Batch) -> tuple[int, bool, bool]:
        """Of a broadcast on the route `broadcasting`."""
        group, root = self._group, self._group.ranks.index(batch.operation.root)
        if not self._shared:
            return root, root == group.position, root == group.position
        host = next(index for index, members in enumerate(group.hosts) if root in members)
        return host, root == group.position, root in group.local

    def _slice_bytes(self, batch: Batch) -> int:
        group = self._group
        if batch.process_set != GLOBAL_SET or group.size == 1:
            return 0  # ranks outside a process set would not come to the rounds between slices in time
        if self._shared and len(group.hosts) == 1:
            return _HOST_SLICE_BYTES
        owners = min(map(len, group.hosts)) if self._shared else 1
        return int(
            _PIECES_IN_A_SLICE * owners * piece_bytes(len(group.hosts) if self._shared else group.size)
        )

    def plan(self, batch: Batch) -> Replay | None:
        op, size = batch.operation, self._group.size
        scales = op.prescale, op.postscale, batch.divisor
        recipes = [
            (dtype, op.wire_dtype(dtype, size), op.combiner(dtype), *scales, op.threshold_for(dtype))
            for dtype in batch.dtypes
        ]
        route, sizes, root = self._sharing, [], _NO_ROOT
        if op.kind in (Kind.ALLREDUCE, Kind.REDUCE):
            flow, route = _Flow.ALLREDUCE, self.tiered if batch.tiered else self._flat
            if op.low_rank:
                matrices = [as_matrix(each, op.low_rank) for entry in batch.entries for each in entry.tensors]
                flow, sizes = _Flow.POWER_SGD, [[m.height, m.rank] if m else [] for m in matrices]
        elif op.kind is Kind.UPDATE:
            flow = _Flow.UPDATE if op.is_summed else _Flow.SUM_AND_UPDATE
        elif op.kind is Kind.REDUCESCATTER:
            flow = _Flow.REDUCESCATTER
            sizes = [
                [rows * tensor.row_bytes for rows in share_of_rows(tensor.shape[0], size)]
                for tensor in batch.entries[0].tensors
            ]
        elif op.kind is Kind.ALLGATHER:
            flow, recipes = _Flow.ALLGATHER, recipes[:1]
            sizes = [
                [count * tensor.row_bytes for count in counts]
                for entry in batch.entries
                for tensor, counts in zip(entry.tensors, zip(*entry.rows))
            ]
        elif op.kind is Kind.BROADCAST and not op.unless_equal:
            flow, route, recipes, root = _Flow.BROADCAST, self.broadcasting, recipes[:1], self.root_of(batch)
        else:
            return None
        own = self._group.position
        return host_plan(route, flow, recipes, self._slice_bytes(batch), self._order, own, sizes, root)
