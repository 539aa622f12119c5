"""A batch's plan on one rank: what is packed where, the NCCL calls, and what is unpacked from where.

A plan holds offsets into the fusion buffer and no addresses, so it serves every run of its batch.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Union

import numpy as np

from kvstore_hvd.backends.group import Peers
from kvstore_hvd.backends.nccl.casts import Cast
from kvstore_hvd.control.operation import DType


class Link(NamedTuple):
    """A communicator that a plan calls on. All members know it by the same name."""

    name: str
    peers: Peers
    all_devices: bool = True  # False: one communicator for each of a process's devices

    def size(self, copies: int) -> int:
        return len(self.peers) * (copies if self.all_devices else 1)

    def rank(self, position: int, slot: int, copies: int) -> int:
        """The NCCL rank of a member's device, where `slot` is its place among that member's devices."""
        place = self.peers.index(position)
        return place * copies + slot if self.all_devices else place


class Call(NamedTuple):
    method: str  # one of api.METHODS
    link: Link
    send: int | None  # None where this rank sends, or receives, nothing
    receive: int | None
    arguments: tuple[Any, ...]
    slot: int = 0


class HostStage(NamedTuple):
    """An allreduce over MPI."""

    peers: Peers
    calls: list[Call]


class Places(NamedTuple):
    """Where an update finds its tensors in the buffer. As a stage, it updates this member's shards."""

    offsets: bytes = b""  # an int64 for each tensor, or none
    hold_sums: bool = False  # or else the gradients do
    are_half: bool = False


class Base(enum.IntEnum):
    """What an address counts from. The last three are a tensor's, and 0 where it has none."""

    BUFFER = 0
    SCRATCH = 1
    INPUT = 2
    OUTPUT = 3
    RESIDUAL = 4


class Address(NamedTuple):
    base: Base
    offset: int


class Table(NamedTuple):
    """A step that writes int64 words into the scratch memory, some with an address of this run added."""

    words: np.ndarray
    patches: np.ndarray  # a row for each of those: the word's index, a Base, and the tensor
    offset: int


class Kernel(NamedTuple):
    """A step that launches a template instance. Its arguments are int64, double or pointers."""

    name: str
    blocks: int
    threads: int
    arguments: tuple[int | float | Address, ...]


Step = Union[list[Call], HostStage, Places, Table, Kernel]  # a list is one group call


class Move(NamedTuple):
    """The pieces that one launch packs or unpacks."""

    cast: Cast
    tensors: np.ndarray  # each piece's tensor, by its index in the batch
    within: np.ndarray  # its offset in that tensor
    offsets: np.ndarray  # and in the buffer
    counts: np.ndarray  # of elements


class Span(NamedTuple):
    start: int
    end: int


@dataclass(eq=False)
class Plan:
    lone: bool  # one tensor without padding, so NCCL may work on the arrays themselves
    links: list[Link]  # all that any member calls on, since making them takes every member
    copies: int = 1
    packs: list[Move] = field(default_factory=list)
    encodes: list[Step] = field(default_factory=list)
    stages: list[Step] = field(default_factory=list)  # the exchange, which waits for its turn on the GPU
    unpacks: list[Move] = field(default_factory=list)
    decodes: list[Step] = field(default_factory=list)
    may_update: bool = False  # after the exchange, if this rank's uses ask for it
    is_sharded: bool = False  # the outputs are the weights
    nbytes: int = 0  # of the buffer
    scratch_bytes: int = 0
    alone: bool = False  # the only device of its set, so what is packed is already the result

    @cached_property
    def packed(self) -> Span:
        return _span(self.packs, [move.cast.target.itemsize for move in self.packs])

    @cached_property
    def unpacked(self) -> Span:
        return _span(self.unpacks, [move.cast.source.itemsize for move in self.unpacks])

    @cached_property
    def sums(self) -> Places | None:
        """Where the sums are, if an update can stand in for the unpack."""
        wires = {move.cast.source is DType.float16 for move in self.unpacks}
        if self.decodes or len(wires) != 1 or any(move.cast.is_scaled for move in self.unpacks):
            return None
        offsets = np.zeros(1 + max(move.tensors.max() for move in self.unpacks), np.int64)
        for move in self.unpacks:
            offsets[move.tensors] = move.offsets
        return Places(offsets.tobytes(), True, wires.pop())


def _span(moves: list[Move], itemsizes: list[int]) -> Span:
    starts = [int(move.offsets.min()) for move in moves]
    ends = [int((move.offsets + move.counts * size).max()) for move, size in zip(moves, itemsizes)]
    return Span(min(starts, default=0), max(ends, default=0))
