"""A batch's plan on one rank: what is packed where, the NCCL calls, and what is unpacked from where.

A plan holds offsets into the fusion buffer and no addresses, so it serves every run of its batch.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kvstore_hvd.backends.group import Peers
from kvstore_hvd.backends.nccl.packer import Job
from kvstore_hvd.backends.nccl.tiles import NO_SOURCE, Cast
from kvstore_hvd.control.operation import DType

_ROW = struct.Struct("5q")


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
    method: str  # of Nccl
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


class Coded(NamedTuple):
    """The tensors of one type under 2bit compression. The arrays are as in a Move."""

    dtype: DType
    wire: DType
    threshold: float
    worth: float  # of one code in the result
    tensors: np.ndarray
    offsets: np.ndarray
    counts: np.ndarray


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
    stages: list[list[Call] | HostStage | Places] = field(default_factory=list)  # each list is one group call
    unpacks: list[Move] = field(default_factory=list)
    coded: list[Coded] = field(default_factory=list)
    may_update: bool = False  # after the exchange, if this rank's uses ask for it
    nbytes: int = 0  # of the buffer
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
        if self.coded or len(wires) != 1 or any(move.cast.is_scaled for move in self.unpacks):
            return None
        offsets = np.zeros(1 + max(move.tensors.max() for move in self.unpacks), np.int64)
        for move in self.unpacks:
            offsets[move.tensors] = move.offsets
        return Places(offsets.tobytes(), True, wires.pop())


class Placement(NamedTuple):
    """The addresses that a run's offsets count from, where None is the fusion buffer."""

    send: int | None = None
    receive: int | None = None
    sends_input: bool = False


FUSED = Placement()


def place(plan: Plan, table: bytes, slot: int) -> Placement:
    """Let a lone tensor's own arrays stand for the buffer, as far as they can."""
    if not plan.lone:
        return FUSED
    source, target = _ROW.unpack_from(table, slot * _ROW.size)[:2]
    receive = None
    if plan.unpacks:
        cast = plan.unpacks[0].cast
        if cast.source is cast.target and _is_usable(target, cast):
            receive = target - plan.unpacked.start
    if not plan.packs:
        return Placement(receive, receive)
    if plan.packs[0].cast.is_copy and _is_usable(source, plan.packs[0].cast):
        send = source - plan.packed.start
        return Placement(send, receive if plan.unpacks else send, sends_input=True)
    fits = plan.unpacked.start <= plan.packed.start and plan.packed.end <= plan.unpacked.end
    return Placement(receive if fits else None, receive)


def jobs(plan: Plan, table: bytes, slot: int, placement: Placement) -> tuple[list[Job], list[Job]]:
    """The pieces to pack and to unpack. The arrays' side has addresses, the buffer's side offsets."""
    rows = np.frombuffer(table, np.int64).reshape(-1, 5)[slot :: plan.copies]
    unchanged = all(move.cast.is_copy for move in (*plan.packs, *plan.unpacks))
    if plan.alone and unchanged and (rows[:, 0] == rows[:, 1]).all():
        return [], []
    packs, unpacks = [], []
    for move in [] if placement.sends_input else plan.packs:
        inputs = rows[move.tensors, 0]
        sources = np.where(inputs != 0, inputs + move.within, NO_SOURCE)
        packs.append((move.cast, np.stack([sources, move.offsets, move.counts], 1)))
    for move in plan.unpacks:
        outputs = rows[move.tensors, 1]
        if outputs.any() and not (move.cast.is_copy and placement.receive is not None):
            pieces = np.stack([move.offsets, outputs + move.within, move.counts], 1)
            unpacks.append((move.cast, pieces[outputs != 0]))
    return packs, unpacks


def _is_usable(address: int, cast: Cast) -> bool:
    return address != 0 and address % cast.source.itemsize == 0


def _span(moves: list[Move], itemsizes: list[int]) -> Span:
    starts = [int(move.offsets.min()) for move in moves]
    ends = [int((move.offsets + move.counts * size).max()) for move, size in zip(moves, itemsizes)]
    return Span(min(starts, default=0), max(ends, default=0))
