"""NDArrays on a GPU context over CuPy's memory. Even MXNet's CPU build orders engine ops on them."""

import ctypes
from ctypes import c_int32, c_uint8, c_uint16, c_uint64, c_void_p

import mxnet as mx
from mxnet.base import _LIB

_CUDA = 2
_TYPE_CODES = {"i": 0, "u": 1, "f": 2}
# The CPU build hangs if such an array is freed while it is busy, so all stay until the end.
_alive = []


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", c_void_p),
        ("strides", c_void_p),
        ("byte_offset", c_uint64),
        ("manager", c_void_p),
        ("deleter", c_void_p),
    )


def as_ndarray(array):
    """MXNet knows nothing of CuPy's streams: synchronise after filling the array and before pushing it.

    A NumPy array claims to be on GPU 0, for a stand-in for CUDA.
    """
    place = (array.ctypes.data, 0) if hasattr(array, "ctypes") else (array.data.ptr, array.device.id)
    return mx.nd.NDArray(handle_over(array, *place, array.shape, array.dtype))


def handle_over(owner, address, device, shape, dtype):
    sizes, code = (ctypes.c_int64 * len(shape))(*shape), (_TYPE_CODES[dtype.kind], 8 * dtype.itemsize, 1)
    tensor = _ManagedTensor(address, _CUDA, device, len(shape), *code, ctypes.addressof(sizes))
    handles = c_void_p(), c_void_p()
    mx.base.check_call(_LIB.MXNDArrayFromDLPackEx(ctypes.byref(tensor), False, ctypes.byref(handles[0])))
    mx.base.check_call(_LIB.MXShallowCopyNDArray(handles[0], ctypes.byref(handles[1])))
    _alive.append(owner)
    return handles[1]  # the first is never freed
