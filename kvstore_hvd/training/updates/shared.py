"""Keeps an optimizer's settings and states equal on all ranks, by the decisions of the steps."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from kvstore_hvd.collectives.poll_result import PollResult
from kvstore_hvd.training.exchange import Exchange
from kvstore_hvd.training.protocol import SCHEDULE, Decision, Settings, Vote
from kvstore_hvd.training.updates.optimizer import Optimizer
from kvstore_hvd.training.voting import Outcome, Voting


class SharedOptimizer:
    """The optimizer itself changes only on the script's thread, at calls that wait for the decisions."""

    def __init__(self, exchange: Exchange, voting: Voting, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.is_first = True  # until this rank has voted
        self.loaded: int | None = None  # the fingerprint of states that no other rank has heard of
        self._exchange, self._voting = exchange, voting
        self._unadopted: tuple[Settings, Settings] | None = None  # this rank's latest, and the decided ones

    def vote(self, per_batch: bool, **fields: Any) -> Vote:
        optimizer = self.optimizer
        fields.update(time=self._voting.time, is_first=self.is_first, loaded=self.loaded)
        return Vote(optimizer.name, optimizer.settings(per_batch), **fields)

    def follow(self, vote: Vote, decision: Decision) -> None:
        """After a step has waited: take the states and settings that were decided."""
        exchange, leads = self._exchange, self._exchange.communicator.rank == decision.leader
        self.is_first, self.loaded, self._unadopted = False, None, None
        if decision.states_from is not None:
            return self.take_states(decision.states_from)
        if decision.mixed_keys:
            return None
        changes = _changes(vote.settings, decision.settings)
        if SCHEDULE in decision.differing and decision.all_wait:
            note = self.optimizer.export_schedule() if leads else b""
            with exchange.waiting():
                sent: PollResult = exchange.communicator.internal.poll(
                    exchange.about("the schedule"), note
                ).wait()
            if sent.notes[0][0] and not leads:
                changes[SCHEDULE] = sent.notes[0][0]
        return self.optimizer.adopt(changes)

    def cast_later(
        self, vote: Vote, batch_size: float, then: Callable[[Decision | None], None], outcome: Outcome
    ) -> None:
        """For a fused step, which takes the decided settings without the optimizer; see `catch_up`."""

        def remember(decision: Decision | None) -> None:
            self._unadopted = decision and (vote.settings, decision.settings)
            then(decision)

        self._voting.cast(vote, batch_size, remember, outcome)

    def catch_up(self) -> None:
        """Before the script looks at the optimizer: adopt what fused steps have decided.

        Settings that the script has changed since stay. Waits until all ranks have reached those steps.
        """
        self._voting.wait()
        if self._unadopted:
            (own, decided), self._unadopted = self._unadopted, None
            now = self.optimizer.settings(False) | self.optimizer.settings(True)
            changes = _changes(own, decided).items()
            self.optimizer.adopt({each: value for each, value in changes if now.get(each) == own.get(each)})

    def forget(self) -> None:
        """Before all ranks restore one state, which replaces whatever each has loaded or has yet to adopt."""
        self.catch_up()
        self.loaded = None

    def take_states(self, source: int) -> None:
        """All ranks call this. States, counts and settings become those of rank `source`."""
        exchange, is_source = self._exchange, self._exchange.communicator.rank == source
        self.forget()
        state = self.optimizer.state() if is_source else None
        with exchange.waiting():
            state = exchange.communicator.internal.broadcast_object(
                exchange.about("the states"), state, source
            )
        if not is_source:
            self.optimizer.restore(state, f"Rank {source}")

    def save(self, path: str | os.PathLike[str], with_optimizer: bool) -> None:
        """One rank may call this alone, like `load`."""
        self.catch_up()
        self.optimizer.save(path, with_optimizer)

    def load(self, path: str | os.PathLike[str]) -> None:
        self.catch_up()
        before = self.optimizer.fingerprint()
        self.optimizer.load(path)
        if (after := self.optimizer.fingerprint()) != before:
            self.loaded = after


def _changes(own: Settings, decided: Settings) -> Settings:
    """Without the schedule, of which these have only a description. A multiplier that is missing is 1."""
    wanted = {each: 1.0 for each in own if each[1] is not None} | decided
    return {each: value for each, value in wanted.items() if each != SCHEDULE and value != own.get(each)}
