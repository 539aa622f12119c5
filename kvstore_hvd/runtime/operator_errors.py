"""Where a front end offers the errors of its framework's operators. Importing this starts no MPI.

An exchange whose array carries such an error fails on all ranks, but only one rank has the error.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

# The front end appends each error that the framework raises, as it will not raise it again.
raised: deque[str] = deque(maxlen=16)

_wait_for_all: Callable[[], None] | None = None


def register(wait_for_all: Callable[[], None]) -> None:
    """`wait_for_all` waits for the framework's operators, and raises an error that nobody has read."""
    global _wait_for_all
    _wait_for_all = wait_for_all


def take_unread() -> str:
    """Only for a job that is ending: it can block, and the script will never get this error."""
    try:
        if _wait_for_all:
            _wait_for_all()
    except Exception as error:
        return str(error)
    return ""
