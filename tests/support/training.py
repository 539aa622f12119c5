"""Trains a Gluon net through the store, and beside it one process's copy on the joined batches."""

import os

import mxnet as mx
import numpy as np
from mpi4py import MPI

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
BATCH = 4
MOMENTUM = ("sgd", {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01})
ADAM = ("adam", {"learning_rate": 0.01})

if os.environ.get("TEST_NUMPY_MODE"):
    mx.npx.set_np()


def array(values, ctx=None):
    """An array of the kind that MXNet's present mode wants."""
    made = mx.nd.array(values, ctx, values.dtype)
    return made.as_np_ndarray() if mx.is_np_array() or mx.__version__ >= "2" else made


def with_rank_0_ahead(start):
    """The others start only once rank 0 has run operators that take each of MXNet's temp spaces."""
    if RANK == 0:
        result = start()
        for _ in range(8):
            assert (mx.nd.ones(1) * 3).asscalar() == 3
    WORLD.Barrier()
    return result if RANK == 0 else start()


def batch(step, rank, shape=(5,)):
    return np.random.RandomState(1000 * step + rank).normal(size=(BATCH, *shape)).astype(np.float32)


def joined(step, shape=(5,)):
    return np.concatenate([batch(step, rank, shape) for rank in range(SIZE)])


class Seeded(mx.init.Initializer):
    """Values that depend only on the seed and on the order of initialization."""

    def __init__(self, seed):
        super().__init__()
        self._random = np.random.RandomState(seed)

    def _init_weight(self, _name, weight):
        weight[:] = array(self._random.uniform(-0.5, 0.5, weight.shape).astype(weight.dtype))


def dense_net(deferred=False):
    net = mx.gluon.nn.HybridSequential()
    net.add(mx.gluon.nn.Dense(6, "tanh", in_units=0 if deferred else 5))
    net.add(mx.gluon.nn.Dense(6, "tanh", in_units=0 if deferred else 6))
    net.add(mx.gluon.nn.Dense(2, in_units=0 if deferred else 6))
    return net


def net_and_reference(build=dense_net, ctx=None):
    """This rank's net, and one with rank 0's weights."""
    net, reference = build(), build()
    net.initialize(Seeded(RANK), ctx)
    reference.initialize(Seeded(0))
    return net, reference


def trainers(net, reference, optimizer=MOMENTUM, kvstore="horovod", **options):
    return (
        mx.gluon.Trainer(net.collect_params(), *optimizer, kvstore=kvstore, **options),
        mx.gluon.Trainer(reference.collect_params(), *optimizer, kvstore=None),
    )


def backward(net, inputs, ctx=None):
    with mx.autograd.record():
        loss = ((net(array(inputs, ctx)) - 1) ** 2).sum()
    loss.backward()


def values_of(net):
    return [param.list_data()[0].asnumpy() for param in net.collect_params().values()]


def assert_replicas(values, expected=None, tolerance=2e-5):
    """All ranks have the same bits in `values`, and they are `expected` within rounding."""
    assert len(set(WORLD.allgather(b"".join(each.tobytes() for each in values)))) == 1
    assert expected is None or len(values) == len(expected)
    for actual, wanted in zip(values, expected or []):
        np.testing.assert_allclose(actual, wanted, rtol=tolerance, atol=tolerance, equal_nan=False)


def train_and_compare(net, reference, trainer, alone, steps=range(3), shape=(5,), tolerance=2e-5):
    for step in steps:
        backward(net, batch(step, RANK, shape))
        trainer.step(BATCH * SIZE)
        backward(reference, joined(step, shape))
        alone.step(BATCH * SIZE)
        assert_replicas(values_of(net), values_of(reference), tolerance)


def shared_path(directory, name):
    """The same file for all ranks, in rank 0's `directory`."""
    return WORLD.bcast(str(directory / name))
