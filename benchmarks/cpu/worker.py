"""One rank of one side's turn: `worker.py SIDE WORK...` times each work and checks its results."""

from __future__ import annotations

import json
import statistics
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import mxnet as mx
import numpy as np
from sides import SIDES, Side, as_numpy
from training import time_training
from works import EXCHANGES, TRAININGS, Exchange


def busy_wait(side: Side) -> float:
    """When the exchange ended, with this thread in pure Python all the while, as in data loading."""
    ended: list[float] = []
    waiter = threading.Thread(target=lambda: (side.wait(), ended.append(time.perf_counter())))
    waiter.start()
    while not ended:
        sum(range(100))
    return ended[0]


def time_exchange(side: Side, name: str, work: Exchange) -> float:
    """The median seconds of a step. Each further step multiplies the sum, so the last result checks all."""
    arrays = [mx.nd.zeros(shape, dtype=work.dtype) for shape in work.shapes]
    side.adopt(name, arrays)
    submit: Callable[[], None] = side.submit_group if work.grouped else side.submit
    pattern = (
        np.random.RandomState(0)
        .randint(1, 8, max(array.size for array in arrays) + side.size)
        .astype(work.dtype)
    )
    bits = 20 if side.size & (side.size - 1) else 100  # that float32 has to spare, to stay exact
    seconds, steps = [], min(work.steps, int(bits / np.log2(max(side.size, 2))))
    length = len(pattern) - side.size
    for series in range(work.series + 1):
        for array in arrays:
            as_numpy(array)[:] = pattern[side.rank :][: array.size]
        side.barrier()
        for _ in range(steps):
            start = time.perf_counter()
            submit()
            end = busy_wait(side) if work.busy else side.wait() or time.perf_counter()
            if series:  # the first warms up
                seconds.append(end - start)
        expected = sum(pattern[rank:][:length] for rank in range(side.size))
        expected *= pattern.dtype.type(float(side.size) ** (steps - 1))
        if side.sums and not all(np.array_equal(as_numpy(array), expected[: array.size]) for array in arrays):
            raise SystemExit(f"{name}: wrong sum")
    return statistics.median(seconds)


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
