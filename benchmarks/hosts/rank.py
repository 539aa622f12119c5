"""One rank of a job between hosts: `rank.py SIDE FOLDER` does what the benchmark asks over a socket there."""

from __future__ import annotations

import os
import sys
from multiprocessing.connection import Client
from typing import Any

from plain_sides import BlockingMpi, Gloo, Side
from sums import Sums
from works import EXCHANGES, TRAININGS, Exchange


def make_side(name: str, folder: str) -> Side:
    if name == "gloo":
        return Gloo(os.path.join(folder, "gloo"))
    if name == "mpi":
        return BlockingMpi()
    from sides import HorovodApi, Store

    if name == "ours":
        return Store()
    side = HorovodApi()
    if side.hvd.init.__module__.startswith("kvstore_hvd"):
        raise SystemExit(f"{sys.executable} has no Horovod, only kvstore_hvd's stand-in for it")
    return side


class Rank:
    """Its methods are the requests."""

    def __init__(self, side: Side) -> None:
        self._side, self._run = side, None

    def describe(self) -> dict[str, Any]:
        package = sys.modules.get("kvstore_hvd")
        return {"package": package and package.__path__[0], "cores": sorted(os.sched_getaffinity(0))}

    def compress(self, params: dict[str, Any]) -> str:
        """Why it was refused, if it was: another checkout may lack this kind."""
        try:
            self._side.compress(params)
        except ValueError as error:
            return str(error)
        return ""

    def prepare_sums(self, name: str, size: int | None) -> None:
        """One tensor of that many bytes, or else ResNet-50's. Every compression keeps -1, 0 and 1 exact."""
        work = Exchange(name, [(size // 4,)], steps=1) if size else EXCHANGES["resnet"]
        self._sums = Sums(self._side, name, work, values=range(-1, 2))

    def series(self, steps: int) -> tuple[list[float], float]:
        return self._sums.series(steps)

    def prepare_training(self, name: str) -> int:
        """The bytes of its gradients."""
        from training import Run

        self._run = Run(self._side, TRAININGS[name])
        return self._run.gradient_bytes

    def train(self, part: str, steps: int) -> float:
        return self._run.seconds(part, steps)

    def digest(self) -> str:
        return self._run.digest()


def main(side: str, folder: str) -> None:
    # The hosts share /dev/shm, where only the host's name keeps Open MPI's segments apart.
    segments = os.path.join(folder, os.environ["KVSTORE_TEST_HOST"])
    os.makedirs(segments, exist_ok=True)
    os.environ["OMPI_MCA_btl_vader_backing_directory"] = segments  # noqa: SIM112
    rank = Rank(make_side(side, folder))
    with Client(os.path.join(folder, "socket")) as benchmark:
        while True:
            request, arguments = benchmark.recv()
            benchmark.send(getattr(rank, request)(*arguments))


if __name__ == "__main__":
    main(*sys.argv[1:])
