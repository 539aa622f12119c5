"""Which gradients travel together, and in which order they are handed over."""

from __future__ import annotations

import math
import operator
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from kvstore_hvd._native import HeldArrays, matches_snapshot, take_snapshot
from kvstore_hvd.control.operation import CPU, DType
from kvstore_hvd.training.exchange import Exchange
from kvstore_hvd.training.parameters import Parameter, Role, Table

# Small enough to leave while backward goes on, and large enough that its engine op and round cost little.
_HOST_BUCKET_BYTES = 2**20
_GPU_BUCKET_BYTES = 32 * 2**20
_RIDERS = 16  # a tensor this many times smaller, such as a bias, always fits


class Bucket:
    """One operation: the gradients of neighbouring layers, each on its first device."""

    def __init__(self, exchange: Exchange, parameters: Sequence[Parameter], key: Any) -> None:
        self._exchange, self.parameters, self.key = exchange, parameters, key
        self.label = label_of(parameters)
        self.priority = max(each.priority for each in parameters)
        copies: list[Any] = [each.gradients() for each in parameters]
        self.gradients = [each[0] for each in copies]
        self.held = HeldArrays(self.gradients)
        self._residuals = exchange.codec.residuals([each.key for each in parameters], self.gradients)
        self._names = [repr(each.key) for each in parameters]
        self._on_several = [each for each in copies if len(each) > 1]

    def sum(self, update: Any = None) -> None:
        """In place, over devices and ranks. `update` is for `Communicator.push`."""
        self.add_devices()
        exchange, residuals = self._exchange, self._residuals
        low_rank = exchange.codec.count_sum(self._names) if residuals else 0
        exchange.sum_group(self.key, self.held, self.priority, self.label, low_rank, update, residuals)
        for first, *others in self._on_several:
            for array in others:
                exchange.arrays.copy_into(first, array)

    def add_devices(self) -> None:
        for copies in self._on_several:
            self._exchange.arrays.copy_into(self._exchange.arrays.add(copies), copies[0])


class Buckets:
    """With `groups`, there are that many. Otherwise size decides, but with `singly` each has one tensor."""

    def __init__(
        self, exchange: Exchange, in_layer_order: Sequence[Parameter], groups: int, singly: bool = False
    ) -> None:
        self._exchange = exchange
        together, apart, sparse = [], [], []
        for parameter in in_layer_order:
            gradients = parameter.gradients() or []
            on_gpus = len(gradients) > 1 and any(exchange.arrays.describe(g)[1] != CPU for g in gradients)
            if not exchange.is_dense(gradients[0]):
                sparse.append(parameter)
            elif on_gpus or exchange.codec.applies_to(gradients[0]):
                apart.append(parameter)
            else:
                together.append(parameter)
        self.apart = apart + sparse  # sparse sums block, so they go last
        if groups and together:
            places = np.array_split(range(len(together)), min(groups, len(together)))
            parts = [together[each[0] : each[-1] + 1] for each in places]
        else:
            firsts = {each: (each.gradients() or [])[0] for each in together}
            parts = by_size(exchange, firsts, 0 if singly else None)
        # By their numbers, buckets meet and fail even if the ranks have filled them differently.
        self.together = [
            Bucket(exchange, part, _name_of(part) if singly or len(part) == 1 else f"bucket {number}")
            for number, part in enumerate(parts)
        ]

    def sum(self, except_for: Container[Bucket] = ()) -> None:
        for bucket in reversed(self.together):  # as backward makes them
            if bucket not in except_for:
                bucket.sum()
        for each in self.apart:
            gradients = each.gradients() or []
            self._exchange.sum(each.key, gradients, gradients, each.priority, each.label)


class Trained:
    """The parameters that have gradients, and their buckets. Too slow to work out in every step."""

    def __init__(self, exchange: Exchange, table: Table, groups: int) -> None:
        self._exchange, self._table, self._groups = exchange, table, groups
        self.parameters = [each for each in table.in_update_order if each.gradients()]
        self.frozen = [each for each in table if each.role is Role.WEIGHT and not each.gradients()]
        self.keys = sorted(each.key for each in self.parameters)
        self._getters = [each.gradients for each in table] + [each.values for each in self.parameters]
        self._codec, self._snapshot = exchange.codec, take_snapshot(self._getters)
        self._all = self._fill(self.parameters)
        self._some: tuple[Sequence[Parameter], Buckets] = self.parameters, self._all

    def is_current(self) -> bool:
        """False after the script has frozen, cast or moved a parameter."""
        return self._codec is self._exchange.codec and matches_snapshot(self._getters, self._snapshot)

    def buckets(self, chosen: Sequence[Parameter] | None = None) -> Buckets:
        if chosen is None or chosen == self.parameters:
            return self._all
        if self._some[0] != chosen:
            self._some = chosen, self._fill(chosen)
        return self._some[1]

    def _fill(self, chosen: Sequence[Parameter]) -> Buckets:
        wanted = set(chosen)
        in_layer_order = [each for each in self._table.in_layer_order if each in wanted]
        return Buckets(self._exchange, in_layer_order, self._groups)


def are_same(objects: Sequence[Any], others: Sequence[Any]) -> bool:
    return len(objects) == len(others) and all(map(operator.is_, objects, others))


def by_size(
    exchange: Exchange,
    like: Mapping[Parameter, Any],
    most: int | None = None,
    host_bytes: int = _HOST_BUCKET_BYTES,
    types: Mapping[Parameter, str] | None = None,
) -> list[list[Parameter]]:
    """Neighbours of one type and device, in parts of `most` bytes, or by default of what suits the device.

    Each gradient is like the array given for it, unless `types` names another type.
    """
    arrays, settings, parts = exchange.arrays, exchange.communicator.runtime.settings, []
    # A fixed payload is the number of a step's tensors.
    threshold = 0 if settings.fixed_payload else settings.fusion_threshold
    filling: dict[tuple[str, int], tuple[list[Parameter], int]] = {}  # by type and device
    for parameter, array in like.items():
        (shape, dtype), device = arrays.layout_of(array), arrays.describe(array)[1]
        dtype = types[parameter] if types else dtype
        nbytes = math.prod(shape) * DType[dtype].itemsize
        suitable = host_bytes if device == CPU else _GPU_BUCKET_BYTES
        limit = min(threshold, suitable if most is None else most)
        part, filled = filling.get((dtype, device), ([], 0))
        rides = nbytes * _RIDERS < limit and len(part) == 1
        if not part or (filled + nbytes >= limit and not rides):
            part, filled = [], 0
            parts.append(part)
        part.append(parameter)
        filling[dtype, device] = part, filled + nbytes
    return parts


def label_of(part: Sequence[Parameter]) -> str:
    return part[0].label if len(part) == 1 else f"{part[0].label} to '{part[-1].name}'"


def _name_of(part: list[Parameter]) -> Any:
    return part[0].key if len(part) == 1 else f"{part[0].key} to {part[-1].key}"
