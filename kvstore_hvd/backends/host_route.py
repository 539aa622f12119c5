"""Builds the native routes of an allreduce over host memory."""

from __future__ import annotations

from collections.abc import Sequence

from mpi4py import MPI

from kvstore_hvd._native import Route, Window
from kvstore_hvd.backends.tiers import Tier, steps

# MPI is about twice as fast on pieces that stay in the cache as on one large buffer.
PIECE_BYTES = 512 * 1024
# Over TCP, Open MPI sends up to 64 KiB without asking first. Its question would queue behind the data.
# MPICH only loses by short messages.
_MESSAGE_BYTES = 60 * 1024 if MPI.get_vendor()[0] == "Open MPI" else 2**30


def make_route(comm: MPI.Intracomm, tiers: Sequence[Tier], window: Window | None = None) -> Route:
    """A route whose first tier goes through `window`, if given, and whose other tiers go through MPI.

    It sends point to point on `comm`, so only one thread may use routes on one communicator.
    """
    native = [
        (window if index == 0 else None, comm.handle, tier.peers, tier.peers.index(comm.rank), tier.owners)
        for index, tier in enumerate(tiers)
    ]
    return Route(native, steps(len(tiers)), PIECE_BYTES, _MESSAGE_BYTES)
