"""A broadcast of parameters that no rank has values for yet. The root's values at its first read count.

If that read is for training, all ranks are about to read, and the values are broadcast. If not, the root
may be reading alone, so it keeps them for each other rank to borrow.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from kvstore_hvd.collectives.communicator import Communicator
from kvstore_hvd.training import lending
from kvstore_hvd.training.arrays import Arrays
from kvstore_hvd.training.lending import Refusal

_lending: set[LateBroadcast] = set()  # the root's script may drop the net before the others have read it


class LateBroadcast:
    def __init__(self, name: str, communicator: Communicator, arrays: Arrays, root: int) -> None:
        self._name, self._communicator, self._arrays, self._root = name, communicator, arrays, root
        self._broadcasts: bool | None = None
        self._kept: dict[str, Any] = {}
        self._loans: Counter[str] = Counter()
        lending.offer(name, self)

    def before_read(self, key: str, copies: list[Any], training: bool, broadcast: Callable[[], None]) -> bool:
        """Returns whether the parameter now has the root's values."""
        if self._communicator.rank == self._root:
            if self._broadcasts is None:
                self._broadcasts = training
                _lending.add(self)
            if not self._broadcasts:
                self._kept[key] = self._arrays.to_numpy(copies[0])
                return True
        elif not self._broadcasts:
            answer = lending.borrow(self._communicator.runtime, self._root, self._name, key, insist=training)
            if answer is Refusal.NO_VALUES:
                return False
            self._broadcasts = answer is Refusal.BROADCAST
            if not self._broadcasts:
                for array in copies:
                    self._arrays.fill(array, answer)
                return True
        broadcast()
        return True

    def lend(self, key: str, cannot_wait: bool) -> Any:
        if self._broadcasts:
            return Refusal.BROADCAST
        if key not in self._kept:
            return Refusal.NO_VALUES if cannot_wait else Refusal.NOT_YET
        self._loans[key] += 1
        return self._kept.pop(key) if self._loans[key] == self._communicator.size - 1 else self._kept[key]
