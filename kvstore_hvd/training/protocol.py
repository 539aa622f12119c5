"""The protocol of a training step. No clock, thread or global: a seeded simulator drives this very code.

The rules:

1. Each rank casts one ballot for each model and step: a vote if it updates, and otherwise an abstention.
   Models have separate ballots, so their order does not matter.
2. `decide` turns the ballots into a decision, which is the same on every rank. The batch size is the mean
   over the voters. The settings are those of the leader, the lowest rank that voted.
3. A rank that broadcasts between its sums and its update may be about to receive the updated weights, so
   it abstains provisionally. That counts only against a vote that was cast before the broadcast.
   Otherwise it is dropped, and the rank's next ballot takes its place.
4. A failure is final.

Ballots carry the number of the script's broadcasts as a logical time. So every decision follows from the
order of each rank's own calls, and none from which rank was quicker.
"""

from __future__ import annotations

import enum
import math
import reprlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Union

from kvstore_hvd.collectives.poll_result import PollResult
from kvstore_hvd.control.names import describe_ranks, describe_values, lowest_rank

Setting = tuple[str, Any]  # its name, and None or the key of the one parameter that it is for
Settings = dict[Setting, Any]
SCHEDULE: Setting = "lr_scheduler", None

_SHORT = reprlib.Repr()
_SHORT.maxdict, _SHORT.maxstring = 16, 60


class State(enum.Enum):
    NEW = enum.auto()  # no step has begun
    READY = enum.auto()  # between steps; fused ones run ahead, so decisions may be outstanding
    SUMMED = enum.auto()  # a step has begun with its sums, and the update may follow
    FAILED = enum.auto()


class Event(enum.Enum):
    SUM = enum.auto()
    BROADCAST = enum.auto()
    VOTE = enum.auto()
    ABSTAIN = enum.auto()


TRANSITIONS = {
    State.NEW: {Event.SUM: State.SUMMED},
    State.READY: {Event.SUM: State.SUMMED},
    State.SUMMED: {Event.BROADCAST: State.SUMMED, Event.VOTE: State.READY, Event.ABSTAIN: State.READY},
    State.FAILED: dict.fromkeys(Event, State.FAILED),
}


class Vote(NamedTuple):
    """In built-in types. Equal votes cost only a digest, so the batch size travels beside it."""

    optimizer: str  # its class
    settings: Settings
    trained: Sequence[Any] = ()  # this and the other sequences hold keys of parameters
    time: int = 0
    is_first: bool = False  # this rank's first vote with this optimizer
    can_fuse: bool = False
    rates: tuple[float, ...] | None = None  # the schedule's; None if this rank waits
    stale: Sequence[Any] = ()  # backward has not written their gradients
    unzeroed: Sequence[Any] = ()  # stale on some device, and summed with an old value in it
    assigned: Sequence[Any] = ()  # the script has set or loaded them since the last vote
    loaded: int | None = None  # a fingerprint of states that it has loaded since
    keys: Sequence[Any] = ()  # those of this call, if the script updates key by key


# An abstention is the logical time up to which its rank does not vote.
Ballot = Union[Vote, float]
FINAL = math.inf


class Decision(NamedTuple):
    leader: int
    batch_size: float
    settings: Settings
    error: str = ""
    warnings: Sequence[tuple[str, str]] = ()  # each with its topic
    differing: Sequence[Setting] = ()
    rates: tuple[float, ...] | None = None  # of the lowest rank that has gone on without waiting
    fuses: bool = False  # some rank does, so all must: the framework's code rounds differently
    all_wait: bool = False  # every rank has voted and waits, so all can make further blocking calls
    skipped: frozenset[Any] = frozenset()  # stale on every rank
    checked: frozenset[Any] = frozenset()  # to be compared before the update
    states_from: int | None = None  # the rank whose loaded states all must take
    optimizer_from: int | None = None  # the rank whose new optimizer all must take, and then vote again
    mixed_keys: bool = False  # the ranks are at different keys, each perhaps with settings of its own


class Names(NamedTuple):
    """For messages."""

    model: str
    parameter: Callable[[Any], str]  # by key
    setting: Callable[[str], str]


