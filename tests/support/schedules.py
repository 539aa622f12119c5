"""Runs all ranks' native schedules on paper. A send waits for its receive, as a long one does in MPI."""

import math
from collections import defaultdict, deque
from typing import NamedTuple

from kvstore_hvd import _native


class Sum(NamedTuple):
    """What an element holds."""

    ranks: int  # a mask
    tree: int  # equal for sums that were made in the same order


def flat_schedules(size, nbytes, shares=False):
    peers = tuple(range(size))
    return [_native.sum_schedule([(peers, rank, size, size)], (1, size), nbytes, shares) for rank in peers]


def broadcast_schedules(size, root, nbytes):
    peers = tuple(range(size))
    return [_native.broadcast_schedule([(peers, rank, size, size)], root, nbytes) for rank in peers]


class Memory:
    """A rank's piece, as runs of equal sums."""

    def __init__(self, length, value):
        self._runs = [(0, length, value)]

    def read(self, begin, end):
        """The range must hold one sum throughout."""
        (value,) = {value for first, last, value in self._runs if first < end and begin < last}
        return value

    def write(self, begin, end, value):
        before = [(first, min(last, begin), old) for first, last, old in self._runs if first < begin]
        after = [(max(first, end), last, old) for first, last, old in self._runs if last > end]
        self._runs = [*before, (begin, end, value), *after]


class Simulation:
    """Ranges count in `length`ths of the piece."""

    def __init__(self, schedules, start=lambda rank: Sum(1 << rank, rank)):
        self.length = math.lcm(*(parts for parts, *_ in schedules))
        self.memories = [Memory(self.length, start(rank)) for rank in range(len(schedules))]
        self.at_turn = {}  # by rank: its own range, and what that held
        self.sent, self.received = [[] for _ in schedules], [[] for _ in schedules]  # lengths and summands
        self._schedules = schedules
        self._mail = defaultdict(deque)  # by sender and receiver
        self._unread = [0] * len(schedules)  # by sender
        self._awake = deque(range(len(schedules)))
        running = {rank: self._run(rank) for rank in self._awake}
        while self._awake:
            if (rank := self._awake.popleft()) in running and not next(running[rank], False):
                del running[rank]
        assert not running, f"ranks {list(running)} wait for ever"

    def result(self):
        """The one sum that every element of every rank ends with."""
        (value,) = {memory.read(0, self.length) for memory in self.memories}
        return value

    def _run(self, rank):
        parts, steps, turn, own = self._schedules[rank]
        memory, unit = self.memories[rank], self.length // parts

        def span(first, count):
            return first * unit, (first + count) * unit

        for index, step in enumerate([*steps, None]):
            if index == turn and own[1]:
                self.at_turn[rank] = span(*own), memory.read(*span(*own))
            if step is None:
                return
            sends, receives, summed, place, summands, total = step
            for peer, first, count, bound in sends:
                value = memory.read(*span(first, count))
                assert bin(value.ranks).count("1") <= bound
                self._mail[rank, peer].append((span(first, count), bound, value))
                self.sent[rank].append((count * unit, bound))
                self._unread[rank] += 1
                self._awake.append(peer)
            values = []
            for peer, first, count, bound in receives:
                while not self._mail[peer, rank]:
                    yield True
                *envelope, value = self._mail[peer, rank].popleft()
                assert envelope == [span(first, count), bound], "the two ends disagree on a message"
                assert not summed[1] or (first, count) == summed
                values.append(value)
                self.received[rank].append((count * unit, bound))
                self._unread[peer] -= 1
                self._awake.append(peer)
            while self._unread[rank]:
                yield True
            if summed[1]:
                values.insert(place, memory.read(*span(*summed)))
                bounds = sorted([summands, *(bound for *_, bound in receives)])
                memory.write(*span(*summed), _add(values, (tuple(bounds), total)))
            else:
                for (_, first, count, _), value in zip(receives, values):
                    memory.write(*span(first, count), value)


def _add(values, scaling):
    ranks = 0
    for value in values:
        assert not ranks & value.ranks, "a rank's value was added twice"
        ranks |= value.ranks
    return Sum(ranks, hash((scaling, *(value.tree for value in values))))
