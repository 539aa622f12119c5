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


class Gradients:
    def __init__(self, weights: dict[Parameter, Any]) -> None:
        self._weights = weights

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
        plain = []
        for parameter, average in gradients.items():
            weight = self._weights[parameter]
            if "main_grad" not in weight.__dict__ or weight.grad is not None:
                plain.append((weight, average))
            elif weight.main_grad is None:
                weight.main_grad = average
            else:
                copy_into(average, weight.main_grad)  # it may be a part of a fused buffer
        compat.set_gradients(plain)
