"""Horovod's compressors, and PowerSGD. Trainers recognise `fp16`, and cast while they pack instead."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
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


@dataclass(frozen=True)
class PowerSgd:
    """Sends each matrix as two factors of `rank` vectors, and adds what they miss to its next gradient.

    The first `start_step` steps are not compressed. These are only settings: the trainer keeps the state.
    """

    rank: int = 4
    start_step: int = 0

    def __post_init__(self) -> None:
        for name, least in (("rank", 1), ("start_step", 0)):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) < 2**63:
                raise ValueError(f"PowerSGD's {name} must be a whole number from {least} up, not {value!r}.")
            object.__setattr__(self, name, int(value))


class Compression:
    """How gradients travel: as they are, as float16, or as the factors of `powersgd(rank, start_step)`."""

    none = _Uncompressed
    fp16 = _Float16
    powersgd = PowerSgd
