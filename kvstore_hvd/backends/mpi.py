"""MPI calls that wait without spinning for ever: a blocking call would take a core from training."""

from __future__ import annotations

import ctypes
import pickle
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from mpi4py import MPI

from kvstore_hvd import _native

_FUNCTIONS = ("MPI_Isend", "MPI_Issend", "MPI_Irecv", "MPI_Test")
_INLINE_BYTES = 1016  # most objects fit into the first message, beside their length


@cache
def bind_native() -> None:
    """Hand the native code the MPI library that mpi4py loaded."""
    library = ctypes.CDLL(MPI.__file__)
    addresses = []
    for name in _FUNCTIONS:
        # Depending on the build, the library is a dependency of mpi4py or was loaded globally before it.
        function = getattr(library, name, None) or getattr(ctypes.CDLL(None), name)
        addresses.append(ctypes.cast(function, ctypes.c_void_p).value or 0)
    isend, issend, irecv, test = addresses
    _native.bind_mpi(isend, issend, irecv, test, MPI.BYTE.handle)


def wait(*requests: MPI.Request) -> None:
    for request in requests:
        if not request.Test():
            _native.await_request(MPI._addressof(request))


def duplicate(comm: MPI.Intracomm) -> MPI.Intracomm:
    copy, request = comm.Idup()
    wait(request)
    return copy


def subcommunicator(comm: MPI.Intracomm, ranks: Sequence[int]) -> MPI.Intracomm:
    """Only `ranks` call this."""
    whole = comm.Get_group()
    part = whole.Incl(ranks)
    result = comm.Create_group(part)
    part.Free()
    whole.Free()
    return result


def gather_objects(comm: MPI.Intracomm, value: Any) -> list[Any]:
    """Every rank's value on rank 0, and an empty list elsewhere."""
    if comm.size == 1:
        return [value]
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    size = np.array([len(data)], np.int64)
    if comm.rank != 0:
        wait(comm.Igather(size, None), comm.Igatherv(data, None))
        return []
    sizes = np.empty(comm.size, np.int64)
    wait(comm.Igather(size, sizes))
    joined = np.empty(sizes.sum(), np.uint8)
    wait(comm.Igatherv(data, (joined, sizes.tolist(), MPI.BYTE)))
    return [pickle.loads(joined[end - size : end].data) for size, end in zip(sizes, sizes.cumsum())]


def broadcast_object(comm: MPI.Intracomm, value: Any) -> Any:
    """Rank 0's value on every rank."""
    if comm.size == 1:
        return value
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL) if comm.rank == 0 else b""
    head = bytearray(len(data).to_bytes(8, "little") + data[:_INLINE_BYTES].ljust(_INLINE_BYTES))
    wait(comm.Ibcast(head))
    excess = int.from_bytes(head[:8], "little") - _INLINE_BYTES
    tail = bytearray(data[_INLINE_BYTES:] or max(excess, 0))
    if tail:
        wait(comm.Ibcast(tail))
    return value if comm.rank == 0 else pickle.loads(head[8:] + tail)


def allgather_objects(comm: MPI.Intracomm, value: Any) -> list[Any]:
    return broadcast_object(comm, gather_objects(comm, value))