def decide(ballots: PollResult, names: Names, previous: tuple[PollResult, Settings] | None) -> Decision:
    """`ballots` has at least one vote, and the sum of the batch sizes. `previous` is the last step's votes
    and settings.
    """
    if len(ballots.notes) == 1 and not ((vote := ballots.notes[0][0]).stale or vote.unzeroed):
        return Decision(  # as below, but quicker: nearly every step ends here
            ballots.leader,
            ballots.mean,
            _leaders_settings(ballots, previous),
            rates=vote.rates,
            fuses=vote.can_fuse,
            all_wait=vote.rates is None,
            checked=frozenset(vote.assigned),
        )
    votes = PollResult(ballots.total, [each for each in ballots.notes if isinstance(each[0], Vote)])
    first, is_complete = votes.notes[0][0], len(votes.notes) == len(ballots.notes)
    everyones: list[Vote] = [vote for vote, _ in votes.notes]
    rates = next((vote.rates for vote in everyones if vote.rates is not None), None)
    decision = Decision(
        votes.leader,
        votes.mean,
        _leaders_settings(votes, previous),
        rates=rates,
        fuses=any(vote.can_fuse for vote in everyones),
        all_wait=is_complete and rates is None,
        skipped=frozenset(first.stale).intersection(*(vote.stale for vote in everyones[1:])),
        # The weights of a rank that abstains may differ until they have been broadcast.
        checked=frozenset(key for vote in everyones for key in vote.assigned if is_complete),
    )
    if unzeroed := {key for vote in everyones for key in vote.unzeroed} - decision.skipped:
        return decision._replace(
            error=f"The gradients of {', '.join(map(names.parameter, sorted(unzeroed)))} were stale on some "
            "ranks when allreduce_grads() summed them, so the sums hold old values. "
            "Pass ignore_stale_grad=True to every update(), from the first on."
        )
    return decision if len(everyones) == 1 else _reconcile(votes, decision, names)


def _leaders_settings(votes: PollResult, previous: tuple[PollResult, Settings] | None) -> Settings:
    """A setting changes when the leader changes it. So one that was overruled stays so if its rank leads."""
    now: Settings = votes.notes[0][0].settings
    earlier, applied = previous or (votes, now)
    before = next((vote.settings for vote, ranks in earlier.notes if ranks >> votes.leader & 1), applied)
    if before is applied:
        return now
    sources = {each: applied if now.get(each) == before.get(each) else now for each in {**applied, **now}}
    return {each: source[each] for each, source in sources.items() if each in source}


def _reconcile(votes: PollResult, decision: Decision, names: Names) -> Decision:
    """For votes that differ."""
    renewed = [ranks for is_first, ranks in votes.on(lambda vote: vote.is_first) if is_first]
    all_are_first = all(vote.is_first for vote, _ in votes.notes)
    if votes.notes[0][0].keys and renewed and not all_are_first:
        return decision._replace(optimizer_from=lowest_rank(renewed[0]))
    if error := _compare_optimizers(votes, names) or _compare_trained(votes, names):
        return decision._replace(error=error)

    versions = votes.on(lambda vote: vote.loaded)
    if len(versions) > 1:
        loaders = [ranks for fingerprint, ranks in versions if fingerprint is not None]
        if not (decision.all_wait and (all_are_first or len(loaders) == len(versions))):
            return decision._replace(
                error=f"In {names.model}, optimizer states were loaded on {describe_ranks(sum(loaders))} "
                "only. Load one file on every rank, or call hvd.broadcast_optimizer_state() after the load."
            )
        source = lowest_rank(loaders[0])
        warning = (
            f"The ranks loaded different optimizer states into {names.model}: one version on "
            f"{', another on '.join(map(describe_ranks, loaders))}. All go on with rank {source}'s."
        )
        return decision._replace(
            settings=next(vote.settings for vote, ranks in votes.notes if ranks >> source & 1),
            states_from=source,
            warnings=[("states", warning)] * (len(loaders) > 1),
        )

    differing, warnings = [], []
    for setting in {each: None for vote, _ in votes.notes for each in vote.settings}:
        values = votes.on(lambda vote, setting=setting: vote.settings.get(setting))  # type: ignore[misc]
        if len(values) > 1:
            name, key = setting
            what = names.setting(name) + ("" if key is None else f" for {names.parameter(key)}")
            shown = describe_values(
                [("unset" if v is None else _SHORT.repr(v), ranks) for v, ranks in values]
            )
            text = f"In {names.model}, the optimizer's {what} is {shown}."
            differing.append(setting)
            warnings.append((name, f"{text} Rank {decision.leader}'s applies on all ranks."))
    mixed_keys = bool(differing) and len(votes.on(lambda vote: vote.keys)) > 1
    return decision._replace(differing=differing, warnings=warnings, mixed_keys=mixed_keys)


