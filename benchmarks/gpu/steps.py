"""Times a Trainer's steps on one NCCL rank, with the exchange forced. It needs a CUDA build of MXNet."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Callable

import mxnet as mx
import numpy as np
from models import RESNET50
from timing import Time, machine, print_table, torch

import kvstore_hvd as hvd

WARM_UPS = 20
OPTIMIZERS = {"sgd": {"learning_rate": 1e-4, "momentum": 0.9}, "adam": {"learning_rate": 1e-6}}
Step = Callable[[], float]  # it returns its seconds
Side = tuple[Step, Callable[[], np.ndarray]]  # and the second reads a weight


def random(shape: tuple[int, ...], seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def our_update() -> Side:
    params = [mx.gluon.Parameter(f"p{number:03}", shape=shape) for number, shape in enumerate(RESNET50)]
    for param in params:
        param.initialize()
        param.set_data(mx.nd.array(random(param.shape, 0)))
        param.grad()[:] = random(param.shape, 1)
    trainer, weights = mx.gluon.Trainer(params, "adam", kvstore="horovod"), [param.data() for param in params]

    def step() -> float:
        for weight in weights:
            weight._fresh_grad = True  # as backward does
        start = time.perf_counter()
        trainer.step(1)
        mx.nd.waitall()
        return time.perf_counter() - start

    return step, weights[0].asnumpy


def torch_update() -> Side:
    from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    params = [torch.nn.Parameter(torch.from_numpy(random(shape, 0)).cuda()) for shape in RESNET50]
    for param in params:
        param.grad = torch.from_numpy(random(param.shape, 1)).cuda()
    optimizer, gradients = torch.optim.Adam(params, fused=True), [param.grad for param in params]

    def step() -> float:
        start = time.perf_counter()
        flat = _flatten_dense_tensors(gradients)
        torch.distributed.all_reduce(flat)
        torch._foreach_copy_(gradients, _unflatten_dense_tensors(flat, gradients))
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


def compare(title: str, ours: Side, theirs: Side, repeats: int) -> tuple[object, ...]:
    before = ours[1]()
    for _ in range(WARM_UPS):
        ours[0](), theirs[0]()
    own, other = ours[1]() - before, theirs[1]() - before
    assert np.linalg.norm(own - other) < 0.05 * np.linalg.norm(other), f"{title}: the weights differ"
    seconds = np.array([(ours[0](), theirs[0]()) for _ in range(repeats)])
    times = Time.of(seconds[:, 0]), Time.of(seconds[:, 1])
    return title, *times, f"{times[1].median / times[0].median:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=100)
    repeats = parser.parse_args().repeats
    if not mx.runtime.Features().is_enabled("CUDA"):
        sys.exit("This needs a CUDA build of MXNet.")
    os.environ["KVSTORE_HVD_FORCE_EXCHANGE"] = "1"
    rows: list[tuple[object, ...]] = [("", "ours", "the other side", "speed-up")]
    with mx.gpu():
        if torch:
            title = "ResNet-50's exchange and Adam, against torch.distributed"
            rows.append(compare(title, our_update(), torch_update(), repeats))
            torch.distributed.destroy_process_group()
        for optimizer, options in OPTIMIZERS.items():
            sides = (dense_layers(store, optimizer, options) for store in ("horovod", None))
            rows.append(compare(f"100 Dense(512) with {optimizer}, against kvstore=None", *sides, repeats))
    assert set(hvd.stats()["updates"].values()) == {"fused"}
    print(f"{machine()}\nMicroseconds, median (quartiles) of {repeats}\n")
    print_table(rows)


if __name__ == "__main__":
    main()
