"""Keeps the job's exit handler ahead of a framework's. MXNet's drops the ops that have not started."""

from __future__ import annotations

import atexit
from collections.abc import Callable

_handler: Callable[[], None] | None = None


def run_first(handler: Callable[[], None]) -> None:
    """Call `handler` at exit, before the handlers that are registered so far."""
    global _handler
    _handler = handler
    atexit.unregister(handler)
    atexit.register(handler)


def stay_first() -> None:
    """Call this once a framework is imported. Before the job has started, it does nothing."""
    if _handler:
        run_first(_handler)
