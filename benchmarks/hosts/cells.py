"""What is measured between hosts: the shapes of jobs, the sides, and the cells that each job runs."""

from __future__ import annotations

import argparse
import math
from typing import NamedTuple

from turns import Contender
from works import EXCHANGES

OURS, HOROVOD, GLOO, MPI = "ours", "horovod", "gloo", "mpi"
PEERS = (HOROVOD, GLOO, MPI)
COMPRESSIONS = ("none", "fp16", "2bit", "powersgd", "powersgd-8")
FUSION_THRESHOLDS = (0, 128 * 2**20, 2 * 2**20)  # the likeliest winner last
SWEEP_KIB = (4, 16, 64, 256, 1024, 4096, 16384)
RESNET_BYTES = 4 * sum(map(math.prod, EXCHANGES["resnet"].shapes))
SLOW_GBITS = 5  # below which a step is too dear to try much


class Shape(NamedTuple):
    hosts: int
    ranks_each: int = 1

    @classmethod
    def parse(cls, text: str) -> Shape:
        shape = cls(*map(int, text.split("x")))
        if shape.hosts < 2 or shape.ranks_each < 1:
            raise ValueError(text)
        return shape

    def __str__(self) -> str:
        return f"{self.hosts}x{self.ranks_each}".removesuffix("x1")

    def wire_bytes(self, size: int) -> float:
        """The least that each host sends for a sum of `size` bytes."""
        return 2 * (self.hosts - 1) / self.hosts * size


class Work(NamedTuple):
    shapes: str
    rates: tuple[float, ...]  # in Gbit/s; 0 is unthrottled
    compressions: tuple[str, ...] = ("none",)
    peers: tuple[str, ...] = ()


WORKS = {
    "small": Work("2 4 8 16", (0,), peers=(HOROVOD, MPI)),
    "resnet": Work("2 4 8 2x4 4x2", (0, 10, 1), COMPRESSIONS[:3], PEERS),
    "sweep": Work("2 4 8 16", (0, 1)),
    "train": Work("4", (1,), COMPRESSIONS, (HOROVOD,)),
    "overlap": Work("2", (0,)),  # it chooses its own rate
}
SHAPES = [Shape.parse(text) for text in ("2", "4", "8", "2x4", "4x2", "16")]


class Cell(NamedTuple):
    work: str
    rate: float
    compression: str = "none"
    size: int | None = None  # the bytes of an exchange
    fusion: int | None = None  # Horovod's threshold


def cells_for(options: argparse.Namespace, shape: Shape, contender: Contender) -> list[Cell]:
    """Where the options name works, their shapes and rates replace the works' own. Else they select."""
    cells = []
    for name, work in WORKS.items():
        if name not in (options.works or WORKS):
            continue
        if str(shape) not in work.shapes.split() and not (options.works and options.shapes):
            continue
        rates = [rate for rate in work.rates if rate in (options.rates or work.rates)]
        if options.works and options.rates:
            rates = options.rates if name != "overlap" else [0]
        sizes = {"small": [4096], "resnet": [RESNET_BYTES], "sweep": [1024 * kib for kib in options.sizes]}
        if contender.side == OURS:
            compressions = [each for each in work.compressions if each in options.compressions] or ["none"]
        else:
            compressions = ["fp16" if name == "train" else "none"] * (contender.side in work.peers)
            # On a slow link the wire's limit is the measure, and a step is dear. Gloo comes nearest to it.
            if name == "resnet" and not options.rates and (shape.ranks_each > 1 or contender.side != GLOO):
                rates = [rate for rate in rates if not is_slow(rate)]
        fusions = FUSION_THRESHOLDS[: 1 if name == "small" else None] if contender.side == HOROVOD else [None]
        cells += [
            Cell(name, rate, compression, size, fusion)
            for compression in compressions
            for fusion in fusions
            for size in sizes.get(name, [None])
            for rate in rates
        ]
    return sorted(cells, key=_horovod_order) if contender.side == HOROVOD else cells


def _horovod_order(cell: Cell) -> tuple[bool, int]:
    """Each threshold needs a job. The fast links rank them, and the last job may go on to the slow."""
    place = FUSION_THRESHOLDS.index(cell.fusion)
    return (True, -place) if cell.work == "resnet" and is_slow(cell.rate) else (False, place)


def is_slow(rate: float) -> bool:
    return 0 < rate < SLOW_GBITS
