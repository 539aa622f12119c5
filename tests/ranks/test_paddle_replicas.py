"""DataParallel's replicas stay equal through loads, barriers and joins, and can be pickled."""

import pickle

import cloudpickle
import numpy as np
import paddle
import pytest
from paddle import nn

import kvstore_hvd as hvd
from kvstore_hvd.paddle import DataParallel
from support.paddle_training import (
    RANK,
    SIZE,
    WORLD,
    Net,
    adam,
    assert_close,
    assert_identical,
    assert_trains_as_one_process,
    features,
    inner,
    mlp,
    momentum,
    plain_backward,
    seeded,
    train,
    working_scaler,
)


def test_a_barrier_brings_what_rank_0_has_loaded():
    model = DataParallel(seeded(mlp, RANK))
    for seed in (7, 8):
        if seed - 7 == RANK:
            model(features(RANK, 0))  # alone
        hvd.barrier()
        if RANK == 0:
            model.set_state_dict(seeded(mlp, seed).state_dict())
        hvd.barrier()
        assert_close(model, seeded(mlp, seed), 0)
    assert_close(train(model), train(seeded(mlp, 8), ranks=range(SIZE)))


def test_a_barrier_brings_buffers_but_only_before_training():
    model = DataParallel(norm := nn.BatchNorm1D(6))
    norm._mean.set_value(paddle.full([6], 5.0 + RANK))
    hvd.barrier()
    assert norm._mean.tolist() == [5] * 6
    train(model)
    norm._mean.set_value(paddle.full([6], 5.0 + RANK))
    hvd.barrier()
    assert norm._mean.tolist() == [5 + RANK] * 6


def test_a_load_that_is_broadcast_passes_the_check():
    model = train(DataParallel(mlp()))
    if RANK == 1:
        model.set_state_dict(seeded(mlp, 7).state_dict())
    hvd.broadcast_parameters(model, root_rank=1)
    assert_close(train(model), train(seeded(mlp, 7), ranks=range(SIZE)))


def test_buffers_that_follow_a_ranks_own_batches_are_no_error():
    def run(net, x):
        net.count.set_value(net.count + RANK)
        if len(passes) == 4:  # between two looks at a large buffer
            net.large.set_value(net.large + RANK)
        passes.append(x)
        return net.body(x)

    passes, net = [], Net(run, body=seeded(mlp, RANK))
    net.register_buffer("count", paddle.zeros([1], "int64"))
    net.register_buffer("large", paddle.zeros([20000]))
    train(DataParallel(net), steps=range(6))
    assert net.count.item() == 6 * RANK
    assert_close(net.body, train(seeded(mlp, 0), steps=range(6), ranks=range(SIZE)))


def test_updates_that_come_late_and_a_swap_of_weights_on_one_rank_are_no_error():
    def run(model, ranks):
        optimizer = paddle.incubate.LookAhead(momentum(model.parameters()), k=2)
        average = paddle.incubate.ModelAverage(0.5, model.parameters(), 2, 4)
        for step in range(9):
            for rank in ranks:
                plain_backward(model, rank, step, 1 / len(ranks))
            if step % 3 == 2:
                optimizer.step()
                average.step()
                optimizer.clear_grad()
                if RANK == 0:
                    with average.apply():
                        model(features(0, 0))
        return model

    assert_close(run(DataParallel(seeded(mlp, RANK)), [RANK]), run(seeded(mlp, 0), range(SIZE)))


def test_a_join_hands_over_a_running_average_of_the_weights():
    model, optimizer = DataParallel(layer := seeded(mlp, RANK)), momentum(layer.parameters())
    average, seen = paddle.incubate.ModelAverage(1.0, layer.parameters(), 9, 9), []
    for step in range(2 * (RANK == 0)):
        train(model, optimizer=optimizer, steps=[step])
        average.step()
        seen.append(layer[0].bias.numpy())
    hvd.join()
    with average.apply():
        np.testing.assert_allclose(layer[0].bias, np.mean(WORLD.bcast(seen), 0), atol=1e-6)


def scheduled_adamw(parameters):
    return paddle.optimizer.AdamW(paddle.optimizer.lr.StepDecay(0.01, 1, 0.8), parameters=parameters)


@pytest.mark.parametrize(("busy", "early_steps", "make"), [(0, 1, adam), (1, 0, scheduled_adamw)])
def test_a_join_hands_over_weights_and_states(busy, early_steps, make):
    def optimizers_of(layer):
        return make(layer[0].parameters()), momentum(layer[2:].parameters())

    def step(model, optimizers, number, ranks, scale):
        for rank in ranks:
            plain_backward(model, rank, number, scale)
        for each in optimizers:
            each.step()
            each.clear_grad()
        if make is scheduled_adamw:
            optimizers[0]._learning_rate.step()

    layer, alone = seeded(mlp, RANK), seeded(mlp, 0)
    replaced = optimizers_of(layer) if busy == RANK else None
    ours, reference = optimizers_of(layer), optimizers_of(alone)
    model = DataParallel(layer)
    for number in range(8):
        ranks = [busy] if early_steps <= number < 3 else range(SIZE)
        if number == 3:
            hvd.join()
            assert_close(model, alone)
        if RANK in ranks:
            step(model, ours, number, [RANK], 1)
        step(alone, reference, number, ranks, 1 / SIZE)
    del replaced
    assert_identical(model)
    assert_close(model, alone)


def test_a_join_hands_over_the_scaler_and_spares_what_is_a_ranks_own():
    net = Net(lambda net, x: net.body(x) + net.own.sum(), body=mlp())
    net.own = paddle.create_parameter([1 + RANK], "float32")
    net.own.no_sync = True
    model, optimizer = DataParallel(net), adam(net.parameters())
    scaler = working_scaler(init_loss_scaling=2.0 ** (1 + RANK))
    train(model, optimizer=optimizer, steps=range(1 + RANK))

    def own_states():
        return [v.tolist() for k, v in optimizer.state_dict().items() if k.startswith(f"{net.own.name}_")]

    before = own_states()
    hvd.join()
    assert before and own_states() == before
    assert scaler.state_dict()["scale"] == 2**SIZE


@pytest.mark.parametrize("module", [pickle, cloudpickle], ids=["pickle", "cloudpickle"])
def test_a_trained_model_pickles(module):
    model, expected = train(DataParallel(seeded(mlp, RANK))), train(seeded(mlp, 0), ranks=range(SIZE))
    for each in (model, inner(model)):
        loaded = pickle.loads(module.dumps(each))
        assert_close(loaded, expected)
        if RANK == 1:
            assert loaded(features(0, 0)).tolist() == model(features(0, 0)).tolist()
    assert_close(train(model), train(expected, ranks=range(SIZE)))


def test_a_parameter_that_was_detached_in_place_is_averaged_again():
    def backward(model, rank, step, scale):
        if step == 2 and (rank == 0 or isinstance(model, DataParallel)):
            inner(model)[0].weight.detach_().stop_gradient = False
        plain_backward(model, rank, step, scale)

    assert_trains_as_one_process(backward=backward)
