"""Which tensors PowerSGD compresses, and to what. ops/powersgd/powersgd.h has the method."""

from __future__ import annotations

import math
from typing import NamedTuple

from kvstore_hvd.control.operation import DType, TensorSpec

_FLOATS = (DType.float16, DType.bfloat16, DType.float32, DType.float64)


class Matrix(NamedTuple):
    """A tensor that travels as two factors, of `rank` vectors each."""

    height: int
    width: int
    rank: int
    dtype: DType  # of the factors and the residual

    @property
    def residual_shape(self) -> tuple[int, int]:
        return self.height + self.rank, self.width

    @property
    def nbytes(self) -> int:
        """Of both factors."""
        return (self.height + self.width) * self.rank * self.dtype.itemsize


def as_matrix(tensor: TensorSpec, rank: int) -> Matrix | None:
    """None if it travels whole: all do at rank 0, and otherwise those that would not shrink by half."""
    if not rank or tensor.dtype not in _FLOATS or len(tensor.shape) < 2:
        return None
    dtype = DType.float64 if tensor.dtype is DType.float64 else DType.float32
    matrix = Matrix(tensor.shape[0], math.prod(tensor.shape[1:]), rank, dtype)
    return matrix if 0 < 2 * matrix.nbytes <= tensor.nbytes else None
