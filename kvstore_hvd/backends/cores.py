"""How many cores a rank has, and what for."""

from __future__ import annotations

import os

from kvstore_hvd.backends.cpu_quota import cpu_quota

_MOST_UPDATE_THREADS = 8  # updates are bound by memory


def cores_for_each(local_ranks: int) -> float:
    """A rank that is bound has its cores to itself."""
    allowed = len(os.sched_getaffinity(0))
    return min(allowed, min(os.cpu_count() or allowed, cpu_quota()) / local_ranks)


def compute_threads(local_ranks: int) -> int:
    given = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(given) if given.isdecimal() else int(cores_for_each(local_ranks))


def update_threads(local_ranks: int) -> int:
    """The coordinator, and a helper for each thread that computes: those mostly wait for the updates."""
    threads = min(compute_threads(local_ranks) + 1, int(cores_for_each(local_ranks)))
    return max(1, min(threads, _MOST_UPDATE_THREADS))


def has_a_spare_core(local_ranks: int) -> bool:
    """One that its computation leaves to the coordinator."""
    return cores_for_each(local_ranks) >= compute_threads(local_ranks) + 1
