"""The step of a model whose framework has an engine: sum, vote, update, check."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

from kvstore_hvd._native import Numbers, hold_until_given
from kvstore_hvd.collectives.poll_result import PollResult
from kvstore_hvd.collectives.sync_points import Listener
from kvstore_hvd.training import joining
from kvstore_hvd.training.buckets import Buckets, Trained
from kvstore_hvd.training.checks import ReplicaCheck, are_equal, notice_same_data
from kvstore_hvd.training.exchange import Exchange
from kvstore_hvd.training.first_weights import FirstWeights
from kvstore_hvd.training.parameters import Parameter, Role, Table
from kvstore_hvd.training.protocol import Decision, Names, State, Vote
from kvstore_hvd.training.statistics import RunningStatistics
from kvstore_hvd.training.updates.fused import FusedUpdates, Fusible
from kvstore_hvd.training.updates.optimizer import Dependence
from kvstore_hvd.training.updates.shards import Shards
from kvstore_hvd.training.updates.shared import SharedOptimizer
from kvstore_hvd.training.voting import Voting


class Replica(Listener):
    """One rank's copy of a model. Its front end calls `first_weights.start` once, and for each step `update`,
    perhaps after `sum_gradients`. A failure is final: every later call raises it, on every rank.

    With `whole_model` the running statistics are averaged, and the checks cover what is not trained.
    Without, as in Horovod, those are each rank's own once training has begun.
    """

    def __init__(
        self,
        exchange: Exchange,
        table: Table,
        optimizer: Fusible,
        whole_model: bool,
        groups: int = 0,
        on_sent: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(exchange.communicator, exchange.about("the replica"))
        self.exchange, self.table, self.whole_model, self.groups = exchange, table, whole_model, groups
        self.first_weights = FirstWeights(exchange, table, on_sent)
        self._on_sent = on_sent
        self._check = ReplicaCheck(exchange)
        labels = {each.key: each.label for each in table}
        names = Names(exchange.space.label, lambda key: labels.get(key, "a parameter"), optimizer.title_of)
        self._voting = Voting(exchange, "the step", names, self._check.end_step)
        self.shared = SharedOptimizer(exchange, self._voting, optimizer)
        self._fused = FusedUpdates(exchange, optimizer)
        self._statistics = [each for each in table if each.role is Role.STATISTIC]
        self._running = RunningStatistics(exchange, self._statistics)
        self._summary = exchange.communicator.runtime.summary
        self._trained: Trained | None = None
        self._assigned: set[str] = set()  # keys that the script has set since the last vote
        self._is_first_step = False
        self._draws_noise: bool | None = None  # None until an update has shown it
        for each in table:
            each.usage.replicas[self] = each
            each.usage.latest_replica = self

    def __deepcopy__(self, memo: object) -> Replica:
        return self  # copying a Module reaches its replica, but the copy takes no part in it

    @property
    def is_summed(self) -> bool:
        """Whether `sum_gradients` has been called and no update has followed."""
        return self._voting.state is State.SUMMED

    @property
    def shards(self) -> Shards | None:
        """Where the optimizer's states are kept, if the job asks for sharding."""
        return self._fused.shards

    def on_assigned(self, parameter: Parameter) -> None:
        """The script has set or loaded it, perhaps on this rank alone."""
        if self.first_weights.is_open:
            self.first_weights.on_assigned(parameter.key)
        elif self._check.is_on and parameter.role is Role.WEIGHT:
            self._assigned.add(parameter.key)

    def trained(self) -> Trained:
        """Cached, and rebuilt after a freeze, cast or move. Raises if the model has failed."""
        self.exchange.check()
        self.first_weights.agree_on_orders()
        if not (self._trained and self._trained.is_current()):
            self._trained = Trained(self.exchange, self.table, self.groups)
        return self._trained

    def sum_gradients(self, trained: Trained) -> None:
        """Begins a step, and returns at once. A rank that then leaves out the update abstains."""
        self._begin_step(trained)
        trained.buckets().sum()

    def skip_update(self) -> None:
        """For sums that have overflowed, as they have on every rank."""
        self._voting.abstain()
        self._summary.count_step()

    def update(self, trained: Trained, batch_size: float | None, summed: bool, **stale: Any) -> None:
        """Ends a step. `stale` has the fields of a Vote on gradients that some ranks may not have computed.

        Returns at once if all updates are fused and planned. Otherwise it waits for the other ranks'
        scripts, though for no computation. Either way the ranks make the same exchanges.
        """
        if not (summed and self.is_summed):
            self._begin_step(None if summed else trained)
        fused, per_batch = self._fused, batch_size is not None
        assigned, self._assigned = sorted(self._assigned), set()
        vote = self.shared.vote(per_batch, trained=trained.keys, assigned=assigned, **stale)
        size = 1.0 if batch_size is None else batch_size
        if not stale and vote.loaded is None and fused.covers(trained.buckets()):
            self._update_at_once(trained, vote, size, summed)
        else:
            self._wait_and_update(
                trained, vote._replace(can_fuse=not fused.obstacle()), size, per_batch, summed
            )
        self._check.end_step(self._compared)
        self._summary.count_step()

    def save_states(self, path: str | os.PathLike[str], with_optimizer: bool) -> None:
        if self.whole_model:  # Horovod's scripts may save after hvd.shutdown()
            self.exchange.check()
        self.shared.save(path, with_optimizer)

    def _begin_step(self, to_sum: Trained | None) -> None:
        if self.is_summed:
            self._summary.count_step()
        is_first = self._voting.state is State.NEW
        self._voting.begin_step()
        self._check.compare_late()
        self._check.begin_step()
        joining.count_step(self.exchange)
        self._is_first_step = self.first_weights.is_open
        self.first_weights.before_step()
        if to_sum:
            notice_same_data(self.exchange, to_sum.parameters)
        if self.whole_model:
            self._running.average()
        elif is_first:
            for each in self._statistics:
                each.usage.is_own = True

    def _compared(self) -> list[Parameter]:
        """Without the statistics, which a pass may have changed since they were averaged."""
        return [p for p in self.table if p.gradients() or (self.whole_model and p.role is Role.WEIGHT)]

    def _update_at_once(self, trained: Trained, vote: Vote, batch_size: float, summed: bool) -> None:
        numbers, counted = Numbers(), self._fused.count_update(vote.settings)
        step, buckets = self._check.steps[""], self._fused.buckets
        # Another rank may have set one of these, which only the decision will tell.
        compared = trained.frozen if self.whole_model and self._check.is_on else ()
        frozen = {each: values[0] for each in compared if (values := each.values())}

        def give(decision: Decision | None) -> None:
            if not numbers.are_given():
                failure = self.exchange.space.failure
                numbers.give(b"" if failure or not decision else counted.numbers(decision), failure)

        def outcome(decision: Decision) -> tuple[Numbers, bytes] | None:
            return None if decision.checked else (numbers, counted.numbers(decision))

        def on_decision(decision: Decision | None) -> None:
            if not (decision and decision.checked):
                return give(decision)
            held = frozen | {p: w for each in buckets.values() for p, w in each.weights.items()}
            weights = {
                p: w for p, w in held.items() if p.key in decision.checked and self.exchange.is_dense(w)
            }
            waiters = numbers, len(buckets) + bool(frozen)
            return self._check.compare_held(weights, step, waiters, lambda: give(decision))

        fused_vote = vote._replace(can_fuse=True, rates=counted.rates)
        self.shared.cast_later(fused_vote, batch_size, on_decision, outcome)
        if frozen:
            hold_until_given(list(frozen.values()), numbers)
        self._fused.start(numbers, summed)

    def _wait_and_update(
        self, trained: Trained, vote: Vote, size: float, per_batch: bool, summed: bool
    ) -> None:
        fused, optimizer = self._fused, self.shared.optimizer
        if not (summed or fused.may_shard):  # another rank may want to read the sums before it votes
            trained.buckets().sum()
            summed = True
        decision = self._voting.cast_and_wait(vote, size)
        self.shared.follow(vote, decision)
        if self._is_first_step and decision.all_wait and decision.leader != self.communicator.ranks[0]:
            # The root has joined, perhaps before its deferred parameters had values to send.
            self.exchange.copy_parameters(decision.leader, self.table)
        if decision.checked:
            self._check.compare_assigned(each for each in self._compared() if each.key in decision.checked)
        rest: Sequence[Parameter] = [each for each in trained.parameters if each.key not in decision.skipped]
        if rest:
            rest = self._run_fused(rest, trained.buckets(rest), decision, summed)
        optimizer.apply(rest, decision.batch_size if per_batch else None)
        if rest and decision.all_wait and self.communicator.size > 1 and self._is_noisy(rest):
            self.exchange.copy_parameters(decision.leader, rest)

    def _run_fused(
        self, parameters: Sequence[Parameter], buckets: Buckets, decision: Decision, summed: bool
    ) -> list[Parameter]:
        """Returns those that are left to the framework's own code."""
        fused = self._fused
        if decision.fuses:
            fused.overrule()
        if not fused.is_planned(buckets):
            self._summary.updates[self.exchange.space.label] = fused.plan(parameters, buckets)
        if fused.buckets:
            numbers = Numbers()
            numbers.give(fused.count_update().numbers(decision))
            fused.start(numbers, summed)
        if not summed:
            buckets.sum(except_for=fused.buckets)
        return fused.rest

    def _is_noisy(self, updated: Sequence[Parameter]) -> bool:
        """The first result of an optimizer of the script's own shows whether it draws random numbers."""
        dependence = self.shared.optimizer.dependence
        if dependence is Dependence.UNKNOWN and self._draws_noise is None:
            self._draws_noise = not are_equal(self.exchange, "the first update", updated)
        return dependence is Dependence.NOISE or (
            dependence is Dependence.UNKNOWN and bool(self._draws_noise)
        )

    def join_note(self) -> Any:
        self._check.skip_due()
        self._draws_noise = None
        return joining.note(self.exchange)

    def after_join(self, notes: PollResult) -> None:
        if (source := joining.source_of(notes)) is not None:
            self.first_weights.close()
            joining.hand_over(self.exchange, source, self.table, self.shared)
            self.shared.is_first = False
            self._assigned.clear()
            self._on_sent()
