"""Finds how long a message between hosts should be, from the transport that MPI uses there.

MPI sends a short message at once, and asks the receiver before it sends a long one. On a stream such as TCP,
the question and its answer queue behind the data, and a slow link idles. So long messages are cut to the
eager limit, unless that is too low to be worth it, as it is with RDMA.
"""

from __future__ import annotations

from collections.abc import Sequence

from mpi4py import MPI

from kvstore_hvd.backends import mpi

UNCUT = 2**30
_SIZES = [(kib - 4) * 1024 for kib in (32, 64, 128, 256, 512)]  # limits are round, and count a header
_DATA, _SIGNAL = 1, 2


def message_bytes(comm: MPI.Intracomm, host_of: Sequence[int]) -> int:
    """All ranks call this, and get rank 0's finding. It changes the speed of a sum, and never its bits."""
    other = next((rank for rank, host in enumerate(host_of) if host != host_of[0]), None)
    if other is None:
        return UNCUT
    eager: list[int] = []
    if comm.rank in (0, other):
        peer = other - comm.rank
        _round_trip(comm, peer)  # connects them
        eager = [size for size in _SIZES if _is_eager(comm, peer, size)]
    return mpi.broadcast_object(comm, max(eager) if 0 < len(eager) < len(_SIZES) else UNCUT)


def _is_eager(comm: MPI.Intracomm, peer: int, size: int) -> bool:
    """On rank 0: whether a send ends although no receive has been posted."""
    data = bytearray(size)
    request = comm.Isend(data, peer, _DATA) if comm.rank == 0 else None
    _round_trip(comm, peer)
    has_ended = request is not None and request.Test()
    _round_trip(comm, peer)
    mpi.wait(comm.Irecv(data, peer, _DATA) if request is None else request)
    return has_ended


def _round_trip(comm: MPI.Intracomm, peer: int) -> None:
    for call in (comm.Isend, comm.Irecv) if comm.rank == 0 else (comm.Irecv, comm.Isend):
        mpi.wait(call(bytearray(1), peer, _SIGNAL))
