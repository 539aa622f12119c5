"""What compression does to a conv net's held-out accuracy on handwritten digits, over several seeds.

A seed fixes the first weights and the order of the batches, which are the same for each compression.
"""

from __future__ import annotations

import argparse
import itertools
import math
import statistics
from typing import Any, NamedTuple

import digits
import mxnet as mx
import numpy as np
from mxnet.gluon import nn

import kvstore_hvd as hvd

COMPRESSIONS: dict[str, dict[str, Any]] = {
    "none": {"type": "none"},
    "fp16": {"type": "fp16"},
    "2bit": {"type": "2bit", "threshold": 0.5},
    "2bit-4": {"type": "2bit", "threshold": 4},
    "powersgd": {"type": "powersgd", "rank": 4},
    "powersgd-1": {"type": "powersgd", "rank": 1},
}
OPTIMIZERS = {"adam": {"learning_rate": 0.003}, "sgd": {"learning_rate": 0.05, "momentum": 0.9}}
BATCH = 64  # over all ranks
STEPS_BETWEEN_TESTS = 5


class Run(NamedTuple):
    accuracy: float  # after the last step
    steps: float  # to the first test that reached the target; infinite if none did


def make_net(seed: int) -> Any:
    mx.random.seed(seed)
    net = nn.HybridSequential()
    net.add(*(nn.Conv2D(channels, 3, padding=1, activation="relu") for channels in (32, 64)), nn.MaxPool2D())
    net.add(nn.Dense(128, "relu"), nn.Dense(10))
    net.initialize(mx.init.Xavier(magnitude=6))
    net.hybridize()
    return net


def accuracy_of(net: Any, held_out: digits.Samples) -> float:
    images, labels = (each[hvd.rank() :: hvd.size()] for each in held_out)
    hits = (net(mx.nd.array(images)).asnumpy().argmax(1) == labels).sum()
    return hvd.allreduce(int(hits), op=hvd.Sum) / len(held_out[1])


def train(optimizer: str, compression: dict[str, Any], seed: int, steps: int, target: float) -> Run:
    (images, labels), held_out = digits.load()
    net, loss_of, random = (
        make_net(seed),
        mx.gluon.loss.SoftmaxCrossEntropyLoss(),
        np.random.RandomState(seed),
    )
    schedule = mx.lr_scheduler.CosineScheduler(
        steps, OPTIMIZERS[optimizer]["learning_rate"], warmup_steps=steps // 20
    )
    options = {**OPTIMIZERS[optimizer], "wd": 5e-4, "lr_scheduler": schedule}
    trainer = mx.gluon.Trainer(net.collect_params(), optimizer, options, "horovod", compression)
    epochs = math.ceil(steps * BATCH / len(labels))
    order, reached = np.concatenate([random.permutation(len(labels)) for _ in range(epochs)]), math.inf
    for step in range(1, steps + 1):
        own = order[(step - 1) * BATCH : step * BATCH][hvd.rank() :: hvd.size()]
        with mx.autograd.record():
            loss = loss_of(net(mx.nd.array(images[own])), mx.nd.array(labels[own]))
        loss.backward()
        trainer.step(BATCH)
        if step < reached and step % STEPS_BETWEEN_TESTS == 0 and accuracy_of(net, held_out) >= target:
            reached = step
    return Run(accuracy_of(net, held_out), reached)


def row_of(name: str, runs: list[Run]) -> str:
    accuracies, steps = [100 * each.accuracy for each in runs], [each.steps for each in runs]
    return (
        f"| {name} | {statistics.mean(accuracies):.1f}% | {min(accuracies):.1f} to {max(accuracies):.1f} "
        f"| {statistics.median(steps):g} | {min(steps):g} to {max(steps):g} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compressions", nargs="+", choices=COMPRESSIONS, default=list(COMPRESSIONS))
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--target", type=float, default=0.97, help="the accuracy to count the steps to")
    options = parser.parse_args()
    hvd.init()
    if hvd.rank() == 0:
        print(f"| optimizer | compression | mean accuracy | range | steps to {options.target:.0%} | range |")
        print("|---" * 6 + "|", flush=True)
    for optimizer, name in itertools.product(options.optimizers, options.compressions):
        runs = [
            train(optimizer, COMPRESSIONS[name], seed, options.steps, options.target)
            for seed in range(options.seeds)
        ]
        if hvd.rank() == 0:
            print(row_of(f"{optimizer} | {name}", runs), flush=True)


if __name__ == "__main__":
    main()
