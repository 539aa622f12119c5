"""What a job's training steps have cost, to tell whether communication is its bottleneck."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from typing import Any

from kvstore_hvd._native import Queue


class Summary:
    """Time counts from the end of the first step, which has the start-up in it."""

    def __init__(self, queue: Queue) -> None:
        self.updates: dict[str, str] = {}  # by replica: how its updates run
        self._queue = queue
        self._steps = 0
        self._first = self._latest = 0.0, 0.0  # the time, and the seconds of waiting until then

    def count_step(self) -> None:
        self._queue.end_step()
        self._steps += 1
        self._latest = time.monotonic(), self._queue.waited()
        if self._steps == 1:
            self._first = self._latest

    def figures(self) -> dict[str, Any]:
        seconds, waited = (latest - first for latest, first in zip(self._latest, self._first))
        return {
            "steps": self._steps,
            "steps_per_second": (self._steps - 1) / seconds if seconds else math.nan,
            "waiting_share": min(waited / seconds, 1.0) if seconds else math.nan,
            "updates": dict(self.updates),
        }


def report(stats: Mapping[str, Any]) -> str:
    lines = [f"Summary: {stats['ranks']} rank{'s' * (stats['ranks'] > 1)}, route: {stats['route']}"]
    if stats["steps"] > 1:
        lines.append(f"{stats['steps']} steps, {stats['steps_per_second']:.3g} a second")
        lines.append(f"waiting for exchanges: {stats['waiting_share']:.0%} of the time")
    else:
        lines.append(f"{stats['steps']} steps, too few to time")
    if (slowest := stats["slowest_rank"]) is not None:
        seconds = stats["kept_waiting_seconds"][slowest]
        lines.append(f"slowest: rank {slowest}, which kept the others waiting for {seconds:.3g} s")
    lines += [f"updates of {replica}: {how}" for replica, how in stats["updates"].items()]
    return "\n  ".join(lines)
