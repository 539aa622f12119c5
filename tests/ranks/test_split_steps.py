"""Steps taken as `allreduce_grads()` and `update()`, with the script's own code in between."""

import mxnet as mx
import numpy as np
import pytest

import kvstore_hvd as hvd
from support.training import BATCH, RANK, SIZE, assert_replicas
from support.ways import pair, rows_of, warnings_of_the_job

hvd.init()


@pytest.mark.parametrize(
    "size", [int, np.float32, lambda rows: mx.nd.array([rows])], ids=["int", "NumPy", "array"]
)
def test_update_takes_the_mean_too_and_a_batch_may_be_empty(size):
    ours, alone = pair("DistributedTrainer")
    ours.backward(rows_of(0, RANK))
    for param in ours.params if RANK == 0 else []:
        param.zero_grad()
    ours.holder.allreduce_grads()
    ours.holder.update(size(BATCH * (RANK > 0)))
    alone.step(np.concatenate([rows_of(0, rank) for rank in range(1, SIZE)]))
    assert_replicas(ours.weights(), alone.weights())


def test_rank_0_may_read_the_sums_while_the_others_step():
    ours, alone = pair("store")
    for step in range(3):
        ours.backward(rows_of(step, RANK))
        if RANK == 0:
            ours.holder.allreduce_grads()
            assert ours.params[0].grad().asnumpy().any()
            ours.holder.update(BATCH * SIZE)
        else:
            ours.holder.step(BATCH * SIZE)
        if RANK == 0:
            ours.optimizer.wd += 0.1
        alone.train([step])
        alone.optimizer.wd += 0.1
    assert_replicas(ours.weights(), alone.weights())


@mx.optimizer.register
class Homemade(mx.optimizer.SGD):
    def update_multi_precision(self, index, weight, grad, state):
        super().update_multi_precision(index, weight, grad, state)


SENDS = {
    "parameters": lambda model: hvd.broadcast_parameters(model.net.collect_params()),
    "arrays": lambda model: [hvd.broadcast_(param.data(), 0) for param in model.params],
    "objects": lambda model: list(
        map(mx.gluon.Parameter.set_data, model.params, hvd.broadcast_object(RANK or model.weights()))
    ),
}


@pytest.mark.parametrize(
    ("way", "name", "send"),
    [
        ("store", "adam", "parameters"),
        ("DistributedTrainer", "homemade", "arrays"),
        ("store", "sgd", "objects"),
    ],
)
def test_rank_0_may_update_alone_and_broadcast_the_weights(way, name, send):
    ours, alone = pair(way, name)
    with warnings_of_the_job() as logged:
        for step in range(18):  # past the change to the order of layers
            ours.backward(rows_of(step, RANK))
            ours.holder.allreduce_grads()
            if RANK == 0:
                ours.holder.update(BATCH * (1 if ours.averages else SIZE))
            SENDS[send](ours)
        assert_replicas(ours.weights(), alone.train(range(18)), 1e-4)
    assert not logged


@pytest.mark.parametrize("name", ["sgd", "signum"])
def test_an_update_that_one_rank_skips_is_drift_and_no_stall(name):
    ours, alone = pair("store", name, {"momentum": 0})
    with warnings_of_the_job() as logged:
        for step in range(4):
            ours.backward(rows_of(step, RANK))
            ours.holder.allreduce_grads()
            if (step, RANK) != (2, 1):
                ours.holder.update(BATCH * SIZE)
            if (step, RANK) == (2, 0):
                after_three = [param.data().copy() for param in ours.params]
    assert sum("After step 4" in line and "replicas differ" in line for line in logged) == 1
    for array, expected in zip(after_three, alone.train(range(3))) if RANK == 0 else ():
        np.testing.assert_allclose(array.asnumpy(), expected, atol=1e-5)


def test_a_broadcast_between_the_sums_and_the_update_changes_nothing():
    ours, alone = pair("store", "adam", own={"learning_rate": 1.0})
    with warnings_of_the_job():
        for step in range(10):
            ours.backward(rows_of(step, RANK, 1 + RANK))
            ours.holder.allreduce_grads()
            hvd.broadcast_object(step)
            ours.holder.update((1 + RANK) * SIZE)
    assert_replicas(ours.weights(), alone.train(range(10), lambda step, rank: 1 + rank), 1e-4)
