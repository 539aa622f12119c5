"""A checkpoint that rank 0 alone loads goes on bit for bit as the unbroken run does."""

import mxnet as mx
import pytest

import kvstore_hvd as hvd
from support.collective_cases import RANK, SIZE
from support.horovod_training import BATCH, assert_close, backward, batch, make_net, weights_of

hvd.init()

TRAINERS = {
    "DistributedTrainer": hvd.DistributedTrainer,
    "store": lambda *args: mx.gluon.Trainer(*args, kvstore="horovod"),
    "update on the store": lambda *args: mx.gluon.Trainer(*args, kvstore="horovod", update_on_kvstore=True),
}


def adam():
    return "adam", {"learning_rate": 0.05, "lr_scheduler": mx.lr_scheduler.FactorScheduler(2, 0.5)}


def train(net, trainer, steps):
    for step in steps:
        backward(net, batch(step, RANK))
        trainer.step(BATCH * (1 if isinstance(trainer, hvd.DistributedTrainer) else SIZE))


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("kind", TRAINERS)
def test_a_trainer_resumes(kind, deferred, tmp_path):
    weights, states = str(tmp_path / "weights"), str(tmp_path / "states")
    net = make_net(0)
    trainer = TRAINERS[kind](net.collect_params(), *adam())
    train(net, trainer, range(3))
    if RANK == 0:
        net.save_parameters(weights)
        trainer.save_states(states)
    train(net, trainer, range(3, 7))

    resumed = make_net(7 + RANK, deferred)
    second = TRAINERS[kind](resumed.collect_params(), *adam())
    if RANK == 0:
        resumed.load_parameters(weights)
        second.load_states(states)
    hvd.broadcast_parameters(resumed.collect_params())
    hvd.broadcast_optimizer_state(second)
    hvd.broadcast_optimizer_state(second, root_rank=1)  # passing it on loses nothing
    train(resumed, second, range(3, 7))
    assert_close(weights_of(resumed), weights_of(net), 0)
    assert second.learning_rate == trainer.learning_rate < 0.01


@pytest.mark.parametrize("kind", TRAINERS)
def test_a_deferred_net_resumes_from_a_checkpoint(kind, tmp_path):
    net, resumed = make_net(0), make_net(7 + RANK, deferred=True)
    trainer, second = (TRAINERS[kind](each.collect_params(), *adam()) for each in (net, resumed))
    train(net, trainer, range(3))
    checkpoint = hvd.Checkpoint(tmp_path, net, trainer)
    checkpoint.save()
    train(net, trainer, range(3, 7))
    checkpoint.wait()
    hvd.Checkpoint(tmp_path, resumed, second).restore()
    train(resumed, second, range(3, 7))
    assert_close(weights_of(resumed), weights_of(net), 0)


def test_ranks_that_list_the_parameters_in_different_orders():
    def trainer_of(net, order):
        names = sorted(net.collect_params().keys())[::order]
        # MXNet 1.9 keeps the order of a list, and 2.0 that of a dict.
        params = {name: net.collect_params()[name] for name in names}
        return hvd.DistributedTrainer(params if "." in names[0] else list(params.values()), *adam())

    net, unbroken = make_net(0), make_net(0)
    trainer = trainer_of(net, -1 if RANK else 1)
    train(net, trainer, range(2))
    hvd.broadcast_optimizer_state(trainer)
    train(net, trainer, range(2, 4))
    train(unbroken, trainer_of(unbroken, 1), range(4))
    assert_close(weights_of(net), weights_of(unbroken), 0)


def test_bad_arguments():
    with pytest.raises(ValueError, match="Pass a Trainer"):
        hvd.broadcast_optimizer_state(mx.optimizer.SGD())
    trainer = hvd.DistributedTrainer(make_net(0).collect_params(), "adam" if RANK else "sgd")
    if RANK == 0:
        hvd.broadcast_optimizer_state(trainer)
    else:
        with pytest.raises(ValueError, match=r"Rank 0 has SGD.* has Adam"):
            hvd.broadcast_optimizer_state(trainer)
