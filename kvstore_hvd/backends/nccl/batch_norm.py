"""Launches cuda/batch_norm.cu. The sums cross in pinned memory, which the kernels use directly."""

from __future__ import annotations

import contextlib
import ctypes
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from kvstore_hvd.backends.batch_norm import SUM_ROWS, Pass
from kvstore_hvd.backends.nccl.cuda import Cuda
from kvstore_hvd.control.operation import DType

_THREADS = 128
_MOST_THREADS = 2**18  # enough to fill any GPU
_WARP = 32
_FOLD = 64  # the numbers that one thread adds, unless the GPU is full without that
_MOST_CHANNELS = 2**12  # that fit at first
_PASS = np.dtype(f"V{ctypes.sizeof(Pass)}")


class GpuLoops:
    """For one pass at a time."""

    def __init__(self, cuda: Cuda, device: int) -> None:
        cuda.use(device)
        self._cuda, self._stream = cuda, cuda.stream()
        self._channels = 0

    def measure(self, work: Pass, two_rows: np.ndarray) -> None:
        self._prepare(work)
        slices, lanes = _shares(work, _FOLD)
        rows, columns = slices * lanes, 2 * work.channels
        # Folds go back and forth between the scratch memory's two halves.
        source, spare = self._scratch.ptr, self._scratch.ptr + self._half
        name, target = f"measure_channels<{DType(work.dtype).name}>", source if rows > 1 else self._pinned.ptr
        self._launch(name, rows * work.channels, _by_value(work), slices, lanes, target)
        while rows > 1:
            fewer = -(-rows // _FOLD)
            target = spare if fewer > 1 else self._pinned.ptr
            self._launch("fold_rows<float64>", fewer * columns, source, rows, columns, fewer, target)
            rows, source, spare = fewer, spare, source
        self._stream.synchronize()
        ctypes.memmove(two_rows.ctypes.data, self._pinned.ptr, two_rows.nbytes)

    def apply(self, work: Pass, sums: np.ndarray) -> None:
        self._prepare(work)
        ctypes.memmove(self._pinned.ptr, sums.ctypes.data, sums.nbytes)
        dtype, lines, value = DType(work.dtype), self._scratch.ptr, _by_value(work)
        real = DType.float32 if dtype is DType.float16 else dtype
        self._launch(f"finish_channels<{real.name}>", work.channels, value, self._pinned.ptr, lines)
        if work.result[0]:
            slices, lanes = _shares(work, 4)
            threads = slices * lanes * work.channels
            self._launch(f"apply_lines<{dtype.name}>", threads, value, slices, lanes, lines)
        self._stream.synchronize()

    def _prepare(self, work: Pass) -> None:
        self._cuda.use(work.device)
        if work.channels > self._channels:
            self._channels = max(work.channels, _MOST_CHANNELS)
            self._half = 16 * max(_MOST_THREADS, _WARP * self._channels)
            self._scratch = self._cuda.allocate(2 * self._half)
            self._pinned = self._cuda.allocate_pinned(8 * SUM_ROWS * self._channels)

    def _launch(self, name: str, threads: int, *arguments: Any) -> None:
        self._cuda.kernel(name)((-(-threads // _THREADS),), (_THREADS,), arguments, stream=self._stream)


_idle: dict[int, list[GpuLoops]] = defaultdict(list)


@contextlib.contextmanager
def borrowed_loops(cuda: Cuda, device: int) -> Iterator[GpuLoops]:
    """Layers on parallel branches run at the same time, each on its own stream."""
    try:
        loops = _idle[device].pop()
    except IndexError:
        loops = GpuLoops(cuda, device)
    yield loops
    _idle[device].append(loops)


def _shares(work: Pass, per_thread: int) -> tuple[int, int]:
    """Among how many threads a channel's rows, and its places within a row, are divided."""
    wanted = max(min(-(-work.outer * work.inner // per_thread), _MOST_THREADS // work.channels), 1)
    lanes = min(work.inner, max(wanted // _WARP, 1) * _WARP)
    return max(min(work.outer, wanted // lanes), 1), lanes


def _by_value(work: Pass) -> np.ndarray:
    return np.frombuffer(bytes(work), _PASS)
