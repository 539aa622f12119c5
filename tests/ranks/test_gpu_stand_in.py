"""Updates and 2bit codes on the NCCL back end, bit for bit against the host's loops.

The engine, the queue and the kernels' source are real. CUDA is host memory, and NCCL's data travels on MPI.
"""

from array import array
from itertools import cycle

import mxnet as mx
import numpy as np
import pytest

import kvstore_hvd as hvd
from kvstore_hvd import _native
from kvstore_hvd.backends.nccl.device_updates import prepare_kernels
from kvstore_hvd.control.formulas import Common, Formula, shard_of
from kvstore_hvd.control.operation import SUMMED, DType, Kind, Operation
from kvstore_hvd.mx.arrays import reader_of
from support.gpu_arrays import as_ndarray
from support.gpu_stand_in import CUDA, stand_in
from support.training import RANK, SIZE

SIZES = [1, 2048, 5001, 37]
STATES = dict(zip(Formula, (0, 1, 1, 2, 1, 1, 3, 2)))
COMMON = Common(0.3, 0.4, 0.8, 0.9, 1e-3, 0.1, 9.0)
MOST_TENSORS = 65
NUMBERS = array("d", [*COMMON, *np.linspace(0.1, 0.9, 4 * MOST_TENSORS)]).tobytes()
SUM = Operation(Kind.ALLREDUCE, prescale=0.5, grouped=True)


@pytest.fixture(autouse=True)
def ranks(monkeypatch):
    stand_in(monkeypatch)
    hvd.init()
    return hvd.global_process_set.communicator


def operands(formula, dtype, size, members):
    """The gradient, the weight, its master and three states."""
    real, part = "float64" if dtype == "float64" else "float32", shard_of(size, RANK % members, members)
    gradient = np.random.default_rng([size, RANK]).integers(-9, 10, size) / 8
    weight, *states = np.random.default_rng(size).uniform(0.5, 0.7, (4, size))
    kept = [
        weight if dtype == "float16" else None,
        *states[: STATES[formula]],
        *[None] * (3 - STATES[formula]),
    ]
    own = slice(part.start, max(part.stop, part.start + 1))
    return [
        gradient.astype(dtype),
        weight.astype(dtype),
        *(k if k is None else k[own].astype(real) for k in kept),
    ]


def assert_gpu_equals_host(step, formula, dtype, members=1, sizes=SIZES):
    """Returns the names of the last step's kernels. The tensors take turns in a list of formulas or types."""
    formulas, dtypes = (cycle(each if type(each) is list else [each]) for each in (formula, dtype))
    tensors = list(zip(formulas, dtypes, sizes))
    for formula, dtype, _ in tensors:
        prepare_kernels(CUDA, 0, formula, DType[dtype])
    results = []
    for wrap in (lambda values: mx.nd.array(values, dtype=values.dtype), as_ndarray):
        rows = [[o if o is None else wrap(o) for o in operands(*each, members)] for each in tensors]
        residuals = [wrap(np.zeros(size, dtype)) for _, dtype, size in tensors]
        table = array(
            "q", [word for place, each in enumerate(tensors) for word in (each[0], place)]
        ).tobytes()
        for _ in range(2):
            CUDA.log.clear()
            update = (
                _native.Numbers(),
                table,
                _native.HeldArrays([each for row in rows for each in row[1:]]),
                RANK % members,
                members,
            )
            step([row[0] for row in rows], update, residuals)
            mx.nd.waitall()
        results.append([reader_of(each)() for row in (*rows, residuals) for each in row if each is not None])
    for host, gpu in zip(*results):
        # LAMB's norms are summed in another order.
        np.testing.assert_allclose(gpu, host, 1e-6 * any(each[0] is Formula.LAMB for each in tensors))
    return [call[2].partition("<")[0] for call in CUDA.log if call[0] == "kernel"]


