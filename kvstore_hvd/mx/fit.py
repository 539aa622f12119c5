"""Module.fit on shards with unequal numbers of batches. A rank that has run out repeats a batch in vain."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import mxnet as mx

from kvstore_hvd.mx import arrays, compat
from kvstore_hvd.mx.compat import InsideModule, attached, patch
from kvstore_hvd.training.pacing import Pacer
from kvstore_hvd.training.parameters import Role

Method = Callable[..., Any]
_STEPPING = ("forward_backward", "update", "update_metric")


class _PacedData:
    """Stands for the training data, and while `fit` runs for three methods of a module on several ranks."""

    def __init__(self, data: Any, module: Any) -> None:
        self._data, self._module = data, module
        self._pacer: Pacer | None = None
        self._skips_metric = False  # once, as a validation may follow
        self._originals = {name: getattr(module, name) for name in _STEPPING}
        self._overridden = {name: value for name, value in vars(module).items() if name in _STEPPING}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._data, name)

    def __iter__(self) -> Iterator[Any]:
        if not self._pacer:  # only now has fit made the optimizer
            parts = [each for each in compat.modules_in(self._module) if attached(each)]
            if not parts or attached(parts[0]).replica.exchange.communicator.size == 1:
                return iter(self._data)
            self._pacer = Pacer(
                attached(parts[0]).replica.exchange, int(InsideModule(parts[0]).group.batch_size)
            )
            vars(self._module).update({name: getattr(self, f"_{name}") for name in _STEPPING})
        return self._pacer.batches(self._data, self._filler)

    def release(self) -> None:
        for name in _STEPPING:
            vars(self._module).pop(name, None)
        vars(self._module).update(self._overridden)

    def _filler(self, last: Any) -> Any:
        if last is None:
            shapes = self._data.provide_data, self._data.provide_label
            data, label = ([mx.nd.zeros(each[1]) for each in kind or ()] for kind in shapes)
            bucket = getattr(self._data, "default_bucket_key", None)
            last = mx.io.DataBatch(data, label, None, None, bucket, *shapes)
        batch = copy.copy(last)
        if not isinstance(batch, list):
            batch.pad = batch.data[0].shape[0]  # callbacks can tell that it has no samples
        return batch

    def _statistics(self, averaged: bool) -> list[Any]:
        """Those that the step averages over the ranks, or those that it leaves to each."""
        replicas = [attached(each).replica for each in compat.modules_in(self._module) if attached(each)]
        return [
            array
            for replica in replicas
            for parameter in replica.table
            for array in (parameter.values() if parameter.role is Role.STATISTIC else ())
            if arrays.is_float(array) and bool(replica.first_weights) == averaged
        ]

    def _forward_backward(self, *args: Any) -> None:
        assert self._pacer
        own = self._statistics(averaged=False) if self._pacer.is_idle else []
        before = list(map(arrays.duplicate, own))
        self._originals["forward_backward"](*args)
        for kept, array in zip(before, own):
            arrays.copy_into(kept, array)

    def _update(self) -> None:
        assert self._pacer
        self._skips_metric = self._pacer.is_idle
        of_gradients, of_statistics = self._pacer.weights()
        if of_statistics != 1:
            for part in compat.modules_in(self._module):
                for copies in InsideModule(part).group.grad_arrays or ():
                    _scale(copies, of_gradients)
            _scale(self._statistics(averaged=True), of_statistics)
        self._originals["update"]()

    def _update_metric(self, *args: Any, **kwargs: Any) -> None:
        if not self._skips_metric:
            self._originals["update_metric"](*args, **kwargs)
        self._skips_metric = False


def _scale(values: list[Any], factor: float) -> None:
    for array in values:
        if array is not None and factor:
            array *= factor
        elif array is not None:
            arrays.zero(array)  # it may hold NaNs


@patch("mod.BaseModule.fit")
def _fit(original: Method, module: Any, *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(module, *args, **kwargs)
    data = call.arguments["train_data"] = _PacedData(call.arguments["train_data"], module)
    try:
        original(*call.args, **call.kwargs)
    finally:
        data.release()
