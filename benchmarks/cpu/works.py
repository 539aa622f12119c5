"""What is timed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from models import RESNET50_V1_GLUON


class Exchange(NamedTuple):
    title: str
    shapes: Sequence[tuple[int, ...]]
    steps: int  # in a row; few enough that the doubling sums stay exact
    series: int = 1
    dtype: str = "float32"
    grouped: bool = False
    busy: bool = False


_KIB = (256,)

EXCHANGES = {
    "one": Exchange("one 4 KiB tensor", [(1024,)], steps=100, series=3),
    "many": Exchange("1,000 tensors of 1 KiB", [_KIB] * 1000, steps=8),
    "group": Exchange("the same as one group", [_KIB] * 1000, steps=8, grouped=True),
    "resnet": Exchange("ResNet-50, float32", RESNET50_V1_GLUON, steps=6),
    "resnet16": Exchange("ResNet-50, float16", RESNET50_V1_GLUON, steps=6, dtype="float16"),
    "busy": Exchange("ResNet-50, main thread busy", RESNET50_V1_GLUON, steps=4, busy=True),
    "tcp": Exchange("ResNet-50, two hosts over TCP", RESNET50_V1_GLUON, steps=4),
    "many x10": Exchange("10,000 tensors of 1 KiB", [_KIB] * 10_000, steps=8),
    "resnet x10": Exchange(
        "ResNet-50, each tensor ten times as large", [(10, *s) for s in RESNET50_V1_GLUON], steps=3
    ),
}


class Training(NamedTuple):
    title: str
    net: str  # in nets.py
    optimizer: tuple[str, dict[str, Any]]
    steps: int = 20
    throttled: bool = False  # between two hosts, so that the exchange takes as long as the computation


_ADAM = "adam", {"learning_rate": 1e-4}
_MOMENTUM = "sgd", {"learning_rate": 0.003, "momentum": 0.9}

TRAININGS = {
    "wide adam": Training("wide, Adam", "wide", _ADAM),
    "wide momentum": Training("wide, momentum", "wide", _MOMENTUM),
    "deep adam": Training("deep, Adam", "deep", _ADAM),
    "deep momentum": Training("deep, momentum", "deep", _MOMENTUM),
    "conv": Training("conv net, momentum", "conv", _MOMENTUM, steps=12),
    "resnet18": Training("ResNet-18, momentum", "resnet18", _MOMENTUM, steps=5),
    "transformer": Training("transformer block, Adam", "transformer", _ADAM, steps=3),
    "mlp": Training("small MLP, plain SGD", "mlp", ("sgd", {"learning_rate": 0.05})),
    "throttled": Training("heavy head, throttled link", "heavy head", _MOMENTUM, steps=5, throttled=True),
}

TITLES = {name: work.title for name, work in {**TRAININGS, **EXCHANGES}.items()}
BETWEEN_HOSTS = ("tcp", "throttled")
