"""What a store holds: its values, and the optimizer that updates them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import mxnet as mx
import numpy as np

from kvstore_hvd.mx import arrays
from kvstore_hvd.mx.optimizer import OptimizerUpdate
from kvstore_hvd.training.exchange import Exchange
from kvstore_hvd.training.parameters import Parameter, Table
from kvstore_hvd.training.replica import Replica

Key = Any  # an int or a str


class Stored:
    def __init__(self, exchange: Exchange) -> None:
        self.values: dict[Key, Any] = {}
        self.updater: Any = None
        self.replica: Replica | None = None  # for pushes, if the updater has an optimizer
        self.model: Any = None  # the adapter of the Trainer or Module that updates here
        self._exchange = exchange
        self._sparse_keys: set[Key] = set()  # held dense until an optimizer first updates them

    def set_updater(self, updater: Any) -> None:
        self.updater, self.replica = updater, None
        if hasattr(updater, "get_states"):
            update = OptimizerUpdate(lambda: [updater], Table(), on_a_store=True)
            self.replica = Replica(self._exchange, Table(), update)

    def set_optimizer(self, optimizer: Any) -> None:
        # A Trainer calls this again after its weights are loaded, which must not drop the states.
        if getattr(self.updater, "optimizer", None) is not optimizer:
            self.set_updater(mx.optimizer.get_updater(optimizer))

    def keep(self, key: Key, value: Any, stype: str = "default") -> None:
        self.values[key] = value
        if stype == "row_sparse":
            self._sparse_keys.add(key)

    def hold(self, parameters: Iterable[Parameter]) -> None:
        """A model's own arrays are the stored values. It replaces them when it is cast or moved."""
        self.values.update({each.slots[0]: values[0] for each in parameters if (values := each.values())})

    def prepare_all(self, parameters: Sequence[Parameter]) -> None:
        self.hold(parameters)
        for each in parameters:
            self.prepare(each.slots[0], (each.gradients() or [])[0])

    def prepare(self, key: Key, gradient: Any) -> None:
        """Give the value the device and the storage that an update by this gradient needs."""
        with arrays.unrecorded():
            stored = self.values[key].as_in_context(gradient.context)
        if gradient.stype == "default":
            stored = dense(stored)
        elif key in self._sparse_keys:
            # Some optimizers spare untouched rows only in row_sparse weights. They need all rows of one,
            # and tostype() drops those that are zero.
            stored = arrays.from_rows(np.arange(stored.shape[0]), dense(stored), stored)
            self._sparse_keys.remove(key)
        self.values[key] = stored


def dense(array: Any) -> Any:
    return array if array.stype == "default" else arrays.duplicate(array)


def take_rows(source: Any, row_ids: Any) -> Any:
    """These rows of `source`, as a row_sparse array. The numbers may repeat and be in any order."""
    ids = np.unique(row_ids.asnumpy().astype(np.int64))
    if not len(ids):
        return arrays.from_rows(ids, None, source)
    if not 0 <= ids[0] <= ids[-1] < source.shape[0]:
        raise ValueError(
            f"row_ids go from {ids[0]} to {ids[-1]}, but the value has rows 0 to {source.shape[0] - 1}."
        )
    with arrays.unrecorded():
        wanted = mx.nd.array(ids, source.context, np.int64)
        if source.stype == "row_sparse":
            return mx.nd.sparse.retain(source, wanted)
        return arrays.from_rows(ids, mx.nd.take(arrays.classic(source), wanted), source)
