"""Times packing and unpacking a model's float32 gradients, beside one flat copy and two other ways."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from models import BERT_BASE, RESNET50
from timing import Time, cupy, device_times, machine, print_table, save, torch

from kvstore_hvd.backends.nccl.casts import Cast
from kvstore_hvd.backends.nccl.layout import round_up, starts
from kvstore_hvd.backends.nccl.loading import load_cuda
from kvstore_hvd.control.operation import DType
from support.gpu_reference import Mover

# The obvious batched copy, given its best chance: a full block, and vectors wherever alignment allows.
BLOCK_PER_TENSOR = """
extern "C" __global__ void copy(const long long* pieces) {
  const long long* piece = pieces + 3 * blockIdx.x;
  const float* from = (const float*)piece[0];
  float* to = (float*)piece[1];
  const long long vectors = (piece[0] | piece[1]) % 16 ? 0 : piece[2] / 4;
  for (long long i = threadIdx.x; i < vectors; i += blockDim.x) ((float4*)to)[i] = ((const float4*)from)[i];
  for (long long i = 4 * vectors + threadIdx.x; i < piece[2]; i += blockDim.x) to[i] = from[i];
}
"""
SCALE = 0.25
Sides = dict[str, Callable[[], object]]


class Gradients:
    """Separate arrays and their places in a fusion buffer, on the mover's stream, which must be current."""

    def __init__(self, shapes: list[tuple[int, ...]], odd: bool, mover: Mover) -> None:
        """With `odd`, each has an odd size and starts 4, 8 or 12 bytes past a 16-byte boundary."""
        self._mover = mover
        counts = np.array([math.prod(shape) | odd for shape in shapes])
        skips = [(1 + index % 3) * odd for index in range(len(shapes))]
        self.arrays = [
            cupy.random.rand(int(n) + skip, dtype="float32")[skip:] for n, skip in zip(counts, skips)
        ]
        padded = round_up(4 * counts, 16)
        self.buffer = cupy.zeros(int(padded.sum()) // 4, "float32")
        self.slots = [
            self.buffer[at // 4 :][:count] for at, count in zip(starts(padded).tolist(), counts.tolist())
        ]
        addresses = [[array.data.ptr for array in side] for side in (self.arrays, self.slots)]
        self.inward = np.stack([*addresses, counts], 1)
        self.outward = self.inward[:, [1, 0, 2]]

    def our_sides(self, scale: float, suffix: str = "") -> Sides:
        cast, ways = Cast(DType.float32, DType.float32, scale), {"pack": self.inward, "unpack": self.outward}
        return {
            way + suffix: partial(self._mover.launcher(f"{scale} {hash(pieces.tobytes())}", cast, pieces), 0)
            for way, pieces in ways.items()
        }

    def other_sides(self) -> Sides:
        kernel, sides = cupy.RawKernel(BLOCK_PER_TENSOR, "copy"), {}
        for way, pieces in (("pack", self.inward), ("unpack", self.outward)):
            table = cupy.asarray(np.ascontiguousarray(pieces))
            sides[f"{way}, a block per tensor"] = partial(kernel, (len(pieces),), (1024,), (table,))
        if torch:
            arrays, slots = ([torch.from_dlpack(each) for each in side] for side in (self.arrays, self.slots))
            sides["pack, torch._foreach_copy_"] = partial(torch._foreach_copy_, slots, arrays)
            sides["unpack, torch._foreach_copy_"] = partial(torch._foreach_copy_, arrays, slots)
        return sides

    def check(self, name: str, side: Callable[[], object]) -> None:
        sources, targets = (self.slots, self.arrays) if "unpack" in name else (self.arrays, self.slots)
        for source, target in zip(sources, targets):
            source[:] = cupy.random.rand(len(source), dtype="float32")
            target.fill(-1)
        side()
        expected = cupy.concatenate(sources) * (SCALE if "scaled" in name else 1)
        assert cupy.array_equal(cupy.concatenate(targets), expected), f"{name} gave a wrong result"


def measure(gradients: Gradients, repeats: int) -> dict[str, Time]:
    stream = cupy.cuda.get_current_stream()
    sides = {**gradients.our_sides(1.0), **gradients.our_sides(SCALE, ", scaled"), **gradients.other_sides()}
    for name, side in sides.items():
        gradients.check(name, side)
    flat = cupy.concatenate(gradients.arrays)
    copy = partial(load_cuda().copy, gradients.buffer.data.ptr, flat.data.ptr, flat.nbytes, stream)
    return device_times({"one flat copy": copy, **sides}, stream, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=31)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()
    mover = Mover(load_cuda())
    stream = mover.stream.use()
    if torch:
        torch.cuda.set_stream(torch.cuda.ExternalStream(stream.ptr))
    print(f"{machine()}\nMicroseconds, median (quartiles) of {options.repeats}\n")
    results = {}
    for model, shapes in (("ResNet-50", RESNET50), ("BERT-base", BERT_BASE)):
        for odd in (False, True):
            work = f"{model}, {'odd and misaligned' if odd else 'aligned'}"
            times = results[work] = measure(Gradients(shapes, odd, mover), options.repeats)
            flat = times["one flat copy"].median
            rows = [(name, time, f"{flat / time.median:.0%}") for name, time in times.items()]
            print_table([(work, "time", "of the flat copy's speed"), *rows])
    save(options.json, results)


if __name__ == "__main__":
    main()
