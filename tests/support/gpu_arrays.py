"""NDArrays on a GPU context over CuPy's memory. Even MXNet's CPU build orders engine ops on them."""

import ctypes
from ctypes import c_int32, c_uint8, c_uint16, c_uint64, c_void_p

import mxnet as mx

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
    place = (
        (array.ctypes.data, _CUDA, 0)
        if hasattr(array, "ctypes")
        else (array.data.ptr, _CUDA, array.device.id)
    )
    shape = (ctypes.c_int64 * array.ndim)(*array.shape)
    dtype = _TYPE_CODES[array.dtype.kind], 8 * array.itemsize, 1
    tensor = _ManagedTensor(*place, array.ndim, *dtype, ctypes.addressof(shape))
    handle = c_void_p()
    mx.base.check_call(mx.base._LIB.MXNDArrayFromDLPackEx(ctypes.byref(tensor), False, ctypes.byref(handle)))
    result = mx.nd.NDArray(handle)
    # MXNet reads the descriptor when it frees the array, which may be after Python has torn this down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(tensor))
    _alive.append((array, result))
    return result
