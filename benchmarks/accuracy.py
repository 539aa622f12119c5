"""What compression does to a conv net's held-out accuracy on handwritten digits, over several seeds.

A seed fixes the first weights and the order of the batches, which are the same for each compression.
"""

from __future__ import annotations

import argparse
import itertools
import math
import statistics
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import digits
import mxnet as mx
import numpy as np
from mxnet.gluon import nn
from nets import NETS

import kvstore_hvd as hvd

COMPRESSIONS: dict[str, dict[str, Any]] = {
    "none": {"type": "none"},
    "fp16": {"type": "fp16"},
    "2bit": {"type": "2bit", "threshold": 0.5},
    "2bit-2": {"type": "2bit", "threshold": 2},
    "powersgd": {"type": "powersgd", "rank": 4},
    "powersgd-1": {"type": "powersgd", "rank": 1},
    "powersgd-8": {"type": "powersgd", "rank": 8},
}
OPTIMIZERS = {
    "sgd": ("sgd", {"learning_rate": 0.2}),
    "momentum": ("sgd", {"learning_rate": 0.05, "momentum": 0.9}),
    "adam": ("adam", {"learning_rate": 0.003}),
}
BATCH = 64  # over all ranks
STEPS_BETWEEN_TESTS = 5
WARM_UP_STEPS = 15


class Model(NamedTuple):
    build: Callable[[], Any]
    channels: int = 1
    zoom: int = 1

    def enlarged(self, samples: digits.Samples) -> digits.Samples:
        return np.kron(samples[0], np.ones((self.channels, self.zoom, self.zoom), "float32")), samples[1]


class Run(NamedTuple):
    accuracy: float  # after the last step
    steps: float  # to the first test that reached the target; infinite if none did


def small_net() -> Any:
    net = nn.HybridSequential()
    net.add(*(nn.Conv2D(channels, 3, padding=1, activation="relu") for channels in (32, 64)), nn.MaxPool2D())
    net.add(nn.Dense(128, "relu"), nn.Dense(10))
    return net


# On 4 ranks, ResNet-18's step is the one that `make bench-hosts` times.
MODELS = {"small": Model(small_net), "resnet18": Model(NETS["resnet18"][0], channels=3, zoom=4)}


def accuracy_of(net: Any, held_out: digits.Samples) -> float:
    images, labels = (each[hvd.rank() :: hvd.size()] for each in held_out)
    hits = (net(mx.nd.array(images)).asnumpy().argmax(1) == labels).sum()
    return hvd.allreduce(int(hits), op=hvd.Sum) / len(held_out[1])


def train(options: argparse.Namespace, optimizer: str, rate: float, compression: str, seed: int) -> Run:
    model, loss_of = MODELS[options.net], mx.gluon.loss.SoftmaxCrossEntropyLoss()
    (images, labels), held_out = map(model.enlarged, digits.load())
    mx.random.seed(seed)
    net = model.build()
    net.initialize(mx.init.Xavier(magnitude=6))
    net.hybridize()
    schedule = mx.lr_scheduler.CosineScheduler(options.steps, rate, warmup_steps=WARM_UP_STEPS)
    name, settings = OPTIMIZERS[optimizer]
    settings = {**settings, "learning_rate": rate, "wd": 5e-4, "lr_scheduler": schedule}
    trainer = mx.gluon.Trainer(net.collect_params(), name, settings, "horovod", COMPRESSIONS[compression])
    random, epochs = np.random.RandomState(seed), math.ceil(options.steps * BATCH / len(labels))
    order, reached = np.concatenate([random.permutation(len(labels)) for _ in range(epochs)]), math.inf
    for step in range(1, options.steps + 1):
        own = order[(step - 1) * BATCH : step * BATCH][hvd.rank() :: hvd.size()]
        with mx.autograd.record():
            loss = loss_of(net(mx.nd.array(images[own])), mx.nd.array(labels[own]))
        loss.backward()
        trainer.step(BATCH)
        is_due = step < reached and step % STEPS_BETWEEN_TESTS == 0
        if is_due and (accuracy := accuracy_of(net, held_out)) >= options.target:
            if options.stop:
                return Run(accuracy, step)
            reached = step
    return Run(accuracy_of(net, held_out), reached)


def row_of(name: str, runs: list[Run]) -> str:
    accuracies, steps = [100 * each.accuracy for each in runs], [each.steps for each in runs]
    return (
        f"| {name} | {statistics.mean(accuracies):.1f}% | {min(accuracies):.1f} to {max(accuracies):.1f} "
        f"| {statistics.mean(steps):.0f} | {min(steps):g} to {max(steps):g} |"
    )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--net", choices=MODELS, default="small")
    add("--compressions", nargs="+", choices=COMPRESSIONS, default=list(COMPRESSIONS))
    add("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    add("--learning-rates", nargs="+", type=float, help="in place of each optimizer's own")
    add("--seeds", nargs="+", type=int, default=range(5))
    add("--steps", type=int, default=300, help="over which the learning rate falls to zero")
    add("--target", type=float, default=0.97, help="the accuracy to count the steps to")
    add("--stop", action="store_true", help="end each run when it reaches the target")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    hvd.init()

    def say(text: str, file: Any = sys.stdout) -> None:
        if hvd.rank() == 0:
            print(text, file=file, flush=True)

    titles = f"mean accuracy | range | mean steps to {options.target:.0%} | range"
    say(f"| optimizer | compression | {titles} |\n{'|---' * 6}|")
    for optimizer in options.optimizers:
        rates = options.learning_rates or [OPTIMIZERS[optimizer][1]["learning_rate"]]
        for rate, compression in itertools.product(rates, options.compressions):
            runs = []
            for seed in options.seeds:
                runs.append(train(options, optimizer, rate, compression, seed))
                say(f"{optimizer} at {rate}, {compression}, seed {seed}: {runs[-1]}", sys.stderr)
            say(row_of(f"{optimizer} at {rate} | {compression}", runs))


if __name__ == "__main__":
    main()
