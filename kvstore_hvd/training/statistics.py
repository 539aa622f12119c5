"""Averages running statistics, such as BatchNorm's, over the devices and the ranks that have not joined."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from typing import Any

from kvstore_hvd._native import matches_snapshot, take_snapshot
from kvstore_hvd.collectives import dlpack
from kvstore_hvd.collectives.communicator import Result
from kvstore_hvd.control.operation import DType, Kind, Operation, Reduction
from kvstore_hvd.training.exchange import Exchange
from kvstore_hvd.training.parameters import Parameter

_AVERAGE = Operation(Kind.ALLREDUCE, Reduction.AVERAGE_OF_ACTIVE, grouped=True)
_FLOATS = {DType.float16, DType.bfloat16, DType.float32, DType.float64}


class RunningStatistics:
    """For a framework whose arrays keep their type and device, so that their groups can be kept too."""

    def __init__(self, exchange: Exchange, statistics: list[Parameter]) -> None:
        self._exchange, self._statistics = exchange, statistics
        self._getters = [each.values for each in statistics]
        self._kept: tuple[list[Any], list[list[Any]]] | None = None  # a snapshot, and its groups

    def average(self) -> None:
        if self._kept and matches_snapshot(self._getters, self._kept[0]):
            _average_groups(self._exchange, self._kept[1])
        else:
            groups = average_statistics(self._exchange, self._statistics)
            self._kept = None if groups is None else (take_snapshot(self._getters), groups)


def average_statistics(exchange: Exchange, statistics: Iterable[Parameter]) -> list[list[Any]] | None:
    """In place. Returns the arrays as they were grouped, unless some are on several devices."""
    arrays, items = exchange.arrays, [values for each in statistics if (values := each.values())]
    firsts = [values[0] for values in items]
    if sum(map(len, items)) == len(items) and _are_floats_on_one_device(firsts):
        _average_groups(exchange, [firsts])
        return [firsts]
    items = [each for each in items if arrays.is_float(each[0])]
    means = [each[0] if len(each) == 1 else arrays.divide(arrays.add(each), len(each)) for each in items]
    by_device: dict[int, list[Any]] = {}
    for mean in means:
        by_device.setdefault(arrays.describe(mean)[1], []).append(mean)
    _average_groups(exchange, by_device.values())
    several = [(mean, copies) for mean, copies in zip(means, items) if len(copies) > 1]
    for mean, copies in several:
        for each in copies:
            arrays.copy_into(mean, each)
    return None if several else list(by_device.values())


def _are_floats_on_one_device(values: list[Any]) -> bool:
    """As far as one native call can tell."""
    taken = dlpack.take_in(values, True) if values else None
    return taken is not None and _FLOATS.issuperset(array("q", taken[1])[3::5])


def _average_groups(exchange: Exchange, groups: Iterable[list[Any]]) -> None:
    for number, group in enumerate(groups):
        name = f"{exchange.about('the running statistics')} ({number})"
        exchange.communicator.internal.run(name, _AVERAGE, 0, group, Result.IN_PLACE, on_stream=True)
