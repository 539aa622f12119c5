"""Reads and replaces the gradients of a Layer's parameters. This is a `Gradients` for `training`."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle

from kvstore_hvd.collectives import paddle_tensors
from kvstore_hvd.paddle import compat
from kvstore_hvd.paddle.arrays import copy_into
from kvstore_hvd.training.eager.backward import SPARSE
from kvstore_hvd.training.parameters import Parameter


def gradient_of(weight: Any) -> Any:
    """MixPrecisionLayer moves each gradient into `main_grad`, where the optimizer then looks."""
    gradient = weight.grad
    return getattr(weight, "main_grad", None) if gradient is None else gradient


def _is_main(weight: Any) -> bool:
    return "main_grad" in weight.__dict__ and weight.grad is None


def _assign(pairs: list[tuple[Any, Any]]) -> None:
    """Give each weight that very tensor as its gradient."""
    plain = []
    for weight, gradient in pairs:
        if _is_main(weight):
            weight.main_grad = gradient
        else:
            plain.append((weight, gradient))
    compat.set_gradients(plain)


class Gradients:
    """A gradient whose memory is older than the pass keeps it: the script or a fused buffer may refer to it.

    Any other is replaced by its average, which spares a copy.
    """

    def __init__(self, weights: dict[Parameter, Any]) -> None:
        self._weights = weights
        self._earlier: dict[Parameter, int] | None = None  # addresses, or None if any gradient may be old
        self._displaced: dict[int, tuple[Any, Any]] = {}  # a weight and its old gradient, by address

    def before_pass(self) -> None:
        self._earlier = {
            each: gradient.data_ptr()
            for each, weight in self._weights.items()
            if (gradient := weight.grad) is not None
        }

    def is_frozen(self, parameter: Parameter) -> bool:
        return parameter not in self._weights or self._weights[parameter].stop_gradient

    def form_of(self, parameter: Parameter) -> str | None:
        if parameter not in self._weights or (gradient := gradient_of(self._weights[parameter])) is None:
            return None
        return SPARSE if gradient.is_selected_rows() else paddle_tensors.type_name(gradient.dtype)

    def read(self, parameter: Parameter, form: str) -> Any:
        weight = self._weights[parameter]
        gradient = gradient_of(weight)
        if gradient is not None and gradient.is_dense():
            if paddle_tensors.type_name(gradient.dtype) != form:
                gradient = gradient.detach().astype(form)
            return paddle_tensors.row_major(gradient)
        if form == SPARSE:
            no_rows = np.empty(0, np.int64), np.empty((0, *weight.shape[1:]), np.float32)
            return paddle_tensors.from_rows(*no_rows, weight) if gradient is None else gradient
        dense = paddle.zeros_like(weight, form)
        if gradient is not None and gradient.rows():
            ids, rows = (paddle.to_tensor(a, place=weight.place) for a in paddle_tensors.rows_of(gradient))
            with paddle_tensors.without_autocast():
                dense = paddle.index_add(dense.astype(rows.dtype), ids, 0, rows).astype(form)
        return dense

    def as_they_are(self, parameters: list[Parameter], form: str) -> list[Any] | None:
        weights, dtype = self._weights, getattr(paddle, form)
        own = [gradient_of(weights[each]) for each in parameters]
        plain = [g for g in own if g is not None and g.is_dense() and g.dtype is dtype and g.is_contiguous()]
        return plain if len(plain) == len(own) else None

    def layout(self, dense: list[Any]) -> Any:
        return [each.shape for each in dense], dense[-1].dtype, dense[-1].place

    def allocate(self, layout: Any) -> list[Any]:
        shapes, dtype, place = layout
        return [compat.empty(shape, dtype, place) for shape in shapes]

    def addresses(self, dense: list[Any]) -> list[int]:
        return [0 if each is None else each.data_ptr() or 0 for each in dense]

    def sizes(self, dense: list[Any]) -> list[int]:
        return [int(each.size) * each.element_size() for each in dense]

    def replace(self, gradients: dict[Parameter, Any]) -> None:
        earlier, self._earlier, self._displaced = self._earlier, None, {}
        for parameter in gradients:
            weight = self._weights[parameter]
            old = gradient_of(weight)
            address = None if old is None else old.data_ptr()  # a sparse one has none
            if address and (earlier is None or earlier.get(parameter) == address or _is_main(weight)):
                self._displaced[address] = weight, old
        _assign([(self._weights[parameter], average) for parameter, average in gradients.items()])

    def move_back(self) -> None:
        """Put the averages into the memory that `replace` has displaced, once no exchange reads it."""
        displaced, self._displaced, moved = self._displaced, {}, []
        for weight, old in displaced.values():
            average = gradient_of(weight)
            if average.dtype is old.dtype and old.is_contiguous():
                copy_into(average, old)
                moved.append((weight, old))
        _assign(moved)
