"""Puts the result of a collective into autograd's graph."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import mxnet as mx

from kvstore_hvd.mx import arrays, compat
from kvstore_hvd.runtime import session


def has_gradient(array: Any) -> bool:
    """Whether it was computed under `record`, or has a gradient attached."""
    return array.grad is not None or compat.is_recorded_output(array)


def record(source: Any, result: Any, backward: Callable[[Any], Any]) -> Any:
    """`result`, as a function of `source`. `backward` gives the first rows of that gradient, or None."""
    if _wait_for_backward not in session.settlers:
        session.settlers.append(_wait_for_backward)
    # It makes autograd run the function even on a rank whose source is a constant.
    anchor = mx.nd.zeros(1, result.context)
    anchor.attach_grad()
    with mx.autograd.record(mx.autograd.is_training()), _shapes_of(source, result):
        function = _Collective(source.shape, arrays.classic(result), backward)
        flat = function(*[_flat(arrays.classic(source))] if source.size else [], anchor)
        output = _reshaped(_flat(flat), result.shape)
    return output.as_np_ndarray() if isinstance(result, mx.np.ndarray) else output


def _shapes_of(*tensors: Any) -> contextlib.AbstractContextManager[Any]:
    return (
        mx.np_shape(True) if any(not t.shape or 0 in t.shape for t in tensors) else contextlib.nullcontext()
    )


def _reshaped(array: Any, shape: tuple[int, ...]) -> Any:
    """Not mx.nd.reshape, which takes the temporary space that other operators would then wait for."""
    if not (shape and array.shape):
        return mx.np.reshape(array.as_np_ndarray(), shape).as_nd_ndarray()
    return mx.nd.reshape_like(array, arrays.empty(array, shape))


def _flat(array: Any) -> Any:
    """A copy whose gradient is row-major, and is written: a Function drops one that is to be added."""
    flat = _reshaped(array, (array.size,))
    return mx.nd.slice_axis(flat, axis=0, begin=0, end=None) if array.size else flat


class _Collective(mx.autograd.Function):
    def __init__(self, shape: tuple[int, ...], result: Any, backward: Callable[[Any], Any]) -> None:
        super().__init__()
        self._shape, self._result, self._backward = shape, result, backward
        self._result_shape = result.shape

    def forward(self, *_: Any) -> Any:
        result, self._result = self._result, None
        return _flat(result)

    def backward(self, flat: Any) -> Any:
        with mx.np_shape(True):
            own = arrays.classic(flat)
            gradient = self._backward(_reshaped(own, self._result_shape))
            whole = arrays.empty(own, (math.prod(self._shape),))
            arrays.zero(whole)
            if gradient is not None and gradient.size:
                arrays.copy_into(gradient.reshape(-1), whole[: gradient.size])
            results = [*([whole] if whole.size else []), mx.nd.zeros(1, own.context)]
        return [each.as_np_ndarray() for each in results] if isinstance(flat, mx.np.ndarray) else results


def _wait_for_backward() -> None:
    """It submits its exchanges only when the engine runs it."""
    with contextlib.suppress(mx.MXNetError):
        mx.nd.waitall()
