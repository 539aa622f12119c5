"""What fused updates need on a GPU apart from any exchange. ops/update/gpu_update.cc launches the kernels."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

import numpy as np

from kvstore_hvd import _native
from kvstore_hvd.backends.nccl import loading
from kvstore_hvd.backends.nccl.cuda import Cuda
from kvstore_hvd.control.formulas import Formula
from kvstore_hvd.control.operation import CPU, DType


def kernel_names(formula: Formula, dtype: DType) -> list[str]:
    further = ["lamb_rates<float64>", f"lamb_steps<{dtype.name}>"] if formula is Formula.LAMB else []
    return [f"update_pieces<{formula.value}, {dtype.name}>", *further]


@cache
def prepare_kernels(cuda: Cuda, device: int, formula: Formula, dtype: DType) -> None:
    """Before such an update is handed over."""
    cuda.use(device)
    _own_stream(cuda, device)
    kernels = [cuda.kernel(name).ptr for name in kernel_names(formula, dtype)]
    _native.bind_update_kernels(device, formula, dtype, kernels)


@cache
def _own_stream(cuda: Cuda, device: int) -> Any:
    stream = cuda.stream()
    _native.bind_gpu(device, cuda.device(device), stream.ptr)
    return stream


def read_memory(device: int, address: int, target: np.ndarray) -> np.ndarray:
    """From any thread. It waits for no exchange."""
    if device == CPU:
        ctypes.memmove(target.ctypes.data, address, target.nbytes)
    else:
        cuda = loading.load_cuda()
        cuda.use(device)
        stream = _own_stream(cuda, device)
        cuda.copy(target.ctypes.data, address, target.nbytes, stream)
        stream.synchronize()
    return target
