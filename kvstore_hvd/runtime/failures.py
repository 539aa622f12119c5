"""The failed exchanges of one rank: it logs few of them, and keeps what explains the end of the job."""

from __future__ import annotations

import functools
import operator
import threading

from kvstore_hvd.control.batch import Entry
from kvstore_hvd.control.causes import Ending, OperatorErrors
from kvstore_hvd.control.names import ranks_in
from kvstore_hvd.log import logger
from kvstore_hvd.runtime import operator_errors, unread
from kvstore_hvd.runtime.spaces import Space

_MOST_REASONS = 256
_REMINDERS = frozenset(10**power for power in range(2, 10))


class Failures:
    def __init__(self) -> None:
        self.script_has_ended = False
        self.unseen = ""  # the first failure after the script's last chance to notice
        self.noted: set[str] = set()  # the reasons of those before, which some rank's script ought to read
        self.quiet = False  # the job is ending, so further failures are only effects
        self.of_operators: dict[int, OperatorErrors] = {}  # by rank, as they told each other at shutdown
        self._skipped_by_reason: dict[str, int] = {}
        self._repeats: dict[tuple[str, int], int] = {}
        self._was_skipped = False
        self._unread = ""
        self._lock = threading.Lock()  # there are two coordinators

    @property
    def happened(self) -> bool:
        return bool(self._skipped_by_reason)

    def note(self, entry: Entry, space: Space | None, rank: int) -> None:
        """Every rank that took part calls this, before its script can see the error."""
        with self._lock:
            self._note(entry, space, rank)

    def _note(self, entry: Entry, space: Space | None, rank: int) -> None:
        _keep_recent(self._skipped_by_reason, entry.reason, entry.skipped)
        self._was_skipped |= bool(entry.skipped >> rank & 1)
        if space and space.failure:
            return
        if self.script_has_ended:
            self.unseen = self.unseen or entry.error
        elif len(self.noted) < _MOST_REASONS:
            self.noted.add(entry.reason)
            logs = rank == ranks_in(entry.asked)[0]
            unread.note(entry.reason, entry.error, logs, bool(entry.skipped >> rank & 1))
        if space:
            space.fail(entry.error)
        if self.quiet or rank != ranks_in(entry.asked)[0]:
            return
        key = entry.reason, entry.asked
        count = self._repeats.get(key, 0) + 1
        _keep_recent(self._repeats, key, count)
        if space or count == 1:
            logger.error(entry.error)
        elif count in _REMINDERS:
            logger.error(f"{entry.error} So far, {count} exchanges have failed for this reason.")

    def is_quoted_in(self, text: str) -> bool:
        return any(reason in text for reason in self._skipped_by_reason.copy())

    def ending(self, message: str, error: str = "") -> Ending:
        """This rank's reason to end the job, related to the failures so far."""
        masks = [mask for reason, mask in self._skipped_by_reason.copy().items() if reason in message]
        return Ending(message, error, self.is_quoted_in(error), functools.reduce(operator.or_, masks, 0))

    def take_unread(self) -> None:
        """See `operator_errors.take_unread`. The framework would print the error after our report."""
        error = operator_errors.take_unread()
        if not (self._unread or self.is_quoted_in(error)):
            self._unread = error

    def own_operator_errors(self, known_to_be_skipped: bool = False) -> OperatorErrors:
        raised = operator_errors.raised.copy() if self._was_skipped or known_to_be_skipped else ()
        latest = next((error for error in reversed(raised) if not self.is_quoted_in(error)), "")
        return OperatorErrors(self._unread, latest)


def _keep_recent(table: dict, key: object, value: int) -> None:
    if key not in table and len(table) >= _MOST_REASONS:
        del table[next(iter(table))]
    table[key] = value
