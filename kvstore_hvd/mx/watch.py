"""Tells training when the script reads, sets or first initializes a Gluon parameter."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import MethodType
from typing import Any

import mxnet as mx

from kvstore_hvd.mx import compat
from kvstore_hvd.mx.compat import attached, patch
from kvstore_hvd.training.parameters import Parameter, Usage

Method = Callable[..., Any]

_lock = threading.RLock()
_is_paused: ContextVar[bool] = ContextVar("is_paused", default=False)


class Watch(Usage):
    is_stored = False  # a sparse parameter's rows are in the store

    def on_assigned(self) -> None:
        self.is_stored = self.is_own = False
        super().on_assigned()


def watch_of(param: Any) -> Watch:
    if attached(param) is None:
        compat.attach(param, Watch())
    return attached(param)


def describe(name: str, param: Any, **more: Any) -> Parameter:
    """`more` are further fields, and may replace these."""
    fields = {
        "values": MethodType(compat.data_of, param),  # called in each step, and quicker than a partial
        "usage": watch_of(param),
        "initialize": functools.partial(compat.finish_deferred_init, param),
    }
    return Parameter(name, **{**fields, **more})


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Around reads that are MXNet's own business."""
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)


def before_read(param: Any) -> None:
    if compat.data_of(param) is not None and not _is_paused.get():
        with _lock:
            watch_of(param).on_read(mx.autograd.is_recording())


def _is_watched(param: Any) -> bool:
    watch = attached(param)
    return watch is not None and watch.watcher is not None


@patch("gluon.Parameter.data", when=_is_watched)
@patch("gluon.Parameter.list_data", when=_is_watched)
def _read(original: Method, param: Any, *args: Any, **kwargs: Any) -> Any:
    before_read(param)
    return original(param, *args, **kwargs)


@patch("gluon.Parameter.set_data", when=attached)
def _set_data(original: Method, param: Any, data: Any) -> None:
    original(param, data)
    attached(param).on_assigned()


@patch("gluon.Parameter._init_impl", when=attached)
def _give_values(original: Method, param: Any, *args: Any) -> None:
    watch = attached(param)
    ends_deferral = watch.is_expecting and not compat.is_deferred(param)  # a load would not have ended it yet
    original(param, *args)
    watch.is_stored = False
    if not ends_deferral and not (watch.arrival and watch.arrival.is_initializing):
        watch.on_assigned()
    if watch.arrival:
        with _lock:
            watch.arrival.on_values()


def pickled_state(param: Any) -> dict[str, Any]:
    """A parameter's `__getstate__`. A copy has all its values, and takes no part in this job's training."""
    if (watch := attached(param)) is None:
        return vars(param)
    whole = None
    if compat.storage_of(param) != "default" and watch.replicas and compat.data_of(param):
        whole = compat.all_rows_of(param)
    return compat.state_without_trainer(param, whole, keeps_trainer=not watch.replicas)
