"""Lets one rank fetch values from another, outside the collectives, which would need all ranks.

The lender's watchdog thread answers, so its script may be doing anything.
"""

from __future__ import annotations

import enum
import math
import sys
import threading
import time
import traceback
import weakref
from typing import TYPE_CHECKING, Any, Protocol

from kvstore_hvd.runtime import session

if TYPE_CHECKING:
    from kvstore_hvd.runtime.runtime import Runtime

_TOPIC = "loan"
_RETRY_SECONDS = 0.02
# A script that stays on one line this long is taken to wait for the borrower. Inside this package that
# is what a wait means. Elsewhere it may be a slow read, or a barrier of mpi4py.
_WAITING_HERE_SECONDS = 0.3
_WAITING_ELSEWHERE_SECONDS = 10.0


class Refusal(enum.Enum):
    NOT_YET = enum.auto()
    NO_VALUES = enum.auto()
    BROADCAST = enum.auto()  # the values are being sent to all ranks


class Lender(Protocol):
    def lend(self, key: str, cannot_wait: bool) -> Any:
        """The values or a Refusal, on the watchdog's thread."""


class _Desk:
    def __init__(self) -> None:
        self.lenders: weakref.WeakValueDictionary[str, Lender] = weakref.WeakValueDictionary()
        self.kept: Lender | None = None
        self._place: object = None
        self._since = 0.0

    def open(self, runtime: Runtime | None) -> None:
        self.lenders.clear()
        self.kept = None
        if runtime:
            runtime.mail.handlers[_TOPIC] = self._answer

    def _answer(self, _borrower: int, request: tuple[str, str]) -> Any:
        name, key = request
        waiting = self._script_is_waiting()
        if lender := self.lenders.get(name):
            return lender.lend(key, waiting)
        return Refusal.NO_VALUES if waiting else Refusal.NOT_YET

    def _script_is_waiting(self) -> bool:
        top = sys._current_frames().get(threading.main_thread().ident or 0)
        frames = list(traceback.walk_stack(top)) if top else []
        ours = [frame.f_globals.get("__name__", "").startswith("kvstore_hvd.") for frame, _ in frames]
        outermost = len(ours) - ours[::-1].index(True) if any(ours) else 0
        waits_here = any(ours[:3])  # a wait may end in a frame or two of `threading`
        place = [(frame.f_code, line) for frame, line in frames[outermost if waits_here else 0 :]]
        if place != self._place:
            self._place, self._since = place, time.monotonic()
        return time.monotonic() - self._since > (
            _WAITING_HERE_SECONDS if waits_here else _WAITING_ELSEWHERE_SECONDS
        )


_desk = _Desk()
session.observe(_desk.open)


def offer(name: str, lender: Lender) -> None:
    _desk.lenders[name] = lender


def keep(lender: Lender | None) -> None:
    """The script may drop a model that slower ranks have yet to read. This holds on to the latest."""
    _desk.kept = lender


def borrow(runtime: Runtime, rank: int, name: str, key: str, insist: bool = False) -> Any:
    """Waits for the values, or unless it is to `insist`, until that rank's script is waiting without any."""
    while True:
        answer = runtime.mail.ask([rank], _TOPIC, (name, key), math.inf).get(rank)
        if (
            answer is not None
            and answer is not Refusal.NOT_YET
            and not (insist and answer is Refusal.NO_VALUES)
        ):
            return answer
        time.sleep(_RETRY_SECONDS)
