"""Every collective on CuPy arrays."""

import cupy
import numpy as np
import pytest
from harness import RANK, RANKS, SIZE, assert_equal, hvd, own, run_checks, sample, stacked, total

from kvstore_hvd.collectives.checksums import checksums

REAL = ("float16", "float32", "float64", "int8", "uint8", "int32", "int64")
DELAY = cupy.RawKernel(
    'extern "C" __global__ void delay(long long n) { n += clock64(); while (clock64() < n); }', "delay"
)


def delay():
    DELAY((1,), (1,), (np.int64(2 * 10**8),))


def check_sums_of_a_group_of_all_types():
    dtypes = (*REAL, "complex64", "complex128")
    results = hvd.grouped_allreduce([own((33, 5), dtype) for dtype in dtypes], op=hvd.Sum)
    for result, dtype in zip(results, dtypes):
        assert_equal(result, total((33, 5), dtype))


def check_the_other_reductions():
    for op, function in ((hvd.Min, np.minimum), (hvd.Max, np.maximum), (hvd.Product, np.multiply)):
        dtypes = (*REAL, "bool")
        for result, dtype in zip(hvd.grouped_allreduce([own(99, dtype) for dtype in dtypes], op=op), dtypes):
            assert_equal(result, function.reduce(stacked(99, dtype), dtype=dtype))


def check_averages_and_scales():
    inputs = [own(99, dtype) * 40 for dtype in REAL]  # their sums overflow a byte
    for result, dtype in zip(hvd.grouped_allreduce(inputs), REAL):
        assert_equal(result, (stacked(99, dtype).astype("float64").sum(0) * 40 / SIZE).astype(dtype))
    for dtype in ("float32", "int32"):
        result = hvd.allreduce(own(99, dtype), op=hvd.Sum, prescale_factor=6.0, postscale_factor=0.5)
        assert_equal(result, total(99, dtype) * 3)


def check_empty_scalar_and_offset_arrays():
    assert_equal(hvd.allreduce(own((0, 3)), op=hvd.Sum), total((0, 3)))
    assert_equal(hvd.allreduce(own(()), op=hvd.Sum), np.array(total(())))
    whole, expected = own(9000, "float16"), sample(RANK, 9000, "float16")
    hvd.grouped_allreduce_([whole[1:12], whole[13:8990]], op=hvd.Sum)
    for part in (slice(1, 12), slice(13, 8990)):
        expected[part] = total(9000, "float16")[part]
    assert_equal(whole, expected)


def check_broadcast():
    assert_equal(hvd.broadcast(own(77, "complex64"), SIZE - 1), sample(SIZE - 1, 77, "complex64"))
    arrays = [own(5 + seed, seed=seed) for seed in range(6)]
    for handle in [hvd.broadcast_async_(array, 0) for array in arrays]:
        hvd.synchronize(handle)
    for seed, array in enumerate(arrays):
        assert_equal(array, sample(0, 5 + seed, seed=seed))


def check_allgather():
    assert_equal(hvd.allgather(own((2, 3))), stacked((2, 3)).reshape(-1, 3))
    ragged = [np.concatenate([sample(rank, (rank * rows, 3), "int8") for rank in RANKS]) for rows in (1, 5)]
    assert_equal(hvd.allgather(own((RANK, 3), "int8")), ragged[0])
    for result, expected in zip(hvd.grouped_allgather([own((RANK * n, 3), "int8") for n in (1, 5)]), ragged):
        assert_equal(result, expected)


def check_alltoall():
    def piece(sender, receiver):
        return sample(sender, ((sender + 2 * receiver + 1) % 3, 7), seed=receiver)

    sent, received = [piece(RANK, peer) for peer in RANKS], [piece(peer, RANK) for peer in RANKS]
    result, splits = hvd.alltoall(cupy.asarray(np.concatenate(sent)), [len(each) for each in sent])
    assert_equal(result, np.concatenate(received))
    assert splits.tolist() == [len(each) for each in received]


def check_reducescatter():
    shapes = [(2 * SIZE, 3), (SIZE + 1, 2), (1,)]
    shares = [np.array_split(total(shape), SIZE)[RANK] for shape in shapes]
    for shape, share in zip(shapes, shares):
        assert_equal(hvd.reducescatter(own(shape), op=hvd.Sum), share)
    for result, share in zip(hvd.grouped_reducescatter([own(shape) for shape in shapes]), shares):
        assert_equal(result, share / SIZE)


def check_the_callers_stream_is_waited_for():
    late, array = own(1000), cupy.zeros(1000, "float32")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        delay()
        array += late
        assert_equal(hvd.allreduce(array, op=hvd.Sum), total(1000))


def check_a_dropped_output_is_not_reused_while_the_caller_reads_it():
    first, second = own(50_000), own(50_000, seed=1)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        result = hvd.allgather(first)
        if RANK:
            hvd.barrier()
        handle = hvd.allgather_async(second)  # on rank 0 its output is made only after the barrier
        delay()
        copy = result + 0
        del result
        if not RANK:
            hvd.barrier()
        later = hvd.synchronize(handle)
        assert_equal(later, stacked(50_000, seed=1).ravel())
        assert_equal(copy, stacked(50_000).ravel())


def check_wait_on_stream():
    late, array = own(1000), cupy.zeros(1000, "float32")
    cupy.cuda.Device().synchronize()
    delay()
    array += late
    handle = hvd.allreduce_async_(array, op=hvd.Sum)
    with cupy.cuda.Stream(non_blocking=True):
        assert_equal(handle.wait_on_stream().copy(), total(1000))


def check_a_call_during_a_capture_is_refused():
    array = own(9)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="CUDA graph"):
            hvd.allreduce_(array)
        stream.end_capture()
    assert_equal(hvd.allreduce(array, op=hvd.Sum), total(9))


def check_checksums_of_arrays_with_and_without_gaps():
    array = cupy.arange(12.0).reshape(3, 4)
    sums = checksums([array, array + 1, array[:0]])
    assert len(set(sums)) == 3 and checksums([array.T.copy().T]) == sums[:1]


def check_outputs_are_reused_in_the_end():
    array, pool = own(2**18), cupy.get_default_memory_pool()
    before = pool.used_bytes()
    for _ in range(12):
        hvd.allreduce(array)
    assert pool.used_bytes() - before <= 4 * array.nbytes


run_checks(globals())
