"""The kernel's source, run on the host. tests/gpu makes the same checks on a GPU."""

import ctypes

import numpy as np
import pytest

from kvstore_hvd.backends.nccl.casts import BYTES, Cast
from kvstore_hvd.control.operation import DType
from support.gpu_batch_norm import SHAPES, TOLERANCES, check_both_passes
from support.gpu_on_host import HostCuda
from support.gpu_reference import PAIR_NAMES, PAIRS, TILE_BYTES, Mover, check_random_pieces


@pytest.mark.parametrize("pair", PAIRS, ids=PAIR_NAMES)
def test_random_sizes_and_alignments(pair):
    check_random_pieces(HostCuda(), pair, 0)
    check_random_pieces(HostCuda(), pair, 1, pieces=20)
    check_random_pieces(HostCuda(), pair, 2, scale=0.3, divisor=4, pieces=20)
    check_random_pieces(HostCuda(), pair, 3, divisor=3, pieces=20)


@pytest.mark.parametrize(("scale", "call"), [(1.0, "copy"), (0.5, "kernel")])
def test_unbatched_moves_take_a_call_for_each_piece(scale, call):
    cuda = HostCuda()
    check_random_pieces(cuda, (DType.float32, DType.float32), 0, scale=scale, batched=False, pieces=7)
    after_set_up = cuda.log[max(i for i, each in enumerate(cuda.log) if each[0] == "allocate") + 2 :]
    assert [each[0] for each in after_set_up[:7]] == [call] * 7


def test_tiles_cover_a_tensor_over_4_gib():
    cuda, count, tiles = HostCuda(), 2**30 + 5, []

    def read_tiles(blocks, _, arguments):
        table = ctypes.cast(arguments, ctypes.POINTER(ctypes.POINTER(ctypes.POINTER(ctypes.c_int64))))[0][0]
        tiles.extend(np.ctypeslib.as_array(table, (blocks, 3)).tolist())

    cuda.in_place_of_kernels = read_tiles
    Mover(cuda).launcher("key", Cast(DType.float32, DType.float16), [[8, 0, 1], [2**40, 16, count]])(0)
    counts = [tile[2] for tile in tiles[1:]]
    assert sum(counts) == count and max(counts) == TILE_BYTES // 4
    assert tiles[-1] == [2**40 + 2**32, 16 + 2**31, 5]


def test_tiles_of_ever_new_addresses_stay_within_bounds():
    cuda = HostCuda()
    cuda.in_place_of_kernels, mover = lambda *_: None, Mover(cuda)

    def uploads(key):
        before = len(cuda.log)
        mover.launcher(str(key), BYTES, [[4096 * key, 0, 2**29], [2**30, 2**29, 2**29]])(0)
        return [call[0] for call in cuda.log[before:]].count("upload")

    assert [uploads(key) for key in range(60)] == [1] * 60
    assert [call[1] for call in cuda.log if call[0] == "allocate"] == [2**21, 2**23, 2**25]
    assert (uploads(59), uploads(0)) == (0, 1)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_batch_norm(dtype):
    for shape in SHAPES:
        check_both_passes(HostCuda(), shape, dtype)
