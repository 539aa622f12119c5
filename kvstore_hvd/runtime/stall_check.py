"""Asks all ranks how they are doing once an exchange has waited for long, and acts on the answers."""

from __future__ import annotations

import logging
import math
import sys
import threading
import time
import traceback
from collections.abc import Sequence

from kvstore_hvd.control.deadlocks import Look, describe_deadlock, find_deadlock
from kvstore_hvd.control.operation import Kind, decode_signature
from kvstore_hvd.control.stalls import Status, Waiting, describe_stall
from kvstore_hvd.log import insist
from kvstore_hvd.process import pauses, threads
from kvstore_hvd.runtime.coordinator import Coordinator
from kvstore_hvd.runtime.mail import Mail
from kvstore_hvd.runtime.timeline import Timeline
from kvstore_hvd.settings import Settings

_ANSWER_SECONDS = 1.0
_STAGGER_SECONDS = 0.2
_LOOKS_IN_A_PERIOD = 6
_STACK_DEPTH = 12


class StallCheck:
    """Warns of a stall once in each stall check time, and finds deadlocks. The watchdog's thread runs it."""

    def __init__(
        self, settings: Settings, mail: Mail, timeline: Timeline, coordinators: Sequence[Coordinator]
    ) -> None:
        self._period, self._limit = settings.stall_check_seconds, settings.stall_shutdown_seconds
        self._interval = max(self._period / _LOOKS_IN_A_PERIOD, _ANSWER_SECONDS)  # between two looks
        self._mail = mail
        self._timeline = timeline
        self._coordinators = coordinators
        self._batches, self._batches_at = 0, time.monotonic()  # how many have run, and since when
        self._last_look: Look = {}
        self._asked_at = self._looked_at = self._warned_at = self._lower_rank_asked_at = -math.inf
        mail.handlers["status"] = self._answer

    def reason_to_end(self, now: float, longest_wait: float) -> str:
        """The report of a deadlock, or of a stall past the shutdown time, or else "". Call this often."""
        if (batches := self._count_batches()) != self._batches:
            self._batches, self._batches_at = batches, now
        # Higher ranks hold back a little, so that usually only one asks around.
        waited = longest_wait - _STAGGER_SECONDS * self._mail.rank.bit_length()
        if now - self._asked_at < _ANSWER_SECONDS:
            return ""
        if 0 < self._limit < waited and (report := self._describe(self._ask(self._limit), self._limit)):
            return f"{report}\nEnding the job, as HOROVOD_STALL_SHUTDOWN_TIME_SECONDS is {self._limit:g}."
        # The first look comes early, so that the second finds a deadlock when the first warning is due.
        is_due = waited > self._period * (1 - 1 / _LOOKS_IN_A_PERIOD)
        if is_due and now - self._looked_at > self._interval and not self._lower_rank_reports():
            return self._look(now)
        return ""

    def _look(self, now: float) -> str:
        earlier, later = self._last_look, self._ask(self._period)
        self._last_look, self._looked_at = later, time.monotonic()
        if self._lower_rank_reports():
            return ""
        sets = self._sets()
        if group := find_deadlock(earlier, later, self._interval, sets, self._mail.size):
            return describe_deadlock(group, later, sets)
        if now - self._warned_at > self._period and (report := self._describe(later, self._period)):
            self._warned_at = now
            insist(logging.WARNING, report)
        return ""

    def _lower_rank_reports(self) -> bool:
        return time.monotonic() - self._lower_rank_asked_at < self._interval + 2 * _ANSWER_SECONDS

    def _ask(self, threshold: float) -> Look:
        if time.monotonic() - self._batches_at < threshold and any(use.is_join for use in self._waiting()):
            return {}  # this rank is standing in
        statuses = self._mail.ask_all("status", None, _ANSWER_SECONDS)
        self._asked_at = time.monotonic()
        # Waiting for a rank in a debugger is no stall.
        return statuses if all(status.unpaused >= threshold for status in statuses.values()) else {}

    def _describe(self, statuses: Look, threshold: float) -> str:
        return describe_stall(statuses, self._sets(), self._mail.size, threshold) if statuses else ""

    def _sets(self) -> dict[int, int]:
        return dict(self._coordinators[0].controller.sets)

    def _count_batches(self) -> int:
        return sum(coordinator.executor.history.batches_begun for coordinator in self._coordinators)

    def _waiting(self) -> list[Waiting]:
        waiting = []
        for coordinator in self._coordinators:
            for name, signature, ready, seconds, awaited in coordinator.queue.outstanding():
                operation = decode_signature(signature).operation
                is_join = operation.kind is Kind.JOIN
                waiting.append(Waiting(name, operation.label, ready, seconds, awaited, is_join))
        return waiting

    def _answer(self, asker: int, _content: None) -> Status:
        if asker < self._mail.rank:
            self._lower_rank_asked_at = time.monotonic()
        self._timeline.flush()
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        return Status(
            waiting=self._waiting(),
            stack="".join(traceback.format_stack(frame, _STACK_DEPTH)) if frame else "  (it has ended)",
            activity=threads.look(),
            recent=self._coordinators[0].executor.history.recent(),
            running=max(coordinator.queue.running_for() for coordinator in self._coordinators),
            batches=self._count_batches(),
            idle=time.monotonic() - self._batches_at,
            unpaused=pauses.seconds_since_last(),
        )
