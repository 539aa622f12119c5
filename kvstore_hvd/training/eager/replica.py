"""One rank's copy of a model whose framework has no engine, and whose script runs the optimizer itself."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Sequence
from typing import Any

from kvstore_hvd.collectives.checksums import checksums
from kvstore_hvd.collectives.handle import Handle
from kvstore_hvd.collectives.poll_result import PollResult
from kvstore_hvd.collectives.sync_points import Listener
from kvstore_hvd.training import joining
from kvstore_hvd.training.broadcasts import States
from kvstore_hvd.training.checks import ReplicaCheck, notice_same_data
from kvstore_hvd.training.eager.backward import BackwardSums, Gradients
from kvstore_hvd.training.eager.first_weights import FirstWeights, send_model
from kvstore_hvd.training.exchange import Exchange
from kvstore_hvd.training.parameters import Parameter, Role, Table
from kvstore_hvd.training.statistics import average_statistics

# A statistic with more elements is likely a constant, such as a mask, and is looked at only now and then.
_SMALL_STATISTIC = 16384
_NOT_FUSED = "not fused, as the script runs the optimizer"


class EagerReplica(Listener):
    """Starts from the lowest rank's values. After a backward pass, call `close` and then `finish`.

    `parameters` are the entries of `table` that are no buffers. `optimizers` has the states that a rank
    misses when it joins early. A failure is final, and `finish` raises it on every rank in the same pass.
    """

    def __init__(
        self,
        exchange: Exchange,
        table: Table,
        parameters: Container[Parameter],
        gradients: Gradients,
        optimizers: States,
        bucket_bytes: int | None,
        sent_once: Sequence[Parameter] = (),
    ) -> None:
        self.exchange, self._table, self._optimizers = exchange, table, optimizers
        table.adopt_orders(send_model(exchange, [*table, *sent_once], table.own_orders))
        # Only these must be equal. A rank's own batch may change a buffer, such as a count of tokens.
        self._weights = [each for each in table if each in parameters and each.role is Role.WEIGHT]
        self.first_weights = FirstWeights(exchange, table, self._weights)
        self._assigned: set[str] = set()  # keys that the script has set since the last poll
        self.sums = BackwardSums(exchange, table, parameters, gradients, bucket_bytes)
        self._check = ReplicaCheck(exchange, waits=True)
        self._statistics = [each for each in table if each.role is Role.STATISTIC]
        self._passes = object()
        self._vote: Handle | None = None
        exchange.communicator.runtime.summary.updates[exchange.space.label] = _NOT_FUSED
        self._begin()
        super().__init__(exchange.communicator, exchange.about("the replica"))

    def _begin(self) -> None:
        """Also after a join, as the ranks that joined have missed what the others agreed on."""
        self.exchange.communicator.next_number(self._passes)
        self.sums.plan({})
        # Averaging would round those that are equal. One that has ever differed is averaged in each pass.
        self._equal: dict[Parameter, int | None] = dict.fromkeys(self._statistics)
        self._equal.update(_checksums_of(self._statistics))

    def on_assigned(self, parameter: Parameter) -> None:
        """The script has set or loaded one of `parameters`, perhaps on this rank alone."""
        if self._check.is_on and parameter.role is Role.WEIGHT and not self.first_weights.is_open:
            self._assigned.add(parameter.key)

    def before_pass(self) -> None:
        if not self.exchange.communicator.calls[self._passes]:
            self._begin()

    def close(self) -> None:
        """Does not wait, so that all the models of one backward pass can go first."""
        number = self.exchange.communicator.next_number(self._passes)
        if self.communicator.size == 1 and not self.communicator.runtime.settings.force_exchange:
            return
        self.exchange.check()
        joining.count_step(self.exchange)
        notice_same_data(self.exchange, self._table)
        rarely = number & (number - 1) == 0
        looked_at = _checksums_of(self._equal, math.inf if rarely else _SMALL_STATISTIC)
        changed = {each.key: now for each, now in looked_at.items() if now != self._equal[each]}
        first = self.first_weights.note(self._weights) if self.first_weights.is_open else None
        assigned, self._assigned = sorted(self._assigned), set()
        self._vote = self.sums.close({"changed": changed, "first": first, "assigned": assigned})

    def finish(self, may_be_unused: bool, may_overwrite: bool) -> None:
        exchange = self.exchange
        with exchange.waiting():
            if self._vote:
                result: PollResult = self._vote.wait()
                self.sums.wait(result, may_be_unused, may_overwrite)
                self._note_changes(result)
                if self.first_weights.is_open:
                    self.first_weights.is_open = False
                    self.first_weights.follow(PollResult(0.0, result.on(lambda note: note["first"])))
                self._compare(result)
            differing = [each for each in self._statistics if each not in self._equal]
            for each in differing:
                each.unshare()
            average_statistics(exchange, differing)
        exchange.communicator.runtime.summary.count_step()

    def _compare(self, result: PollResult) -> None:
        # The script updates after a pass, so only the next one ends the step and shows its result.
        self._check.end_step(lambda: [each for each in self._weights if each.gradients()])
        self._check.begin_step()
        if assigned := {key for note, _ in result.notes for key in note["assigned"]}:
            self._check.compare_assigned(each for each in self._weights if each.key in assigned)

    def _note_changes(self, result: PollResult) -> None:
        for each in list(self._equal):
            now = {note["changed"].get(each.key) for note, _ in result.notes}
            if len(now) > 1:
                del self._equal[each]
            elif now != {None}:
                self._equal[each] = now.pop()

    def barrier_note(self) -> Any:
        is_due = self.first_weights.is_open and not self.exchange.space.failure
        return (self.sums.has_own_gradients, self.first_weights.note(self._table)) if is_due else None

    def after_barrier(self, notes: PollResult) -> None:
        # Under no_sync(), a script may train and exchange by itself, and the ranks then differ by right.
        if not all(note[0] for note, _ in notes.notes):
            self.first_weights.follow(PollResult(0.0, notes.on(lambda note: note[1])))

    def join_note(self) -> Any:
        self._check.skip_due()
        return joining.note(self.exchange)

    def after_join(self, notes: PollResult) -> None:
        if (source := joining.source_of(notes)) is None:
            return
        exchange, is_source = self.exchange, self.communicator.rank == source
        self.first_weights.is_open = False
        self._assigned.clear()
        with exchange.waiting():
            exchange.copy_parameters(source, self._table)
            own = self._optimizers.state() if is_source else None
            state = self.communicator.internal.broadcast_object(exchange.about("the states"), own, source)
        if not is_source:
            self._optimizers.restore(state, f"Rank {source}")


def _checksums_of(statistics: Iterable[Parameter], most_elements: float = math.inf) -> dict[Parameter, int]:
    arrays = {
        each: values[0]
        for each in statistics
        if (values := each.values()) and math.prod(values[0].shape) <= most_elements
    }
    return dict(zip(arrays, checksums(list(arrays.values()))))
