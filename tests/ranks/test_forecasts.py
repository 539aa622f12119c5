"""A fused step on which all ranks agree ends without Python, and any other step still gets its decision."""

import gc
import time
import weakref
from unittest import mock

import mxnet as mx
import numpy as np
import pytest

import kvstore_hvd as hvd
from kvstore_hvd.backends.host import HostBackend
from kvstore_hvd.runtime import session
from kvstore_hvd.runtime.round_loop import RoundLoop
from support.training import BATCH, RANK, SIZE, WORLD, assert_replicas
from support.ways import assert_trains_alike, pair, rows_of, warm_up

hvd.init()
FUSED = ["store", "on the store", "DistributedTrainer", "wrapped", "Module"]


def spy_on(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.parametrize("way", FUSED)
def test_steady_steps_need_no_python_of_the_coordinator(way):
    ours, alone = pair(way, "adam")
    for model in (ours, alone):
        model.optimizer.lr_scheduler = mx.lr_scheduler.FactorScheduler(1, 0.9, base_lr=0.05)
    warm_up(ours, alone)
    before = hvd.stats()
    with spy_on(RoundLoop, "follow") as follow, spy_on(HostBackend, "poll") as poll:
        for step in range(6, 14):  # the replicas are checked after steps 4 and 16
            assert_trains_alike(ours, alone, [step])
        calls = follow.call_count, poll.call_count
    after = hvd.stats()
    WORLD.barrier()
    assert calls == (0, 0)
    assert after["bytes"] - before["bytes"] == 8 * sum(each.nbytes for each in ours.weights())


@pytest.mark.parametrize("replays", ["all ranks", "all but rank 0"])
@pytest.mark.parametrize("way", ["store", "DistributedTrainer"])
def test_forecasts_that_fail_or_are_withdrawn_change_nothing(way, replays):
    ours, alone = pair(way, "sgd", {"momentum": 0.9})
    shared, own = np.random.RandomState(0), np.random.RandomState(1 + RANK)
    session.current().main._replays.enable(replays == "all ranks" or RANK > 0)
    try:
        for step in range(80):
            sizes = shared.randint(1, 5, SIZE) if shared.rand() < 0.25 else [BATCH] * SIZE
            if shared.rand() < 0.1:  # only rank 0's counts
                for model in [alone, ours] if RANK == 0 else [alone]:
                    model.optimizer.set_learning_rate(0.5 / (10 + step))
            ours.step(rows_of(step, RANK, sizes[RANK]))
            alone.step(np.concatenate([rows_of(step, rank, sizes[rank]) for rank in range(SIZE)]))
            own.choice([ours.weights, lambda: ours.holder.learning_rate, lambda: time.sleep(0.003), list])()
        assert_replicas(ours.weights(), alone.weights(), 1e-3)
        assert ours.holder.learning_rate == alone.holder.learning_rate
    finally:
        session.current().main._replays.enable(True)


@pytest.mark.parametrize("last_rows", [BATCH, 1 + RANK], ids=["foreseen", "unforeseen"])
def test_a_model_that_is_dropped_ends_its_step_and_is_then_collected(last_rows):
    ours, alone = pair("store")
    warm_up(ours, alone)
    sizes, arrays = WORLD.allgather(last_rows), [param.data() for param in ours.params]
    watched = weakref.ref(ours.params[0])
    if RANK > 0:
        WORLD.barrier()  # so that rank 0 drops it while its vote is open
    ours.step(rows_of(6, RANK, last_rows))
    del ours
    gc.collect()
    if RANK == 0:
        WORLD.barrier()
    expected = alone.train([6], lambda _, rank: sizes[rank])
    assert_replicas([each.asnumpy() for each in arrays], expected, 1e-4)
    if last_rows == BATCH:
        session.current().finish_pending()
        gc.collect()
        assert watched() is None
