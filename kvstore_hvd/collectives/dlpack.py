"""Reads the address and layout of any array that has `__dlpack__`."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

from kvstore_hvd.control.operation import CPU, DType, TensorSpec

_HOST_DEVICE_TYPES = (1, 3)  # plain and pinned
_CUDA_DEVICE_TYPES = (2, 13)  # plain and managed
_READ_ONLY, _COPIED = 1, 2  # flags

# By DLPack's type code and bits.
_DTYPES = {
    (0, 8): DType.int8,
    (0, 32): DType.int32,
    (0, 64): DType.int64,
    (1, 8): DType.uint8,
    (2, 16): DType.float16,
    (2, 32): DType.float32,
    (2, 64): DType.float64,
    (4, 16): DType.bfloat16,
    (5, 64): DType.complex64,
    (5, 128): DType.complex128,
    (6, 8): DType.bool,
}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Export(NamedTuple):
    address: int
    spec: TensorSpec
    dense: bool  # in row-major order, without gaps
    writable: bool  # writing here changes the array
    keep: object  # the memory lives as long as this does


def unsupported(dtype: object) -> TypeError:
    return TypeError(f"Arrays of {dtype} cannot be exchanged. Cast to one of {', '.join(DType.__members__)}.")


def device_of(array: Any) -> int:
    device_type, device_id = array.__dlpack_device__()
    if device_type not in _HOST_DEVICE_TYPES + _CUDA_DEVICE_TYPES:
        raise TypeError(
            f"Arrays on DLPack device type {device_type} cannot be exchanged. Use the CPU or a CUDA GPU."
        )
    return CPU if device_type in _HOST_DEVICE_TYPES else int(device_id)


def export(array: Any, stream: int | None) -> Export:
    """For a GPU array, the producer makes `stream` wait for its own current stream."""
    # The capsule is never marked as used, so its destructor releases the array.
    options = {} if stream is None else {"stream": stream}
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = array.__dlpack__(**options)
    name = _capsule_name(capsule)
    address, flags = _capsule_pointer(capsule, name), 0
    if name == b"dltensor_versioned":
        versioned = _Versioned.from_address(address)
        tensor, flags = versioned.tensor, versioned.flags
    else:
        tensor = _DLTensor.from_address(address)
    dtype = _DTYPES.get((tensor.code, tensor.bits))
    if dtype is None or tensor.lanes != 1:
        raise unsupported(getattr(array, "dtype", "this type"))
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    dense, expected = True, 1
    if tensor.strides and all(shape):
        for axis in reversed(range(tensor.ndim)):
            dense = dense and (shape[axis] == 1 or tensor.strides[axis] == expected)
            expected *= shape[axis]
    writable = not flags & (_READ_ONLY | _COPIED)
    return Export((tensor.data or 0) + tensor.byte_offset, TensorSpec(dtype, shape), dense, writable, capsule)
