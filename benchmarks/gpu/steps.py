"""Times a Trainer's steps on one NCCL rank, with the exchange forced.

The steps of whole nets need a CUDA build of MXNet, and are left out on the CPU build.
"""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import mxnet as mx
import numpy as np
import update
from models import RESNET50
from pack import Gradients
from timing import Time, device_times, in_turns, machine, print_table, sum_as_torch_does, torch

import kvstore_hvd as hvd
from kvstore_hvd.backends.nccl.loading import load_cuda
from kvstore_hvd.runtime import session
from support.gpu_mxnet import add_gpu_context
from support.gpu_reference import Mover

HAS_CUDA = mx.runtime.Features().is_enabled("CUDA")
WARM_UPS = 20
OPTIMIZERS = {"sgd": {"learning_rate": 1e-4, "momentum": 0.9}, "adam": {"learning_rate": 1e-6}}
Step = Callable[[], float]  # it returns its seconds
Side = tuple[Step, Callable[[], np.ndarray]]  # and the second reads a weight


def random(shape: tuple[int, ...], seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def adam_on_the_gpu(
    shapes: list[tuple[int, ...]], rank: int = 0, compression: str | None = None
) -> tuple[Any, list[Any]]:
    """A Trainer, and its weights."""
    if not HAS_CUDA:
        add_gpu_context()
    params = [mx.gluon.Parameter(f"p{number:03}", shape=shape) for number, shape in enumerate(shapes)]
    for param in params:
        param.initialize(mx.init.Zero(), mx.gpu())
        param.set_data(mx.nd.array(random(param.shape, 0), mx.cpu()))
        param.grad()[:] = random(param.shape, 1 + rank)
    trainer = mx.gluon.Trainer(params, "adam", None, "horovod", compression and {"type": compression})
    return trainer, [param.data() for param in params]


def our_update(runs_python: bool = False, compression: str | None = None) -> Side:
    """A script that `runs_python` until the step has ended never lets go of the GIL by itself."""
    trainer, weights = adam_on_the_gpu(RESNET50, compression=compression)

    def step() -> float:
        for weight in weights:
            weight._fresh_grad = True  # as backward does
        start = time.perf_counter()
        trainer.step(1)
        while runs_python and session.runtime.main.queue.pending():
            pass
        mx.nd.waitall()
        return time.perf_counter() - start

    return step, weights[0].asnumpy


def engine_ops_alone() -> Step:
    """What MXNet's engine and the device take: one step's update over and over, without its Python."""
    trainer, weights = adam_on_the_gpu(RESNET50)
    fused = trainer._hvd.replica._fused
    with mock.patch.object(fused, "start", wraps=fused.start) as spy:
        for _ in range(2):  # the first step sums apart from its update
            for weight in weights:
                weight._fresh_grad = True
            trainer.step(1)
    numbers = spy.call_args.args[0]

    def step() -> float:
        start = time.perf_counter()
        fused.start(numbers, summed=False)
        mx.nd.waitall()
        return time.perf_counter() - start

    return step


def device_time() -> float:
    """Microseconds of the pack and the update. On one rank NCCL has nothing to do in place."""
    mover = Mover(load_cuda())
    with mover.stream as stream:
        gradients = Gradients(RESNET50, False, mover)
        pack = device_times(gradients.our_sides(1.0), stream, 31)["pack"]
    return pack.median + update.measure(31)["update"].median


def torch_update() -> Side:
    params = [torch.nn.Parameter(torch.from_numpy(random(shape, 0)).cuda()) for shape in RESNET50]
    for param in params:
        param.grad = torch.from_numpy(random(param.shape, 1)).cuda()
    optimizer, gradients = torch.optim.Adam(params, fused=True), [param.grad for param in params]

    def step() -> float:
        start = time.perf_counter()
        sum_as_torch_does(gradients)
        optimizer.step()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    return step, lambda: params[0].detach().cpu().numpy()


def dense_layers(store: str | None, optimizer: str, options: dict[str, float]) -> Side:
    net, weight = mx.gluon.nn.HybridSequential(), mx.nd.array(random((512, 512), 0) / 512**0.5)
    net.add(*(mx.gluon.nn.Dense(512, "tanh", in_units=512) for _ in range(100)))
    net.initialize()
    for layer in net:
        layer.weight.set_data(weight)
    net.hybridize(static_alloc=True, static_shape=True)
    trainer = mx.gluon.Trainer(net.collect_params(), optimizer, options, store)
    x = mx.nd.array(random((64, 512), 1))

    def step() -> float:
        start = time.perf_counter()
        with mx.autograd.record():
            y = net(x)
        y.backward(x)
        trainer.step(64)
        mx.nd.waitall()
        return time.perf_counter() - start

    return step, lambda: net[-1].weight.data().asnumpy()


def compare(ours: Side, theirs: Side, repeats: int) -> list[Time]:
    before = ours[1]()
    for _ in range(WARM_UPS):
        ours[0](), theirs[0]()
    own, other = ours[1]() - before, theirs[1]() - before
    assert np.linalg.norm(own - other) < 0.05 * np.linalg.norm(other), "the weights differ"
    return in_turns([ours[0], theirs[0]], 0, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=100)
    repeats = parser.parse_args().repeats
    os.environ["KVSTORE_HVD_FORCE_EXCHANGE"] = "1"
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    title = "ResNet-50's exchange and Adam, against torch.distributed"
    plain, busy = ((our_update(runs_python), torch_update()) for runs_python in (False, True))
    alone = engine_ops_alone()
    works = {
        title: compare(*plain, repeats),
        "the same while our script runs Python": compare(*busy, repeats),
        "the same with our engine ops alone": in_turns([alone, plain[1][0]], WARM_UPS, repeats),
    }
    torch.distributed.destroy_process_group()
    for compression in ("fp16", "2bit", "powersgd"):
        step, read = our_update(compression=compression)
        before, times = read(), in_turns([step, plain[0][0]], WARM_UPS, repeats)
        assert 0 < np.linalg.norm(read() - before) < np.inf, "the weights have not been trained"
        works[f"the step with {compression}, against ours without"] = times
    with mx.gpu():
        for optimizer, options in OPTIMIZERS.items() if HAS_CUDA else ():
            nets = (dense_layers(store, optimizer, options) for store in ("horovod", None))
            works[f"100 Dense(512) with {optimizer}, against kvstore=None"] = compare(*nets, repeats)
    assert set(hvd.stats()["updates"].values()) == {"fused"}
    rows = [(name, a, b, f"{b.median / a.median:.2f}x") for name, (a, b) in works.items()]
    print(f"{machine()}\nMicroseconds, median (quartiles) of {repeats}\n")
    print_table([("", "ours", "the other side", "speed-up"), *rows])
    own = device_time()
    print(f"The device needs {own:.0f} for the first row: a ratio of {works[title][0].median / own:.2f}.")


if __name__ == "__main__":
    main()
