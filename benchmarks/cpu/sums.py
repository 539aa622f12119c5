"""Times one side's sums, and checks them."""

from __future__ import annotations

import math
import threading
import time

import numpy as np
from plain_sides import Side
from works import Exchange


class Sums:
    """The inputs are whole numbers from `values`, which differ by rank."""

    def __init__(self, side: Side, name: str, work: Exchange, values: range = range(1, 8)) -> None:
        self._side, self._name, self._work = side, name, work
        side.allocate(name, work.shapes, work.dtype)
        length = max(map(math.prod, work.shapes))
        pattern = np.random.default_rng(0).integers(values.start, values.stop, length + side.size, np.int8)
        self._inputs = pattern[side.rank :].astype(work.dtype)
        self._sum = sum(pattern[rank:][:length].astype(np.int16) for rank in range(side.size))

    def series(self, steps: int) -> tuple[list[float], float]:
        """The seconds of each of up to `steps` in a row, and the processor's seconds in all.

        Each further step multiplies the sum, so the last result checks all.
        """
        side, work = self._side, self._work
        bits = 20 if side.size & (side.size - 1) else 100  # that float32 has to spare, to stay exact
        steps = min(steps, int(bits / math.log2(max(side.size, 2))))
        submit = side.submit_group if work.grouped else side.submit
        for view in side.views():
            view[:] = self._inputs[: view.size]
        side.barrier()
        seconds, used = [], time.process_time()
        for _ in range(steps):
            start = time.perf_counter()
            submit()
            end = self._busy_wait() if work.busy else side.wait() or time.perf_counter()
            seconds.append(end - start)
        used = time.process_time() - used
        side.barrier()  # or the check would take cores and memory from ranks that are still timed
        expected = self._sum.astype(work.dtype)
        expected *= float(side.size) ** (steps - 1)
        if side.sums and not all(np.array_equal(view, expected[: view.size]) for view in side.views()):
            raise SystemExit(f"{self._name}: wrong sum")
        return seconds, used

    def _busy_wait(self) -> float:
        """When the exchange ended, with this thread in pure Python all the while, as in data loading."""
        ended: list[float] = []
        waiter = threading.Thread(target=lambda: (self._side.wait(), ended.append(time.perf_counter())))
        waiter.start()
        while not ended:
            sum(range(100))
        return ended[0]
