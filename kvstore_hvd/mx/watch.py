"""Runs actions before the values of a Gluon parameter are read."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from kvstore_hvd.mx import compat

_lock = threading.RLock()


class Watch:
    def __init__(self) -> None:
        # Each runs at every read until it returns True. One that is added under the same name replaces it.
        self.actions: dict[object, Callable[[], bool]] = {}
        self.is_stored = False  # a sparse parameter's rows are in the store

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the parameter is not watched


def watch_of(param: Any) -> Watch:
    if compat.attached(param) is None:
        compat.attach(param, Watch())
    return compat.attached(param)


def before_read(param: Any) -> None:
    with _lock:
        actions = watch_of(param).actions
        for name in list(actions) if compat.data_of(param) is not None else ():
            if actions[name]():
                del actions[name]


def _is_watched(param: Any) -> bool:
    watch = compat.attached(param)
    return bool(watch and watch.actions)


@compat.patch("gluon.Parameter.data", when=_is_watched)
@compat.patch("gluon.Parameter.list_data", when=_is_watched)
def _read(original: Callable[..., Any], param: Any, *args: Any, **kwargs: Any) -> Any:
    before_read(param)
    return original(param, *args, **kwargs)
