"""The nets whose training steps are timed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mxnet.gluon import HybridBlock, nn
from mxnet.gluon.model_zoo.vision import resnet18_v1


def _chain(*blocks: Any) -> Any:
    net = nn.HybridSequential()
    net.add(*blocks)
    return net


def _dense(*widths: int, activation: str = "tanh") -> Any:
    hidden = [nn.Dense(units, activation, in_units=inputs) for inputs, units in zip(widths, widths[1:])]
    return _chain(*hidden, nn.Dense(10, in_units=widths[-1]))


def _conv() -> Any:
    blocks = []
    for channels in (32, 64, 128, 256):
        for strides in (1, 2):
            blocks += [
                nn.Conv2D(channels, 3, strides, 1, use_bias=False),
                nn.BatchNorm(),
                nn.Activation("relu"),
            ]
    return _chain(*blocks, nn.GlobalAvgPool2D(), nn.Dense(10))


class _Transformer(HybridBlock):
    def __init__(self, width: int = 512, heads: int = 8) -> None:
        super().__init__()
        self._heads, self._scale = heads, (width // heads) ** -0.5
        self.norm, self.project = nn.LayerNorm(), nn.Dense(3 * width, flatten=False)
        self.merge = nn.Dense(width, flatten=False)
        self.feed = _chain(
            nn.LayerNorm(), nn.Dense(4 * width, "relu", flatten=False), nn.Dense(width, flatten=False)
        )
        self.classify = nn.Dense(10)

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        query, key, value = (
            part.reshape((0, 0, self._heads, -1)).transpose((0, 2, 1, 3)).reshape((-3, 0, 0))
            for part in F.split(self.project(self.norm(x)), 3, axis=2)
        )
        mixed = F.batch_dot(F.softmax(F.batch_dot(query, key, transpose_b=True) * self._scale), value)
        x = x + self.merge(
            mixed.reshape((-4, -1, self._heads, 0, 0)).transpose((0, 2, 1, 3)).reshape((0, 0, -3))
        )
        return self.classify((x + self.feed(x)).mean(axis=1))


def _heavy_head() -> Any:
    convolutions = [nn.Conv2D(64, 3, padding=1, activation="relu") for _ in range(6)]
    return _chain(*convolutions, nn.MaxPool2D(4), nn.Dense(1024, "relu"), nn.Dense(10))


# How to build each, and the shape of a rank's batch.
NETS: dict[str, tuple[Callable[[], Any], tuple[int, ...]]] = {
    "mlp": (lambda: _dense(784, 1024, 1024, activation="relu"), (64, 784)),
    "wide": (lambda: _dense(784, *[1024] * 4), (32, 784)),
    "deep": (lambda: _dense(*[128] * 80), (32, 128)),
    "conv": (_conv, (8, 3, 32, 32)),
    "resnet18": (lambda: resnet18_v1(classes=10), (16, 3, 32, 32)),
    "transformer": (_Transformer, (4, 32, 512)),
    "heavy head": (_heavy_head, (24, 64, 32, 32)),
}
