"""Reads the address and layout of any array that has `__dlpack__`."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from kvstore_hvd import _native
from kvstore_hvd.control.operation import CPU, DType, TensorSpec

_HOST_DEVICE_TYPES = (1, 3)  # plain and pinned
_CUDA_DEVICE_TYPES = (2, 13)  # plain and managed
_NO_ORDERING = -1  # as a consumer's stream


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
    capsule = _capsule_of(array, stream)
    address, dtype, shape, dense, writable = _native.read_capsule(capsule)
    if dtype is None:
        raise unsupported(getattr(array, "dtype", "this type"))
    return Export(address, TensorSpec(DType(dtype), tuple(shape)), dense, writable, capsule)


def take_in(arrays: list[Any], written: bool) -> tuple[bytes, bytes, object] | None:
    """`_native.take_in` for the libraries whose current stream can be seen, and None for others."""
    if not hasattr(arrays[0], "__dlpack__"):  # native code would take a bare capsule, which has no stream
        return None
    if not is_cupys(arrays[0]):
        return _native.take_in(arrays, written)
    if len(set(map(type, arrays))) > 1:
        return None
    capsules = [_capsule_of(each, _NO_ORDERING) for each in arrays]
    taken = _native.take_in(capsules, written)
    return taken and (*taken[:2], capsules)


def current_stream(array: Any, device: int) -> int | None:
    """That of the array's library on this GPU, if it can be seen."""
    if is_cupys(array):
        return sys.modules["cupy"].cuda.get_current_stream(device).ptr
    return _native.current_stream(array, device)


def is_cupys(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _capsule_of(array: Any, stream: int | None) -> object:
    options = {} if stream is None else {"stream": stream}
    try:
        return array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # a producer from before DLPack 1.0
        return array.__dlpack__(**options)
