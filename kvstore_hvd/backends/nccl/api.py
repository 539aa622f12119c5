"""The one narrow interface to NCCL. Tests put a recording one in its place.

It calls the C library and not CuPy's wrapper, which differs between CuPy's versions, cannot be pointed
at a wheel's library, and destroys a communicator whenever the garbage collector sees fit.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_int, c_size_t, c_void_p
from typing import Any, NamedTuple

from kvstore_hvd.control.operation import DType, Reduction
from kvstore_hvd.errors import CollectiveError

_TYPES = {
    DType.int8: 0,
    DType.uint8: 1,
    DType.int32: 2,
    DType.int64: 4,
    DType.float16: 6,
    DType.float32: 7,
    DType.float64: 8,
    DType.bfloat16: 9,
}
_COMBINERS = {Reduction.SUM: 0, Reduction.PRODUCT: 1, Reduction.MAX: 2, Reduction.MIN: 3}
_BYTE = _TYPES[DType.uint8]
_IN_PROGRESS = 7  # with NCCL_COMM_BLOCKING=0, a call may go on after it has returned
_POLL_SECONDS = 1e-4


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


_BUFFERS = (c_void_p, c_void_p, c_size_t, c_int)  # send, receive, count, type
_WHERE = (c_void_p, c_void_p)  # communicator, stream
_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "ncclGetVersion": (c_void_p,),
    "ncclGetUniqueId": (c_void_p,),
    "ncclCommInitRank": (c_void_p, c_int, _UniqueId, c_int),
    "ncclCommDestroy": (c_void_p,),
    "ncclCommAbort": (c_void_p,),
    "ncclCommGetAsyncError": (c_void_p, c_void_p),
    "ncclGroupStart": (),
    "ncclGroupEnd": (),
    "ncclAllReduce": (*_BUFFERS, c_int, *_WHERE),
    "ncclReduceScatter": (*_BUFFERS, c_int, *_WHERE),
    "ncclReduce": (*_BUFFERS, c_int, c_int, *_WHERE),
    "ncclBroadcast": (*_BUFFERS, c_int, *_WHERE),
    "ncclAllGather": (*_BUFFERS, *_WHERE),
    "ncclSend": (*_BUFFERS[1:], c_int, *_WHERE),
    "ncclRecv": (*_BUFFERS[1:], c_int, *_WHERE),
}


class Seat(NamedTuple):
    """One device's place in a communicator that is yet to be made."""

    device: int
    unique_id: bytes
    size: int
    rank: int


