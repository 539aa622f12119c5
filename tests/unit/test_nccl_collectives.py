"""Every plan, run by real back ends on a recording NCCL and checked against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kvstore_hvd.backends.nccl import staging
from kvstore_hvd.control.operation import DType, Kind, Operation, Reduction, TensorSpec, share_of_rows
from support.gpu_cluster import Cluster, make_batch, sample
from support.gpu_nccl import COMBINE
from support.gpu_reference import decode, encode

LONE = [((37, 3), "float32")]
FUSED = [((5, 3), "float32"), ((0, 2), "float32"), ((4099,), "float32"), ((1, 7), "float32")]
MIXED = [((5, 3), "float16"), ((9,), "int64"), ((7, 2), "complex128"), ((2,), "float16"), ((3,), "uint8")]
EMPTY = [((0, 3), "float32")]
batches = pytest.mark.parametrize(
    "specs", [LONE, FUSED, MIXED, EMPTY], ids=["lone", "fused", "mixed", "empty"]
)
sizes = pytest.mark.parametrize("size", [1, 2, 3])
NCCL_CALLS = ("allreduce", "reduce_scatter", "allgather", "broadcast", "reduce", "send")


def inputs(rank, specs):
    return [sample((rank, index), *spec) for index, spec in enumerate(specs)]


def sums(ranks, specs):
    return [sum(arrays) for arrays in zip(*(inputs(rank, specs) for rank in ranks))]


def blank(arrays):
    return [np.full_like(array, 99) for array in arrays]


def assert_all_equal(results, expected):
    assert len(results) == len(expected)
    for result, wanted in zip(results, expected):
        assert_array_equal(result, wanted)


def check_allreduce(cluster, specs, *, in_place=False, scale=1.0, tiered=False):
    size = len(cluster.ranks)

    def run(rank):
        own = inputs(rank.number, specs)
        results = own if in_place else blank(own)
        operation = Operation(Kind.ALLREDUCE, prescale=scale, postscale=scale)
        rank.run(make_batch(operation, own, size, tiered=tiered), list(zip(own, results)))
        assert_all_equal(results, [total * int(scale**2) for total in sums(range(size), specs)])
        assert_all_equal(own, results if in_place else inputs(rank.number, specs))

    cluster.each(run)


@batches
@sizes
@pytest.mark.parametrize("batched", [True, False])
def test_allreduce(monkeypatch, specs, size, batched):
    with Cluster(monkeypatch, [0] * size, batch_d2d_memcopies=batched) as cluster:
        for in_place in (False, True):
            for scale in (1.0, 2.0):
                check_allreduce(cluster, specs, in_place=in_place, scale=scale)


@pytest.mark.parametrize("scale", [1.0, 2.0])
def test_a_lone_tensor_needs_no_buffer(monkeypatch, scale):
    with Cluster(monkeypatch, [0, 0]) as cluster:
        check_allreduce(cluster, LONE, scale=scale)
        assert cluster.ranks[0].calls("allocate", "copy") == []


def test_a_lone_tensor_at_an_odd_address_goes_through_the_buffer(monkeypatch):
    def run(rank):
        own = np.zeros(41, np.uint8)[rank.number :][:40].view(np.float32)
        own[:] = rank.number + 1
        rank.run(make_batch(Operation(Kind.ALLREDUCE), [own], 2), [(own, own)])
        assert own.tolist() == [3] * 10
        return len(rank.calls("kernel"))

    with Cluster(monkeypatch, [0, 0]) as cluster:
        assert cluster.each(run) == [0, 2]


@pytest.mark.parametrize("reduction", COMBINE)
@pytest.mark.parametrize(
    "dtype", [dtype for dtype in DType if "complex" not in dtype.name], ids=lambda d: d.name
)
def test_a_joined_rank_leaves_every_reduction_alone(monkeypatch, reduction, dtype):
    values = [sample(rank, 300, "int8" if dtype is DType.bfloat16 else dtype.name) for rank in range(2)]

    def run(rank):
        own = np.frombuffer(bytearray(encode(values[rank.number % 2], dtype)), np.uint8)
        for count in (1, 2):
            result = np.zeros_like(own)
            rows = [(None, None) if rank.number == 2 else (own, result)] * count
            rank.run(
                make_batch(Operation(Kind.ALLREDUCE, reduction), [TensorSpec(dtype, (300,))] * count, 3), rows
            )
            if rank.number < 2:
                assert_array_equal(decode(result, dtype), COMBINE[reduction](*values))

    with Cluster(monkeypatch, [0] * 3) as cluster:
        cluster.each(run)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_an_integer_average_neither_overflows_nor_rounds_down(monkeypatch, dtype):
    large = min(np.iinfo(dtype).max, 2**61 + 1)

    def run(rank):
        own = np.array([large, -rank.number - 1], dtype)
        rank.run(make_batch(Operation(Kind.ALLREDUCE, Reduction.AVERAGE), [own], 2, divisor=2), [(own, own)])
        assert own.tolist() == [large, -1]

    with Cluster(monkeypatch, [0, 0]) as cluster:
        cluster.each(run)


@pytest.mark.parametrize("kind", [Kind.ALLREDUCE, Kind.REDUCESCATTER], ids=str)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(("divisor", "postscale"), [(3, 1.0), (1, 1 / 3)], ids=["average", "postscale"])
def test_a_mean_of_float16_does_not_overflow_on_the_way(monkeypatch, kind, dtype, divisor, postscale):
    tiny = 2.0**-24 * (dtype == "float16")  # which dividing first would lose

    def run(rank):
        own = np.array([[32768 + 8192 * rank.number, tiny]] * 3, dtype)
        result = np.zeros_like(own if kind is Kind.ALLREDUCE else own[:1])
        operation = Operation(kind, postscale=postscale, half_on_wire=True)
        rank.run(make_batch(operation, [own], 3, divisor=divisor), [(own, result)])
        assert result.tolist() == [[40960, tiny]] * len(result)

    with Cluster(monkeypatch, [0] * 3) as cluster:
        cluster.each(run)


def test_compression_casts_inside_the_pack(monkeypatch):
    def run(rank):
        own = [np.full(8, 1 / 3, "float32"), np.full(8, 1 / 3, "float32")]
        rank.run(make_batch(Operation(Kind.ALLREDUCE, half_on_wire=True), own, 2), list(zip(own, own)))
        assert_array_equal(own, np.full((2, 8), 2 * np.float16(1 / 3), "float32"))
        assert [call[3:5] for call in rank.calls("allreduce")] == [(16, DType.float16)]
        assert len(rank.calls("kernel")) == 2

    with Cluster(monkeypatch, [0, 0]) as cluster:
        cluster.each(run)


TORUS = ["reduce_scatter", "allreduce", "allgather"]


@batches
@pytest.mark.parametrize(
    ("host_of", "settings", "steps"),
    [
        ([0, 0, 1, 1], {}, TORUS),
        ([0, 1, 0, 1, 0, 1], {"torus_allreduce": True}, TORUS),
        ([0, 0, 1, 1], {"hierarchical_allreduce": True}, ["reduce_scatter", "allgather"]),
        ([0] * 4 + [1] * 4, {"ddl_tiers": (2, 2, 2)}, ["reduce_scatter", *TORUS, "allgather"]),
        ([0, 0, 0, 1], {"torus_allreduce": True}, ["allreduce"]),
        ([0, 0, 0, 1], {"hierarchical_allreduce": True}, ["allreduce"]),
    ],
)
def test_tiered_allreduce(monkeypatch, specs, host_of, settings, steps):
    monkeypatch.setattr(staging, "PIECE_BYTES", 4096)
    with Cluster(monkeypatch, host_of, **settings) as cluster:
        check_allreduce(cluster, specs, scale=2.0, tiered=True)
        calls = cluster.ranks[-1].calls(*NCCL_CALLS)
        if specs in (LONE, FUSED):
            assert [call[0] for call in calls] == steps
        assert all(call[3] % 128 == 0 for call in calls if call[0] == "allgather")
        check_allreduce(cluster, specs, in_place=True)


@batches
@sizes
def test_broadcast_and_reduce(monkeypatch, specs, size):
    root = size - 1

    def run(rank):
        own = inputs(rank.number, specs)
        results = blank(own)
        rank.run(make_batch(Operation(Kind.BROADCAST, root=root), own, size), list(zip(own, results)))
        assert_all_equal(results, inputs(root, specs))
        rank.run(make_batch(Operation(Kind.REDUCE, root=root, prescale=2.0), own, size), list(zip(own, own)))
        doubled = [2 * total for total in sums(range(size), specs)]
        assert_all_equal(own, doubled if rank.number == root else inputs(rank.number, specs))

    with Cluster(monkeypatch, [0] * size) as cluster:
        cluster.each(run)


@batches
@sizes
@pytest.mark.parametrize("scale", [1.0, 2.0])
def test_reducescatter(monkeypatch, specs, size, scale):
    def run(rank):
        own = inputs(rank.number, specs)
        cuts = [np.cumsum(share_of_rows(shape[0], size)) for shape, _ in specs]
        expected = [np.split(total, at)[rank.number] for total, at in zip(sums(range(size), specs), cuts)]
        results = blank(expected)
        operation = Operation(Kind.REDUCESCATTER, prescale=scale, postscale=scale)
        rank.run(make_batch(operation, own, size), list(zip(own, results)))
        assert_all_equal(results, [share * int(scale**2) for share in expected])
        assert_all_equal(own, inputs(rank.number, specs))

    with Cluster(monkeypatch, [0] * size) as cluster:
        cluster.each(run)


def test_equal_shares_take_one_reduce_scatter(monkeypatch):
    specs = [((4, 3), "float32"), ((2,), "float32")]

    def run(rank):
        own, expected = inputs(rank.number, specs), [np.split(t, 2)[rank.number] for t in sums([0, 1], specs)]
        for count in (1, 2):
            results = blank(expected[:count])
            rank.run(make_batch(Operation(Kind.REDUCESCATTER), own[:count], 2), list(zip(own, results)))
            assert_all_equal(results, expected[:count])
        assert [call[0] for call in rank.calls(*NCCL_CALLS)] == ["reduce_scatter"] * 2

    with Cluster(monkeypatch, [0, 0]) as cluster:
        cluster.each(run)


@batches
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize(
    ("host_of", "communicator_sizes"),
    [([0], []), ([0, 0, 0], [3]), ([0, 0, 1, 1], [2, 2]), ([0, 1, 2, 0, 1, 2], [2, 3]), ([0, 0, 0, 1], [4])],
    ids=str,
)
def test_allgather(monkeypatch, specs, ragged, host_of, communicator_sizes):
    size = len(host_of)

    def part(rank):
        return [
            array[: len(array) * ((rank + 1) % 3) // 2 if ragged else None] for array in inputs(rank, specs)
        ]

    parts = list(zip(*map(part, range(size))))
    rows = [tuple((len(array),) for array in arrays) for arrays in parts]
    expected = [np.concatenate(arrays) for arrays in parts]

    def run(rank):
        own, results = part(rank.number), blank(expected)
        rank.run(make_batch(Operation(Kind.ALLGATHER), own, size, rows=rows), list(zip(own, results)))
        assert_all_equal(results, expected)
        return sorted(seat.size for seat in rank.nccl.seats.values())

    with Cluster(monkeypatch, host_of, hierarchical_allgather=True) as cluster:
        assert cluster.each(run) == [communicator_sizes] * size


@sizes
@pytest.mark.parametrize("tensors", [1, 2])
def test_alltoall(monkeypatch, size, tensors):
    splits = tuple(
        tuple((2 * sender + receiver + 1) % 3 for receiver in range(size)) for sender in range(size)
    )

    def piece(tensor, sender, receiver):
        return sample((tensor, sender, receiver), (splits[sender][receiver], 5), "int8")

    def run(rank):
        me, others = rank.number, range(size)
        own = [np.concatenate([piece(tensor, me, peer) for peer in others]) for tensor in range(tensors)]
        expected = [np.concatenate([piece(tensor, peer, me) for peer in others]) for tensor in range(tensors)]
        results = blank(expected)
        rank.run(
            make_batch(Operation(Kind.ALLTOALL), own, size, rows=[splits] * tensors), list(zip(own, results))
        )
        assert_all_equal(results, expected)

    with Cluster(monkeypatch, [0] * size) as cluster:
        cluster.each(run)
