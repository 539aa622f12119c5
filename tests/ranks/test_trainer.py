"""gluon.Trainer on the store equals one process that starts from rank 0's weights."""

import copy
import pickle

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import Trainer, nn

import kvstore_hvd as hvd
from support.training import (
    ADAM,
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
    shared_path,
    train_and_compare,
    trainers,
    values_of,
)

STATIC = {"static_alloc": True, "static_shape": True}


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("hybrid", [None, {}, STATIC])
@pytest.mark.parametrize("on_store", [None, True])
def test_equal_from_the_first_step(deferred, hybrid, on_store):
    net, reference = net_and_reference(lambda: dense_net(deferred))
    if hybrid is not None:
        net.hybridize(**hybrid)
        reference.hybridize()
    kvstore = mx.kv.create("horovod") if deferred else "horovod"
    trainer, alone = trainers(net, reference, kvstore=kvstore, update_on_kvstore=on_store)
    train_and_compare(net, reference, trainer, alone)
    assert trainer._update_on_kvstore is bool(on_store)


def test_two_fused_trainers_stepping_in_other_orders():
    store = mx.kv.create("horovod")
    pairs = [net_and_reference(), net_and_reference()]
    both = [trainers(*pair, optimizer, store) for pair, optimizer in zip(pairs, (MOMENTUM, ADAM))]
    for step in range(3):
        for which in (0, 1)[:: -1 if RANK and step else 1]:  # the first step waits
            for net, trainer, inputs in zip(pairs[which], both[which], (batch(step, RANK), joined(step))):
                backward(net, inputs + which)
                trainer.step(BATCH * SIZE)
        for net, reference in pairs:
            assert_replicas(values_of(net), values_of(reference))


def test_a_second_net_that_runs_outside_record_has_rank_0s_weights():
    nets = [net_and_reference(), net_and_reference(lambda: nn.Dense(5, in_units=5))]
    pair, _kept = trainers(*nets[0]), trainers(*nets[1])
    for net, maker, trainer, inputs in zip(*nets, pair, (batch(0, RANK), joined(0))):
        backward(net, maker(array(inputs)).asnumpy())
        trainer.step(BATCH * SIZE)
    assert_replicas(*map(values_of, nets[0]))


def test_shared_parameters():
    def build():
        net = dense_net()
        if hasattr(net, "share_parameters"):
            twin = nn.Dense(6, in_units=6).share_parameters(net[1].collect_params())
        else:
            twin = nn.Dense(6, in_units=6, params=net[1].params)
        shared = nn.HybridSequential()
        shared.add(net[0], net[1], twin, net[2])
        return shared

    net, reference = net_and_reference(build)
    train_and_compare(net, reference, *trainers(net, reference))


def test_grad_req_add_and_null():
    nets = net_and_reference()
    for net in nets:
        net[0].weight.grad_req = "null"
        net[1].weight.grad_req = net[1].bias.grad_req = "add"
    pair = trainers(*nets)
    for step in range(3):
        for net, trainer, inputs in zip(nets, pair, (batch(step, RANK), joined(step))):
            if step == 2:
                net[0].weight.grad_req = "write"
            backward(net, inputs)
            backward(net, -inputs)
            trainer.step(BATCH * SIZE)
            net[1].weight.grad()[:] = net[1].bias.grad()[:] = 0
        assert_replicas(*map(values_of, nets))


def test_allreduce_grads_then_clip_then_update():
    nets = net_and_reference()
    pair = trainers(*nets)
    for step in range(3):
        norms = []
        for net, trainer, inputs in zip(nets, pair, (batch(step, RANK), joined(step))):
            backward(net, inputs)
            trainer.allreduce_grads()
            gradients = [param.grad() for param in net.collect_params().values()]
            # MXNet 1.9 can clip only mx.nd arrays. These are views of the same memory.
            gradients = [each.as_nd_ndarray() for each in gradients] if mx.__version__ < "2" else gradients
            norms.append(float(mx.gluon.utils.clip_global_norm(gradients, 0.5)))
            trainer.update(BATCH * SIZE)
        assert norms[0] == pytest.approx(norms[1], rel=1e-5) and norms[0] > 0.5
        assert_replicas(*map(values_of, nets))


@pytest.mark.parametrize("on_store", [False, True])
def test_several_contexts_in_a_process(on_store):
    contexts = [mx.cpu(0), mx.cpu(1)] if RANK != 1 else [mx.cpu(2)]
    net, reference = net_and_reference(lambda: dense_net(deferred=True), contexts)
    trainer, alone = trainers(net, reference, ADAM, update_on_kvstore=on_store)
    for step in range(3):
        for context, part in zip(contexts, np.split(batch(step, RANK), len(contexts))):
            backward(net, part, context)
        trainer.step(BATCH * SIZE)
        backward(reference, joined(step))
        alone.step(BATCH * SIZE)
        last = [param.list_data()[-1].asnumpy() for param in net.collect_params().values()]
        assert_replicas(values_of(net), values_of(reference))
        assert_replicas(last, values_of(net), tolerance=0)


