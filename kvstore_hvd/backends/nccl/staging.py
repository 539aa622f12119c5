"""The middle of the hierarchical allreduce: each device's shard crosses hosts on MPI, in pinned memory."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

from kvstore_hvd._native import Pipeline, Transfer
from kvstore_hvd.backends import mpi
from kvstore_hvd.backends.group import Group, Peers
from kvstore_hvd.backends.host_route import Routes
from kvstore_hvd.backends.nccl.contexts import Context
from kvstore_hvd.backends.nccl.cuda import Cuda
from kvstore_hvd.backends.nccl.plan import Call
from kvstore_hvd.backends.tiers import Tier
from kvstore_hvd.control.operation import CPU

PIECE_BYTES = 4 * 2**20  # while MPI has one piece, later ones come down and earlier ones go up


class HostLink:
    def __init__(self, cuda: Cuda, group: Group, peers: Peers) -> None:
        """All members make this together. Its communicator is its own because another thread uses it."""
        self._cuda = cuda
        self._comm = mpi.duplicate(group.comm)
        self._route = Routes(self._comm, Pipeline()).through_mpi([Tier(peers, len(peers), len(peers))])

    def allreduce(
        self, calls: Sequence[Call], contexts: Sequence[Context], buffers: Sequence[int], keep: list[Any]
    ) -> None:
        """Returns once the last piece is on its way back. What is added to `keep` must outlive that."""
        cuda, pieces = self._cuda, []
        for call in calls:
            context, (count, dtype, combiner) = contexts[call.slot], call.arguments
            recipe = [(dtype, dtype, combiner, 1.0, 1.0, 1)]
            cuda.use(context.device)
            for done in range(0, count * dtype.itemsize, PIECE_BYTES):
                nbytes = min(PIECE_BYTES, count * dtype.itemsize - done)
                address, host = buffers[call.slot] + (call.send or 0) + done, cuda.allocate_pinned(nbytes)
                keep.append(host)
                cuda.copy(host.ptr, address, nbytes, context.stream)
                pieces.append((context, cuda.record(context.stream), address, host.ptr, nbytes, recipe))
        for context, arrived, address, pinned, nbytes, recipe in pieces:
            cuda.use(context.device)
            arrived.synchronize()
            row = array("q", [pinned, pinned, nbytes, recipe[0][0], CPU])
            self._route.allreduce(Transfer(row.tobytes()), recipe)
            cuda.copy(address, pinned, nbytes, context.stream)

    def free(self) -> None:
        self._comm.Free()
