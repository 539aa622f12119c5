"""Arrays that no engine orders: NumPy's, CuPy's, any with `__dlpack__`, and Python's numbers."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from typing import Any

import numpy as np

from kvstore_hvd.collectives import dlpack, numbers, paddle_tensors
from kvstore_hvd.control.operation import CPU, DType, TensorSpec

_NUMPY_DTYPES: dict[Any, DType] = {
    np.dtype(dtype.name): dtype for dtype in DType if dtype is not DType.bfloat16
}
_READ_ONLY = "This array is read-only. Use the form without the trailing underscore, or pass a copy."


def gpu_support() -> Any:
    from kvstore_hvd.backends import nccl  # it starts MPI, so not before the job does

    nccl.require()
    return nccl


class Source:
    """A caller's array as dense memory: itself, or else a copy."""

    stream: Any = None

    def __init__(self, array: Any, written: bool) -> None:
        self.original = array
        if isinstance(array, (np.ndarray, np.generic)):
            self._read_numpy(array, written)
        elif paddle_tensors.is_tensor(array):
            self._read_paddle(array)
        elif numbers.is_number(array):
            if written:
                raise TypeError("A number cannot change in place. Use the form without the underscore.")
            self._read_numpy(numbers.as_summand(array), written)
        elif hasattr(array, "__dlpack__"):
            self._read_dlpack(array)
            if written and not self._writable:
                raise ValueError(_READ_ONLY)
        else:
            raise TypeError(
                "Expected an MXNet, NumPy or CuPy array, one with __dlpack__, or a number, not "
                f"{type(array).__name__}. For Python objects use broadcast_object or allgather_object."
            )

    def _read_numpy(self, array: Any, written: bool) -> None:
        self._target = self._dense = array
        if written and not array.flags.writeable:
            raise ValueError(_READ_ONLY)
        if not (
            isinstance(array, np.ndarray)
            and array.flags.c_contiguous
            and array.flags.aligned
            and array.dtype.isnative
        ):
            array = self._dense = np.array(array, array.dtype.newbyteorder("="), order="C")
        dtype = _NUMPY_DTYPES.get(array.dtype)
        if dtype is None:
            if array.dtype.name != "bfloat16":  # ml_dtypes adds it to NumPy
                raise dlpack.unsupported(array.dtype)
            dtype = DType.bfloat16
        self.address: int = array.ctypes.data
        self.spec = TensorSpec(dtype, array.shape)
        self.device = CPU

    def _read_paddle(self, tensor: Any) -> None:
        if not tensor.is_dense():
            raise TypeError(
                "This tensor is sparse. Only allreduce takes one: an embedding's gradient, and not in a "
                "group. Pass it that way, or make it dense."
            )
        dense = paddle_tensors.row_major(tensor.detach())
        if tensor.place.is_cpu_place() or tensor.place.is_cuda_pinned_place():  # quicker than by DLPack
            self.address, self.spec, self.device = dense.data_ptr() or 0, paddle_tensors.spec_of(dense), CPU
        else:
            with paddle_tensors.on_device_of(tensor):
                self._read_dlpack(dense)
        self._dense, self._target = dense, dense if tensor.is_contiguous() else tensor.detach()

    def _read_dlpack(self, array: Any) -> None:
        array = self._target = self._dense = array.detach() if hasattr(array, "detach") else array
        if hasattr(array, "resolve_neg"):  # PyTorch may only mark a view as negated, which DLPack cannot say
            array = self._dense = array.resolve_conj().resolve_neg()
        self.device = dlpack.device_of(array)
        if self.device != CPU:
            self.stream = gpu_support().CallerStream(self.device)
        pointer = self.stream and self.stream.pointer
        with self.stream.on_device() if self.stream else nullcontext():
            exported = dlpack.export(array, pointer)
            self._writable = exported.writable
            if not exported.dense:
                copy = getattr(array, "contiguous", None) or getattr(array, "copy", None)
                if copy is None or not (exported := dlpack.export(dense := copy(), pointer)).dense:
                    raise ValueError("This array has gaps or is transposed. Pass a row-major copy.")
                self._dense = dense
        self.address, self.spec, self._keep = exported.address, exported.spec, exported.keep

    def written_back(self) -> Any:
        """The caller's array, after an operation in place."""
        if self._dense is not self._target:
            with self.stream.on_device() if self.stream else nullcontext():
                self._target[...] = self._dense
        return self.original


def shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.shape) if hasattr(tensor, "shape") else Source(tensor, written=False).spec.shape


class Output:
    """New memory for a result, which becomes an array of the same library as `like`."""

    def __init__(self, like: Source, shape: tuple[int, ...]) -> None:
        self._like = like.original
        self._spec = spec = TensorSpec(like.spec.dtype, shape)
        if like.device == CPU:
            self._bytes: Any = np.empty(spec.nbytes, np.uint8)
            self.address: int = self._bytes.ctypes.data
        else:
            self._bytes = gpu_support().empty(like.device, spec.nbytes)
            self.address = self._bytes.data.ptr

    def as_array(self) -> Any:
        like, (dtype, shape) = self._like, self._spec
        if isinstance(like, (np.ndarray, np.generic)):
            return self._bytes.view(like.dtype.newbyteorder("=")).reshape(shape)
        if numbers.is_number(like):
            return numbers.as_result(self._bytes.view(dtype.name), like)
        # NumPy and CuPy cannot export bfloat16, so it crosses as integers.
        array = self._bytes.view("int16" if dtype is DType.bfloat16 else dtype.name).reshape(shape)
        if not isinstance(like, type(array)):
            from_dlpack = _importer_of(like)
            if from_dlpack is None:
                return array
            array = from_dlpack(array)
        return array.view(like.dtype) if dtype is DType.bfloat16 else array


def _importer_of(array: Any) -> Any:
    """The `from_dlpack` of the array's library, if it has one. The array's own class may be a script's."""
    libraries = [sys.modules.get(each.__module__.partition(".")[0]) for each in reversed(type(array).__mro__)]
    if hasattr(array, "__array_namespace__"):
        libraries.insert(0, array.__array_namespace__())
    return next(filter(None, (getattr(library, "from_dlpack", None) for library in libraries)), None)