class Nccl:
    """Addresses, communicators and streams are integers. Every call releases the GIL."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._comms: set[int] = set()
        self._lock = threading.Lock()  # a communicator must not be freed while it is polled
        self._in_progress = False
        for name, arguments in _ARGUMENTS.items():
            function = getattr(library, name)
            function.argtypes, function.errcheck = arguments, self._check
        library.ncclGetErrorString.restype = ctypes.c_char_p

    def version(self) -> int:
        code = c_int()
        self._library.ncclGetVersion(ctypes.byref(code))
        return code.value

    def unique_id(self) -> bytes:
        unique_id = _UniqueId()
        self._library.ncclGetUniqueId(ctypes.byref(unique_id))
        return bytes(unique_id)

    def create(self, seats: Sequence[Seat], use_device: Callable[[int], None]) -> list[int]:
        """A communicator for each seat, all made in one group call, so each on another device.

        It waits for the other ranks.
        """
        handles = [c_void_p() for _ in seats]
        with self._deferring():
            for handle, seat in zip(handles, seats):
                use_device(seat.device)
                unique_id = _UniqueId.from_buffer_copy(seat.unique_id)
                self._library.ncclCommInitRank(ctypes.byref(handle), seat.size, unique_id, seat.rank)
        comms = [handle.value or 0 for handle in handles]
        with self._lock:
            self._comms.update(comms)
        self._await_progress()
        return comms

    def destroy(self, comm: int) -> None:
        self._forget(comm)
        self._library.ncclCommDestroy(comm)

    def abort(self, comm: int) -> None:
        self._forget(comm)
        self._library.ncclCommAbort(comm)

    def async_error(self, comm: int) -> str:
        code = self._state(comm)
        return "" if code in (0, _IN_PROGRESS) else self._describe(code)

    @contextlib.contextmanager
    def group(self) -> Iterator[None]:
        """Around all collectives, sends and receives. At its end they are on their streams."""
        with self._deferring():
            yield
        self._await_progress()

    def allreduce(
        self, send: int, receive: int, comm: int, stream: int, count: int, dtype: DType, combiner: Reduction
    ) -> None:
        self._library.ncclAllReduce(send, receive, count, _TYPES[dtype], _COMBINERS[combiner], comm, stream)

    def reduce_scatter(
        self, send: int, receive: int, comm: int, stream: int, count: int, dtype: DType, combiner: Reduction
    ) -> None:
        """Each rank receives `count` elements."""
        how = _TYPES[dtype], _COMBINERS[combiner]
        self._library.ncclReduceScatter(send, receive, count, *how, comm, stream)

    def reduce(
        self,
        send: int,
        receive: int,
        comm: int,
        stream: int,
        count: int,
        dtype: DType,
        combiner: Reduction,
        root: int,
    ) -> None:
        how = _TYPES[dtype], _COMBINERS[combiner]
        self._library.ncclReduce(send, receive, count, *how, root, comm, stream)

    def broadcast(self, send: int, receive: int, comm: int, stream: int, nbytes: int, root: int) -> None:
        self._library.ncclBroadcast(send, receive, nbytes, _BYTE, root, comm, stream)

    def allgather(self, send: int, receive: int, comm: int, stream: int, nbytes: int) -> None:
        """Each rank sends `nbytes`."""
        self._library.ncclAllGather(send, receive, nbytes, _BYTE, comm, stream)

    def send(self, send: int, receive: int, comm: int, stream: int, nbytes: int, peer: int) -> None:
        self._library.ncclSend(send, nbytes, _BYTE, peer, comm, stream)

    def receive(self, send: int, receive: int, comm: int, stream: int, nbytes: int, peer: int) -> None:
        self._library.ncclRecv(receive, nbytes, _BYTE, peer, comm, stream)

    @contextlib.contextmanager
    def _deferring(self) -> Iterator[None]:
        self._library.ncclGroupStart()
        try:
            yield
        finally:
            self._library.ncclGroupEnd()

    def _await_progress(self) -> None:
        while self._in_progress:
            with self._lock:
                states = set(map(self._state, self._comms))
            self._in_progress = _IN_PROGRESS in states
            if errors := states - {0, _IN_PROGRESS}:
                raise CollectiveError(f"A call of NCCL failed: {self._describe(min(errors))}")
            time.sleep(_POLL_SECONDS * self._in_progress)

    def _state(self, comm: int) -> int:
        code = c_int()
        self._library.ncclCommGetAsyncError(comm, ctypes.byref(code))
        return code.value

    def _forget(self, comm: int) -> None:
        with self._lock:
            self._comms.discard(comm)

    def _check(self, code: Any, function: Any, arguments: Any) -> Any:
        if code == _IN_PROGRESS:
            self._in_progress = True
        elif code:
            raise CollectiveError(f"{function.__name__} failed: {self._describe(code)}")
        return code

    def _describe(self, code: int) -> str:
        text = self._library.ncclGetErrorString(code).decode(errors="replace")
        last_error = getattr(self._library, "ncclGetLastError", None)  # since NCCL 2.13
        if last_error:
            last_error.restype = ctypes.c_char_p
            detail = (last_error(None) or b"").decode(errors="replace").strip()
            text += f" ({detail})" if detail else ""
        return f"{text}. Set NCCL_DEBUG=WARN for NCCL's own account."
