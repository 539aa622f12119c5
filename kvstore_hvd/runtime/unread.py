"""The failures that the script has not been given, and that would otherwise end in status 0.

They outlast a runtime, as a script may read a result after hvd.shutdown(). Importing this starts no MPI.
"""

from __future__ import annotations

_MOST_REASONS = 256

messages: dict[str, str] = {}  # by reason, which is a part of every error that tells of the failure
script_has_ended = False
_stand_ins: set[str] = set()
_logged_elsewhere: set[str] = set()
_reported = False


def note(reason: str, message: str, logs: bool = True, has_stand_in: bool = False) -> None:
    """`has_stand_in` if this rank's script would get the error of its own operator instead."""
    if len(messages) < _MOST_REASONS:
        messages.setdefault(reason, message)
        if has_stand_in:
            _stand_ins.add(reason)
        if not logs:
            _logged_elsewhere.add(reason)


def given_to_script(error: str, by_framework: bool = False) -> None:
    for reason in [] if script_has_ended else list(messages):
        if reason in error or (by_framework and reason in _stand_ins):
            forget(reason)


def forget(reason: str) -> None:
    messages.pop(reason, None)
    _stand_ins.discard(reason)
    _logged_elsewhere.discard(reason)


def last_words(for_any_rank: bool = False) -> str:
    """What to log of them, if anything. It is given only once."""
    global _reported
    due = [
        text for reason, text in messages.copy().items() if for_any_rank or reason not in _logged_elsewhere
    ]
    if _reported or not (script_has_ended and due):
        return ""
    _reported = True
    return f"The script has ended without reading a failure, so the job fails:\n{due[0]}"
