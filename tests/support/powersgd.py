"""PowerSGD in NumPy and float64, for all ranks in one process."""

import collections

import numpy as np


def start_noise(width, rank):
    columns, vectors = np.arange(width, dtype=np.uint32)[:, None], np.arange(1, rank + 1, dtype=np.uint32)
    bits = columns * np.uint32(0x9E3779B1) + vectors * np.uint32(0x7FEB352D)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        bits = (bits ^ bits >> np.uint32(shift)) * np.uint32(factor)
    return bits.view(np.int32) / 2.0**45


def gradient(shape, step, rank, dtype="float32"):
    """Of full rank, and other on each rank."""
    return np.random.default_rng([step, rank, *shape]).normal(size=shape).astype(dtype)


class Reference:
    def __init__(self, rank, start_step=0):
        self.rank, self.start_step = rank, start_step
        self.counts = collections.Counter()
        self.clear()

    def clear(self):
        self.errors, self.starts = collections.defaultdict(float), collections.defaultdict(float)

    def sum(self, key, gradients):
        """`gradients` is a list by rank, or a dict for the ranks that have not joined."""
        gradients = gradients if isinstance(gradients, dict) else dict(enumerate(gradients))
        first = next(iter(gradients.values()))
        height = len(first) if first.ndim > 1 else 1
        width = first.size // max(height, 1)
        factor_bytes = (height + width) * self.rank * max(first.itemsize, 4)
        self.counts[key] += 1
        if first.dtype.kind != "f" or 2 * factor_bytes > first.nbytes or self.counts[key] <= self.start_step:
            return sum(each.astype(float) for each in gradients.values())

        matrices = {
            n: g.astype(float).reshape(height, -1) + self.errors[key, n] for n, g in gradients.items()
        }
        noise = start_noise(width, self.rank)
        p, triangle = np.linalg.qr(sum(m @ (self.starts[key, n] + noise) for n, m in matrices.items()))
        p *= np.sign(np.diag(triangle))
        q = sum(matrices.values()).T @ p
        for n, matrix in matrices.items():
            self.errors[key, n] = matrix - p @ (p.T @ matrix)
            self.starts[key, n] = q / np.linalg.norm(q, axis=0)
        return (p @ q.T).reshape(first.shape)