def test_mixed_precision():
    def build(seed):
        types = ["float16", "float32", "float64", "float16"]
        params = [mx.gluon.Parameter(f"p{i}_weight", shape=(5,), dtype=each) for i, each in enumerate(types)]
        for number, param in enumerate(params):
            param.initialize(default_init=Seeded(10 * seed + number))
        return params

    models, options = (build(RANK), build(0)), {**MOMENTUM[1], "multi_precision": True}
    pair = [Trainer(params, "sgd", options, store) for params, store in zip(models, ("horovod", None))]
    for step in range(3):
        for params, trainer, inputs in zip(models, pair, (batch(step, RANK), joined(step))):
            with mx.autograd.record():
                loss = sum(((p.data().astype("float32") - array(inputs)) ** 2).sum() for p in params)
            loss.backward()
            trainer.step(BATCH * SIZE)
        assert_replicas(*([param.data().asnumpy() for param in params] for params in models), tolerance=2e-3)


@pytest.mark.parametrize("hybrid", [None, STATIC])
def test_running_statistics_are_the_mean_over_the_ranks(hybrid):
    def build():
        net = nn.HybridSequential()
        net.add(nn.BatchNorm(momentum=0.5), nn.Conv2D(16, 3), nn.BatchNorm(), nn.Dense(2))
        return net

    net, shape = net_and_reference(build)[0], (3, 5, 5)
    if hybrid:
        net.hybridize(**hybrid)
    trainer, expected = Trainer(net.collect_params(), *ADAM, kvstore="horovod"), np.zeros(3)
    for step in range(4):
        backward(net, batch(step, RANK, shape))
        trainer.step(BATCH * SIZE)
        expected = 0.5 * expected + 0.5 * joined(step, shape).mean(axis=(0, 2, 3))
        assert_replicas([net[0].running_mean.data().asnumpy()], [expected])
        assert_replicas(values_of(net))


def test_frozen_statistics_do_not_creep():
    net = nn.BatchNorm(use_global_stats=True, in_channels=500)
    net.initialize()
    first = np.random.RandomState(0).uniform(0.1, 9, 500).astype(np.float32)
    net.running_var.set_data(array(first))
    trainer = Trainer(net.collect_params(), *ADAM, kvstore="horovod")
    for step in range(30):
        backward(net, batch(step, RANK, (500,)))
        trainer.step(BATCH * SIZE)
    np.testing.assert_array_max_ulp(net.running_var.data().asnumpy(), first, 3)


def test_parameters_listed_in_other_orders_and_with_shifted_prefixes():
    net, reference = net_and_reference()
    # As on a rank that built another net first: dense10 sorts before dense9.
    params = [
        (f"dense{layer + 8 * RANK}_{kind}", getattr(net[layer], kind))
        for layer in range(3)
        for kind in ("weight", "bias")
    ]
    trainer = Trainer(dict(params[:: -1 if RANK else 1]), *MOMENTUM, kvstore="horovod")
    train_and_compare(net, reference, trainer, Trainer(reference.collect_params(), *MOMENTUM, kvstore=None))


@pytest.mark.parametrize("deferred", [False, True])
def test_rank_0_alone_evaluates_and_loads_after_the_trainer_is_made(deferred, tmp_path):
    net, reference = net_and_reference(lambda: dense_net(deferred))
    reference.initialize(Seeded(99), force_reinit=True)
    reference(array(batch(0, 0)))
    path = shared_path(tmp_path, "weights")
    pair = trainers(net, reference)
    if RANK == 0:
        reference.save_parameters(path)
        net(array(batch(0, 0))).asnumpy()
        net.load_parameters(path)
    WORLD.barrier()
    train_and_compare(net, reference, *pair)


def test_later_steps_return_while_a_peer_is_late():
    net, reference = net_and_reference()
    trainer, alone = trainers(net, reference)
    train_and_compare(net, reference, trainer, alone, [0])
    if RANK == 0:
        WORLD.barrier()
    for step in range(1, 20):
        backward(net, batch(step, RANK))
        trainer.step(BATCH * SIZE)
    if RANK != 0:
        WORLD.barrier()
    for step in range(1, 20):
        backward(reference, joined(step))
        alone.step(BATCH * SIZE)
    assert_replicas(values_of(net), values_of(reference))


def test_a_copied_trainer_is_refused_and_the_original_goes_on():
    net, reference = net_and_reference()
    pair = trainers(net, reference)
    train_and_compare(net, reference, *pair, steps=[0])
    with pytest.raises(RuntimeError, match="is a copy"):
        copy.deepcopy(pair[0]).step(1)
    train_and_compare(net, reference, *pair, steps=[1])


def test_pickling_a_trainer_or_a_store_names_the_remedy():
    on_the_store = trainers(*net_and_reference())[0]
    distributed = hvd.DistributedTrainer(net_and_reference()[0].collect_params(), "sgd")
    for each in (on_the_store, distributed, mx.kv.create("horovod")):
        with pytest.raises(TypeError, match="Use save_states or a Checkpoint"):
            pickle.dumps(each)


def test_trainers_on_other_stores_stay_local():
    net = net_and_reference()[0]
    trainer = Trainer(net.collect_params(), "sgd", {"learning_rate": 1}, kvstore=mx.kv.create("local"))
    before = net[0].weight.data().asnumpy()
    backward(net, batch(0, RANK))
    gradient = net[0].weight.grad().asnumpy()
    trainer.step(1)
    assert trainer._update_on_kvstore
    np.testing.assert_allclose(net[0].weight.data().asnumpy(), before - gradient, atol=1e-6)
