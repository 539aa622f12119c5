"""Gluon's stale gradients: those that backward has not written since the last step, on some ranks or all."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from kvstore_hvd.mx import arrays
from kvstore_hvd.mx.compat import data_of, gradients_of, is_fresh, set_fresh
from kvstore_hvd.training.exchange import Exchange
from kvstore_hvd.training.parameters import Parameter


class StaleGradients:
    def __init__(self, exchange: Exchange, in_key_order: dict[Parameter, Any]) -> None:
        self._exchange, self._params = exchange, in_key_order
        self._ignored = False  # in the last update
        self._may_be_summed = False  # the gradients hold an earlier step's sums unless backward wrote them

    def before_summing(self, ignore: bool | None) -> None:
        """allreduce_grads() passes None: it is not told, so it goes by the last update."""
        if self._ignored if ignore is None else ignore:
            # A stale gradient holds the last sum, which every rank would add again.
            for param in self._params.values():
                for data, gradient in zip(data_of(param) or (), gradients_of(param) or ()):
                    if param.grad_req == "write" and not is_fresh(data):
                        arrays.zero(gradient)
            self._may_be_summed = False

    def before_update(self, ignore: bool) -> None:
        """A gradient that is fresh on any rank is applied on all."""
        if ignore:
            trained = [each for each in self._params if each.gradients()]
            fresh = [list(map(is_fresh, data_of(self._params[each]))) for each in trained]
            counts = self._exchange.count("the stale gradients", [(sum(f), len(f) - sum(f)) for f in fresh])
            mixed = [each for each, count in zip(trained, counts) if count.all()]
            if mixed and self._may_be_summed:
                self._exchange.fail(
                    f"The gradients of {', '.join(repr(each.name) for each in mixed)} were stale on some "
                    "ranks when allreduce_grads() summed them, so the sums hold old values. "
                    "Pass ignore_stale_grad=True to every update(), from the first on."
                )
            self.mark(mixed, fresh=True)
        self._ignored, self._may_be_summed = ignore, True

    def take_fresh(self, trained: list[Parameter], ignore: bool) -> list[Parameter]:
        """Those to update, which are stale from now on."""
        fresh = [each for each in trained if all(map(is_fresh, data_of(self._params[each])))]
        if len(fresh) < len(trained) and not ignore:
            stale = ", ".join(f"`{each.name}`" for each in trained if each not in set(fresh))
            raise UserWarning(
                f"Gradient of Parameter {stale} has not been updated by backward since last `step`. "
                "If the model is meant to use only some parameters, call step with ignore_stale_grad=True."
            )
        self.mark(fresh, fresh=False)
        return fresh

    def mark(self, parameters: Iterable[Parameter], fresh: bool) -> None:
        for each in parameters:
            for array in data_of(self._params[each]):
                set_fresh(array, fresh)
