"""Horovod's compressors. Trainers recognise `fp16`, and cast while they pack instead of calling it."""

from __future__ import annotations

from typing import Any

import numpy as np


class _Uncompressed:
    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


class _Float16:
    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        # PyTorch's and Paddle's types are not NumPy's. They print as "torch.float32".
        name = str(tensor.dtype).rpartition(".")[2]
        if tensor.dtype not in (np.float32, np.float64) and name not in ("float32", "float64"):
            return tensor, tensor.dtype
        return tensor.astype("float16") if hasattr(tensor, "astype") else tensor.half(), tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        if tensor.dtype == ctx:
            return tensor
        return tensor.astype(ctx) if hasattr(tensor, "astype") else tensor.to(ctx)


class Compression:
    """How gradients travel: as they are, or as float16."""

    none = _Uncompressed
    fp16 = _Float16
