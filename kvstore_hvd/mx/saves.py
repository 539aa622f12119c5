"""Lets every rank save to one path, as scripts do that know nothing of ranks. A file is always whole."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from kvstore_hvd.mx.compat import patch
from kvstore_hvd.runtime import session
from kvstore_hvd.training.atomic_file import replacing


def _has_company(_: Any) -> bool:
    return session.runtime is not None and session.runtime.size > 1


def _save(parameter: str, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(*args, **kwargs)
    path = call.arguments[parameter]
    # MXNet also writes to S3 and HDFS, and has its own errors for a bad path.
    if not isinstance(path, str) or not os.access(os.path.dirname(os.path.realpath(path)), os.W_OK):
        return original(*args, **kwargs)
    with replacing(path) as call.arguments[parameter]:
        return original(*call.args, **call.kwargs)


patch("nd.save", when=_has_company)(functools.partial(_save, "fname"))
patch("sym.Symbol.save", when=_has_company)(functools.partial(_save, "fname"))
patch("npx.save", when=_has_company)(functools.partial(_save, "file"))
