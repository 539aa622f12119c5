"""Connects the native engine op to this MXNet, and hides the differences between 1.9 and 2.0."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import mxnet as mx
from mxnet.base import _LIB, check_call

from kvstore_hvd import _native
from kvstore_hvd.collectives import submit
from kvstore_hvd.collectives.foreign import gpu_support
from kvstore_hvd.errors import CollectiveError
from kvstore_hvd.process import exit_order
from kvstore_hvd.runtime import operator_errors

NDArray = mx.nd.NDArray

# The native code's names, and the symbols to try for each.
_SYMBOLS = {
    "push": ["MXEnginePushAsyncND"],
    "shallow_copy": ["MXShallowCopyNDArray"],
    "free": ["MXNDArrayFree"],
    "shape": ["MXNDArrayGetShapeEx64", "MXNDArrayGetShape64"],
    "dtype": ["MXNDArrayGetDType"],
    "storage_type": ["MXNDArrayGetStorageType"],
    "context": ["MXNDArrayGetContext"],
    "data": ["MXNDArrayGetData"],
    "to_dlpack": ["MXNDArrayToDLPack"],
    "free_dlpack": ["MXNDArrayCallDLPackDeleter"],
    "last_error": ["MXGetLastError"],
    "chunk_is_blocked": ["_ZNK5mxnet7NDArray5Chunk8IsMKLDNNEv", "_ZNK5mxnet7NDArray5Chunk6IsDNNLEv"],
    "unblock_chunk": ["_ZN5mxnet7NDArray5Chunk15Reorder2DefaultEv"],
    "unblocked_copy": ["_ZNK5mxnet7NDArray15Reorder2DefaultEv"],
}


class ExchangeError(mx.MXNetError, CollectiveError):
    """A failure that is raised from a call rather than from reading an array. It is caught as either."""


class MxnetEngine:
    array_type: type = NDArray
    error_type: type[Exception] = ExchangeError

    def empty(self, like: Any, shape: tuple[int, ...]) -> Any:
        # Under the legacy rules a 0 in a shape means "unknown", and () means no shape at all.
        with mx.np_shape(True) if not shape or 0 in shape else contextlib.nullcontext():
            handle = mx.nd.ndarray._new_alloc_handle(shape, like.context, True, like.dtype)
        return type(like)(handle) if like.stype == "default" else NDArray(handle)

    def address(self, new_array: Any) -> int:
        pointer = ctypes.c_void_p()
        check_call(_LIB.MXNDArrayGetData(new_array.handle, ctypes.byref(pointer)))
        return pointer.value or 0

    def from_numpy(self, like: Any, values: Any) -> Any:
        array = mx.nd.array(values, mx.cpu(), values.dtype)
        return array if type(like) is NDArray else array.as_np_ndarray()


ENGINE = MxnetEngine()


def bind() -> None:
    version = ctypes.c_int()
    check_call(_LIB.MXGetVersion(ctypes.byref(version)))
    addresses = {}
    for name, symbols in _SYMBOLS.items():
        if function := next(filter(None, (getattr(_LIB, symbol, None) for symbol in symbols)), None):
            addresses[name] = ctypes.cast(function, ctypes.c_void_p).value or 0
    _native.bind_mxnet(version.value, NDArray, addresses, _prepare_gpu)
    submit.engine = ENGINE
    exit_order.stay_first()  # the job may have started before MXNet was imported
    _offer_operator_errors()


def _prepare_gpu() -> None:
    try:
        gpu_support()
    except CollectiveError as error:
        raise ExchangeError(str(error)) from error


def empty_like(array: Any) -> Any:
    return ENGINE.empty(array, array.shape)


def classic(array: Any) -> Any:
    """The same memory as an `mx.nd` array, whose operators work in both of MXNet's modes."""
    return array.as_nd_ndarray() if isinstance(array, mx.np.ndarray) else array


def copy_into(source: Any, target: Any) -> None:
    if source is not target:
        with unrecorded():
            classic(source).copyto(classic(target))


def duplicate(array: Any) -> Any:
    """A dense copy."""
    copy = empty_like(array)
    copy_into(array, copy)
    return copy


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Keeps our own operators out of the graph that autograd, or MXNet 2's hybridize, is recording."""
    tracing = getattr(mx, "_deferred_compute", None)
    with mx.autograd.pause(), tracing.context(False) if tracing else contextlib.nullcontext():
        yield


def _offer_operator_errors() -> None:
    """MXNet raises an operator's error once. A job that ends for it needs the text even after that."""
    make_error = mx.base.get_last_ffi_error

    def make_and_remember() -> Exception:
        error = make_error()
        operator_errors.raised.append(str(error))
        return error

    mx.base.get_last_ffi_error = make_and_remember
    operator_errors.register(mx.nd.waitall)
