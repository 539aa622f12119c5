"""Sums on one host. Run on 8 ranks, which split into jobs of every size."""

import numpy as np
import pytest

import kvstore_hvd as hvd
from support.reinit import initialized, meet
from support.sums import check_sums, values

PATHS = {
    "shared memory": {},
    "MPI alone": {"KVSTORE_HVD_SHARED_MEMORY": 0},
    "portable loops": {"KVSTORE_HVD_SIMD": 0},
}


@pytest.mark.parametrize("first_size", [1, 2, 3, 4, 8])
def test_sums_are_right_and_the_same_bits_on_all_ranks_and_cpus(world, first_size):
    assert world.size == 8
    ranks = list(range(first_size) if world.rank < first_size else range(first_size, 8))
    digests = {}
    for path, variables in PATHS.items():
        with initialized(variables, ranks) as warnings:
            assert hvd.size() == len(ranks)
            (digests[path],) = set(hvd.allgather_object(check_sums()))
        assert not warnings
    assert digests["shared memory"] == digests["portable loops"]
    meet(world)


def test_three_tiers_sum_in_pairs_of_pairs_of_pairs():
    with initialized({"DDL_OPTIONS": "-print -mode b:2x2x2 -dbg_level 0"}):
        assert len(set(hvd.allgather_object(check_sums()))) == 1
        parts = [values(rank, 5000) for rank in range(8)]
        while len(parts) > 1:
            parts = [first + second for first, second in zip(parts[::2], parts[1::2])]
        np.testing.assert_array_equal(hvd.allreduce(values(hvd.rank(), 5000), op=hvd.Sum), parts[0])


def test_tiers_that_do_not_multiply_to_the_size_are_refused(monkeypatch):
    monkeypatch.setenv("DDL_OPTIONS", "-mode b:4x2x2")
    with pytest.raises(hvd.CollectiveError, match="4x2x2, make 16 ranks, but the job has 8"):
        hvd.init()
