"""Decides which recorded collectives take part in a backward pass.

A result enters the graph as a leaf, and is linked to its input only when a backward pass reaches it. The
ranks vote on that once. Where there can be no gradient the result stays a constant, and nobody waits.
"""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakValueDictionary

from kvstore_hvd.collectives.communicator import Communicator
from kvstore_hvd.collectives.handle import Handle
from kvstore_hvd.runtime import session

_MOST_UNVOTED = 1000  # a script may record without ever differentiating
SPENT = (
    "An earlier backward pass has freed a part of this graph. If the result of a collective is meant as a "
    "constant, pass x.detach() to it or set KVSTORE_HVD_RECORD_COLLECTIVES=0. Otherwise use retain_graph."
)


class Graph(Protocol):
    """What an engine has recorded of how one array was computed."""

    def leaves(self) -> dict[str, bool]:
        """By name, whether each wants a gradient."""

    def is_spent(self) -> bool:
        """Whether a backward pass has freed a part of it."""

    def graft(self, leaf: str, source: Any) -> None:
        """Put another graph in the place of a leaf, for all arrays that depend on that."""


class Vote:
    """On one tensor of one call. Each rank casts it at its next backward pass or step."""

    def __init__(self, ranks: Communicator, name: str) -> None:
        self.ranks, self.name = ranks, name
        self.is_reached = False
        self.obstacle = ""
        self._poll: Handle | None = None
        if cast_votes not in session.settlers:
            session.settlers.insert(0, cast_votes)
        _unvoted.append(self)
        if len(_unvoted) > _MOST_UNVOTED:
            _unvoted.popleft().cast()

    def cast(self) -> None:
        self._poll = self.ranks.poll(f"{self.name}, if any", (self.is_reached, self.obstacle))

    def passes(self) -> bool:
        """Whether the ranks exchange this gradient. It blocks."""
        notes = [note for note, _ in self._poll.wait().notes] if self._poll else []
        obstacle = self.obstacle or max((each for _, each in notes), default="")
        if obstacle or len(notes) > 1:
            _warn(obstacle or "only some ranks differentiate it")
            return False
        return True


@dataclass
class Link:
    """The graph keeps it alive."""

    vote: Vote
    placeholder: str = ""
    source: Graph | None = None  # until it has taken the placeholder's place


_unvoted: deque[Vote] = deque()
links: WeakValueDictionary[str, Link] = WeakValueDictionary()  # by the leaf that marks the result


def cast_votes() -> None:
    while _unvoted:
        _unvoted.popleft().cast()


def forget_votes() -> None:
    """For a rank that joins: it has no vote, and must not wait for ranks that need it to stand in."""
    _unvoted.clear()


def is_in_use() -> bool:
    return bool(links or _unvoted)


def before_backward(heads: Iterable[Graph]) -> None:
    waiting = set(_unvoted)
    for head in heads if links else ():
        while _link_all(head, waiting):  # an input may come from further collectives
            pass
    cast_votes()


def _link_all(head: Graph, waiting: set[Vote]) -> bool:
    grew = False
    for link in _links_among(head.leaves()):
        vote, source, link.source = link.vote, link.source, None
        vote.is_reached = True
        if source and vote not in waiting and source.is_spent():
            vote.obstacle = "an earlier backward pass has freed the graph of its input"
        if source and not vote.obstacle:
            head.graft(link.placeholder, source)
            grew = True
    return grew


def _links_among(leaves: Iterable[str]) -> list[Link]:
    return list(filter(None, map(links.get, leaves)))


def allows_overwriting(written: Sequence[Graph], read: Sequence[Graph]) -> bool:
    """For an operator that the engine would refuse to record: whether only collectives are the cause.

    If so it must run unrecorded, and what it writes is a constant.
    """
    overwritten = {name: wants for each in written for name, wants in each.leaves().items()}
    leaves = {name: wants for each in read for name, wants in each.leaves().items()} | overwritten
    if not _links_among(leaves) or any(wants and name not in links for name, wants in leaves.items()):
        return False
    # Arrays that share the memory are still in the graph, which knows nothing of the change.
    for link in _links_among(overwritten):
        link.vote.obstacle = "its result was changed in place"
    if any(link.source for link in _links_among(leaves)):
        _warn("its result is used in an operation in place")
    return True


def _warn(why: str) -> None:
    warnings.warn(
        f"A collective under autograd.record() counts as a constant, as {why}. Its term is missing from the "
        "gradient. If none is wanted, as for a value that is logged, pass x.detach().",
        stacklevel=1,
    )
