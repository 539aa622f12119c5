"""Checks SyncBatchNorm's kernels against NumPy, on a GPU or on the host."""

import struct

import numpy as np

from kvstore_hvd import _native
from kvstore_hvd.backends.nccl.batch_norm import make_workspace
from kvstore_hvd.control.operation import DType
from support.gpu_reference import DeviceArray

# No fold, one and two; places fewer and more than a warp; more channels than fit at first.
SHAPES = [(5, 3, 1), (700, 33, 1), (9, 4, 49), (3, 2, 5000), (2, 4100, 3)]
TOLERANCES = {"float16": 1e-2, "float32": 1e-5, "float64": 1e-11}


def check_both_passes(cuda, shape, dtype):
    rng, (outer, channels, inner) = np.random.default_rng(shape), shape
    real = "float32" if dtype == "float16" else dtype
    x, dy, earlier = rng.normal(2, 3, (3, *shape)).astype(dtype)
    vectors = rng.uniform(1, 2, (6, channels)).astype(real)
    workspace, sums = make_workspace(cuda, 0, DType[dtype], channels), np.zeros((7, channels))
    held = [DeviceArray(cuda, each) for each in (x, dy, *vectors, earlier, earlier)]
    *inputs, gamma_grad, beta_grad, y, dx = (each.ptr for each in held)

    for backward, outputs in enumerate([(y, 0, 0, 0, 0, 0), (dx, 1, gamma_grad, 0, beta_grad, 1)]):
        fields = (*shape, DType[dtype], 0, backward, True, False, 0, 0, 1e-3, 0.9, *inputs, *outputs)
        work = struct.pack("10q2d12q", *fields)  # the Pass of cuda/channels.cu
        _native.batch_norm_alone(work, sums.ctypes.data, workspace)

    def mean(values):
        return values.mean((0, 2), keepdims=True)

    x, dy, count = x.astype(float), dy.astype(float), outer * inner
    gamma, beta, kept_mean, kept_variance, _, kept_grad = vectors.astype(float)[:, None, :, None]
    variance = mean((x - mean(x)) ** 2)
    normalised = (x - mean(x)) / np.sqrt(variance + 1e-3)
    expected = [
        0.9 * kept_mean + 0.1 * mean(x),
        0.9 * kept_variance + 0.1 * variance,
        mean(dy * normalised) * count,
        kept_grad + mean(dy) * count,
        normalised * gamma + beta,
        earlier + (dy - mean(dy) - normalised * mean(dy * normalised)) * gamma / np.sqrt(variance + 1e-3),
    ]
    for actual, wanted in zip(held[4:], expected):
        np.testing.assert_allclose(actual.get().ravel(), wanted.ravel(), TOLERANCES[dtype], TOLERANCES[dtype])
