"""Three ranks that step models of different process sets, against one process for each model."""

import threading
import time

import mxnet as mx
import numpy as np
import pytest

import kvstore_hvd as hvd
from support.collective_cases import process_sets
from support.training import BATCH, RANK, WORLD
from support.ways import make_net, optimizer, rows_of, warnings_of_the_job

hvd.init()
TWO_SETS = {0: [(0, 1), (0, 1, 2)], 1: [(0, 1, 2), (0, 1)], 2: [(0, 1, 2)]}
TRIANGLE = {0: [(0, 1), (0, 2)], 1: [(1, 2), (0, 1)], 2: [(0, 2), (1, 2)]}
ONE_ORDER = {0: [(0, 1), (0, 2)], 1: [(0, 1), (1, 2)], 2: [(0, 2), (1, 2)]}


class Custom(mx.optimizer.Optimizer):
    def update(self, index, weight, grad, state):
        weight[:] -= 0.05 * self.rescale_grad * grad


class Noisy(Custom):
    def update(self, index, weight, grad, state):
        super().update(index, weight, grad, state)
        weight[:] += mx.nd.array(np.random.RandomState(RANK).normal(0, 1e-6, weight.shape))


WAYS = {
    "unfused": lambda: optimizer("nadam"),
    "fused": lambda: optimizer("adam"),
    "fused after a wait": lambda: optimizer("rmsprop"),
    "custom": Custom,
    "wrapped": lambda: optimizer("adadelta"),
}


class Model:
    def __init__(self, way, process_set=None):
        self.net, made = make_net(), {**WAYS, "noisy": Noisy}[way]()
        params = self.net.collect_params()
        if process_set is None:
            self.trainer = mx.gluon.Trainer(params, made, kvstore=None)
        elif way == "wrapped":
            wrapped = hvd.DistributedOptimizer(made, process_set=process_set)
            self.trainer = mx.gluon.Trainer(params, wrapped, kvstore=None)
        else:
            self.trainer = hvd.DistributedTrainer(params, made, process_set=process_set)

    def backward(self, step, ranks, rows=lambda rank: BATCH):
        x = mx.nd.array(np.concatenate([rows_of(step, rank, rows(rank)) for rank in ranks]))
        with mx.autograd.record():
            loss = ((self.net(x) - x) ** 2).sum()
        loss.backward()
        return len(x)

    def weights(self):
        return np.concatenate([each.data().asnumpy().ravel() for each in self.net.collect_params().values()])


def train(way, orders, take_steps, steps=2, **rows):
    """Checks every model of this rank, and returns the job's warnings."""
    everyones = sorted({members for order in orders.values() for members in order})
    with warnings_of_the_job() as logged, process_sets(*everyones) as sets:
        models = {members: Model(way, each) for members, each in zip(everyones, sets) if RANK in members}
        for step in range(steps):
            sizes = {members: model.backward(step, [RANK], **rows) for members, model in models.items()}
            take_steps({members: model.trainer for members, model in models.items()}, sizes)
        weights = {members: model.weights() for members, model in models.items()}
    everywhere = WORLD.allgather(weights)
    for members, actual in weights.items():
        alone = Model(way)
        for step in range(steps):
            alone.trainer.step(alone.backward(step, members, **rows))
        np.testing.assert_allclose(actual, alone.weights(), rtol=1e-4, atol=1e-4)
        assert all(np.array_equal(actual, everywhere[rank][members]) for rank in members)
    return logged


def in_order(orders):
    def take_steps(trainers, sizes):
        for members in orders[RANK]:
            trainers[members].step(sizes[members])

    return take_steps


@pytest.mark.parametrize("way", WAYS)
def test_two_ranks_step_in_opposite_orders(way):
    logged = train(way, TWO_SETS, in_order(TWO_SETS))
    assert all("step in different orders" in line for line in logged)
    assert bool(logged) == (way != "fused")


def test_three_ranks_wait_in_a_circle():
    assert train("unfused", TRIANGLE, in_order(TRIANGLE))


def test_the_orders_differ_only_after_the_sums():
    def take_steps(trainers, sizes):
        for trainer in trainers.values():
            trainer.allreduce_grads()
        for members in TWO_SETS[RANK]:
            trainers[members].update(sizes[members])

    assert train("custom", TWO_SETS, take_steps)


@pytest.mark.parametrize("slow", range(3))
def test_a_slow_rank_is_no_circle(slow):
    def take_steps(trainers, sizes):
        for members in ONE_ORDER[RANK]:
            time.sleep(0.15 * (slow == RANK))
            trainers[members].step(sizes[members])

    assert not train("unfused", ONE_ORDER, take_steps, rows=lambda rank: 1 + 2 * rank)


def test_a_step_on_another_thread_is_in_no_circle():
    delays = [0, 0.3]

    def take_steps(trainers, sizes):
        if RANK:
            return in_order(TWO_SETS)(trainers, sizes)
        later = threading.Timer(delays.pop(0), trainers[0, 1, 2].step, [sizes[0, 1, 2]])
        later.start()
        trainers[0, 1].step(sizes[0, 1])
        return later.join()

    assert not train("unfused", TWO_SETS, take_steps, rows=lambda rank: 1 + 2 * rank)


def test_noise_is_copied_in_a_job_that_has_had_crossed_steps():
    assert train("unfused", TWO_SETS, in_order(TWO_SETS), steps=1)
    assert not train("noisy", ONE_ORDER, in_order(ONE_ORDER), steps=3)


def test_a_custom_optimizer_steps_while_another_models_update_is_left_out():
    left_out, custom = (Model(way, hvd.global_process_set) for way in ("unfused", "custom"))
    alone = Model("custom")
    for step in range(3):
        for model in (left_out, custom):
            model.backward(step, [RANK])
        left_out.trainer.allreduce_grads()
        if RANK == 0:
            left_out.trainer.update(BATCH)
        custom.trainer.step(BATCH)
        hvd.broadcast_parameters(left_out.net.collect_params())
        alone.trainer.step(alone.backward(step, range(3)))
    np.testing.assert_allclose(custom.weights(), alone.weights(), rtol=1e-4, atol=1e-4)


def test_a_rank_joins_in_place_of_the_step_for_which_it_was_awaited():
    with warnings_of_the_job(), process_sets((0, 1), (0, 1, 2)) as sets:
        pair, whole = (each.included() and Model("fused after a wait", each) for each in sets)
        for model in {0: [pair, whole], 1: [whole], 2: [whole]}[RANK]:
            model.trainer.step(model.backward(0, [RANK]))
        hvd.join()
        if RANK < 2:
            again = Model("unfused", sets[0])
            again.trainer.step(again.backward(0, [RANK], lambda rank: 1 + 2 * rank))
            alone = Model("unfused")
            alone.trainer.step(alone.backward(0, (0, 1), lambda rank: 1 + 2 * rank))
            np.testing.assert_allclose(again.weights(), alone.weights(), rtol=1e-4, atol=1e-4)
