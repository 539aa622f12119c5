"""The middle of the hierarchical allreduce: each device's shard crosses hosts on MPI, in pinned memory."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from kvstore_hvd._native import Pipeline, Transfer
from kvstore_hvd.backends import mpi
from kvstore_hvd.backends.group import Group, Peers
from kvstore_hvd.backends.host_route import Routes
from kvstore_hvd.backends.nccl.contexts import Context
from kvstore_hvd.backends.nccl.cuda import Cuda
from kvstore_hvd.backends.tiers import Tier
from kvstore_hvd.control.operation import CPU, DType, Reduction

PIECE_BYTES = 4 * 2**20  # while MPI has one piece, later ones come down and earlier ones go up
# As `HostStage` in ops/gpu/program.h, whose calls have our own types and reductions.
_Stage = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_size_t,
    ctypes.POINTER(ctypes.c_void_p),
    ctypes.POINTER(ctypes.c_int64 * 9),
    ctypes.c_size_t,
)


class HostLink:
    def __init__(self, cuda: Cuda, group: Group, peers: Peers, on_error: Callable[[Exception], None]) -> None:
        """All members make this together. Its communicator is its own because another thread uses it."""
        self._cuda, self._on_error = cuda, on_error
        self._comm = mpi.duplicate(group.comm)
        routes = Routes(self._comm, Pipeline(), group.message_bytes)
        self._route = routes.through_mpi([Tier(peers, len(peers), len(peers))])
        self._functions: list[Any] = []

    def function_for(self, rings: Sequence[Sequence[Context]]) -> int:
        """The address at which a native launch on these rings calls for its sums."""

        def stage(ring: int, buffers: Any, calls: Any, count: int) -> bool:
            try:
                self._allreduce(calls[:count], rings[ring], buffers)
            except Exception as error:
                self._on_error(error)
                return False
            return True

        self._functions.append(_Stage(stage))
        return ctypes.cast(self._functions[-1], ctypes.c_void_p).value or 0

    def free(self) -> None:
        self._functions.clear()
        self._comm.Free()

    def _allreduce(self, calls: Any, contexts: Sequence[Context], buffers: Sequence[int]) -> None:
        cuda, pieces = self._cuda, []
        for _, slot, _, offset, _, count, code, combiner, _ in calls:
            context, dtype = contexts[slot], DType(code)
            recipe = [(dtype, dtype, Reduction(combiner), 1.0, 1.0, 1)]
            cuda.use(context.device)
            for done in range(0, count * dtype.itemsize, PIECE_BYTES):
                nbytes = min(PIECE_BYTES, count * dtype.itemsize - done)
                address, host = buffers[slot] + offset + done, cuda.allocate_pinned(nbytes)
                cuda.copy(host.ptr, address, nbytes, context.stream)
                arrived = cuda.device(context.device).record(context.stream.ptr, True)
                pieces.append((context, arrived, address, host, nbytes, recipe))
        for context, arrived, address, host, nbytes, recipe in pieces:
            cuda.use(context.device)
            arrived.wait()
            row = array("q", [host.ptr, host.ptr, nbytes, recipe[0][0], CPU])
            self._route.allreduce(Transfer(row.tobytes()), recipe)
            cuda.copy(address, host.ptr, nbytes, context.stream)
        for context in contexts:  # before the pinned memory is dropped
            context.stream.synchronize()
