"""Operations on MXNet's arrays, in both of its modes. This module is an `Arrays` for `training`.

Avoids the operators that take temp space, such as `add_n` and all with a scalar. One of those that
waits for an exchange holds up every later one, and the other ranks may need a later one first.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mxnet as mx
import numpy as np

from kvstore_hvd import _native
from kvstore_hvd.backends.nccl.device_updates import read_memory
from kvstore_hvd.errors import ArgumentError, CollectiveError
from kvstore_hvd.mx import compat

NDArray = mx.nd.NDArray
describe = _native.describe_ndarray


class ExchangeError(mx.MXNetError, CollectiveError):
    """A failure that is raised from a call rather than from reading an array. It is caught as either."""


class MxnetArgumentError(ArgumentError, mx.MXNetError):
    pass


def error(message: str) -> Exception:
    return ExchangeError(message)


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Keeps our own operators out of the graph that autograd, or MXNet 2's hybridize, is recording."""
    with mx.autograd.pause(), compat.untraced():
        yield


def classic(array: Any) -> Any:
    """The same memory as an `mx.nd` array, whose operators work in both of MXNet's modes."""
    return array.as_nd_ndarray() if isinstance(array, mx.np.ndarray) else array


def layout_of(array: Any) -> tuple[tuple[int, ...], str]:
    return tuple(array.shape), np.dtype(array.dtype).name


def beside(array: Any, other: Any) -> Any:
    with unrecorded():
        return array.as_in_context(other.context)


def is_float(array: Any) -> bool:
    return np.dtype(array.dtype).kind == "f"


def empty(like: Any, shape: tuple[int, ...], context: Any = None) -> Any:
    # Under the legacy rules a 0 in a shape means "unknown", and () means no shape at all.
    with mx.np_shape(True) if not shape or 0 in shape else contextlib.nullcontext():
        handle = compat.new_handle(shape, context or like.context, like.dtype)
    return type(like)(handle) if like.stype == "default" else NDArray(handle)


def empty_like(array: Any) -> Any:
    return empty(array, array.shape)


def zeros(shape: tuple[int, ...], dtype: str, like: Any) -> Any:
    with mx.np_shape(True):
        array = NDArray(compat.new_handle(shape, like.context, np.dtype(dtype).type))
        zero(array)
    return array


def copy_into(source: Any, target: Any) -> None:
    if source is not target:
        with unrecorded():
            source, target = classic(source), classic(target)
            if describe(source)[0] != describe(target)[0] and {source.context, target.context} != {mx.cpu()}:
                # On a GPU the conversion takes temp space, and between devices it takes only float32.
                converted = mx.nd.empty(source.shape, mx.cpu(), source.dtype, target.stype)
                source.as_in_context(mx.cpu()).copyto(converted)
                source = converted
            source.copyto(target)


def duplicate(array: Any, context: Any = None) -> Any:
    copy = empty(array, array.shape, context)
    copy_into(array, copy)
    return copy


def fence(array: Any) -> None:
    """Orders later operators after earlier ones. BatchNorm writes arrays that the engine thinks it reads."""
    if array.stype == "default" and array.size:
        with unrecorded():
            mx.nd.BlockGrad(classic(array), out=classic(array))


def snapshot(array: Any, context: Any = None) -> Any:
    fence(array)
    copy = duplicate(array, context)
    fence(array)
    return copy


def zero(array: Any) -> None:
    with unrecorded():
        mx.nd.zeros_like(classic(array), out=classic(array))


def add(arrays: Sequence[Any], dtype: str | None = None) -> Any:
    with unrecorded():
        moved = [classic(each).as_in_context(arrays[0].context) for each in arrays]
        if moved[0].stype != "default":
            for each in moved:
                each.wait_to_read()  # only operators that take temp space keep them sparse
            return mx.nd.add_n(*moved)
        return functools.reduce(
            mx.nd.broadcast_add, (each.astype(dtype) if dtype else each for each in moved)
        )


def _for_broadcasting(number: float, like: Any) -> Any:
    return mx.nd.full((1,) * like.ndim, number, like.context, like.dtype)


def divide(array: Any, divisor: int) -> Any:
    with unrecorded():
        return mx.nd.broadcast_div(classic(array), _for_broadcasting(divisor, array))


def scale(array: Any, factor: float) -> None:
    with unrecorded():
        if array.stype == "default":
            mx.nd.broadcast_mul(classic(array), _for_broadcasting(factor, array), out=classic(array))
        else:
            array.wait_to_read()  # as in `add`
            array *= factor


def to_numpy(array: Any) -> np.ndarray:
    return array.asnumpy()


def on_host(values: np.ndarray) -> Any:
    with unrecorded():
        return mx.nd.array(values, mx.cpu(), values.dtype)


def fill(array: Any, values: np.ndarray) -> None:
    copy_into(on_host(values), array)


def flat_part(array: Any, part: slice, like: Any) -> Any:
    with unrecorded():
        return duplicate(classic(array).reshape((-1,))[part], like.context)


def reader_of(array: Any) -> Callable[[], np.ndarray]:
    array.wait_to_read()
    return functools.partial(read_idle, array)


def read_idle(array: Any) -> np.ndarray:
    values = np.empty(array.size, array.dtype)
    if _native.read_blocked(array, values.ctypes.data, values.nbytes):
        return values
    return read_memory(describe(array)[1], compat.address_of(array), values)


def rows_of(sparse: Any) -> tuple[np.ndarray, np.ndarray]:
    if sparse.stype != "row_sparse":
        raise ValueError(
            f"Arrays of storage type {sparse.stype} cannot be summed. Use only row_sparse or only dense ones."
        )
    sparse.wait_to_read()  # raises the error of a failed backward pass
    ids = sparse.indices
    if not ids.size:
        return np.empty(0, np.int64), np.empty((0, *sparse.shape[1:]), sparse.dtype)
    return ids.asnumpy().astype(np.int64), sparse.data.asnumpy()


def from_rows(ids: np.ndarray, rows: Any, like: Any) -> Any:
    with unrecorded():
        if not len(ids):
            return mx.nd.sparse.zeros("row_sparse", like.shape, like.context, like.dtype)
        indices = mx.nd.array(ids, like.context, np.int64)
        return mx.nd.sparse.row_sparse_array((rows, indices), like.shape, like.context, like.dtype)


def take_rows(array: Any, ids: np.ndarray) -> Any:
    if not len(ids):
        return from_rows(ids, None, array)
    array.wait_to_read()  # `take` wants temp space
    with unrecorded():
        wanted = mx.nd.array(ids, array.context, np.int64)
        if array.stype == "row_sparse":
            return mx.nd.sparse.retain(array, wanted)
        return from_rows(ids, mx.nd.take(classic(array), wanted), array)
