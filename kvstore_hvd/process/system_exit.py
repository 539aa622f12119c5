"""Learns the status of an uncaught SystemExit, by altering the interpreter."""

from __future__ import annotations

import ctypes
import gc
import inspect
import sys
from collections.abc import Callable
from typing import Any

from kvstore_hvd import _native


def watch(on_failure: Callable[[str, int], None]) -> None:
    """Exit handlers are not told the status, so watch the interpreter read it from SystemExit.code.

    Wrapping sys.exit would miss `raise SystemExit(3)`, and `sys.exit(main())` too, which looks the
    function up before the job starts.
    """
    if sys.version_info < (3, 12):
        _native.make_sys_exit_raise_instances()
    stored = vars(SystemExit)["code"]

    def read(request: SystemExit) -> Any:
        code = stored.__get__(request)
        status = 0 if code is None else code if isinstance(code, int) else 1
        # If no Python code asks, none has caught it.
        if status and getattr(inspect.currentframe(), "f_back", None) is None:
            on_failure(f"exits with status {code!r}", status)
        return code

    (attributes,) = gc.get_referents(vars(SystemExit))
    attributes["code"] = property(read, stored.__set__, stored.__delete__, stored.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
