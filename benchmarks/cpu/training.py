"""Times one side's training steps."""

from __future__ import annotations

import hashlib
import math
import subprocess
import time

import mxnet as mx
from nets import NETS
from overlap import time_overlap
from plain_sides import Side
from works import Training

from support.links import Throttle, tool

_WARM_UP = 4


class Run:
    def __init__(self, side: Side, work: Training) -> None:
        mx.random.seed(side.rank)
        build, shape = NETS[work.net]
        self._side, self.net = side, build()
        self._inputs, self._labels = mx.nd.random.normal(shape=shape), mx.nd.random.randint(0, 10, shape[0])
        # Fresh noise keeps the net from fitting the batch, after which its gradients would be subnormal.
        self._noises = [mx.nd.random.normal(shape=(1, *shape[1:])) for _ in range(97)]
        self.net.initialize(mx.init.Xavier())
        # Inference would put convolution weights into oneDNN's layout, on which Horovod's broadcast fails.
        with mx.autograd.train_mode():
            self.net(self._inputs)
        self.net.hybridize(static_alloc=True, static_shape=True)
        self._loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()
        self._loss.hybridize()
        self.trainer, self._batch = side.trainer(self.net.collect_params(), *work.optimizer, shape[0])
        self.losses: list[float] = []
        self._trained = [param for param in self.net.collect_params().values() if param.grad_req != "null"]
        self.gradient_bytes = 4 * sum(math.prod(param.shape) for param in self._trained)

    def step(self, update: bool = True) -> None:
        """As scripts do, it reads the loss."""
        noisy = self._inputs + self._noises[len(self.losses) % len(self._noises)]
        with mx.autograd.record():
            loss = self._loss(self.net(noisy), self._labels)
        loss.backward()
        if update and self._side.updates:
            self.trainer.step(self._batch)
        self.losses.append(float(loss.asnumpy().mean()))

    def seconds(self, part: str, steps: int) -> float:
        """Of the mean "step", or of its "compute" or "exchange" alone."""
        step = {
            "step": self.step,
            "compute": lambda: self.step(update=False),
            "exchange": lambda: (self.trainer.allreduce_grads(), mx.nd.waitall()),
        }[part]
        mx.nd.waitall()
        self._side.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        mx.nd.waitall()
        return (time.perf_counter() - start) / steps

    def digest(self) -> str:
        if self._side.updates and not min(self.losses[1:]) < self.losses[0]:
            raise SystemExit("training did not lower the loss")
        weights = b"".join(param.data().asnumpy().tobytes() for param in self._trained)
        return hashlib.sha256(weights).hexdigest()


def time_training(side: Side, name: str, work: Training) -> tuple[dict[str, float], str]:
    """The seconds of a step, and a digest of the weights."""
    run = Run(side, work)
    run.seconds("step", _WARM_UP)
    if not work.throttled:
        return {name: run.seconds("step", work.steps)}, run.digest()

    def throttle(seconds: float) -> None:
        # Each host's one link is called net0, and lives in a network namespace of the benchmark's own.
        command = Throttle(8 * run.gradient_bytes / seconds).command("net0")
        subprocess.run([tool("tc"), *command.split()], check=True, timeout=10)

    parts = time_overlap(run.seconds, throttle, work.steps)
    step = parts.pop("step")
    return {name: step, **{f"{name}, {part}": value for part, value in parts.items()}}, run.digest()
