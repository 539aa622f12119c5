"""Trainers on a GPU against the same on the CPU. It needs no backward pass, so any build of MXNet will do."""

import mxnet as mx
import numpy as np
import pytest

import kvstore_hvd as hvd
from support.training import RANK, SIZE, WORLD, assert_replicas

hvd.init()
SHAPES = [(1,), (7, 5), (2049,), (300, 33)]
COMPRESSIONS = {"plain": None, "fp16": {"type": "fp16"}, "2bit": {"type": "2bit", "threshold": 0.5}}
COMPRESSIONS["powersgd"] = {"type": "powersgd", "rank": 2, "start_step": 1}


class Model:
    def __init__(self, context, compression=None, seed=0):
        self.net = mx.gluon.Block(prefix="")
        self.params = self.net.params
        for number, shape in enumerate(SHAPES):
            setattr(self.net, f"weight{number}", self.params.get(f"weight{number}", shape=shape))
        self.net.running_mean = self.params.get("running_mean", shape=(9,), grad_req="null")
        self.params.initialize(mx.init.Zero(), context)
        for number, param in enumerate(self.params.values()):
            param.set_data(np.random.RandomState([seed, number, RANK]).uniform(-1, 1, param.shape))
        self.trainer = mx.gluon.Trainer(self.params, "adam", {"learning_rate": 0.05}, "horovod", compression)

    def train(self, steps):
        for step in steps:
            random = np.random.RandomState([step, RANK])
            self.net.running_mean.data()[:] = random.randint(-9, 10, 9) * SIZE
            for param in list(self.params.values())[:-1]:
                param.grad()[:] = random.randint(-9, 10, param.shape) / 8  # whose sums are exact
                param.data()._fresh_grad = True
            self.trainer.step(SIZE)
        assert list(hvd.stats()["updates"].values())[-1].startswith("fused")
        return [param.data().asnumpy() for param in self.params.values()]


@pytest.mark.parametrize("compression", COMPRESSIONS.values(), ids=COMPRESSIONS)
def test_weights_and_statistics_equal_the_cpus(compression):
    on_gpu, on_cpu = (Model(context, compression).train(range(5)) for context in (mx.gpu(), mx.cpu()))
    assert_replicas(on_gpu, on_cpu, 2e-3 if compression == COMPRESSIONS["powersgd"] else 1e-6)
    draws = [np.random.RandomState([4, rank]).randint(-9, 10, 9) for rank in range(SIZE)]
    assert on_gpu[-1].tolist() == sum(draws).tolist()


@pytest.mark.parametrize("compression", COMPRESSIONS.values(), ids=COMPRESSIONS)
def test_a_resumed_run_equals_an_unbroken_one(compression, tmp_path):
    folder = WORLD.bcast(tmp_path)
    first, second = (Model(mx.gpu(), compression, seed) for seed in range(2))
    first.train(range(3))
    hvd.Checkpoint(folder, first.net, first.trainer).save(step=3)
    expected = first.train(range(3, 6))
    step = hvd.Checkpoint(folder, second.net, second.trainer).restore()["step"]
    assert_replicas(second.train(range(step, 6)), expected, 0)
