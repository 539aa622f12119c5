"""The poll in which a rank says what it is about to wait for.

Ranks may step their models in different orders. If each waited under its own model's name, none would go
on. So all such waits of a process set share one name, and the nth of one rank meets the nth of the others.
If these are about different things, every rank sees that, and goes on without what it came for.

Ranks that wait on different process sets can still wait for each other. One of them then takes its next
turn on the other set early, which to all members is a turn about something else.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from kvstore_hvd.collectives import process_sets
from kvstore_hvd.collectives.communicator import Communicator
from kvstore_hvd.collectives.handle import Handle
from kvstore_hvd.collectives.tally import Tally
from kvstore_hvd.training.circular_waits import Wait, Waiter
from kvstore_hvd.training.exchange import Exchange

STEP = "the step"
_TURNS = "the training step"  # in the communicator's common name space
_PASSED = ("nothing", 0)
_EARLY_NOTE = {"turn": ("a step on another process set", 0), "settings": {}}
_LOOK_SECONDS = 0.005


class Turn(NamedTuple):
    communicator: Communicator
    number: int
    handle: Handle

    def wait(self) -> None:
        # A circle takes two sets.
        if threading.current_thread() is threading.main_thread() and len(shared := _shared_sets()) > 1:
            waiter = Waiter(self.communicator.runtime.mail)
            while not self.handle.ends_within(_LOOK_SECONDS):
                taken = {set_id: each.calls[_TURNS] for set_id, each in shared.items()}
                own = Wait(process_sets.era, self.communicator.set_id, self.number, taken)
                if (set_id := waiter.set_to_release(own)) is not None:
                    _take_early(shared[set_id])
        self.handle.wait()


def _shared_sets() -> dict[int, Communicator]:
    return {each.set_id: each for each in process_sets.communicators() if each.size > 1}


def take_turn(
    communicator: Communicator,
    note: dict[str, Any],
    number: float,
    then: Callable[[Tally], None],
    on_error: Callable[[str], None] = lambda _: None,
) -> Turn:
    """It does not wait. The callbacks are a Reply's, but run at once if the turn is over already."""
    if not communicator.early_turns:
        return _start(communicator, note, number, then, on_error)

    def conclude(outcome: Future[Tally | str]) -> None:
        result = outcome.result()
        on_error(result) if isinstance(result, str) else then(result)

    turn, outcome = communicator.early_turns.popleft()
    outcome.add_done_callback(conclude)
    return turn


def _start(communicator: Communicator, *poll: Any) -> Turn:
    handle = communicator.common.poll_and(_TURNS, *poll)
    return Turn(communicator, communicator.next_number(_TURNS), handle)


def _take_early(communicator: Communicator) -> None:
    outcome: Future[Tally | str] = Future()
    turn = _start(communicator, _EARLY_NOTE, 0.0, outcome.set_result, outcome.set_result)
    communicator.early_turns.append((turn, outcome))


def next_turn(exchange: Exchange, purpose: str) -> tuple[str, int]:
    """For the "turn" of a note."""
    subject = exchange.about(purpose)
    return subject, exchange.communicator.next_number(subject)


def pass_turn(exchange: Exchange, purpose: str) -> None:
    """Let ranks that wait for this one go on without it. It does not wait."""
    next_turn(exchange, purpose)
    take_turn(exchange.communicator, {"turn": _PASSED}, 0.0, lambda _: None)


def any_passed(tally: Tally) -> bool:
    return any(note["turn"] == _PASSED for note, _ in tally.notes)


def in_turn(tally: Tally) -> bool:
    return len(tally.on(lambda note: note["turn"])) == 1
