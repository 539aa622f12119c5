"""A process may abort NCCL's communicators or let the script's streams wait for them, but not both.

An abort lets pending events happen, so such a stream would go on with half a sum, which might be saved.
"""

from __future__ import annotations

_chosen: dict[str, bool] = {}


def may_abort() -> bool:
    return _chosen.setdefault("aborts", True)


def streams_may_wait() -> bool:
    return not _chosen.setdefault("aborts", False)
