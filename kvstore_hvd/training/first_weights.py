"""Starts every rank from the lowest rank's weights, which that rank may load at any time before training.

    a read outside training   may be one rank's alone, so it starts no collective: the rank borrows the values
    the first training pass   broadcasts them, without waiting for the other ranks
    the first step            does so again, as the script may have changed them since

These broadcasts compare checksums first, and send only what differs.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from typing import Any

from kvstore_hvd import _native
from kvstore_hvd.collectives.checksums import checksum
from kvstore_hvd.log import logger
from kvstore_hvd.training import lending
from kvstore_hvd.training.exchange import Exchange, send_arrays
from kvstore_hvd.training.lending import Refusal
from kvstore_hvd.training.parameters import Parameter, Role, Table


class FirstWeights:
    def __init__(self, exchange: Exchange, table: Table) -> None:
        self._exchange, self._table = exchange, table
        self._root = exchange.communicator.ranks[0]
        self._is_root = exchange.communicator.rank == self._root
        self._unsent = {each.key: each for each in table} if exchange.communicator.size > 1 else {}
        self._borrowed: set[str] = set()
        self._kept: dict[str, Any] = {}  # to lend, as the root's script may go on to change what it has read
        self._before_pass: list[tuple[Any, Any]] = []  # statistics, and copies of them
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
        """The first call sends all that have values, and later ones those given. Returns whether any went."""
        if not self._training and self._unsent:
            self._training, parameters = True, self._table
        due = [each for each in parameters if each.key in self._unsent and each.values()]
        with self._lock:
            for parameter in due:
                del self._unsent[parameter.key]
                self._kept.pop(parameter.key, None)
        if not self._unsent:
            lending.release(self)
        self._send(due, detached=True)
        return bool(due)

    def before_unknown_pass(self) -> None:
        """It may be one rank's alone. If it turns out to be training, it has changed the statistics."""
        statistics = [each for each in self._unsent.values() if each.role is Role.STATISTIC]
        copies = [array for each in statistics for array in each.values() or ()]
        self._before_pass = [(array, self._exchange.arrays.duplicate(array)) for array in copies]

    def after_unknown_pass(self) -> bool:
        """It was training. Returns whether it must run again, as it ran on other values than the root's."""
        if not self._unsent:
            return False
        arrays, earlier, self._before_pass = self._exchange.arrays, self._before_pass, []
        later = [(array, arrays.duplicate(array)) for array, _ in earlier]
        for array, values in earlier:
            arrays.copy_into(values, array)
        own = self._checksums()
        self.before_training()
        changed = own != self._checksums()
        for array, values in [] if changed else later:
            arrays.copy_into(values, array)
        return changed

    def before_step(self) -> None:
        if self._unsent:
            self.before_training(list(self._unsent.values()))

    def at_first_step(self) -> None:
        if not self._stepped:
            self._stepped = True
            # By now the running statistics hold each rank's own batch. They are averaged instead.
            self.send_changed([each for each in self._table if each.role is Role.WEIGHT])

    def send_changed(self, parameters: Sequence[Parameter]) -> None:
        self._send(parameters, detached=False)

    def lend(self, key: str, cannot_wait: bool) -> Any:
        with self._lock:
            if key not in self._unsent:
                return Refusal.BROADCAST
            values = self._unsent[key].values()
            if not (cannot_wait or (values and (self._kept or self._training))):
                return Refusal.NOT_YET
            if not values:
                return Refusal.NO_VALUES
            return self._kept[key] if key in self._kept else self._exchange.arrays.to_numpy(values[0])

    def _checksums(self) -> list[int]:
        firsts = [values[0] for each in self._table if not self._is_root and (values := each.values())]
        return [checksum(self._exchange.arrays.to_numpy(array)) for array in firsts]

    def _keep(self, parameter: Parameter) -> None:
        if parameter.key not in self._kept and (values := parameter.values()):
            lending.keep(self)
            with self._lock:
                self._kept[parameter.key] = self._exchange.arrays.to_numpy(values[0])

    def _borrow(self, parameter: Parameter) -> bool:
        """Returns False if the root is training, so that this rank must take part in its broadcast."""
        exchange = self._exchange
        answer = lending.borrow(
            exchange.communicator.runtime, self._root, exchange.space.label, parameter.key
        )
        if answer is Refusal.BROADCAST:
            return False
        self._borrowed.add(parameter.key)
        copies = parameter.values() or []
        if answer is not Refusal.NO_VALUES and answer.shape == tuple(copies[0].shape):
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

    def _send(self, parameters: Sequence[Parameter], detached: bool) -> None:
        communicator, arrays = self._exchange.communicator, self._exchange.arrays
        for each in parameters if communicator.size > 1 else ():
            if copies := each.values():
                send_arrays(
                    communicator,
                    arrays,
                    each.key,
                    each.label,
                    copies,
                    self._root,
                    detached,
                    unless_equal=True,
                )
