"""Arrays that no engine orders: NumPy's, CuPy's, any with `__dlpack__`, and Python's numbers."""

from __future__ import annotations

import sys
from array import array as words
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np

from kvstore_hvd._native import Event
from kvstore_hvd.backends.nccl import aborts
from kvstore_hvd.collectives import dlpack, numbers, paddle_tensors
from kvstore_hvd.control.operation import CPU, DType, TensorSpec

_NUMPY_DTYPES: dict[Any, DType] = {
    np.dtype(dtype.name): dtype for dtype in DType if dtype is not DType.bfloat16
}
_READ_ONLY = "This array is read-only. Use the form without the trailing underscore, or pass a copy."
_NO_VALUES = "This tensor has no memory: it is not initialized yet, or was cleared. Give it values first."


@cache
def gpu_support() -> Any:
    from kvstore_hvd.backends import nccl  # it starts MPI, so not before the job does
    from kvstore_hvd.backends.nccl import foreign

    nccl.require()
    return foreign


class Source:
    """A caller's array as dense memory: itself, or else a copy."""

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
        if paddle_tensors.lacks_values(tensor):
            raise ValueError(_NO_VALUES)
        if not tensor.is_dense():
            raise TypeError(
                "This tensor is sparse. Only allreduce takes one: an embedding's gradient, and not in a "
                "group. Pass it that way, or make it dense."
            )
        dense = paddle_tensors.row_major(tensor.detach())
        if paddle_tensors.is_on_host(dense):  # quicker than by DLPack
            self.address, self.spec, self.device = dense.data_ptr() or 0, paddle_tensors.spec_of(dense), CPU
        else:
            with paddle_tensors.on_device_of(dense):
                self._read_dlpack(dense)
        self._dense, self._target = dense, dense if tensor.is_contiguous() else tensor.detach()

    def _read_dlpack(self, array: Any) -> None:
        array = self._target = self._dense = array.detach() if hasattr(array, "detach") else array
        if hasattr(array, "resolve_neg"):  # PyTorch may only mark a view as negated, which DLPack cannot say
            array = self._dense = array.resolve_conj().resolve_neg()
        self.device = dlpack.device_of(array)
        pointer = None
        if self.device != CPU:
            _visible_streams([array], self.device)
            pointer = gpu_support().proxy_stream(self.device)
        with self._on_its_device():
            exported = dlpack.export(array, pointer)
            self._writable = exported.writable
            if not exported.dense:
                copy = getattr(array, "contiguous", None) or getattr(array, "copy", None)
                if copy is None or not (exported := dlpack.export(dense := copy(), pointer)).dense:
                    raise ValueError("This array has gaps or is transposed. Pass a row-major copy.")
                self._dense = dense
        if exported.spec.nbytes and not exported.address:
            raise ValueError(_NO_VALUES)
        self.address, self.spec, self._keep = exported.address, exported.spec, exported.keep

    def write_back(self) -> Any:
        """After an operation in place. Returns the dense copy, if there is one to write back."""
        if self._dense is self._target:
            return None
        is_paddles = paddle_tensors.is_tensor(self._target)
        with (
            self._on_its_device(),
            paddle_tensors.on_device_of(self._target) if is_paddles else nullcontext(),
        ):
            self._target[...] = self._dense
        return self._dense

    def _on_its_device(self) -> AbstractContextManager[None]:
        """A producer looks for its current stream on the current GPU."""
        return nullcontext() if self.device == CPU else gpu_support().on_device(self.device)


