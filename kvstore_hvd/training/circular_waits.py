"""Finds ranks that wait for each other's turns in a circle, over several process sets.

A rank that has waited for a while tells the higher ranks, so the highest rank of a circle learns of all
of it. If only main threads step, a slow rank is never taken for a part of a circle.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from kvstore_hvd.runtime import session

if TYPE_CHECKING:
    from kvstore_hvd.runtime.mail import Mail
    from kvstore_hvd.runtime.runtime import Runtime

_TOPIC = "wait"
_PATIENCE_SECONDS = 1.0
_PATIENCE_ON_SEVERAL_SETS_SECONDS = 0.05  # there, a circle may come with every step
_PATIENCE_WITH_THREADS_SECONDS = 10.0  # one of the script's may yet take the turn that others wait for


class Wait(NamedTuple):
    era: int  # in which the turns were counted
    set_id: int
    number: int  # of the turn that it waits for
    taken: dict[int, int]  # how many turns the rank has taken on each of its sets

    def needs(self, other: Wait) -> bool:
        """Whether this cannot end before the other."""
        return self.era == other.era and other.taken.get(self.set_id, self.number + 1) <= self.number


def closing_wait(own: Wait, others: Mapping[int, Wait]) -> Wait | None:
    """One that needs `own`, and that `own` needs, directly or through others.

    Waits that have ended do no harm: none needs a wait that goes on, so they close no circle.
    """
    needed, rest = [own], dict(others)
    for wait in needed:
        if wait.needs(own):
            return wait
        needed.extend(rest.pop(rank) for rank in list(rest) if wait.needs(rest[rank]))
    return None


_heard: dict[int, Wait] = {}


def _listen(runtime: Runtime | None) -> None:
    _heard.clear()
    if runtime:
        runtime.mail.handlers[_TOPIC] = _heard.__setitem__


session.observe(_listen)


class Waiter:
    """For the time of one wait."""

    def __init__(self, mail: Mail) -> None:
        self._mail, self._since, self._told_after = mail, time.monotonic(), 0.0

    def set_to_release(self, own: Wait) -> int | None:
        """Call it often. If this rank closes a circle, it gives the id of the set on which it is awaited."""
        waited, mail = time.monotonic() - self._since, self._mail
        if waited < _PATIENCE_WITH_THREADS_SECONDS and sum(not t.daemon for t in threading.enumerate()) > 1:
            return None
        on_several = sum(map(bool, own.taken.values())) > 1
        patience = _PATIENCE_ON_SEVERAL_SETS_SECONDS if on_several else _PATIENCE_SECONDS
        # It tells again, as a rank hears nothing before it has loaded this module.
        if waited > max(patience, 2 * self._told_after):
            self._told_after = waited
            for rank in range(mail.rank + 1, mail.size):
                mail.send(rank, _TOPIC, own)
        mail.pump()
        closing = closing_wait(own, _heard)
        return closing.set_id if closing else None
