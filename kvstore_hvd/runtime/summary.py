"""What a job's training steps have cost, to tell whether communication is its bottleneck."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from typing import Any

from kvstore_hvd._native import Queue

_WORTH_SAVING = 0.1  # of the time
_LATENCY_BOUND_BYTES = 2**20  # in a step, below which fewer bytes save little
_SLOW_LINK_BYTES_PER_SECOND = 400e6  # of gradients; a core compresses them by PowerSGD a few times as fast


class Summary:
    """Time counts from the end of the first step, which has the start-up in it."""

    def __init__(self, queue: Queue, has_link: bool) -> None:
        self.updates: dict[str, str] = {}  # by replica: how its updates run
        self.compression = "none"  # the latest that the script has chosen
        self._queue, self._has_link = queue, has_link
        self._steps = 0
        self._first = self._latest = 0.0, 0.0, 0.0  # the time, and the seconds of waiting and of exchanges

    def count_step(self) -> None:
        self._queue.end_step()
        self._steps += 1
        self._latest = time.monotonic(), self._queue.waited(), self._queue.busy_seconds()
        if self._steps == 1:
            self._first = self._latest

    def figures(self) -> dict[str, Any]:
        seconds, waited, busy = (latest - first for latest, first in zip(self._latest, self._first))
        return {
            "steps": self._steps,
            "steps_per_second": (self._steps - 1) / seconds if seconds else math.nan,
            "waiting_share": min(waited / seconds, 1.0) if seconds else math.nan,
            "link_share": min(busy / seconds, 1.0) if seconds and self._has_link else math.nan,
            "compression": self.compression,
            "updates": dict(self.updates),
        }


def compression_to_try(stats: Mapping[str, Any], can_halve: bool) -> str | None:
    """None unless the steps wait, and do so for the bytes on the link."""
    waiting, link, present = stats["waiting_share"], stats["link_share"], stats["compression"]
    step_bytes = stats["bytes"] / stats["steps"]
    if not (waiting >= _WORTH_SAVING and link >= waiting / 2 and step_bytes >= _LATENCY_BOUND_BYTES):
        return None
    is_slow = step_bytes * stats["steps_per_second"] / link < _SLOW_LINK_BYTES_PER_SECOND
    can_halve = can_halve and present == "none"
    if is_slow and present != "powersgd" and (not can_halve or waiting > link / 2):
        return "powersgd"
    return "fp16" if can_halve else None


def report(stats: Mapping[str, Any], can_halve: bool) -> str:
    """`can_halve` if the arrays are of types that fp16 compresses."""
    lines = [f"Summary: {stats['ranks']} rank{'s' * (stats['ranks'] > 1)}, route: {stats['route']}"]
    if stats["steps"] > 1:
        lines.append(f"{stats['steps']} steps, {stats['steps_per_second']:.3g} a second")
        lines.append(f"waiting for exchanges: {stats['waiting_share']:.0%} of the time")
        if not math.isnan(stats["link_share"]):
            lines.append(f"link between hosts: in use {stats['link_share']:.0%} of the time")
        if kind := compression_to_try(stats, can_halve):
            call = "powersgd()" if kind == "powersgd" else kind
            lines.append(
                f"try compression_params={{'type': '{kind}'}}, or compression=hvd.Compression.{call}"
            )
    else:
        lines.append(f"{stats['steps']} steps, too few to time")
    if (slowest := stats["slowest_rank"]) is not None:
        seconds = stats["kept_waiting_seconds"][slowest]
        lines.append(f"slowest: rank {slowest}, which kept the others waiting for {seconds:.3g} s")
    lines += [f"updates of {replica}: {how}" for replica, how in stats["updates"].items()]
    return "\n  ".join(lines)
