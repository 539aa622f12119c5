"""What DLPack cannot say about Paddle's tensors. A script that has one has imported Paddle already."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from kvstore_hvd.collectives import dlpack
from kvstore_hvd.control.operation import DType, TensorSpec

_TYPE_NAMES: dict[int, tuple[str, Any]] = {}  # Paddle has one object for each type, which is slow to hash


def is_paddles(value: Any) -> bool:
    """A tensor, layer or optimizer, whose own class may be a script's."""
    return any(each.__module__.partition(".")[0] == "paddle" for each in type(value).__mro__)


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("paddle"), "Tensor", ()))


def is_selected_rows(value: Any) -> bool:
    """Whether it is a sparse embedding's gradient: some rows, of which a number may come twice."""
    return is_tensor(value) and value.is_selected_rows()


def lacks_values(tensor: Any) -> bool:
    """As under `LazyGuard`, or after its memory was released."""
    return not tensor._is_initialized() and 0 not in tensor.shape


def type_name(dtype: Any) -> str:
    if id(dtype) not in _TYPE_NAMES:
        _TYPE_NAMES[id(dtype)] = str(dtype).rpartition(".")[2], dtype
    return _TYPE_NAMES[id(dtype)][0]


def spec_of(tensor: Any) -> TensorSpec:
    name = type_name(tensor.dtype)
    if name not in DType.__members__:
        raise dlpack.unsupported(name)
    return TensorSpec(DType[name], tuple(tensor.shape))


def row_major(tensor: Any) -> Any:
    """Itself, or else a copy. `contiguous()` would cut the tensor off from the memory that it views."""
    if tensor.is_contiguous():
        return tensor
    with on_device_of(tensor), without_autocast():
        return tensor.detach().clone()


@contextmanager
def without_autocast() -> Iterator[None]:
    """The public `auto_cast(False)` also changes settings that it does not put back."""
    base = sys.modules["paddle"].base
    tracer = base.framework._dygraph_tracer()
    level, tracer._amp_level = tracer._amp_level, base.core.AmpLevel.O0
    try:
        yield
    finally:
        tracer._amp_level = level


def is_on_host(tensor: Any) -> bool:
    return tensor.place.is_cpu_place() or tensor.place.is_cuda_pinned_place()


def on_device_of(tensor: Any) -> AbstractContextManager[None]:
    """Operators and exports use Paddle's current GPU and its stream, whichever the tensor is on."""
    if is_on_host(tensor):
        return nullcontext()
    # By name, as Paddle takes a tensor's own place to mean its default GPU.
    return sys.modules["paddle"].device.device_guard(f"gpu:{tensor.place.gpu_device_id()}")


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
    inside.get_tensor()._share_data_with(values.get_tensor())
    return result
