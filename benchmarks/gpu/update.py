"""Times the update kernel for ResNet-50 with Adam, beside a copy of the bytes that it must move."""

from __future__ import annotations

import argparse
import math

import numpy as np
from models import RESNET50
from timing import Time, cupy, device_times, machine, print_table

from kvstore_hvd.backends.nccl.device_updates import kernel_names
from kvstore_hvd.backends.nccl.layout import round_up, starts
from kvstore_hvd.backends.nccl.loading import load_cuda
from kvstore_hvd.control.formulas import Formula
from kvstore_hvd.control.operation import DType

# As in cuda/update_piece.cu and cuda/formulas.cu.
THREADS, TILE, MOST = 256, 2048, 32
WORDS = ["count", "sums", "gradient", "weight", "master", "mean", "variance", "third", "gathered"]
PIECE = np.dtype([*((name, "i8") for name in WORDS), ("coefficients", "f4", 11), ("first_tile", "u4")])
PIECES = np.dtype([("count", "i4"), ("sums_are_half", "i4"), ("all", PIECE, MOST)])
BETA1, BETA2, EPSILON, RATE = np.float32([0.9, 0.999, 1e-8, 1e-3])


def as_launch(pieces: np.ndarray) -> tuple[int, np.ndarray]:
    """The number of blocks, and the kernel's argument."""
    tiles, argument = -(-pieces["count"] // TILE), np.zeros(1, PIECES)
    pieces["first_tile"] = starts(tiles)
    argument["count"], argument["all"][0, : len(pieces)] = len(pieces), pieces
    return int(tiles.sum()), argument


def measure(repeats: int) -> dict[str, Time]:
    counts = np.array([math.prod(shape) for shape in RESNET50])
    offsets = starts(round_up(counts, 4))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        buffer = cupy.random.rand(int(offsets[-1] + counts[-1]), dtype="float32")
        names = ("gradient", "weight", "mean", "variance")
        arrays = {name: [cupy.random.rand(int(n), dtype="float32") for n in counts] for name in names}
        arrays["sums"] = [buffer[start : start + count] for start, count in zip(offsets, counts)]
        pieces = np.zeros(len(counts), PIECE)
        pieces["count"] = counts
        pieces["coefficients"] = 1, math.inf, BETA1, BETA2, EPSILON, 0, math.inf, RATE, 0, 1, 1
        for name, each in arrays.items():
            pieces[name] = [array.data.ptr for array in each]
        launches = [as_launch(pieces[first : first + MOST]) for first in range(0, len(pieces), MOST)]
        kernel = load_cuda().kernel(*kernel_names(Formula.ADAM, DType.float32))

        def update() -> None:
            for blocks, argument in launches:
                kernel((blocks,), (THREADS,), (argument, 0), stream=stream)

        def joined(*names: str) -> list:
            return [cupy.concatenate(arrays[name]) for name in names]

        sums, weight, mean, variance = joined("sums", "weight", "mean", "variance")
        mean, variance = BETA1 * mean + (1 - BETA1) * sums, BETA2 * variance + (1 - BETA2) * sums**2
        expected = sums, weight - RATE * mean / (cupy.sqrt(variance) + EPSILON), mean, variance
        update()
        for actual, wanted in zip(joined(*names), expected):
            cupy.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5)

        # It reads the sums, the weights and two states, and writes the gradients, the weights and the states.
        source, target = cupy.random.rand(2, 4 * int(counts.sum()), dtype="float32")
        sides = {
            "update": update,
            "copy": lambda: target.data.copy_from_device_async(source.data, source.nbytes, stream),
        }
        return device_times(sides, stream, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=31)
    options = parser.parse_args()
    times = measure(options.repeats)
    print(f"{machine()}\nMicroseconds, median (quartiles) of {options.repeats}\n")
    print_table(
        [*times.items(), ("of the copy's speed", f"{times['copy'].median / times['update'].median:.1%}")]
    )


if __name__ == "__main__":
    main()
