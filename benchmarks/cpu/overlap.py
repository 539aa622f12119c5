"""Times steps on a link that is throttled until the exchange takes as long as the computation."""

from __future__ import annotations

from collections.abc import Callable


def time_overlap(
    seconds: Callable[[str, int], float], throttle: Callable[[float], None], steps: int
) -> dict[str, float]:
    """The seconds of a "step", of its "compute" alone and of its "exchange" alone.

    seconds(part, count) gives the mean of that many. throttle(seconds) makes an exchange take that long.
    """
    compute = seconds("compute", 3)
    throttle(compute)
    exchange = seconds("exchange", 2)
    # The first step has nothing to overlap with, and the last nothing to hide behind.
    few, many = (seconds("step", count) * count for count in (2, 2 + steps))
    return {"step": (many - few) / steps, "compute": compute, "exchange": exchange}
