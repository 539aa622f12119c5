"""Measures cells on a running job."""

from __future__ import annotations

import argparse
import time
from statistics import mean, median
from typing import Any

from cells import OURS, Cell, Shape
from overlap import time_overlap
from remote import JobError, Remote
from works import TRAININGS

from support.links import Throttle

_WARM_UP = 3  # training steps
_COMPRESSION_PARAMS = {
    "none": {"type": "none"},
    "fp16": {"type": "fp16"},
    "2bit": {"type": "2bit", "threshold": 1.0},
    "powersgd": {"type": "powersgd", "rank": 4, "start_step": _WARM_UP - 2},
    "powersgd-8": {"type": "powersgd", "rank": 8, "start_step": _WARM_UP - 2},
}
_NETS = {"train": "resnet18", "overlap": "throttled"}


class RefusedError(Exception):
    """The side lacks this cell's compression. The job goes on."""


class Meter:
    """Sets a job up for each cell, as far as it differs from the last one, and times it."""

    def __init__(self, remote: Remote, side: str, shape: Shape, options: argparse.Namespace) -> None:
        self._remote, self._side, self._shape, self._options = remote, side, shape, options
        self._prepared: Cell | None = None

    def measure(self, cell: Cell) -> dict[str, Any]:
        self._prepare(cell)
        if cell.work == "overlap":
            result = time_overlap(self._train, self._throttle_to_last, TRAININGS["throttled"].steps)
            result["seconds"] = result.pop("step")
        else:
            self._throttle(1e9 * cell.rate)
            before = self._remote.links.counters()
            result = self._time_training() if cell.work == "train" else self._time_sums(cell)
            counts = self._remote.links.counters() - before
            result |= {
                "wire_bytes": counts.pop("bytes") / self._shape.hosts / result["steps"],
                "retransmissions": counts.pop("RetransSegs", 0),
                "drops": counts.pop("drops", 0),
                "tcp": counts,
            }
        if cell.work in _NETS and len(set(self._remote.ask("digest"))) > 1:
            raise JobError("The replicas differ.")
        return result

    def _prepare(self, cell: Cell) -> None:
        """Make the tensors and warm up, on an unthrottled link."""
        ask, wanted = self._remote.ask, cell._replace(rate=0)
        if wanted == self._prepared:
            return
        self._throttle(0)
        compresses = self._side == OURS or cell.work in _NETS
        if compresses and (why := ask("compress", _COMPRESSION_PARAMS[cell.compression])[0]):
            raise RefusedError(why)
        if cell.work in _NETS:
            self._gradient_bytes = ask("prepare_training", _NETS[cell.work])[0]
            self._train("step", _WARM_UP)
        else:
            ask("prepare_sums", f"{cell.work} {cell.size}", None if cell.work == "resnet" else cell.size)
            ask("series", self._in_a_row(cell))
        self._prepared = wanted

    def _throttle(self, bits_per_second: float) -> None:
        throttle = Throttle(bits_per_second, self._options.burst_kib, self._options.queue_ms)
        self._remote.links.throttle(throttle if bits_per_second else None)

    def _throttle_to_last(self, seconds: float) -> None:
        self._throttle(8 * self._shape.wire_bytes(self._gradient_bytes) / seconds)

    def _train(self, part: str, steps: int) -> float:
        return max(self._remote.ask("train", part, steps))

    def _time_training(self) -> dict[str, Any]:
        steps = max(2, round(3 * self._options.effort))
        return {"seconds": self._train("step", steps), "steps": steps}

    def _in_a_row(self, cell: Cell) -> int:
        """Enough sums to use up the throttle's burst, and to outweigh the ranks' uneven start."""
        return 1 if cell.work == "resnet" else max(1, min(100, 2**21 // cell.size))

    def _time_sums(self, cell: Cell) -> dict[str, Any]:
        """Series of sums until the cell's time is up. Stalls are rare, so our plain sums get the most."""
        closely = cell.work == "resnet" and self._side == OURS and cell.compression == "none"
        allowed = 1.0 if closely else {"resnet": 0.3, "small": 0.15, "sweep": 0.04}[cell.work]
        end = time.monotonic() + allowed * self._options.effort
        steps, shares = [], []
        while not steps or time.monotonic() < end:
            ranks = self._remote.ask("series", self._in_a_row(cell))
            steps += map(max, zip(*(seconds for seconds, _ in ranks)))
            shares += [used / sum(seconds) for seconds, used in ranks]
        result = {"seconds": median(steps), "mean": mean(steps), "slowest": max(steps), "steps": len(steps)}
        return {**result, "core": mean(shares), **({"each": steps} if cell.work == "resnet" else {})}
