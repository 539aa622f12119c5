"""The parameters that are being trained. Working these out is too slow for every step, so it is kept."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from kvstore_hvd.training.buckets import Buckets
from kvstore_hvd.training.exchange import Exchange
from kvstore_hvd.training.parameters import Parameter, Table


def are_same(objects: Sequence[Any], others: Sequence[Any]) -> bool:
    return len(objects) == len(others) and all(map(operator.is_, objects, others))


class Trained:
    """It holds until the script freezes, casts or moves a parameter."""

    def __init__(self, exchange: Exchange, table: Table, groups: int) -> None:
        self._exchange, self._table, self._groups = exchange, table, groups
        self.parameters = [each for each in table.in_update_order if each.gradients()]
        self.keys = sorted(each.key for each in self.parameters)
        self._basis = self._present_basis()
        self._all: Buckets | None = None
        self._some: tuple[list[Parameter], Buckets] | None = None

    def holds(self) -> bool:
        return are_same(self._basis, self._present_basis())

    def buckets(self, chosen: Sequence[Parameter] | None = None) -> Buckets:
        if chosen is None or chosen == self.parameters:
            self._all = self._all or self._fill(self.parameters)
            return self._all
        if not self._some or self._some[0] != chosen:
            self._some = list(chosen), self._fill(chosen)
        return self._some[1]

    def _fill(self, chosen: Sequence[Parameter]) -> Buckets:
        wanted = set(chosen)
        return Buckets(
            self._exchange, [each for each in self._table.in_layer_order if each in wanted], self._groups
        )

    def _present_basis(self) -> list[Any]:
        basis = [self._exchange.codec, self._table.in_layer_order]
        for each in self._table.in_update_order:
            if gradients := each.gradients():
                basis += gradients
                basis += each.values() or ()
        return basis
