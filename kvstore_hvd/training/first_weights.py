"""Starts every rank from the lowest rank's weights, which that rank may load at any time before training.

    a read outside training   may be one rank's alone, so it starts no collective: the rank borrows the values
    the first training pass   broadcasts them, without waiting for the other ranks
    the first step            compares checksums, and sends again what has changed since

If all ranks are likely to have the weights already, the pass broadcasts nothing. Each rank then fetches
the root's checksums, and borrows what differs. The root never waits in a pass, which may be its alone.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from typing import Any

from kvstore_hvd import _native
from kvstore_hvd.collectives.checksums import checksum
from kvstore_hvd.log import logger
from kvstore_hvd.training import lending
from kvstore_hvd.training.drift import compare
from kvstore_hvd.training.exchange import Exchange, send_arrays
from kvstore_hvd.training.lending import Refusal
from kvstore_hvd.training.parameters import Parameter, Role, Table

_CHECKSUMS = "checksums"  # borrowed like a parameter


class FirstWeights:
    def __init__(self, exchange: Exchange, table: Table, likely_equal: bool = False) -> None:
        """`likely_equal` must be the same on all ranks."""
        self._exchange, self._table, self._likely_equal = exchange, table, likely_equal
        self._root = exchange.communicator.ranks[0]
        self._is_root = exchange.communicator.rank == self._root
        self._by_key = {each.key: each for each in table}
        self._unsent = dict(self._by_key) if exchange.communicator.size > 1 else {}
        self._checksums: dict[str, int] | None = None  # the root's, of what is not broadcast
        self._borrowed: set[str] = set()
        self._borrowers: set[int] = set()
        self._kept: dict[str, Any] = {}  # to lend, as the root's script may go on to change what it has read
        self._training = self._stepped = self._warned = False
        self._lock = threading.Lock()  # keeps a training pass from changing what is being lent
        lending.offer(exchange.space.label, self)

    def before_read(self, parameter: Parameter, training: bool) -> bool:
        """Returns whether its later reads need no watching."""
        if self._exchange.space.failure or _native.in_forked_child():
            return True
        if parameter.key in self._unsent:
            if self._is_root and not training:
                self._keep(parameter)
            elif training or not (parameter.key in self._borrowed or self._borrow(parameter)):
                self.before_training([parameter])
        return parameter.key not in self._unsent

    def before_training(self, parameters: Iterable[Parameter] = ()) -> bool:
        """The first call takes all that have values, and later ones those given. Returns whether any went."""
        if not self._training and self._unsent:
            self._begin_training()
            parameters = self._table
        due = [each for each in parameters if each.key in self._unsent and each.values()]
        with self._lock:
            for parameter in due:
                del self._unsent[parameter.key]
        checksums = self._checksums or {}
        sent = [each for each in due if each.key not in checksums]
        self._send(sent)
        checked = [] if self._is_root else [each for each in due if each.key in checksums]
        differing = [each for each in checked if self._checksum(each) != checksums[each.key]]
        for parameter in differing:
            self._borrow(parameter)
        return bool(sent or differing)

    def before_step(self) -> None:
        if self._unsent:
            self.before_training(list(self._unsent.values()))

    def at_first_step(self, may_wait: bool) -> None:
        if not self._stepped and self._exchange.communicator.size > 1:
            self._stepped = True
            # By now the running statistics hold each rank's own batch. They are averaged instead.
            weights = [each for each in self._table if each.role is Role.WEIGHT]
            self.send_changed(weights) if may_wait else self._send(weights)
            lending.release(self)

    def send_changed(self, parameters: Sequence[Parameter]) -> None:
        """It waits for all ranks."""
        differs = compare(self._exchange, "the first weights", parameters)
        self._send([each for each in parameters if differs.get(each.key)])

    def lend(self, key: str, borrower: int, cannot_wait: bool) -> Any:
        with self._lock:
            if key == _CHECKSUMS:
                return self._decide() if self._training or cannot_wait else Refusal.NOT_YET
            if key not in self._unsent and key not in (self._checksums or ()):
                return Refusal.BROADCAST
            values = self._by_key[key].values()
            if not (cannot_wait or (values and (self._kept or self._training))):
                return Refusal.NOT_YET
            if not values:
                return Refusal.NO_VALUES
            self._borrowers.add(borrower)
            return self._kept[key] if key in self._kept else self._exchange.arrays.to_numpy(values[0])

    def _keep(self, parameter: Parameter) -> None:
        if parameter.key not in self._kept and (values := parameter.values()):
            lending.keep(self)
            with self._lock:
                self._kept[parameter.key] = self._exchange.arrays.to_numpy(values[0])

    def _begin_training(self) -> None:
        if self._is_root:
            with self._lock:
                self._training, self._kept = True, {}
                by_loan = self._decide()
            for each in self._table:
                if each.key in by_loan and each.role is Role.STATISTIC:  # the pass changes these
                    self._keep(each)
        else:
            self._training = True
            # A rank that has borrowed nothing knows that the root will broadcast.
            self._checksums = (
                self._ask(_CHECKSUMS, insist=True) if self._likely_equal or self._borrowed else {}
            )

    def _decide(self) -> dict[str, int]:
        if self._checksums is None:
            likely = self._likely_equal or len(self._borrowers) == self._exchange.communicator.size - 1
            self._checksums = {
                each.key: self._checksum(each) for each in self._table if likely and each.values()
            }
        return self._checksums

    def _checksum(self, parameter: Parameter) -> int:
        return checksum(self._exchange.arrays.to_numpy((parameter.values() or [])[0]))

    def _ask(self, key: str, insist: bool = False) -> Any:
        exchange = self._exchange
        return lending.borrow(exchange.communicator.runtime, self._root, exchange.space.label, key, insist)

    def _borrow(self, parameter: Parameter) -> bool:
        """Returns False if the root is training, so that this rank must take part in its broadcast."""
        answer = self._ask(parameter.key)
        if answer is Refusal.BROADCAST:
            return False
        self._borrowed.add(parameter.key)
        copies = parameter.values() or []
        if answer is not Refusal.NO_VALUES and answer.shape == tuple(copies[0].shape):
            for array in copies:
                self._exchange.arrays.fill(array, answer)
        elif not self._warned:
            self._warned = True
            logger.warning(
                f"Rank {self._root} is waiting, and has no values of this shape for {parameter.label}. "
                "This rank reads its own until training starts. To avoid that, run the net once on "
                f"rank {self._root} first."
            )
        return True

    def _send(self, parameters: Sequence[Parameter]) -> None:
        exchange = self._exchange
        for each in parameters:
            if copies := each.values():
                send_arrays(
                    exchange.communicator, exchange.arrays, each.key, each.label, copies, self._root, True
                )
