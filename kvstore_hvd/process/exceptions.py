"""Learns of the exception that ends a script."""

from __future__ import annotations

import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import TracebackType

from kvstore_hvd.process import hooks
from kvstore_hvd.process.abort import has_peers

# Is told what the rank did, the exit status, and the exception.
OnFailure = Callable[[str, int, BaseException], None]
_Hook = Callable[[type[BaseException], BaseException, "TracebackType | None"], object]

_OUTERMOST = ("<module>", "_run_module_as_main")


def watch(on_failure: OnFailure) -> None:
    def wrapper_of(previous_hook: _Hook) -> _Hook:
        def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
            # Scripts also call it, for exceptions that they have caught.
            uncaught = sys._getframe().f_back is None and not _is_interactive()
            ends_job = uncaught and has_peers() and threading.current_thread() is threading.main_thread()
            if not ends_job or previous_hook is not sys.__excepthook__:
                previous_hook(kind, error, trace)
            if ends_job:
                # One write, so that the tracebacks of several ranks do not interleave.
                text = "".join(traceback.format_exception(kind, error, trace)).rstrip()
                on_failure(f"raised an exception:\n{text}", _status_of(error), error)

        return hook

    hooks.wrap(sys, "excepthook", wrapper_of)


def check_ended_script(on_failure: OnFailure) -> None:
    """For an exception that our hook has not seen. Test runners set these too, for caught exceptions."""
    trace, error = getattr(sys, "last_traceback", None), getattr(sys, "last_value", None)
    if trace and error is not None and trace.tb_frame.f_code.co_name in _OUTERMOST and not _is_interactive():
        on_failure(f"raised {error!r}", _status_of(error), error)


def script_awaits_its_threads() -> bool:
    """After the script's end, Python waits for them before it runs any exit handler."""
    if not hasattr(sys, "last_traceback"):
        return False
    top = sys._current_frames().get(threading.main_thread().ident or 0)
    return bool(top) and list(traceback.walk_stack(top))[-1][0].f_globals is vars(threading)


def _status_of(error: BaseException) -> int:
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def _is_interactive() -> bool:
    return hasattr(sys, "ps1")
