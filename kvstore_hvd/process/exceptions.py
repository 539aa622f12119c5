"""Learns of the exception that ends a script."""

from __future__ import annotations

import signal
import sys
import traceback
from collections.abc import Callable
from types import TracebackType

from kvstore_hvd.process.abort import has_peers

# Is told what the rank did, the exit status, and the exception.
OnFailure = Callable[[str, int, BaseException], None]


def watch(on_failure: OnFailure) -> None:
    previous_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if _is_interactive() or previous_hook is not sys.__excepthook__ or not has_peers():
            previous_hook(kind, error, trace)
        if not _is_interactive():
            # One write, so that the tracebacks of several ranks do not interleave.
            text = "".join(traceback.format_exception(kind, error, trace)).rstrip()
            status = 128 + signal.SIGINT if kind is KeyboardInterrupt else 1
            on_failure(f"raised an exception:\n{text}", status, error)

    sys.excepthook = hook


def check_at_exit(on_failure: OnFailure) -> None:
    """In case the script has replaced our hook. Test runners set these too, for caught exceptions."""
    trace, error = getattr(sys, "last_traceback", None), getattr(sys, "last_value", None)
    if trace and error is not None and trace.tb_frame.f_code.co_name == "<module>" and not _is_interactive():
        on_failure(f"raised {error!r}", 1, error)


def _is_interactive() -> bool:
    return hasattr(sys, "ps1")
