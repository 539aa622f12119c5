"""What no script was told by the time of a shutdown: late failures, and operators' unread errors."""

from __future__ import annotations

import logging
import sys
import time

from kvstore_hvd.control.causes import OperatorErrors, conclude
from kvstore_hvd.log import insist
from kvstore_hvd.runtime import unread
from kvstore_hvd.runtime.failures import Failures
from kvstore_hvd.runtime.mail import Mail

_REPORT_SECONDS = 1.0


class Leftovers:
    """Each rank that has any tells all the others, so that one of them can report for all."""

    def __init__(self, mail: Mail, failures: Failures) -> None:
        self._mail = mail
        self._failures = failures
        self._unseen: dict[int, str] = {}
        mail.handlers["leftovers"] = self._hear

    def share(self) -> None:
        """Call this once nothing is pending, and before the mail closes."""
        failures = self._failures
        read = [reason for reason in failures.noted if reason not in unread.messages]
        # After an orderly hvd.shutdown(), the script may yet read the error itself.
        if failures.happened and (failures.script_has_ended or isinstance(sys.exc_info()[1], Exception)):
            failures.take_unread()
        errors = failures.own_operator_errors()
        if failures.unseen or any(errors) or read:
            for rank in range(self._mail.size):
                self._mail.send(rank, "leftovers", (failures.unseen, errors, read))

    def report(self) -> None:
        """Call this once the mail has closed. A rank with an unseen failure may then end the job."""
        errors, rank = self._failures.of_operators, self._mail.rank
        if not self._unseen:
            blamed = [each for each in errors if errors[each].unread]
            words = unread.last_words(for_any_rank=True) if blamed else ""
            if rank == min(blamed, default=None):
                insist(logging.CRITICAL if words else logging.ERROR, conclude(words, errors, False))
        elif rank == min(self._unseen):
            message = "Work that was pending when the script ended has failed. Ending the job."
            ending = self._failures.ending(f"{message}\n{self._unseen[rank]}")
            insist(logging.CRITICAL, conclude(ending.message, errors, bool(ending.skipped)))
        elif rank in self._unseen:
            time.sleep(_REPORT_SECONDS)

    def _hear(self, sender: int, content: tuple[str, OperatorErrors, list[str]]) -> None:
        unseen, self._failures.of_operators[sender], read = content
        for reason in read:  # it is enough that one rank's script knows
            unread.forget(reason)
        if unseen:
            self._unseen[sender] = unseen
