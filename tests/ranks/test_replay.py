"""Rounds whose plans are known run without Python, and nobody can tell. No MXNet."""

from unittest import mock

import numpy as np
import pytest
from mpi4py import MPI

import kvstore_hvd as hvd
from kvstore_hvd.runtime import session
from kvstore_hvd.runtime.round_loop import RoundLoop
from support.reinit import initialized
from support.sums import assert_sum, values
from support.timelines import read_timeline

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size


def step(keys):
    """Each key has its own size, priority and type."""
    dtypes = {key: ("float32", "int32")[key % 2] for key in keys}
    handles = {
        key: hvd.allreduce_async(values(RANK, 10 + 4000 * key, dtype), name=key, priority=key % 3, op=hvd.Sum)
        for key, dtype in dtypes.items()
    }
    for key, handle in handles.items():
        assert_sum(handle.wait(), range(SIZE), dtypes[key])


def test_known_tensors_need_no_python_in_any_order_or_company():
    with initialized({}):
        for _ in range(2):
            step(range(12))
        before, random = hvd.stats(), np.random.default_rng(0)
        with mock.patch.object(RoundLoop, "follow", autospec=True, side_effect=RoundLoop.follow) as follow:
            chosen = [random.permutation(12)[: random.integers(1, 13)].tolist() for _ in range(40)]
            for keys in chosen:
                step(np.roll(keys, RANK).tolist())
            followed = follow.call_count
        after = hvd.stats()
        WORLD.barrier()
    assert followed == 0
    assert after["bytes"] - before["bytes"] == sum(4 * (10 + 4000 * key) for keys in chosen for key in keys)
    assert after["cache_hit_rate"] > 0.9


def test_caches_stay_alike_when_only_some_ranks_replay():
    with initialized({"HOROVOD_CACHE_CAPACITY": 5}):
        if RANK == 0:
            session.current().main._replays.enable(False)
        random = np.random.default_rng(1)
        for _ in range(150):
            step([int(random.choice(7, p=[0.3, 0.2, 0.2, 0.1, 0.1, 0.05, 0.05]))])
        main = session.current().main
        caches, replayed = dict(main.controller._cache.bit_of), main.executor.history.replayed_entries
        recent = main.executor.history.recent()
        WORLD.barrier()
    assert WORLD.allgather((caches, recent)) == [(caches, recent)] * SIZE
    assert (replayed > 20) == (RANK > 0)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_the_summary_knows_the_type_of_what_is_replayed(dtype):
    with initialized({}):
        for _ in range(5):
            hvd.allreduce(values(RANK, 10_000, dtype), name="gradient")
            hvd.allreduce(values(RANK, 10, "float32"), name="loss")
        assert session.current().main.executor.history.is_mostly_wide == (dtype == "float32")


def test_a_timeline_that_starts_late_shows_tensors_that_were_replayed(tmp_path):
    path = WORLD.bcast(tmp_path / "trace.json")
    with initialized({}):
        for _ in range(4):
            step([1])
        hvd.start_timeline(path)
        step([1])
    WORLD.barrier()
    rows, _ = read_timeline(path)
    assert [span["name"] for span in rows["tensor 1", RANK]].count("wait for ranks") == 1
