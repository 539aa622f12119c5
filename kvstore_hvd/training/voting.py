"""Carries one model's ballots between the protocol and the other ranks."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from kvstore_hvd._native import Forecast, Numbers
from kvstore_hvd.collectives.handle import Handle
from kvstore_hvd.collectives.poll_result import PollResult
from kvstore_hvd.collectives.sync_points import BROADCASTS, Listener
from kvstore_hvd.control.names import mask_of
from kvstore_hvd.log import logger
from kvstore_hvd.process import waits
from kvstore_hvd.training.exchange import Exchange
from kvstore_hvd.training.protocol import FINAL, Cast, Decision, Names, State, Vote, Voter

# A step that has summed owes the other ranks a ballot, even if the script drops its model.
_owing: set[Voting] = set()


# The numbers that a step's updates wait for and their values, if those are all that follows from a decision.
Outcome = Callable[[Decision], "tuple[Numbers, bytes] | None"]


class _Receipt(NamedTuple):
    then: Callable[[Decision | None], None]
    outcome: Outcome | None


class Voting(Listener):
    """The script's thread casts ballots, and the coordinator's counts them.

    A vote with an outcome comes with a forecast: that all ranks vote alike. If they do, the updates need no
    Python, and the votes are counted at the script's next call.

    An error in a decision fails the exchange's name space. `on_abstention` runs on the script's thread.
    """

    def __init__(
        self, exchange: Exchange, purpose: str, names: Names, on_abstention: Callable[[], None]
    ) -> None:
        self._exchange, self._name, self._names = exchange, exchange.about(purpose), names
        super().__init__(exchange.communicator, self._name)
        self._on_abstention = on_abstention
        self._voter = Voter(names)
        self._lock = threading.Lock()
        self._turn = threading.RLock()  # among the script's threads
        self._is_midway = False  # see `_in_one_go`
        self._poll: Handle | None = None  # the latest
        self._is_polling = False
        self._foreseen: tuple[Forecast, PollResult] | None = None  # of that poll, until it is withdrawn
        self._members = mask_of(exchange.communicator.ranks)
        self._undecided = 0  # votes whose callbacks have not returned
        self._warned: set[str] = set()

    @property
    def state(self) -> State:
        return self._voter.state

    @property
    def time(self) -> int:
        return self.communicator.calls[BROADCASTS]

    def join_note(self) -> None:
        """Ranks that stood in have missed decisions, and owe no ballot."""
        _owing.discard(self)
        self._in_one_go(self._end_forecast)
        self._voter = Voter(self._names)

    def begin_step(self) -> None:
        """A step that has summed and not updated ends here, with an abstention."""
        if self._is_midway and self.communicator.size == 1:  # nothing awaits the ballot that was cut off
            self._voter, self._is_midway = Voter(self._names), False
        self.abstain()
        if not self._in_one_go(self._begin_step):
            self._exchange.fail(self._interruption())
        _owing.add(self)

    def abstain(self, until: float = FINAL) -> None:
        if until == FINAL or self._exchange.space.failure:
            _owing.discard(self)
        if self.state is State.SUMMED and not self._exchange.space.failure:
            if self._in_one_go(self._abstain, until):
                self._on_abstention()
            else:
                self._exchange.space.fail(self._interruption())

    def before_broadcast(self) -> None:
        self.abstain(float(self.time))

    def before_leaving(self) -> None:
        self.abstain()

    def cast(
        self,
        vote: Vote,
        batch_size: float,
        then: Callable[[Decision | None], None],
        outcome: Outcome | None = None,
    ) -> None:
        """Returns at once. `then` gets the decision, or None if the model has failed, and must not block."""
        _owing.discard(self)
        if not self._in_one_go(self._vote, vote, batch_size, _Receipt(then, outcome)):
            self._exchange.fail(self._interruption())

    def cast_and_wait(self, vote: Vote, batch_size: float) -> Decision:
        """Waits for the other ranks' scripts, though for no computation. Raises if the model fails."""
        decisions: list[Decision | None] = []
        self.cast(vote, batch_size, decisions.append)
        self.wait()
        self._exchange.check()
        assert decisions[0]
        return decisions[0]

    @waits.blocking_call(
        "a training step",
        "Every rank must take the same steps. Steps that wait, such as a trainer's first or one whose update "
        "is not fused, must also go in the same order. If one rank alone sets a store's optimizer, init() "
        "the keys, or call barrier() before the first push.",
    )
    def wait(self) -> None:
        """Until all of this rank's votes are decided, unless an interruption has cut one off."""
        with self._exchange.waiting():
            while self._undecided and self._poll and not self._is_interrupted():
                self._poll.wait()
                self._in_one_go(self._end_forecast)

    def _in_one_go(self, change: Callable[..., None], *arguments: Any) -> bool:
        """Runs a script's change, unless a signal's handler or an exception has cut into an earlier one."""
        with self._turn:
            if self._is_midway:
                return False
            self._is_midway = True
            change(*arguments)
            self._is_midway = False
        return True

    def _is_interrupted(self) -> bool:
        with self._turn:
            return self._is_midway

    def _interruption(self) -> str:
        return (
            f"An exception, such as a KeyboardInterrupt, has cut into a step of {self._names.model}, so the "
            "ranks may be out of step. To stop between steps, ask a Checkpoint's stop_requested()."
        )

    def _begin_step(self) -> None:
        with self._lock:
            self._voter.begin_step()

    def _abstain(self, until: float) -> None:
        with self._lock:
            self._voter.abstain(until)
        self._send()

    def _vote(self, vote: Vote, batch_size: float, receipt: _Receipt) -> None:
        with self._lock:
            self._undecided += 1
            concluded = self._voter.vote(vote, batch_size, receipt)
        self._deliver(concluded)
        self._send()

    def _send(self) -> None:
        self._end_forecast()
        with self._lock:
            if self._is_polling or not (head := self._voter.head):
                return
            if self.communicator.size > 1:
                self._start_poll(head)
                self._is_polling = True
                return
            concluded = self._voter.count(self._if_unanimous(head))
        self._deliver(concluded)

    def _start_poll(self, head: Cast) -> None:
        ranks, expected = self.communicator.internal, self._if_unanimous(head)
        note = tuple(head.ballot) if isinstance(head.ballot, Vote) else head.ballot
        poll = self._name, note, head.batch_size, self._on_result, self._fail
        decision = head.receipt and head.receipt.outcome and self._voter.foresee(expected)
        if decision and (outcome := head.receipt.outcome(decision)):
            self._poll, forecast = ranks.poll_with_forecast(*poll, outcome)
            self._foreseen = forecast, expected
        else:
            self._poll = ranks.poll_and(*poll)

    def _if_unanimous(self, cast: Cast) -> PollResult:
        return PollResult(float(cast.batch_size) * self.communicator.size, [(cast.ballot, self._members)])

    def _end_forecast(self) -> None:
        """Counts the votes if it has come true. If not, the coordinator will, and then send the next."""
        with self._lock:
            foreseen, self._foreseen = self._foreseen, None
        if foreseen and not foreseen[0].withdraw():
            self._count(foreseen[1])

    def _on_result(self, result: PollResult) -> None:
        ballots = [(Vote(*note) if type(note) is tuple else note, ranks) for note, ranks in result.notes]
        self._count(PollResult(result.total, ballots))

    def _count(self, ballots: PollResult) -> None:
        with self._lock:
            concluded = self._voter.count(ballots)
        self._deliver(concluded)
        self._is_polling = False  # only now, so that decisions are delivered in the order of the steps
        self._send()

    def _deliver(self, concluded: list[tuple[Cast, Decision]]) -> None:
        for cast, decision in concluded:
            if decision.error:
                self._exchange.space.fail(decision.error)
            for topic, warning in decision.warnings:
                if topic not in self._warned and self.communicator.rank == decision.leader:
                    logger.warning(warning)
                self._warned.add(topic)
            self._answer(cast, None if decision.error else decision)

    def _fail(self, _error: str) -> None:
        with self._lock:
            lost, self._is_polling = self._voter.fail(), False
        for cast in lost:
            self._answer(cast, None)

    def _answer(self, cast: Cast, decision: Decision | None) -> None:
        cast.receipt.then(decision)
        with self._lock:
            self._undecided -= 1
