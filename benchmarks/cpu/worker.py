"""One rank of one side's turn: `worker.py SIDE WORK...` times each work and checks its results."""

from __future__ import annotations

import json
import statistics
import sys
from typing import Any

from plain_sides import Side
from sides import SIDES
from sums import Sums
from training import time_training
from works import EXCHANGES, TRAININGS, Exchange


def time_exchange(side: Side, name: str, work: Exchange) -> float:
    """The median seconds of a step."""
    sums = Sums(side, name, work)
    sums.series(work.steps)  # to warm up
    return statistics.median(each for _ in range(work.series) for each in sums.series(work.steps)[0])


def main(side_name: str, *works: str) -> None:
    side = SIDES[side_name]()
    result: dict[str, Any] = {"seconds": {}, "weights": ""}
    for work in works:
        if work in TRAININGS:
            seconds, digest = time_training(side, work, TRAININGS[work])
            result["seconds"].update(seconds)
            result["weights"] += digest * side.sums
        else:
            result["seconds"][work] = time_exchange(side, work, EXCHANGES[work])
    side.barrier()
    sys.stdout.write(f"\nRESULT {json.dumps(result)}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