class Sources:
    """The arrays of one call. On a GPU, it orders the operation with the caller's current streams.

    `layout` has their words of a signature, and `table` the rows of a transfer, in place if `written`.
    """

    def __init__(self, arrays: list[Any], written: bool) -> None:
        self.arrays = arrays
        self._slow: list[Source] = []  # all of them, if any needs Python's attention
        self._outputs: list[Output] = []
        self._copies: list[Any] = []  # which the caller's streams have been told to make
        if taken := dlpack.take_in(arrays, written):
            self.layout, self.table, self._keep = taken[0], words("q", taken[1]), taken[2]
        else:
            self._slow, layout, self.table = (
                [Source(each, written) for each in arrays],
                words("q"),
                words("q"),
            )
            for each in self._slow:
                (dtype, shape), address = each.spec, each.address
                layout.extend((dtype, each.device, len(shape), *shape))
                self.table.extend((address, address * written, each.spec.nbytes, dtype, each.device))
            self.layout = layout.tobytes()
        self.device: int = self.table[-1]
        self._streams = set() if self.device == CPU else self._current_streams()

    def specs(self) -> list[TensorSpec]:
        layout, specs, at = words("q", self.layout), [], 0
        while at < len(layout):
            end = at + 3 + layout[at + 2]
            specs.append(TensorSpec(DType(layout[at]), tuple(layout[at + 3 : end])))
            at = end
        return specs

    def allocate(self, shapes: list[tuple[int, ...]], for_caller: bool) -> list[int]:
        """The addresses of new outputs. Only on the caller's thread can the arrays' library provide them."""
        rows = zip(self.arrays, self.table[3::5], self.table[4::5], shapes)
        self._outputs = [
            Output(like, TensorSpec(DType(code), shape), device, for_caller)
            for like, code, device, shape in rows
        ]
        return [each.address for each in self._outputs]

    def record(self) -> Event | None:
        """On a GPU, an event after all that the caller has queued so far."""
        if self.device == CPU:
            return None
        streams = {each for each in self._streams if each is not None}
        if self._slow:
            streams.add(proxy := gpu_support().proxy_stream(self.device))
            gpu_support().refuse_capture(self.device, proxy)
        return gpu_support().record(self.device, streams)

    def hold_up_streams(self, event: Event | None) -> bool:
        """Make the current streams wait for the event, if any. Returns False if the host must wait."""
        if not aborts.streams_may_wait():
            return False
        streams = self._current_streams()
        for stream in streams:
            if event and stream is not None:
                event.hold_up(stream)
        return None not in streams

    def written_back(self) -> list[Any]:
        """The caller's arrays, after an operation in place."""
        if self._slow:
            self._refuse_capture()
        copies = [each.write_back() for each in self._slow]
        self._copies = [each for each in copies if each is not None]
        return self.arrays

    def outputs(self) -> list[Any]:
        """What was allocated, once it is filled."""
        if any(each.is_staged for each in self._outputs):
            self._refuse_capture()
        results = [each.as_array() for each in self._outputs]
        self._copies = [result for result, each in zip(results, self._outputs) if each.is_staged]
        return results

    def end_of_copies(self) -> Event | None:
        """After the last two: an event after the copies that they have queued on a GPU, if any."""
        return Sources(self._copies, False).record() if self._copies and self.device != CPU else None

    def _refuse_capture(self) -> None:
        """Before a copy, which would go into the graph and not run."""
        if self.device != CPU:
            self._current_streams()

    def _current_streams(self) -> set[int | None]:
        arrays = [each.original for each in self._slow if each.device == self.device] or self.arrays[:1]
        return _visible_streams(arrays, self.device)


def _visible_streams(arrays: list[Any], device: int) -> set[int | None]:
    """The current streams of their libraries, with None for any that hides it. Raises during a capture."""
    gpus = gpu_support()
    streams = {dlpack.current_stream(each, device) for each in {type(a): a for a in arrays}.values()}
    for stream in streams - {None}:
        gpus.refuse_capture(device, stream)
    return streams


def shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.shape) if hasattr(tensor, "shape") else Source(tensor, written=False).spec.shape


class Output:
    """New memory for a result, which becomes an array of the same library as `like`.

    On a GPU only that library knows when a dropped array is out of use, so the result has its memory. Where
    the library cannot provide that in time, the operation writes to ours, and the result is a copy.
    """

    def __init__(self, like: Any, spec: TensorSpec, device: int, for_caller: bool) -> None:
        self._like, self._spec, self._device = like, spec, device
        self._made = _empty_on_gpu(like, spec.shape) if device != CPU and for_caller else None
        self.is_staged = device != CPU and self._made is None
        if self._made is not None:
            taken = dlpack.take_in([self._made], True)
            self.address: int = words("q", taken[1])[0] if taken else Source(self._made, True).address
        elif self.is_staged:
            self._bytes: Any = gpu_support().staging(device, spec.nbytes)
            self.address = self._bytes.data.ptr
        else:
            self._bytes = np.empty(spec.nbytes, np.uint8)
            self.address = self._bytes.ctypes.data

    def as_array(self) -> Any:
        if not self.is_staged:
            return self._view() if self._made is None else self._made
        with gpu_support().on_device(self._device):
            view = self._view()
            if paddle_tensors.is_tensor(view):
                with paddle_tensors.on_device_of(view), paddle_tensors.without_autocast():
                    return view.clone()
            copy = getattr(view, "clone", None) or getattr(view, "copy", None)
            return copy() if copy else view

    def _view(self) -> Any:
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


def _empty_on_gpu(like: Any, shape: tuple[int, ...]) -> Any:
    """From the library's own pool and current stream, or None if it has no known way."""
    if dlpack.is_cupys(like):
        with gpu_support().on_device(like.device.id):
            return sys.modules["cupy"].empty(shape, like.dtype)
    if paddle_tensors.is_tensor(like):
        with paddle_tensors.on_device_of(like):
            return sys.modules["paddle"].empty(shape, like.dtype)
    return like.new_empty(shape) if hasattr(like, "new_empty") else None


def _importer_of(array: Any) -> Any:
    """The `from_dlpack` of the array's library, if it has one. The array's own class may be a script's."""
    libraries = [sys.modules.get(each.__module__.partition(".")[0]) for each in reversed(type(array).__mro__)]
    if hasattr(array, "__array_namespace__"):
        libraries.insert(0, array.__array_namespace__())
    return next(filter(None, (getattr(library, "from_dlpack", None) for library in libraries)), None)
