"""The poll in which a rank says what it is about to wait for.

Ranks may step their models in different orders. If each waited under its own model's name, none would go
on. So all such waits share one name, and the nth of one rank meets the nth of the others. If these are
about different things, every rank sees that, and goes on without what it came for.
"""

from __future__ import annotations

from typing import Any

from kvstore_hvd.collectives.handle import Handle
from kvstore_hvd.collectives.tally import Tally
from kvstore_hvd.training.exchange import Exchange


def take_turn(exchange: Exchange, purpose: str, note: dict[str, Any], number: float = 0.0) -> Handle:
    communicator, subject = exchange.communicator, exchange.about(purpose)
    turn = subject, communicator.next_number(subject)
    return communicator.common.poll("the training step", {"turn": turn, **note}, number)


def in_turn(tally: Tally) -> bool:
    return len(tally.on(lambda note: note["turn"])) == 1
