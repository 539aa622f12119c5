"""The kernel's source, run on the host. tests/gpu makes the same checks on a GPU."""

import numpy as np
import pytest

from kvstore_hvd.backends.nccl import packer as packer_module
from kvstore_hvd.backends.nccl.packer import Packer
from kvstore_hvd.backends.nccl.tiles import BYTES, TILE_BYTES, Cast, cut
from kvstore_hvd.control.operation import DType
from support.gpu_batch_norm import SHAPES, TOLERANCES, check_both_passes
from support.gpu_on_host import HostCuda
from support.gpu_reference import PAIR_NAMES, PAIRS, check_random_pieces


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
    count = 2**30 + 5
    tiles = cut(Cast(DType.float32, DType.float16), np.array([[2**40, 16, count]]))
    assert tiles[:, 2].sum() == count and tiles[:, 2].max() == TILE_BYTES // 4
    assert tiles[-1].tolist() == [2**40 + 2**32, 16 + 2**31, 5]


def test_tables_of_ever_new_addresses_stay_within_bounds(monkeypatch):
    monkeypatch.setattr(packer_module, "_FULL_ARENA_BYTES", 2**22)
    cuda = HostCuda()
    cuda.use(0)
    packer = Packer(cuda, cuda.stream(), True, lambda: None)
    for key in range(100):
        pieces = np.array([[4096 * key, 0, 2**26], [2**30, 2**26, 2**26]])
        packer.prepare(key, [(BYTES, pieces)], [], [])
    assert [call[1] for call in cuda.log if call[0] == "allocate"] == [2**20, 2**22]
    assert packer.cached(99) and not packer.cached(0)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_batch_norm(dtype):
    for shape in SHAPES:
        check_both_passes(HostCuda(), shape, dtype)
