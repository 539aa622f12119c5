"""Operations on Paddle's tensors. This module has the part of an `Arrays` that one device a rank needs."""

from __future__ import annotations

import sys
from typing import Any, cast

import paddle

from kvstore_hvd.collectives import dlpack, paddle_tensors
from kvstore_hvd.errors import CollectiveError
from kvstore_hvd.paddle import compat
from kvstore_hvd.training.arrays import DENSE, Arrays

ARRAYS = cast(Arrays, sys.modules[__name__])

error = CollectiveError
rows_of, from_rows = paddle_tensors.rows_of, paddle_tensors.from_rows


def describe(tensor: Any) -> tuple[int, int, int]:
    return DENSE if tensor.is_dense() else DENSE + 1, dlpack.device_of(tensor), id(tensor)


def layout_of(tensor: Any) -> tuple[tuple[int, ...], str]:
    shape = tuple(tensor.shape)
    if tensor.is_selected_rows():
        shape = (paddle_tensors.height_of(tensor), *shape[1:])
    return shape, paddle_tensors.type_name(tensor.dtype)


def is_float(tensor: Any) -> bool:
    return paddle.is_floating_point(tensor)


def copy_into(source: Any, target: Any) -> None:
    if source is not target:
        paddle.assign(source.detach(), target.detach())


def zeros(shape: tuple[int, ...], dtype: str, like: Any) -> Any:
    return compat.empty(list(shape), getattr(paddle, dtype), like.place).zero_()


def zero(tensor: Any) -> None:
    tensor.zero_()


def scale(tensor: Any, factor: float) -> None:
    tensor.scale_(factor)


def beside(tensor: Any, other: Any) -> Any:
    return (
        tensor if describe(tensor)[1] == describe(other)[1] else paddle.to_tensor(tensor, place=other.place)
    )
