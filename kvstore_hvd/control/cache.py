"""The response cache: a bit for each entry that recurs. Only agreed events change it, so all ranks' match."""

from __future__ import annotations

import heapq

import numpy as np

from kvstore_hvd.control.batch import Entry
from kvstore_hvd.control.fusion import traits_of


class ResponseCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.bit_of: dict[bytes, int] = {}
        self.entries: list[Entry] = []  # by bit; those of free bits are stale
        self.traits = np.zeros((capacity, 3), np.int64)
        self._last_used = np.zeros(capacity, np.int64)
        self._clock = 0
        self._free: list[int] = []

    @property
    def vector_bytes(self) -> int:
        """The length of a round's bit vector: whole words, as far as bits have been used."""
        return (len(self.entries) + 63) // 64 * 8

    def least_recent(self) -> bytes | None:
        """The name that must go before another can come, if the cache is full."""
        return self.entries[self._last_used.argmin()].name if len(self.bit_of) == self.capacity else None

    def insert(self, entry: Entry) -> int:
        bit = heapq.heappop(self._free) if self._free else len(self.entries)
        self.entries[bit : bit + 1] = [entry]
        self.bit_of[entry.name] = bit
        self.traits[bit] = traits_of([entry])[0]
        self.touch(bit)
        return bit

    def remove(self, name: bytes) -> int:
        bit = self.bit_of.pop(name)
        heapq.heappush(self._free, bit)
        return bit

    def touch(self, bits: int | np.ndarray) -> None:
        self._clock += 1
        self._last_used[bits] = self._clock

    def touch_in_order(self, last_uses: bytes) -> None:
        """For many rounds at once, as `Replays.take_last_uses` gives them."""
        bits, rounds = np.frombuffer(last_uses, np.int64).reshape(-1, 2).T
        self._last_used[bits] = self._clock + rounds
        self._clock += int(rounds.max())


def set_bits(vector: bytes) -> np.ndarray:
    return np.flatnonzero(np.unpackbits(np.frombuffer(vector, np.uint8), bitorder="little"))
