"""Timing and reporting for the GPU benchmarks."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kvstore_hvd.backends import nccl
from kvstore_hvd.errors import CollectiveError

try:
    nccl.require()
except CollectiveError as error:
    sys.exit(str(error))

import cupy

try:
    import torch
except ImportError:
    torch = None

_WARM_UPS = 3
_FLUSH_BYTES = 2**30


class Time(NamedTuple):
    """Microseconds: the median and the quartiles."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Time:
        return cls(*(round(float(each) * 1e6, 1) for each in np.percentile(seconds, [50, 25, 75])))

    def __str__(self) -> str:
        return f"{self.median:.1f} ({self.low:.1f}-{self.high:.1f})"


def device_times(sides: Mapping[str, Callable[[], object]], stream: Any, repeats: int) -> dict[str, Time]:
    """Times the sides in turns between CUDA events, each from a cold L2 cache."""
    flush = cupy.cuda.alloc(_FLUSH_BYTES)
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(_WARM_UPS + repeats):
        for name, side in sides.items():
            # This also keeps the device busy while the host launches, so launch costs stay out.
            for _ in range(3):
                flush.memset_async(1, _FLUSH_BYTES, stream)
            start = stream.record()
            side()
            end = stream.record()
            end.synchronize()
            seconds[name].append(cupy.cuda.get_elapsed_time(start, end) / 1000)
    return {name: Time.of(each[_WARM_UPS:]) for name, each in seconds.items()}


def in_turns(steps: Sequence[Callable[[], float]], warm_ups: int, repeats: int) -> list[Time]:
    """Each step returns its seconds."""
    seconds = [[step() for step in steps] for _ in range(warm_ups + repeats)]
    return list(map(Time.of, zip(*seconds[warm_ups:])))


def sum_as_torch_does(tensors: list[Any]) -> None:
    """Flatten, all_reduce and copy back."""
    flat = torch._utils._flatten_dense_tensors(tensors)
    torch.distributed.all_reduce(flat)
    torch._foreach_copy_(tensors, torch._utils._unflatten_dense_tensors(flat, tensors))


def machine() -> str:
    name = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    peers = f", PyTorch {torch.__version__}" if torch else ""
    return f"{name}, CuPy {cupy.__version__}, NCCL {nccl.version()}{peers}"


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())
    print(flush=True)


def save(path: Path | None, results: Mapping[str, Mapping[str, Time]]) -> None:
    if path:
        plain = {
            work: {side: time._asdict() for side, time in sides.items()} for work, sides in results.items()
        }
        path.write_text(json.dumps({"machine": machine(), "microseconds": plain}, indent=1) + "\n")
