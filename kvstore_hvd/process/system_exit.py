"""Learns the status with which a script exits. Python does not tell its exit handlers.

The exit functions raise a subclass of SystemExit, which notices when the interpreter reads its status.
A `raise SystemExit` is seen only under hvdrun, whose runner passes it on to sys.exit. Python imports this
file at start-up under a launcher, because `sys.exit(main())` looks the function up before the job starts.
"""

import builtins
import sys
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_listener: "tuple[Callable[[str, int], None], int] | None" = None
_STORED_CODE = vars(SystemExit)["code"]


class _WatchedExit(SystemExit):
    @property
    def code(self) -> "Any":
        code = _STORED_CODE.__get__(self)
        # If no Python code asks, none has caught it.
        if _listener and _status_of(code) and sys._getframe().f_back is None:
            _listener[0](f"exits with status {code!r}", _status_of(code))
        return code

    @code.setter
    def code(self, value: "Any") -> None:
        _STORED_CODE.__set__(self, value)


class _Exit:
    def __init__(self, original: "Any") -> None:
        self._original = original

    def __repr__(self) -> str:
        return repr(self._original)

    def __call__(self, *arguments: "Any", **keywords: "Any") -> "Any":
        try:
            return self._original(*arguments, **keywords)
        except SystemExit as request:
            # In any other thread it ends only that thread.
            if not (_listener and _listener[1] == get_ident() and _status_of(request.code)):
                raise
            code = request.code
        raise _WatchedExit(code)


def wrap() -> None:
    for owner, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        if hasattr(owner, name) and not isinstance(getattr(owner, name), _Exit):
            setattr(owner, name, _Exit(getattr(owner, name)))


def watch(on_failure: "Callable[[str, int], None]", main_thread: int) -> None:
    global _listener
    _listener = on_failure, main_thread
    wrap()


def _status_of(code: object) -> int:
    return 0 if code is None else code if isinstance(code, int) else 1