def pushing(ranks, operation, late=False):
    def step(gradients, update, residuals):
        if not late:
            update[0].give(NUMBERS)
        kept = residuals if operation.threshold else None
        ranks.push("bucket", operation.encode(), 0, gradients, gradients, update, kept)
        if late:
            ranks.runtime.finish_pending()
            update[0].give(NUMBERS)

    return step


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_update_is_folded_into_the_unpack(ranks, dtype):
    for formula in Formula:
        lambs = ["lamb_rates", "lamb_steps"] * (formula is Formula.LAMB)
        assert assert_gpu_equals_host(pushing(ranks, SUM), formula, dtype) == [
            "move_tiles",
            "update_pieces",
            *lambs,
        ]


@pytest.mark.parametrize("formula", [Formula.ADAM, Formula.LAMB], ids=lambda each: each.name)
@pytest.mark.parametrize(("tensors", "launches"), [(32, 1), (33, 2), (MOST_TENSORS, 3)])
def test_an_update_takes_a_launch_for_each_32_tensors(ranks, formula, tensors, launches):
    sizes = range(2020, 2020 + tensors)
    kernels = assert_gpu_equals_host(pushing(ranks, SUM), formula, "float32", sizes=sizes)
    assert kernels.count("update_pieces") == launches


@pytest.mark.parametrize(("threshold", "late"), [(0, False), (0, True), (0.3, False)])
def test_kernels_of_one_batch_take_turns_in_the_scratch_memory(ranks, threshold, late):
    step = pushing(ranks, SUM._replace(threshold=threshold), late)
    formulas, sizes = [Formula.LAMB, Formula.LAMB, Formula.ADAM], range(2020, 2020 + MOST_TENSORS)
    kernels = assert_gpu_equals_host(step, formulas, ["float32"] * 9 + ["float64"], sizes=sizes)
    assert kernels.count("lamb_steps") == 3  # two for float32


@pytest.mark.parametrize("sizes", [SIZES, [5001]], ids=["several", "lone"])
@pytest.mark.parametrize("change", [{"half_on_wire": True}, {"postscale": 0.5}, {"prescale": 1}], ids=str)
def test_other_ways_to_the_sums(ranks, change, sizes):
    assert_gpu_equals_host(pushing(ranks, SUM._replace(**change)), Formula.ADAM, "float32", sizes=sizes)


@pytest.mark.parametrize("formula", [Formula.ADAM, Formula.LAMB], ids=lambda each: each.name)
def test_numbers_that_come_late_on_one_rank(ranks, formula):
    kernels = assert_gpu_equals_host(pushing(ranks, SUM, late=RANK == 0), formula, "float16")
    assert kernels.count("move_tiles") == 1 + (RANK == 0)


def test_an_update_after_the_sums(ranks):
    def step(gradients, update, _):
        update[0].give(NUMBERS)
        ranks.push_update(0, gradients, update)

    assert assert_gpu_equals_host(step, Formula.MOMENTUM, "float32") == ["update_pieces"]


@pytest.mark.parametrize("terms", [(), (SUMMED,)], ids=["step", "summed"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_shards(ranks, terms, dtype):
    assert_gpu_equals_host(
        pushing(ranks, SUM._replace(kind=Kind.UPDATE, terms=terms)), Formula.ADAM, dtype, SIZE
    )
    calls = [call[0] for call in CUDA.log if call[0] in ("reduce_scatter", "allgather", "allreduce")]
    assert calls == ["reduce_scatter", "allgather"][len(terms) :]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_2bit(ranks, dtype):
    kernels = assert_gpu_equals_host(pushing(ranks, SUM._replace(threshold=0.3)), Formula.MOMENTUM, dtype)
    assert kernels == ["find_overflows", "encode_pieces", "decode_pieces", "update_pieces"]


def test_2bit_travels_in_the_bits_that_its_sums_need(ranks):
    values, residuals = ([as_ndarray(np.zeros(21_000, "float32"))] for _ in range(2))
    CUDA.log.clear()
    ranks.push("narrow", SUM._replace(threshold=0.5).encode(), 0, values, values, None, residuals)
    mx.nd.waitall()
    # Three ranks' sums need three bits. One word tells of overflows, and one is padding.
    assert [call[3:5] for call in CUDA.log if call[0] == "allreduce"] == [(21_000 // 21 + 2, DType.int64)]
