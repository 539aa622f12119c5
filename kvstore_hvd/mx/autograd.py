"""Puts the result of a collective into autograd's graph."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import mxnet as mx

from kvstore_hvd.collectives import recorded
from kvstore_hvd.mx import arrays, compat, late_exchanges


def has_gradient(array: Any) -> bool:
    """Whether it has a gradient attached, or was computed under `record` from one that has."""
    return any(any(graph.leaves().values()) for graph in compat.graphs_of([array]))


def record(source: Any, result: Any, vote: recorded.Vote, backward: Callable[[Any], Any]) -> Any:
    """`result`, as a function of `source`. `backward` gives the first rows of that gradient, or None."""
    late_exchanges.has_recorded = True
    for target in (compat.INVOKE, *compat.IN_PLACE):
        compat.apply_patch(target)
    # It makes autograd run the function even on a rank whose source is a constant.
    anchor = mx.nd.zeros(1, result.context)
    anchor.attach_grad()
    with mx.autograd.record(mx.autograd.is_training()), _shapes_of(source, result):
        inputs = [_flat(arrays.classic(source))] if source.size else []
        placeholders = list(map(arrays.empty_like, inputs))
        function = _Collective(source.shape, arrays.classic(result), backward)
        output = _reshaped(_flat(function(*placeholders, anchor)), result.shape)
    mark, *names = (graph.symbol.name for graph in compat.graphs_of([anchor, *placeholders]))
    recorded.links[mark] = function.link = recorded.Link(vote, "".join(names), *compat.graphs_of(inputs))
    return output.as_np_ndarray() if isinstance(result, mx.np.ndarray) else output


def _listed(some: Any) -> list[Any]:
    return [some] if isinstance(some, arrays.NDArray) else list(some)


@compat.patch("nd.NDArray.backward", when=lambda _: recorded.is_in_use())
@compat.patch("autograd.backward", when=lambda _: recorded.is_in_use())
@compat.patch("autograd.grad", when=lambda _: recorded.is_in_use())
def _differentiate(original: Callable[..., Any], heads: Any, *args: Any, **kwargs: Any) -> Any:
    graphs = compat.graphs_of(_listed(heads))
    recorded.before_backward(graphs)
    try:
        return original(heads, *args, **kwargs)
    except mx.MXNetError as error:
        if any(each.is_spent() for each in graphs):
            raise mx.MXNetError(recorded.SPENT) from error
        raise


def _writing(outputs: Any, inputs: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """Pauses autograd if that would refuse the operator only because of a collective."""
    if recorded.links and mx.autograd.is_recording():
        written = compat.graphs_of(outputs := _listed(outputs))
        is_refused = written or set(map(id, outputs)) & set(map(id, inputs))
        if is_refused and recorded.allows_overwriting(written, compat.graphs_of(inputs)):
            for each in outputs:
                compat.leave_graph(each)
            return mx.autograd.pause(mx.autograd.is_training())
    return contextlib.nullcontext()


@compat.patch(compat.INVOKE)
def _invoke(original: Callable[..., Any], *call: Any) -> Any:
    inputs, out = call[1], call[4]
    if out is None:
        return original(*call)
    with _writing(out, inputs):
        return original(*call)


def _in_place(original: Callable[..., Any], *call: Any) -> Any:
    with _writing(call[0], [each for each in call if isinstance(each, arrays.NDArray)]):
        return original(*call)


for _target in compat.IN_PLACE:
    compat.patch(_target, when=lambda _: not hasattr(mx, "mod"))(_in_place)


def _shapes_of(*tensors: Any) -> contextlib.AbstractContextManager[Any]:
    return (
        mx.np_shape(True) if any(not t.shape or 0 in t.shape for t in tensors) else contextlib.nullcontext()
    )


def _reshaped(array: Any, shape: tuple[int, ...]) -> Any:
    """Those of mx.nd take temp space in one pass or the other, for which other operators would wait."""
    return mx.np.reshape(array.as_np_ndarray(), shape).as_nd_ndarray()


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
