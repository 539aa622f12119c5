"""What one rank does alone before the first step deadlocks nothing, and the model is sent only as needed."""

import gc
import os
import time

import mxnet as mx
import numpy as np
import pytest

import kvstore_hvd as hvd
from kvstore_hvd.training import lending
from support.training import (
    BATCH,
    MOMENTUM,
    RANK,
    SIZE,
    WORLD,
    Seeded,
    array,
    assert_replicas,
    backward,
    batch,
    dense_net,
    joined,
    net_and_reference,
    train_and_compare,
    trainers,
    values_of,
)

hvd.init()


def fork():
    """As a DataLoader does. MXNet first waits for all pending work."""
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)


ALONE = {
    "saves": lambda net, folder: (net(array(batch(0, 0))), net.save_parameters(str(folder / "weights"))),
    "evaluates": lambda net, _: (net(array(batch(0, 0))), fork()),
}


@pytest.mark.parametrize("action", ALONE)
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("deferred", ["nowhere", "everywhere", "except on rank 0"])
@pytest.mark.parametrize("way", ["store", "DistributedTrainer"])
def test_one_rank_reads_while_the_others_wait(action, rank, deferred, way, tmp_path):
    net, reference = dense_net(deferred == "everywhere" or (deferred != "nowhere" and RANK > 0)), dense_net()
    net.initialize(Seeded(RANK))
    reference.initialize(Seeded(0))
    trainer, alone = trainers(net, reference, kvstore="horovod" if way == "store" else None)
    if way != "store":
        hvd.broadcast_parameters(net.collect_params())
        trainer = hvd.DistributedTrainer(
            net.collect_params(), MOMENTUM[0], {**MOMENTUM[1], "rescale_grad": SIZE}
        )
    if rank == RANK:
        ALONE[action](net, tmp_path)
        mx.nd.waitall()
        if rank == 0 or deferred != "everywhere":
            np.testing.assert_array_equal(values_of(net)[0], values_of(reference)[0])
    hvd.barrier()
    train_and_compare(net, reference, trainer, alone, range(2))


def test_a_wait_outside_the_package_counts_after_a_while(monkeypatch):
    monkeypatch.setattr(lending, "_WAITING_ELSEWHERE_SECONDS", 0.5)
    net, reference = net_and_reference()
    pair = trainers(net, reference)
    if RANK == 1:
        np.testing.assert_array_equal(values_of(net)[0], values_of(reference)[0])
    WORLD.barrier()
    train_and_compare(net, reference, *pair)


@pytest.mark.parametrize("deferred", [False, True])
def test_all_ranks_evaluate_what_a_slow_rank_0_has_loaded(deferred):
    net, reference = net_and_reference(lambda: dense_net(deferred))
    reference.initialize(Seeded(99), force_reinit=True)
    expected = reference(array(batch(0, 0))).asnumpy()
    pair = trainers(net, reference)
    if RANK == 0:
        time.sleep(0.6)
        for ours, theirs in zip(net.collect_params().values(), reference.collect_params().values()):
            ours.set_data(theirs.data())
    assert_replicas([net(array(batch(0, 0))).asnumpy()], [expected])
    train_and_compare(net, reference, *pair)


def test_all_ranks_evaluate_a_deferred_net_after_broadcast_parameters():
    net, reference = net_and_reference(lambda: dense_net(deferred=True))
    hvd.broadcast_parameters(net.collect_params())
    assert_replicas(*([each(array(batch(0, 0))).asnumpy()] for each in (net, reference)))


@pytest.mark.parametrize("collected_on", [None, 0, 1])
def test_a_trainer_is_replaced_before_its_first_step(collected_on):
    net, reference = net_and_reference()
    mx.gluon.Trainer(net.collect_params(), "adam", kvstore="horovod")
    pair = trainers(net, reference)
    if collected_on == RANK:
        gc.collect()
    train_and_compare(net, reference, *pair)


def test_a_change_after_the_first_pass_is_sent_in_the_first_step():
    net, reference = net_and_reference()
    trainer, alone = trainers(net, reference)
    for each, inputs in ((net, batch(0, RANK)), (reference, joined(0))):
        backward(each, inputs)
        if RANK == 0 or each is reference:
            each[1].bias.data()[:] = 3
    for each in (trainer, alone):
        each.step(BATCH * SIZE)
    assert_replicas(values_of(net), values_of(reference))


def broadcast_bytes(net, train):
    """What `train`, which takes one step, exchanges beyond the gradients."""
    mx.nd.waitall()
    before = hvd.stats()["bytes"]
    train()
    mx.nd.waitall()
    return hvd.stats()["bytes"] - before - sum(each.nbytes for each in values_of(net))


