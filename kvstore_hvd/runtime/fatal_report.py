"""The one report with which a failing job ends: each rank's last operations, and then the cause.

A rank that must end the job first prints its reason, unless that is known already, as a launcher may
kill it at any moment. Then it questions all ranks. Of those that began to ask before they were asked,
the lowest writes the report. The others wait for it, since the first to exit ends them all.
"""

from __future__ import annotations

import functools
import logging
import sys
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from kvstore_hvd.control.causes import Ending, OperatorErrors, describe_cause, describe_recent
from kvstore_hvd.control.names import describe_ranks, mask_of
from kvstore_hvd.log import insist
from kvstore_hvd.process.abort import FORWARDING_SECONDS
from kvstore_hvd.runtime.coordinator import Coordinator
from kvstore_hvd.runtime.ledger import ledger
from kvstore_hvd.runtime.mail import Mail
from kvstore_hvd.runtime.timeline import Timeline

_ANSWER_SECONDS = 1.0
_FETCH_SECONDS = 2.0  # for the operators that are still running
_UNBLOCK_AFTER_SECONDS = 0.4
_REPORT_SECONDS = _FETCH_SECONDS + 2 * _ANSWER_SECONDS
_HEAD_START_SECONDS = 0.5  # for the rank that wrote the report, whose status should become the job's
_POLL_SECONDS = 0.01


class _Answer(NamedTuple):
    recent: list[str]
    ending: Ending | None
    asks: bool  # it began to ask before it was asked
    errors: OperatorErrors
    fetching: bool


class FatalReport:
    def __init__(self, mail: Mail, timeline: Timeline, coordinators: Sequence[Coordinator]) -> None:
        self._mail = mail
        self._timeline = timeline
        self._coordinators = coordinators
        self._first: Ending | None = None  # the first that this rank learned of, its own included
        self._own: Ending | None = None
        self._fault: Ending | None = None  # a back end's, which the script's exception may overtake
        self._asks = False
        self._cause = ""  # once the report is out
        self._lock = threading.RLock()
        self._fetch_wanted = threading.Event()
        # Fetching can block for ever. The thread starts now, as Python starts none once the script has ended.
        self._fetcher = threading.Thread(target=self._fetch, name="kvstore_hvd errors", daemon=True)
        self._fetcher.start()
        mail.handlers["ending"] = self._answer
        mail.handlers["cause"] = self._hear_cause
        mail.handlers["ledger"] = functools.partial(ledger.merge, mail.rank)

    @property
    def has_begun(self) -> bool:
        return self._first is not None

    def blame_silent_ranks(self, fault: str) -> str:
        """A network's error shows on the ranks that are left, so this puts any that are gone before it."""
        answers = self._mail.ask_all("roll call", None, _ANSWER_SECONDS)
        if silent := set(range(self._mail.size)) - set(answers):
            ranks = describe_ranks(mask_of(silent))
            fault = f"Nothing is heard from {ranks}: killed, frozen or cut off. {fault}"
        if not self.has_begun:
            self._fault = Ending(fault)
        return fault

    def give(self, ending: Ending) -> None:
        """Returns once the report is out, whichever rank writes it. Any thread may call."""
        with self._lock:
            asks, known = not self.has_begun, self._is_known(ending)
            self._asks |= asks
            self._first, self._own = self._first or ending, self._own or ending
            ledger.job_is_ending = True
            if not known:
                insist(logging.CRITICAL, f"{ending.message}\n{self._cause}".rstrip())
        answers = self._question(ending) if asks else {}
        if not asks or any(answer.asks for rank, answer in answers.items() if rank < self._mail.rank):
            self._await_cause()
        if self._cause:
            time.sleep(_HEAD_START_SECONDS)
        else:
            self._write(ending, answers)

    def close(self) -> None:
        """For a rank that shuts down. It stays to answer, if another is writing the report.

        Call this once nothing is pending. It also sends all ranks what `Ledger.report_unread` needs.
        """
        # After an orderly hvd.shutdown(), the script may yet read an operator's error itself.
        if ledger.has_failures and (ledger.script_has_ended or isinstance(sys.exc_info()[1], Exception)):
            ledger.fetch_operator_error()
        if news := ledger.news():
            for rank in range(self._mail.size):
                self._mail.send(rank, "ledger", news)
        if self.has_begun:
            self._await_cause()
        else:
            self._fetch_wanted.set()
            self._fetcher.join()

    def _is_known(self, ending: Ending) -> bool:
        if ending.is_effect or not (self._first and ending.error):
            return ending.is_effect
        # The report gives the error of an operator that made the first rank's exchange fail.
        in_report = (
            self._first.skipped
            and ending.operator_error
            and ending.operator_error in ledger.operator_errors()
        )
        return bool(in_report) or ending.error == self._first.error

    def _question(self, ending: Ending) -> dict[int, _Answer]:
        start = time.monotonic()
        answers: dict[int, _Answer] = self._mail.ask_all("ending", ending, _ANSWER_SECONDS)
        while fetching := [rank for rank, answer in answers.items() if answer.fetching]:
            waited = time.monotonic() - start
            blamed = any(ending.skipped >> rank & 1 for rank in fetching)
            if self._cause or waited > (_FETCH_SECONDS if blamed else _UNBLOCK_AFTER_SECONDS):
                break
            if waited > _UNBLOCK_AFTER_SECONDS:
                # The fetch waits for all of a rank's exchanges, so fail those that wait for this rank.
                for coordinator in self._coordinators:
                    coordinator.leave()
                for rank in answers:  # that takes rounds, which an idle rank would not attend
                    self._mail.send(rank, "summons")
            time.sleep(_POLL_SECONDS)
            answers.update(self._mail.ask_all("ending", ending, _ANSWER_SECONDS))
        return answers

    def _write(self, ending: Ending, answers: dict[int, _Answer]) -> None:
        if others := {rank: each for rank, each in answers.items() if rank != self._mail.rank}:
            time.sleep(FORWARDING_SECONDS)  # what they have printed goes first
        in_order = sorted(others, key=lambda rank: (not others[rank].asks, rank))
        endings = list(filter(None, [self._fault, ending, *(others[rank].ending for rank in in_order)]))
        cause = describe_cause(endings, {rank: answer.errors for rank, answer in answers.items()})
        recent = describe_recent({rank: answer.recent for rank, answer in answers.items()})
        with self._lock:
            self._cause = cause
            insist(logging.CRITICAL, f"{recent}\n{cause}".lstrip())
        for rank in others:
            self._mail.send(rank, "cause", cause)
        self._mail.pump()
        time.sleep(FORWARDING_SECONDS)

    def _await_cause(self) -> None:
        deadline = time.monotonic() + _REPORT_SECONDS
        while not self._cause and time.monotonic() < deadline:
            self._mail.pump()
            time.sleep(_POLL_SECONDS)

    def _answer(self, _asker: int, ending: Ending) -> _Answer:
        with self._lock:
            self._first = self._first or ending
        ledger.job_is_ending = True
        self._timeline.flush()
        blamed = bool(ending.skipped >> self._mail.rank & 1)
        if blamed or ledger.has_failures:
            self._fetch_wanted.set()
        fetching = self._fetch_wanted.is_set() and self._fetcher.is_alive()
        recent = self._coordinators[0].executor.history.recent()
        return _Answer(recent, self._own, self._asks, ledger.operator_errors(blamed), fetching)

    def _hear_cause(self, _writer: int, cause: str) -> None:
        self._cause = cause

    def _fetch(self) -> None:
        self._fetch_wanted.wait()
        if self.has_begun:
            ledger.fetch_operator_error()
