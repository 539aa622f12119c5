"""Keeps the state of a wrapped layer's compression with the layer, where a Checkpoint and AMP find it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from kvstore_hvd.paddle import compat
from kvstore_hvd.paddle.arrays import ARRAYS
from kvstore_hvd.training.exchange import Exchange
from kvstore_hvd.training.feedback import Feedback

_in_use: WeakKeyDictionary[Any, Feedback] = WeakKeyDictionary()  # by the layer's newest wrapper
_restored: WeakKeyDictionary[Any, Feedback] = WeakKeyDictionary()  # before the layer was wrapped
_optimizers: WeakKeyDictionary[Any, WeakSet[Any]] = WeakKeyDictionary()  # by scaler


def attach(layer: Any, exchange: Exchange) -> None:
    """For a new wrapper, which goes on from a checkpoint that has been restored into the layer."""
    if restored := _restored.pop(layer, None):
        exchange.feedback.restore(restored.residuals, restored.counts)
    _in_use.pop(layer, None)
    if exchange.codec.low_rank:
        _in_use[layer] = exchange.feedback
        compat.watch_scalers(_note_scaler, _follow_scaler)


def _note_scaler(scaler: Any, optimizer: Any) -> None:
    """A scaler names no model, but the optimizers that it steps do."""
    _optimizers.setdefault(scaler, WeakSet()).add(optimizer)


def _follow_scaler(scaler: Any, overflowed: bool, factor: float) -> None:
    weights = {id(weight) for each in _optimizers.get(scaler, ()) for weight in compat.parameters_of(each)}
    for layer, feedback in list(_in_use.items()):
        if not weights.isdisjoint(map(id, layer.parameters())):
            feedback.follow_loss_scale(overflowed, factor)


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