def test_the_model_is_sent_once_and_again_only_where_it_has_changed():
    net, reference = net_and_reference()

    def sent(prepare=lambda: None):
        trainer = trainers(net, reference)[0]
        prepare()
        return broadcast_bytes(net, lambda: (backward(net, batch(0, RANK)), trainer.step(BATCH * SIZE)))

    assert sent() == sum(each.nbytes for each in values_of(reference)[::2])  # all biases are zero
    assert sent() == 0  # a new Trainer for a trained net
    assert sent(lambda: RANK or net[0].bias.set_data(array(np.ones(6, "float32")))) == 6 * 4
    assert_replicas(values_of(net))
    net = net_and_reference()[0]
    assert sent(lambda: (values_of(net), WORLD.barrier())) == 0  # every rank has borrowed it
    assert_replicas(values_of(net))


def test_the_work_grows_with_the_parameters_and_not_with_their_square(monkeypatch):
    from kvstore_hvd.mx import trainer as adapter

    def looks(layers):
        calls = []
        monkeypatch.setattr(adapter, "data_of", lambda param: (calls.append(0), param._data)[1])
        net = mx.gluon.nn.Sequential()
        net.add(*(mx.gluon.nn.Dense(2) for _ in range(layers)))
        net.initialize()
        trainer = mx.gluon.Trainer(net.collect_params(), "sgd", kvstore="horovod")
        backward(net, batch(0, RANK))
        trainer.step(BATCH)
        return len(calls)

    assert 0 < looks(40) < 5 * looks(10)


@pytest.mark.parametrize("is_train", [True, None])
@pytest.mark.parametrize("on_store", ["0", "1"])
def test_a_module_that_rank_0_alone_evaluates_and_loads(is_train, on_store, monkeypatch):
    monkeypatch.setenv("MXNET_UPDATE_ON_KVSTORE", on_store)
    results = []
    for inputs, store in ((batch(0, RANK), "horovod"), (joined(0), None)):
        dense = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="dense")
        module = mx.mod.Module(mx.sym.MakeLoss(mx.sym.sum(dense**2, axis=1)), label_names=None)
        module.bind([("data", inputs.shape)])
        module.init_params(Seeded(RANK))
        module.init_optimizer(store, *MOMENTUM)
        data = mx.io.DataBatch([mx.nd.array(inputs)])
        if RANK == 0 or not store:
            module.forward(data)
            module.set_params({"dense_weight": mx.nd.ones((2, 5)), "dense_bias": mx.nd.ones(2)}, {})
            mx.nd.waitall()
        hvd.barrier()
        module.forward(data, is_train)
        module.backward()
        module.update()
        results.append([each.asnumpy() for _, each in sorted(module.get_params()[0].items())])
    assert_replicas(*results)


def test_a_late_rank_borrows_what_rank_0_first_read():
    net, reference = net_and_reference()
    pair = trainers(net, reference)
    time.sleep(0.3 * bool(RANK))
    for param in [*net.collect_params().values(), *reference.collect_params().values()]:
        param.set_data(param.data() * 0.5)
    assert_replicas(values_of(net), values_of(reference))
    train_and_compare(net, reference, *pair)


def test_rank_0_runs_a_training_pass_alone_with_a_new_trainer():
    net, reference = net_and_reference()
    train_and_compare(net, reference, *trainers(net, reference), range(1))
    pair = trainers(net, reference)
    if RANK == 0:
        backward(net, batch(0, RANK))
        assert net[0].weight.grad().asnumpy().any()
    hvd.barrier()
    train_and_compare(net, reference, *pair)


@pytest.mark.parametrize("loads", [False, True])
def test_a_modules_first_statistics_when_forward_does_not_say_that_it_trains(loads):
    norm = mx.sym.BatchNorm(mx.sym.var("data"), momentum=0.5, name="norm")
    module = mx.mod.Module(mx.sym.MakeLoss(norm), label_names=None)
    module.bind([("data", (BATCH, 5))])
    module.init_params()
    module.init_optimizer("horovod")
    if loads and RANK == 0:
        module.set_params({}, {"norm_moving_mean": mx.nd.ones(5)}, allow_missing=True)
    module.forward(mx.io.DataBatch([mx.nd.array(batch(0, RANK))]))
    module.backward()
    module.update()
    assert_replicas([module.get_params()[1]["norm_moving_mean"].asnumpy()], [(loads + joined(0).mean(0)) / 2])
