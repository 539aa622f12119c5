"""One pass of SyncBatchNorm, and its loops over host memory. cuda/channels.cu explains the fields."""

from __future__ import annotations

import ctypes
from typing import Protocol

import numpy as np

from kvstore_hvd import _native

SUM_ROWS = 7


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Pass(ctypes.Structure):
    _fields_ = (
        *_fields(ctypes.c_int64, "outer channels inner dtype device backward training fix_gamma"),
        *_fields(ctypes.c_int64, "call serial"),
        *_fields(ctypes.c_double, "eps momentum"),
        *_fields(ctypes.c_int64, "x dy gamma beta running_mean running_var"),
        *_fields(ctypes.c_int64 * 2, "result gamma_grad beta_grad"),
    )


class Loops(Protocol):
    """Each call returns when its work is done."""

    def measure(self, work: Pass, two_rows: np.ndarray) -> None:
        """Each channel's sums of x and x * x, or in a backward pass of dy and dy * x."""

    def apply(self, work: Pass, sums: np.ndarray) -> None:
        """Write all outputs."""


class HostLoops:
    def measure(self, work: Pass, two_rows: np.ndarray) -> None:
        _native.measure_channels(ctypes.addressof(work), two_rows.ctypes.data)

    def apply(self, work: Pass, sums: np.ndarray) -> None:
        _native.apply_channels(ctypes.addressof(work), sums.ctypes.data)
