"""PowerSGD and 2bit on the NCCL back end, against NumPy.

With TEST_ON_CUPY the arrays are on a real GPU. Otherwise CUDA is host memory, where the kernels run.
"""

import math
import os

import mxnet as mx
import numpy as np
import pytest

import kvstore_hvd as hvd
from kvstore_hvd.backends.nccl import two_bit
from kvstore_hvd.control.low_rank import as_matrix
from kvstore_hvd.control.operation import DType, Kind, Operation, Reduction, TensorSpec
from support.gpu_arrays import as_ndarray
from support.powersgd import Reference, gradient
from support.training import RANK, SIZE, assert_replicas
from support.two_bit import TwoBitReference

ON_CUPY = bool(os.environ.get("TEST_ON_CUPY"))
SHAPES = [(9,), (37, 5, 3, 3), (150, 259), (6, 6), (4200, 20), (3, 500)]
TOLERANCES = {"float16": 2e-2, "float32": 2e-3, "float64": 1e-6}

if ON_CUPY:
    import cupy

    os.environ["NCCL_HOSTID"] = f"rank{RANK}"  # so that NCCL lets the ranks share a GPU
else:
    from support.gpu_stand_in import stand_in


@pytest.fixture(autouse=True)
def _job(monkeypatch):
    if not ON_CUPY:
        stand_in(monkeypatch)
    hvd.init()


class OnGpu:
    def __init__(self, values):
        self._memory = cupy.asarray(values) if ON_CUPY else values.copy()
        if ON_CUPY:
            cupy.cuda.Device().synchronize()
        self.array = as_ndarray(self._memory)

    def read(self):
        self.array.wait_to_read()
        return self._memory.get() if ON_CUPY else self._memory.copy()


class Bucket:
    """Sums a group of tensors as the store does. MXNet's CPU build cannot make the residuals on a GPU."""

    def __init__(self, layouts, rank, **fields):
        self._operation = Operation(Kind.ALLREDUCE, grouped=True, low_rank=rank, **fields).encode()
        matrices = [as_matrix(TensorSpec(DType[dtype], shape), rank) for shape, dtype in layouts]
        self.residuals = [each and OnGpu(np.zeros(each.residual_shape, each.dtype.name)) for each in matrices]
        if "threshold" in fields:
            self.residuals = [OnGpu(np.zeros(*each)) for each in layouts]

    def sum(self, values, in_place=True):
        inputs = list(map(OnGpu, values))
        outputs = inputs if in_place else [OnGpu(np.zeros_like(each)) for each in values]
        arrays = [[each and each.array for each in some] for some in (inputs, outputs, self.residuals)]
        hvd.global_process_set.communicator.push("bucket", self._operation, 0, *arrays[:2], None, arrays[2])
        mx.nd.waitall()
        return [each.read() for each in outputs]


def assert_follows_the_paper(layouts, rank, scale=1.0, in_place=True, **fields):
    bucket, reference = Bucket(layouts, rank, **fields), Reference(rank)
    for step in range(3):
        given = [[gradient(shape, step, n, dtype) for n in range(SIZE)] for shape, dtype in layouts]
        results = bucket.sum([each[RANK] for each in given], in_place)
        for key, (result, (_, dtype)) in enumerate(zip(results, layouts)):
            assert_replicas([result], [scale * reference.sum(key, given[key])], TOLERANCES.get(dtype, 0))


@pytest.mark.parametrize(("dtype", "rank"), [("float32", 4), ("float32", 1), ("float64", 6), ("float16", 3)])
def test_sums_follow_the_paper(dtype, rank):
    assert_follows_the_paper([(shape, dtype) for shape in SHAPES], rank)


def test_a_lone_matrix_is_scaled_and_averaged_into_another_array():
    fields = {"prescale": 0.5, "postscale": 3.0, "reduction": Reduction.AVERAGE}
    assert_follows_the_paper([((40, 130), "float32")], 2, 1.5 / SIZE, in_place=False, **fields)


def test_a_group_of_several_types():
    types = ("float32", "float16", "int32", "float64")
    assert_follows_the_paper([(shape, dtype) for dtype in types for shape in ((40, 50), (7,))], 2)


def test_zeros_and_a_gradient_of_low_rank_arrive_at_once():
    bucket = Bucket([((40, 50), "float32")], 4)
    for values in (np.zeros((40, 50)), np.ones((40, 50)), gradient((40, 2), 0, 0) @ gradient((2, 50), 0, 0)):
        assert_replicas(bucket.sum([values.astype("float32")]), [SIZE * values], 1e-3)


@pytest.mark.parametrize("bad", [math.inf, math.nan, 3e38])
def test_an_overflow_reaches_all_ranks_and_leaves_the_state_as_it_was(bad):
    bucket = Bucket([((32, 40), "float32")] * 2, 4)
    bucket.sum([gradient((32, 40), 0, RANK)] * 2)
    before, values = bucket.residuals[0].read(), gradient((32, 40), 1, RANK)
    spoiled = values.copy()
    spoiled[:, -1] = bad if RANK == SIZE - 1 else 0
    first, second = bucket.sum([spoiled, values])
    assert np.isnan(first).all() and np.isfinite(second).all()
    np.testing.assert_array_equal(bucket.residuals[0].read(), before)


def test_a_rank_that_has_joined_adds_nothing_and_then_goes_on():
    shapes, reference = [(32, 40), (5,)], Reference(2)
    bucket = Bucket([(shape, "float32") for shape in shapes], 2)
    for step, ranks in enumerate([range(SIZE), range(1, SIZE), range(SIZE)]):
        given = [{rank: gradient(shape, step, rank) for rank in ranks} for shape in shapes]
        expected = [reference.sum(key, each) for key, each in enumerate(given)]
        for pair in zip(bucket.sum([each[RANK] for each in given]), expected) if RANK in ranks else ():
            np.testing.assert_allclose(*pair, atol=2e-3)
        hvd.join()


@pytest.mark.parametrize("summands", [SIZE, 7, 128, 40_000], ids=["own", "7", "128", "40000"])
def test_2bit_in_the_digits_of_so_many_ranks(summands, monkeypatch):
    bits = two_bit.bits_for(summands)
    monkeypatch.setattr(two_bit, "bits_for", lambda _: bits)
    full = 256 * (64 // bits)  # the word that tells of an overflow then has a block to itself
    layouts = [((size,), dtype) for size in (1, 64, full, full + 1, 20_011) for dtype in TOLERANCES]
    bucket, reference = Bucket(layouts, 0, threshold=0.3), TwoBitReference(0.3)
    for step, shift in enumerate((0, 9, 0, -30)):  # a shift gives all ranks the same code
        given = [[gradient(shape, step, n, dtype) + shift for n in range(SIZE)] for shape, dtype in layouts]
        for key, result in enumerate(bucket.sum([each[RANK] for each in given], in_place=step % 2)):
            np.testing.assert_array_equal(result, reference.sum(key, given[key]))


def test_2bit_passes_an_overflow_on_and_stands_in_after_a_join():
    bucket, values = Bucket([((9000,), "float32")] * 2, 0, threshold=0.5), np.full((2, 9000), 0.75, "float32")
    values[0, 8500] = math.inf if RANK == 1 else 0.75
    if RANK:
        spoiled, spared = bucket.sum(list(values))
        assert np.isnan(spoiled).all() and (spared == 0.5 * (SIZE - 1)).all()
        assert [set(each.read()) for each in bucket.residuals] == [{0.25 * (RANK != 1)}, {0.25}]
    hvd.join()
