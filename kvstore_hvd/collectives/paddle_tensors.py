"""What DLPack cannot say about Paddle's tensors. A script that has one has imported Paddle already."""

from __future__ import annotations

import functools
import sys
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from kvstore_hvd.collectives import dlpack
from kvstore_hvd.control.operation import DType, TensorSpec


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("paddle"), "Tensor", ()))


def is_selected_rows(value: Any) -> bool:
    """Whether it is a sparse embedding's gradient: some rows, of which a number may come twice."""
    return is_tensor(value) and value.is_selected_rows()


@functools.cache
def type_name(dtype: Any) -> str:
    return str(dtype).rpartition(".")[2]


def spec_of(tensor: Any) -> TensorSpec:
    name = type_name(tensor.dtype)
    if name not in DType.__members__:
        raise dlpack.unsupported(name)
    return TensorSpec(DType[name], tuple(tensor.shape))


def row_major(tensor: Any) -> Any:
    """Itself, or else a copy. `contiguous()` would cut the tensor off from the memory that it views."""
    return tensor if tensor.is_contiguous() else tensor.detach().clone()


def on_device_of(tensor: Any) -> AbstractContextManager[None]:
    """An export follows the current stream of Paddle's current device, whichever the tensor is on."""
    return sys.modules["paddle"].device.device_guard(tensor.place)


def height_of(sparse: Any) -> int:
    return sparse.get_selected_rows().height()


def rows_of(sparse: Any) -> tuple[np.ndarray, np.ndarray]:
    """Their numbers and their values, which are float32 at least: NumPy lacks bfloat16."""
    paddle = sys.modules["paddle"]
    values = paddle.Tensor(sparse.get_selected_rows().get_tensor())
    wide = values if values.element_size() >= 4 else values.astype("float32")
    return np.array(sparse.rows(), np.int64), wide.numpy()


def from_rows(ids: np.ndarray, rows: np.ndarray, like: Any, in_place: bool = False) -> Any:
    """A sparse gradient for `like`, which is another, or a parameter."""
    paddle = sys.modules["paddle"]
    values = paddle.to_tensor(rows, place=like.place).astype(like.dtype)
    kinds = paddle.base.core.VarDesc.VarType
    result = like if in_place else paddle.Tensor(kinds.FP32, [], "", kinds.SELECTED_ROWS, False)
    inside = result.get_selected_rows()
    inside.set_height(height_of(like) if like.is_selected_rows() else like.shape[0])
    inside.set_rows(ids.tolist())
    inside.get_tensor()._share_data_with(values.get_tensor())  # noqa: SLF001
    return result
