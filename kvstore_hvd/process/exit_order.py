"""Keeps the job's hooks ahead of a framework's. MXNet's exit handler drops the ops that have not started."""

from __future__ import annotations

import atexit
from collections.abc import Callable

from kvstore_hvd import _native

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
        _native.chain_onto_fault_handlers()


def run_last(handler: Callable[[], None]) -> None:
    """Call `handler` after all exit handlers, older ones too: Python then releases their arguments."""

    class Released:
        def __del__(self) -> None:
            handler()

    atexit.register(id, Released())
