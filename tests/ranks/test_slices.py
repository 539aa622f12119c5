"""Long batches travel in slices, by priority, and each tensor is released as it finishes. No MXNet."""

import numpy as np
import pytest
from mpi4py import MPI

import kvstore_hvd as hvd
from kvstore_hvd.backends import host_plan
from support.reinit import initialized
from support.timelines import read_timeline

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LONG = 1_000_003


@pytest.fixture(autouse=True)
def _short_slices(monkeypatch):
    monkeypatch.setattr(host_plan, "_HOST_SLICE_BYTES", 8_000)
    monkeypatch.setattr(host_plan, "_PIECES_IN_A_SLICE", 1 / 64)


def values(rank, count, dtype="float32"):
    return ((np.arange(count) + 7 * rank) % 251).astype(dtype)


def total(count, dtype="float32"):
    return sum(values(rank, count, dtype) for rank in range(SIZE))


def test_an_urgent_tensor_passes_a_long_one(tmp_path):
    path = WORLD.bcast(tmp_path / "trace.json")
    with initialized({"HOROVOD_TIMELINE": path}):
        # The ranks agree on these in this order, and the long one needs 2,000 rounds.
        long = hvd.allreduce_async(values(RANK, 4 * LONG), name="long", op=hvd.Sum)
        hvd.barrier()
        urgent = hvd.allreduce_async(values(RANK, 50_000), name="urgent", priority=1, op=hvd.Sum)
        lazy = hvd.allreduce_async(values(RANK, 50_000, "int32"), name="lazy", priority=-1, op=hvd.Sum)
        for handle, expected in ((long, total(4 * LONG)), (urgent, total(50_000)), (lazy, total(50_000))):
            np.testing.assert_array_equal(handle.wait(), expected)
    WORLD.barrier()
    rows, _ = read_timeline(path)
    ends = {
        name: max(span["ts"] + span["dur"] for span in rows[f"tensor '{name}'", RANK])
        for name in ("urgent", "long", "lazy")
    }
    assert ends["urgent"] < ends["long"] < ends["lazy"]


def test_the_first_tensor_of_a_batch_is_released_before_the_last():
    with initialized({"HOROVOD_FIXED_PAYLOAD": 2}):  # so that they are one batch
        first, last = (
            hvd.allreduce_async(values(RANK, count), name=str(count), priority=-count, op=hvd.Sum)
            for count in (10, 8 * LONG)
        )
        np.testing.assert_array_equal(first.wait(), total(10))
        unfinished = not last.done()
        np.testing.assert_array_equal(last.wait(), total(8 * LONG))
        assert hvd.stats()["batches"] == 1
    assert any(WORLD.allgather(unfinished))


def test_sliced_collectives_of_every_kind_interleave_and_outlast_the_script():
    rows = [30_001 + 977 * rank for rank in range(SIZE)]
    with initialized({}):
        group = [values(RANK, 70_001, dtype) for dtype in ("float64", "int32", "float32")]
        summed = hvd.grouped_allreduce_async(group, op=hvd.Sum, name="group", priority=-1)
        scattered = hvd.grouped_reducescatter_async(group, op=hvd.Sum, name="scattered")
        gathered = hvd.allgather_async(values(RANK, rows[RANK]), name="gathered", priority=1)
    for whole, part in zip(summed.wait(), scattered.wait()):
        np.testing.assert_array_equal(whole, total(70_001))
        np.testing.assert_array_equal(part, np.array_split(total(70_001), SIZE)[RANK])
    np.testing.assert_array_equal(
        gathered.wait(), np.concatenate([values(*each) for each in enumerate(rows)])
    )


def test_a_rank_that_has_joined_stands_in_for_every_slice():
    with initialized({}):
        if RANK:
            result = hvd.allreduce(values(RANK, LONG // 9), op=hvd.Sum)
            np.testing.assert_array_equal(result, total(LONG // 9) - values(0, LONG // 9))
        hvd.join()
