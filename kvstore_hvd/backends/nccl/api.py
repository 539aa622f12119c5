"""The one narrow interface to NCCL. Tests put a recording one in its place.

It calls the C library and not CuPy's wrapper, which differs between CuPy's versions, cannot be pointed
at a wheel's library, and destroys a communicator whenever the garbage collector sees fit.
"""

from __future__ import annotations

import ctypes
import threading
import time
from array import array
from collections.abc import Callable, Sequence
from ctypes import c_int, c_void_p
from typing import Any, NamedTuple

from kvstore_hvd.control.operation import DType, Reduction
from kvstore_hvd.errors import CollectiveError

METHODS = ("allreduce", "reduce_scatter", "reduce", "broadcast", "allgather", "send", "receive")
# In the order of ops/gpu/nccl.h.
_LAUNCHING = (
    "GroupStart GroupEnd AllReduce ReduceScatter Reduce Broadcast AllGather Send Recv "
    "CommGetAsyncError GetErrorString"
)
TYPES = {
    DType.int8: 0,
    DType.uint8: 1,
    DType.int32: 2,
    DType.int64: 4,
    DType.float16: 6,
    DType.float32: 7,
    DType.float64: 8,
    DType.bfloat16: 9,
}
COMBINERS = {Reduction.SUM: 0, Reduction.PRODUCT: 1, Reduction.MAX: 2, Reduction.MIN: 3}
IN_PROGRESS = 7  # with NCCL_COMM_BLOCKING=0, a call may go on after it has returned
_POLL_SECONDS = 1e-4


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "ncclGetVersion": (c_void_p,),
    "ncclGetUniqueId": (c_void_p,),
    "ncclCommInitRank": (c_void_p, c_int, _UniqueId, c_int),
    "ncclCommDestroy": (c_void_p,),
    "ncclCommAbort": (c_void_p,),
    "ncclCommGetAsyncError": (c_void_p, c_void_p),
    "ncclGroupStart": (),
    "ncclGroupEnd": (),
}


class Seat(NamedTuple):
    """One device's place in a communicator that is yet to be made."""

    device: int
    unique_id: bytes
    size: int
    rank: int


def numbers_of(method: str, arguments: Sequence[Any]) -> tuple[int, int, int, int]:
    """A call's count, type, reduction and peer, as NCCL takes them.

    The methods that combine have a count, a type, a combiner and perhaps a root. The others have a number of
    bytes and perhaps a root or peer. Both count what one rank receives in a reduce-scatter or sends in an
    allgather.
    """
    count, *rest = arguments
    dtype, combiner = (rest.pop(0), rest.pop(0)) if "reduce" in method else (DType.uint8, Reduction.SUM)
    return count, TYPES[dtype], COMBINERS[combiner], rest[0] if rest else 0


class Nccl:
    """Makes and ends communicators, which are integers. Native code launches on them, by `functions`."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._comms: set[int] = set()
        self._lock = threading.Lock()  # a communicator must not be freed while it is polled
        self._in_progress = False
        for name, arguments in _ARGUMENTS.items():
            function = getattr(library, name)
            function.argtypes, function.errcheck = arguments, self._check
        library.ncclGetErrorString.restype = ctypes.c_char_p
        self._last_error = getattr(library, "ncclGetLastError", None)  # since NCCL 2.13
        functions = [*(getattr(library, f"nccl{name}") for name in _LAUNCHING.split()), self._last_error]
        self.functions = array("Q", [ctypes.cast(f or 0, c_void_p).value or 0 for f in functions]).tobytes()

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
        self._library.ncclGroupStart()
        try:
            for handle, seat in zip(handles, seats):
                use_device(seat.device)
                unique_id = _UniqueId.from_buffer_copy(seat.unique_id)
                self._library.ncclCommInitRank(ctypes.byref(handle), seat.size, unique_id, seat.rank)
        finally:
            self._library.ncclGroupEnd()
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
        return "" if code in (0, IN_PROGRESS) else self._describe(code)

    def _await_progress(self) -> None:
        while self._in_progress:
            with self._lock:
                states = set(map(self._state, self._comms))
            self._in_progress = IN_PROGRESS in states
            if errors := states - {0, IN_PROGRESS}:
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
        if code == IN_PROGRESS:
            self._in_progress = True
        elif code:
            raise CollectiveError(f"{function.__name__} failed: {self._describe(code)}")
        return code

    def _describe(self, code: int) -> str:
        text = self._library.ncclGetErrorString(code).decode(errors="replace")
        if self._last_error:
            self._last_error.restype = ctypes.c_char_p
            detail = (self._last_error(None) or b"").decode(errors="replace").strip()
            text += f" ({detail})" if detail else ""
        return f"{text}. Set NCCL_DEBUG=WARN for NCCL's own account."
