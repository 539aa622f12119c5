"""The training step: begin, sum, agree, update, finish."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from kvstore_hvd.training.agreement import Agreement
from kvstore_hvd.training.buckets import sum_in_buckets
from kvstore_hvd.training.drift import DriftWatch, compare
from kvstore_hvd.training.exchange import Exchange
from kvstore_hvd.training.first_weights import FirstWeights
from kvstore_hvd.training.parameters import Parameter, Role, Table
from kvstore_hvd.training.same_data import notice_same_data
from kvstore_hvd.training.update import Nature, Update


class Replica:
    """One rank's copy of a model. A step calls `sum_gradients`, `agree`, `update` and `finish`.

    With `first_weights` the whole model is kept equal, its running statistics too. Without, as in Horovod,
    the script sends the first weights and only what is trained is kept equal.
    """

    def __init__(
        self,
        exchange: Exchange,
        table: Table,
        update: Update,
        first_weights: FirstWeights | None = None,
        groups: int = 0,
    ) -> None:
        self.exchange, self.table, self.optimizer, self.first_weights = exchange, table, update, first_weights
        self.agreement = Agreement(exchange, table, update)
        self.groups = groups
        self._statistics = [each for each in table if first_weights and each.role is Role.STATISTIC]
        self._drift = DriftWatch(exchange)
        self._alone = exchange.communicator.size == 1
        self._beginnings = object()
        self._unequal_passes: set[int] = set()  # of `step_apart`, in which the ranks keep their own settings
        self._draws_noise: bool | None = False  # None until the next update has shown it

    def __deepcopy__(self, memo: object) -> Replica:
        return self  # copying a net reaches its trainer, but the copy takes no part in it

    def trained(self) -> list[Parameter]:
        return [each for each in self.table.in_update_order if each.gradients()]

    def begin(self) -> None:
        """Further calls in the same step do nothing."""
        self.exchange.check()
        if self.first_weights:
            self.first_weights.before_step()
        # The count starts again after a join, which may bring in a rank that has taken no step.
        if not self._alone and self.exchange.communicator.next_number(self._beginnings) == 0:
            met = self.agreement.meet()
            if met and self.table and self.optimizer.nature is Nature.UNKNOWN:
                self._draws_noise = None
            if self.first_weights:
                self.first_weights.at_first_step(may_wait=met)

    def sum_gradients(self) -> None:
        self.begin()
        notice_same_data(self.exchange, self.trained)
        trained = [each for each in self.table.in_layer_order if each.gradients()]
        sum_in_buckets(self.exchange, trained, self.groups)

    def agree(self, batch_size: float = 1.0) -> float:
        """Returns the batch size to use. It waits for the other ranks' scripts, but for no computation.

        It comes after the sums are handed over, as another rank may want to read them before it gets here.
        """
        self.begin()
        return batch_size if self._alone else self.agreement.agree(batch_size, self.trained())

    def update(self, parameters: Sequence[Parameter]) -> None:
        probing = self._draws_noise is None and bool(parameters)
        equal_before = probing and self._are_equal(parameters)
        self.optimizer.apply(parameters)
        if probing:
            self._draws_noise = equal_before and not self._are_equal(parameters)
        if self._draws_noise or self.optimizer.nature is Nature.NOISY:
            self._follow_leader(parameters)

    def finish(self) -> None:
        if statistics := [
            v for each in self._statistics if (v := each.values()) and self.exchange.arrays.is_float(v[0])
        ]:
            self.exchange.average("the running statistics", statistics)
        self._drift.after_step(
            lambda: [each for each in self.table if self.first_weights or each.gradients()]
        )

    def step_apart(
        self,
        parameters: Sequence[Parameter],
        sum_gradients: Callable[[], None] | None = None,
        apply: Callable[[], None] | None = None,
    ) -> None:
        """A step for parameters that are not in the table, as the caller never shows the whole model.

        The ranks may bring them in different orders. They agree once in each pass over them, and if the
        result can depend on the order, on chance or on unequal settings, the leader's is copied.
        """
        self.begin()
        communicator, passes = self.exchange.communicator, self.exchange.about("the passes")
        updates = max(communicator.next_number((passes, each.key)) for each in parameters)
        pure = self.optimizer.nature is Nature.PURE
        if updates >= communicator.calls[passes] or not pure:
            communicator.calls[passes] = updates + 1
            keys = [each.key for each in parameters]
            if not self._alone and not self.agreement.agree_apart(keys):
                self._unequal_passes.add(updates)
        sum_gradients() if sum_gradients else sum_in_buckets(self.exchange, parameters, self.groups)
        apply() if apply else self.optimizer.apply(parameters)
        if not pure or updates in self._unequal_passes:  # sparse sums block, so they are in one order already
            noisy = self.optimizer.nature is Nature.NOISY
            self._follow_leader(
                [p for p in parameters if noisy or all(map(self.exchange.is_dense, p.values() or ()))]
            )
        for parameter in parameters:
            self._drift.after_step(lambda each=parameter: [each], f" on {parameter.key!r}")  # type: ignore[misc]

    def save_states(self, path: str | os.PathLike[str], with_optimizer: bool) -> None:
        """No other rank takes part, as in `load_states`."""
        self.exchange.check()
        self.optimizer.save(path, with_optimizer)

    def load_states(self, path: str | os.PathLike[str]) -> None:
        with self.agreement.loading():
            self.optimizer.load(path)

    def _are_equal(self, parameters: Sequence[Parameter]) -> bool:
        return not any(compare(self.exchange, "the first update", parameters).values())

    def _follow_leader(self, parameters: Sequence[Parameter]) -> None:
        for each in [] if self._alone else parameters:
            if copies := each.values():
                self.exchange.copy_from(self.agreement.leader, repr(each.key), copies)
