"""Keeps the state of a wrapped layer's compression with the layer, where a Checkpoint and AMP find it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from kvstore_hvd.paddle import compat
from kvstore_hvd.paddle.arrays import ARRAYS
from kvstore_hvd.training.exchange import Exchange
from kvstore_hvd.training.feedback import Feedback

_in_use: WeakKeyDictionary[Any, Feedback] = WeakKeyDictionary()  # by the layer's newest wrapper
_restored: WeakKeyDictionary[Any, Feedback] = WeakKeyDictionary()  # before the layer was wrapped


def attach(layer: Any, exchange: Exchange) -> None:
    """For a new wrapper, which goes on from a checkpoint that has been restored into the layer."""
    if restored := _restored.pop(layer, None):
        exchange.feedback.restore(restored.residuals, restored.counts)
    _in_use.pop(layer, None)
    if exchange.codec.low_rank:
        _in_use[layer] = exchange.feedback
        compat.after_skipped_steps(_clear_all)


def _clear_all() -> None:
    """What was left over has the loss scale that the scaler is giving up. A scaler names no model."""
    for feedback in _in_use.values():
        feedback.clear()


def within(layer: Any) -> dict[str, Feedback]:
    """By the path of each sublayer that has one."""
    known = {**_restored, **_in_use}
    return {path: known[each] for path, each in layer.named_sublayers(include_self=True) if each in known}


def restore(layer: Any, residuals: Mapping[str, Any], counts: Mapping[str, Any]) -> None:
    """Both go by paths, as in `within`."""
    for path, each in layer.named_sublayers(include_self=True):
        _restored.pop(each, None)
        if each in _in_use or path in counts:
            feedback = _in_use.get(each) or _restored.setdefault(each, Feedback(ARRAYS))
            feedback.restore(residuals.get(path, {}), counts.get(path, {}))
