"""Notices a SIGINT or SIGTERM whose Python handler cannot run, as the main thread is blocked."""

from __future__ import annotations

import signal

from kvstore_hvd import _native

_GRACE_SECONDS = 1.5


class SignalWatch:
    def __init__(self) -> None:
        self._unhandled: signal.Signals | None = None
        self._came_at = 0.0
        _native.watch_signals()

    def overdue(self, now: float, blocked_seconds: float) -> signal.Signals | None:
        """Call this often, from another thread. It also chains onto handlers that were set since."""
        if number := _native.watch_signals():
            if not self._unhandled:
                self._unhandled, self._came_at = signal.Signals(number), now
            _native.ping_main_thread()
        elif self._unhandled and _native.main_thread_answered():
            self._unhandled = None  # the script's own handler has run
        elif min(now - self._came_at, blocked_seconds) > _GRACE_SECONDS:
            return self._unhandled
        return None
