"""The failures that the script has not been given, and that would otherwise end in status 0.

They outlast a runtime, as a script may read a result after hvd.shutdown(). Importing this starts no MPI.
"""

from __future__ import annotations

_MOST_REASONS = 256

messages: dict[str, str] = {}  # by reason, which is a part of every error that tells of the failure
_stand_ins: set[str] = set()


def note(reason: str, message: str, has_stand_in: bool = False) -> None:
    """`has_stand_in` if this rank's script would get the error of its own operator instead."""
    if len(messages) < _MOST_REASONS:
        messages.setdefault(reason, message)
        if has_stand_in:
            _stand_ins.add(reason)


def given_to_script(error: str, by_framework: bool = False) -> None:
    for reason in list(messages):
        if reason in error or (by_framework and reason in _stand_ins):
            forget(reason)


def forget(reason: str) -> None:
    messages.pop(reason, None)
    _stand_ins.discard(reason)
