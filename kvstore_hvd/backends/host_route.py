"""Builds the native routes through host memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from mpi4py import MPI

from kvstore_hvd._native import Pipeline, Route, Window
from kvstore_hvd.backends.tiers import Tier

# A piece stays in the cache. It grows with the job, so that the halves of its halves are still large.
_SMALLEST_PIECE_BYTES, _LARGEST_PIECE_BYTES = 384 * 1024, 2 * 2**20
_BYTES_FOR_EACH_PEER = 48 * 1024
_TAGS_OF_A_ROUTE = 64  # as in ops/host/route.h


def piece_bytes(peers: int) -> int:
    """Of what a rank takes to the last tier at a time."""
    return min(max(peers * _BYTES_FOR_EACH_PEER, _SMALLEST_PIECE_BYTES), _LARGEST_PIECE_BYTES)


class Routes:
    """Makes the routes of one communicator. They send point to point, so only one thread may use them."""

    def __init__(self, comm: MPI.Intracomm, pipeline: Pipeline, message_bytes: int) -> None:
        self._comm, self._pipeline, self._message_bytes = comm, pipeline, message_bytes
        self._tags = itertools.count(_TAGS_OF_A_ROUTE, _TAGS_OF_A_ROUTE)

    def through_mpi(self, tiers: Sequence[Tier]) -> Route:
        return self._make(tiers, 1, (), 1)

    def through_windows(self, tiers: Sequence[Tier], windows: Sequence[Window]) -> Route:
        """The first tier is this rank's host. A rank that is alone there has no windows."""
        return self._make(tiers[1:], tiers[0].most_peers, windows, tiers[0].owners)

    def _make(self, tiers: Sequence[Tier], summands: int, windows: Sequence[Window], owners: int) -> Route:
        rank, size = self._comm.rank, self._comm.size
        link = self._comm.handle, next(self._tags), self._message_bytes
        native = [(tier.peers, tier.peers.index(rank), tier.owners, tier.most_peers) for tier in tiers]
        # Ranks that own no share have no peers in the last tier, but must cut the same pieces.
        piece = piece_bytes(tiers[-1].most_peers if tiers else 1)
        return Route(self._pipeline, link, native, piece, (summands, size), windows, owners)