def _compare_optimizers(votes: PollResult, names: Names) -> str:
    if len(classes := votes.on(lambda vote: vote.optimizer or "unset")) == 1:
        return ""
    return f"The optimizer of {names.model} is {describe_values(classes)}. Make the same on every rank."


def _compare_trained(votes: PollResult, names: Names) -> str:
    versions = [keys for keys, _ in votes.on(lambda vote: set(vote.trained))]
    if len(versions) == 1:
        return ""
    key = min(set.union(*versions) - set.intersection(*versions))
    split = describe_values(votes.on(lambda vote: "trained" if key in vote.trained else "frozen or missing"))
    return f"In {names.model}, {names.parameter(key)} is {split}. Train the same on every rank."


class Cast(NamedTuple):
    step: int
    ballot: Ballot
    batch_size: float = 0.0
    receipt: Any = None  # the caller's; it comes back with the decision


class Voter:
    """One rank's side of one model's steps. The caller polls the ranks with `head`, one poll at a time,
    and passes each result to `count`. Methods that can conclude votes return them with their decisions.
    """

    def __init__(self, names: Names) -> None:
        self.state = State.NEW
        self.step = 0  # the number of the latest
        self._names = names
        self._outbox: deque[Cast] = deque()
        self._previous: tuple[PollResult, Settings] | None = None
        self._decided: tuple[int, Decision] | None = None  # the latest step that has been

    @property
    def head(self) -> Cast | None:
        return self._outbox[0] if self._outbox else None

    def foresee(self, ballots: PollResult) -> Decision | None:
        """What `count` would decide on these equal votes, if no other ballot waits for the next poll."""
        return decide(ballots, self._names, self._previous) if len(self._outbox) == 1 else None

    def begin_step(self) -> None:
        self._advance(Event.SUM)
        self.step += 1

    def abstain(self, until: float = FINAL) -> None:
        self._advance(Event.ABSTAIN if until == FINAL else Event.BROADCAST)
        if not self._is_decided():
            self._outbox.append(Cast(self.step, until))

    def vote(self, vote: Vote, batch_size: float, receipt: Any) -> list[tuple[Cast, Decision]]:
        self._advance(Event.VOTE)
        cast = Cast(self.step, vote, batch_size, receipt)
        if self._decided and self._is_decided():
            return [(cast, self._for_latecomer(cast, self._decided[1]))]
        self._outbox.append(cast)
        return []

    def count(self, ballots: PollResult) -> list[tuple[Cast, Decision]]:
        head = self._outbox[0]
        earliest_vote = min((each.time for each, _ in ballots.notes if isinstance(each, Vote)), default=FINAL)
        earliest = min((each for each, _ in ballots.notes if not isinstance(each, Vote)), default=FINAL)
        if earliest < earliest_vote or earliest_vote == FINAL:
            if head.ballot == earliest:
                self._outbox.popleft()
            return []
        decision = decide(ballots, self._names, self._previous)
        votes = [each for each in ballots.notes if isinstance(each[0], Vote)]
        all_adopt = decision.states_from is not None or decision.optimizer_from is not None
        self._previous = None if all_adopt else (PollResult(ballots.total, votes), decision.settings)
        self._decided = head.step, decision
        concluded = []
        while self._outbox and self._outbox[0].step == head.step:
            cast = self._outbox.popleft()
            if isinstance(cast.ballot, Vote):
                own = decision if cast is head else self._for_latecomer(cast, decision)
                concluded.append((cast, own))
        return concluded

    def fail(self) -> list[Cast]:
        """Returns the votes that will never be decided."""
        self.state, lost = State.FAILED, [cast for cast in self._outbox if isinstance(cast.ballot, Vote)]
        self._outbox.clear()
        return lost

    def _advance(self, event: Event) -> None:
        self.state = TRANSITIONS[self.state][event]

    def _is_decided(self) -> bool:
        return self._decided is not None and self._decided[0] == self.step

    def _for_latecomer(self, cast: Cast, decision: Decision) -> Decision:
        """The others have updated without this vote, which is right only if it would have changed nothing."""
        assert isinstance(cast.ballot, Vote)
        same_size = math.isclose(cast.batch_size, decision.batch_size)
        if decision.error or (same_size and decision.skipped.issubset(cast.ballot.stale)):
            return decision
        return decision._replace(
            error=f"Rank {decision.leader} updated {self._names.model} before a broadcast, and another rank "
            "after it, with another batch size or other stale gradients. Put the broadcast on the same side "
            "of the update on every rank."
        )
