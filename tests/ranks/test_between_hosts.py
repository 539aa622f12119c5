"""What the schedules between hosts promise, for any number of ranks and hosts. No MXNet."""

import hashlib

import numpy as np
import pytest
from mpi4py import MPI

import kvstore_hvd as hvd
from support.sums import KIB, assert_sum, values

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
RANKS = range(SIZE)


def assert_same_on_all_ranks(array):
    assert len(set(WORLD.allgather(hashlib.sha256(array).digest()))) == 1


@pytest.fixture(autouse=True)
def _job():
    hvd.init()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("op", ["Sum", "Average"])
def test_an_elements_bits_do_not_depend_on_what_it_travels_with(dtype, op):
    """Timing decides what is fused, so this is what makes two runs alike."""
    how, own = getattr(hvd, op), values(RANK, 700, dtype)
    alone = hvd.allreduce(own, op=how)
    for repeats in (30, 70, 900):
        company = hvd.allreduce(np.tile(own, repeats), op=how)
        np.testing.assert_array_equal(company, np.tile(alone, repeats))
    assert_sum(alone * (SIZE if op == "Average" else 1), RANKS, dtype)
    assert_same_on_all_ranks(alone)


@pytest.mark.parametrize("count", [3, 300 * KIB])
def test_a_float16_average_fits_although_its_sum_does_not(count):
    own = np.full(count, 65504 - 32 * RANK, "float16")
    expected = 65504 - 16 * (SIZE - 1)
    np.testing.assert_allclose(hvd.allreduce(own), expected, rtol=2e-3)
    np.testing.assert_allclose(hvd.reducescatter(np.tile(own, SIZE)), expected, rtol=2e-3)


def test_the_smallest_float16_values_are_summed_exactly():
    tiny = np.finfo("float16").smallest_subnormal
    total = hvd.allreduce(np.full(100 * KIB, tiny, "float16"), op=hvd.Sum)
    assert set(total) == {np.float16(SIZE * float(tiny))}


@pytest.mark.parametrize("rows", [1, 41, 100_003])
def test_each_rank_gets_its_share_of_a_reducescatter(rows):
    group = [values(RANK, 3 * rows, dtype).reshape(rows, 3) for dtype in ("int32", "int64")]
    total = sum(values(rank, 3 * rows, "int64") for rank in RANKS).reshape(rows, 3)
    for share in hvd.grouped_reducescatter(group, op=hvd.Sum):
        np.testing.assert_array_equal(share, np.array_split(total, SIZE)[RANK])


@pytest.mark.parametrize(
    "rows_of",
    [lambda rank: 1, lambda rank: 9_001 * (rank % 4), lambda rank: 700_001 * (rank == SIZE - 1), lambda _: 0],
    ids=["one", "unequal", "from one rank", "none"],
)
def test_allgather(rows_of):
    gathered = hvd.allgather(values(RANK, rows_of(RANK)))
    np.testing.assert_array_equal(gathered, np.concatenate([values(rank, rows_of(rank)) for rank in RANKS]))


@pytest.mark.parametrize("count", [5, 900_001])
def test_a_broadcast_keeps_every_bit(count):
    def bits(rank):
        return np.random.default_rng(rank).integers(0, 2**32, count, "uint32")  # NaNs and -0 among them

    for root in sorted({0, SIZE // 2, SIZE - 1}):
        own = bits(RANK).view("float32")
        np.testing.assert_array_equal(hvd.broadcast(own, root).view("uint32"), bits(root))
        np.testing.assert_array_equal(own.view("uint32"), bits(RANK))
        np.testing.assert_array_equal(hvd.broadcast_(own, root).view("uint32"), bits(root))


@pytest.mark.parametrize("count", [100 * KIB, 400 * KIB])
def test_a_rank_may_wait_for_a_sum_while_another_has_asked_for_the_next(count):
    """The round that the early rank starts must not stop the pieces that the others wait for."""
    for _ in range(5):
        first = hvd.allreduce_async(values(RANK, count), name="first", op=hvd.Sum)
        if RANK:
            first.wait()
        second = hvd.allreduce_async(values(RANK, 10), name="second", op=hvd.Sum)
        assert_sum(first.wait(), RANKS)
        assert_sum(second.wait(), RANKS)


@pytest.mark.parametrize(("count", "company"), [(10, 0), (80 * KIB, 0), (10, 4500 * KIB)])
def test_a_name_that_is_in_flight_waits_its_turn(count, company):
    for _ in range(5):
        own, other = np.ones(count, "int32"), np.ones(company, "int32")
        handles = [hvd.allreduce_async_(other, name="company", op=hvd.Sum)]
        handles += [hvd.allreduce_async_(own, name="again", op=hvd.Sum) for _ in range(3)]
        for handle in handles:
            handle.wait()
        assert set(own) == {SIZE**3}
