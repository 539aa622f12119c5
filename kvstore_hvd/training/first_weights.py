"""Starts every rank from the lowest rank's weights, which that rank may load at any time before training.

    a read outside training   may be one rank's alone, so it starts no collective: the rank borrows the values
    the first training pass   broadcasts them, without waiting for the other ranks
    the first step            compares checksums, and sends again what has changed since

Ranks that may have the weights already compare checksums before the broadcast too.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from typing import Any

from kvstore_hvd import _native
from kvstore_hvd.collectives.tally import Tally
from kvstore_hvd.log import logger
from kvstore_hvd.training import lending
from kvstore_hvd.training.drift import compare
from kvstore_hvd.training.exchange import Exchange, send_arrays
from kvstore_hvd.training.lending import Refusal
from kvstore_hvd.training.parameters import Parameter, Role, Table
from kvstore_hvd.training.turns import in_turn, take_turn


class FirstWeights:
    def __init__(self, exchange: Exchange, table: Table, likely_equal: bool = False) -> None:
        self._exchange, self._table = exchange, table
        self._root = exchange.communicator.ranks[0]
        self._likely_equal = likely_equal
        self._unsent = {each.key: each for each in table} if exchange.communicator.size > 1 else {}
        self._borrowed: set[str] = set()
        self._has_read = self._training = self._stepped = self._warned = False
        self._lock = threading.Lock()  # keeps a training pass from changing what is being lent
        lending.offer(exchange.space.label, self)

    def before_read(self, parameter: Parameter, training: bool) -> bool:
        """Returns whether its later reads need no watching."""
        self._has_read = True
        if self._exchange.space.failure or _native.in_forked_child():
            return True
        if parameter.key in self._unsent and (training or not self._borrow(parameter)):
            self.before_training([parameter])
        return parameter.key not in self._unsent

    def before_training(self, parameters: Iterable[Parameter] = ()) -> bool:
        """The first call sends all that have values, and later ones those given. Returns whether any went."""
        if not self._training and self._unsent:
            self._training = True
            lending.keep(None)
            self._forget_equal_ones()
            parameters = self._table
        due = [each for each in parameters if each.key in self._unsent and each.values()]
        with self._lock:
            for parameter in due:
                del self._unsent[parameter.key]
        self._send(due)
        return bool(due)

    def before_step(self) -> None:
        if self._unsent:
            self.before_training(list(self._unsent.values()))

    def at_first_step(self, may_wait: bool) -> None:
        if not self._stepped and self._exchange.communicator.size > 1:
            self._stepped = True
            # By now the running statistics hold each rank's own batch. They are averaged instead.
            weights = [each for each in self._table if each.role is Role.WEIGHT]
            self.send_changed(weights) if may_wait else self._send(weights)

    def send_changed(self, parameters: Sequence[Parameter]) -> None:
        """It waits for all ranks."""
        differs = compare(self._exchange, "the first weights", parameters)
        self._send([each for each in parameters if differs.get(each.key)])

    def lend(self, key: str, cannot_wait: bool) -> Any:
        with self._lock:
            if (parameter := self._unsent.get(key)) is None:
                return Refusal.BROADCAST
            values = parameter.values()
            if not (cannot_wait or (values and self._has_read)):
                return Refusal.NOT_YET
            self._likely_equal = True
            return self._exchange.arrays.to_numpy(values[0]) if values else Refusal.NO_VALUES

    def _borrow(self, parameter: Parameter) -> bool:
        """Returns False if the root is training, so that this rank must take part in its broadcast."""
        exchange, communicator = self._exchange, self._exchange.communicator
        if communicator.rank == self._root:
            lending.keep(self)
        if communicator.rank == self._root or parameter.key in self._borrowed:
            return True
        answer = lending.borrow(communicator.runtime, self._root, exchange.space.label, parameter.key)
        if answer is Refusal.BROADCAST:
            return False
        self._borrowed.add(parameter.key)
        copies = parameter.values() or []
        if answer is not Refusal.NO_VALUES and answer.shape == tuple(copies[0].shape):
            self._likely_equal = True
            for array in copies:
                exchange.arrays.fill(array, answer)
        elif not self._warned:
            self._warned = True
            logger.warning(
                f"Rank {self._root} is waiting, and has no values of this shape for {parameter.label}. "
                "This rank reads its own until training starts. To avoid that, run the net once on "
                f"rank {self._root} first."
            )
        return True

    def _forget_equal_ones(self) -> None:
        # A rank that knows that it needs the broadcast says so, and need not wait for the others' word.
        vote = take_turn(self._exchange, "the first weights", {"compare": self._likely_equal})
        if self._likely_equal:
            with self._exchange.waiting():
                tally: Tally = vote.wait()
            if in_turn(tally) and all(note["compare"] for note, _ in tally.notes):
                differs = compare(self._exchange, "the first weights", list(self._table))
                self._unsent = {key: each for key, each in self._unsent.items() if differs.get(key, True)}

    def _send(self, parameters: Sequence[Parameter]) -> None:
        exchange = self._exchange
        for each in parameters:
            if copies := each.values():
                send_arrays(
                    exchange.communicator, exchange.arrays, each.key, each.label, copies, self._root, True
                )
