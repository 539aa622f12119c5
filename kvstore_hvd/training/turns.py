"""The poll in which a rank says what it is about to wait for.

Ranks may step their models in different orders. If each waited under its own model's name, none would go
on. So all such waits share one name, and the nth of one rank meets the nth of the others. If these are
about different things, every rank sees that, and goes on without what it came for.
"""

from __future__ import annotations

from kvstore_hvd.collectives.tally import Tally
from kvstore_hvd.training.exchange import Exchange

TURNS = "the training step"  # in the communicator's common name space
STEP = "the step"
_PASSED = ("nothing", 0)


def next_turn(exchange: Exchange, purpose: str) -> tuple[str, int]:
    """For the "turn" of a note."""
    subject = exchange.about(purpose)
    return subject, exchange.communicator.next_number(subject)


def pass_turn(exchange: Exchange, purpose: str) -> None:
    """Let ranks that wait for this one go on without it. It does not wait."""
    next_turn(exchange, purpose)
    exchange.communicator.common.poll_and(TURNS, {"turn": _PASSED}, 0.0, lambda _: None)


def any_passed(tally: Tally) -> bool:
    return any(note["turn"] == _PASSED for note, _ in tally.notes)


def in_turn(tally: Tally) -> bool:
    return len(tally.on(lambda note: note["turn"])) == 1
