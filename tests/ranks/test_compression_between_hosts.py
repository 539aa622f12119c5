"""2bit and PowerSGD on any number of ranks and hosts, against NumPy. No MXNet, so that jobs can be large."""

import hashlib
import itertools
import math

import numpy as np
import pytest
from mpi4py import MPI

import kvstore_hvd as hvd
from kvstore_hvd.backends import tiers
from kvstore_hvd.control.low_rank import as_matrix
from kvstore_hvd.control.operation import DType, Kind, Operation, TensorSpec
from support.powersgd import Reference, gradient
from support.two_bit import TwoBitReference

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
RANKS = range(SIZE)
# The long ones' codes, and their factors, are cut up on the way. The short ones' travel whole.
SHAPES = [(5,), (40, 50), (37, 5, 3, 3), (9001, 20), (3, 500), (18, 9001)]
TOLERANCES = {"float16": 2e-2, "float32": 2e-3, "float64": 1e-6}
SETTINGS = {"2bit": {"threshold": 0.7}, "powersgd": {"low_rank": 3}}
each_compression = pytest.mark.parametrize("compression", SETTINGS)
_numbers = itertools.count()


@pytest.fixture(autouse=True)
def _job():
    hvd.init()


def addresses(arrays):
    return [0 if each is None else each.ctypes.data for each in arrays]


class Bucket:
    """Sums a group of tensors as DataParallel does. All ranks make it, also those outside the set."""

    def __init__(self, compression, shapes, dtype="float32", process_set=hvd.global_process_set):
        self._shapes, self._dtype, self._compression = shapes, dtype, compression
        self._name, self._process_set = f"bucket {next(_numbers)}", process_set
        if compression == "2bit":
            self._reference, self.residuals = TwoBitReference(0.7), [np.zeros(s, dtype) for s in shapes]
        else:
            matrices = [as_matrix(TensorSpec(DType[dtype], shape), 3) for shape in shapes]
            self._reference = Reference(3)
            self.residuals = [each and np.zeros(each.residual_shape, each.dtype.name) for each in matrices]

    def gradients(self, step, rank=RANK):
        return [gradient(shape, step, rank, self._dtype) for shape in self._shapes]

    def start(self, values):
        operation = Operation(Kind.ALLREDUCE, grouped=True, **SETTINGS[self._compression])
        start = self._process_set.communicator.prepare(self._name, operation, 0, values)
        return start(addresses(values), addresses(values), addresses(self.residuals), values)

    def sum(self, values):
        self.start(values).wait()
        return values

    def check_step(self, step, ranks=RANKS):
        """Returns a digest of the sums, on those ranks."""
        given = {rank: self.gradients(step, rank) for rank in ranks}
        expected = [
            self._reference.sum(key, {rank: given[rank][key] for rank in ranks})
            for key in range(len(self._shapes))
        ]
        if RANK not in ranks:
            return None
        tolerance = 0 if self._compression == "2bit" else TOLERANCES[self._dtype] * math.sqrt(SIZE)
        for result, wanted in zip(self.sum(given[RANK]), expected):
            np.testing.assert_allclose(result, wanted, rtol=tolerance, atol=tolerance)
        return hashlib.sha256(b"".join(each.tobytes() for each in given[RANK])).digest()


def assert_one_result(digest):
    assert len(set(WORLD.allgather(digest)) - {None}) == 1


@each_compression
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_sums_equal_numpys(compression, dtype):
    bucket = Bucket(compression, SHAPES, dtype)
    for step in range(3):
        assert_one_result(bucket.check_step(step))


@pytest.mark.parametrize("count", [3, 2_500_001])
def test_2bit_has_room_for_all_ranks_to_agree(count):
    pattern = np.resize(np.float32([1, -1, 0]), count)
    (total,) = Bucket("2bit", [(count,)]).sum([pattern.copy()])
    np.testing.assert_array_equal(total, pattern * SIZE * np.float32(0.7))


def test_2bit_with_the_wide_codes_of_128_ranks(monkeypatch):
    wire_dtype = Operation.wire_dtype
    monkeypatch.setattr(Operation, "wire_dtype", lambda self, dtype, _: wire_dtype(self, dtype, 128))
    assert_one_result(Bucket("2bit", SHAPES).check_step(0))


def test_2bit_where_the_largest_host_times_the_hosts_exceeds_127(monkeypatch):
    """As with 32 ranks on one host and one on each of 31 others. A schedule knows only that bound."""
    tiers_by_host = tiers.tiers_by_host

    def with_a_large_host(group, owners):
        within, across = tiers_by_host(group, owners)
        return [within._replace(most_peers=512), across]

    monkeypatch.setattr(tiers, "tiers_by_host", with_a_large_host)
    everyone_but_one = hvd.add_process_set(RANKS[1:])
    assert_one_result(Bucket("2bit", SHAPES, process_set=everyone_but_one).check_step(0, RANKS[1:]))
    hvd.remove_process_set(everyone_but_one)


@each_compression
def test_a_tensors_bits_do_not_depend_on_what_it_travels_with(compression):
    """Timing decides what is fused, so this is what makes two runs alike."""
    together, apart = Bucket(compression, SHAPES), [Bucket(compression, [shape]) for shape in SHAPES]
    racing = [Bucket(compression, [shape]) for shape in SHAPES]
    for step in range(2):
        raced = together.gradients(step)
        order = np.random.default_rng([step, RANK]).permutation(len(SHAPES))
        for handle in [racing[index].start([raced[index]]) for index in order]:
            handle.wait()
        for bucket, grouped, fused in zip(apart, together.sum(together.gradients(step)), raced):
            (alone,) = bucket.sum(bucket.gradients(step))
            assert alone.tobytes() == grouped.tobytes() == fused.tobytes()


@each_compression
def test_an_overflow_on_one_rank_spoils_one_tensor_and_no_state(compression):
    bucket = Bucket(compression, [(18, 9001), (40, 50)])
    bucket.sum(bucket.gradients(0))
    before, values = bucket.residuals[0].copy(), bucket.gradients(1)
    if RANK == SIZE - 1:
        values[0][-1, -1] = math.inf
    spoiled, spared = bucket.sum(values)
    assert np.isnan(spoiled).all() and np.isfinite(spared).all()
    if RANK == SIZE - 1 or compression == "powersgd":
        np.testing.assert_array_equal(bucket.residuals[0], before)
    assert all(np.isfinite(each).all() for each in bucket.sum(bucket.gradients(2)))


@each_compression
def test_ranks_that_have_joined_add_nothing_and_then_go_on(compression):
    bucket = Bucket(compression, SHAPES)
    for step, ranks in enumerate([RANKS, RANKS[2:], RANKS[::2], RANKS]):
        digest = bucket.check_step(step, ranks)
        hvd.join()
        assert_one_result(digest)


@each_compression
def test_a_process_set_sums_while_a_long_sum_of_all_is_under_way(compression):
    members = hvd.add_process_set([rank for rank in RANKS if rank != 1])
    bucket = Bucket(compression, SHAPES, process_set=members)
    for step in range(2):
        long_sum = hvd.allreduce_async(np.full(3_000_000, RANK, "float32"), op=hvd.Sum)
        digest = bucket.check_step(step, members.ranks)
        assert (hvd.synchronize(long_sum) == sum(RANKS)).all()
        assert_one_result(digest)
    hvd.remove_process_set(members)
