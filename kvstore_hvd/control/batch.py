"""What the ranks have agreed to run: entries, and the batches that they are fused into."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from kvstore_hvd.control.operation import DType, Operation, TensorSpec


class Failure(NamedTuple):
    """Why an operation, or a whole name space, has failed."""

    message: str
    reason: str = ""  # the part of the message that does not name the tensor
    ranks: int = 0  # a mask of the ranks that asked for the operation, or of the one that failed the space
    skipped: int = 0  # a mask of those among them whose arrays carried an operator's error already


class Entry(NamedTuple):
    """The agreed form of one use of a name. Tuples "by member" follow the process set's ranks, ascending."""

    name: bytes
    process_set: int
    operation: Operation
    priority: int
    tensors: tuple[TensorSpec, ...]  # several for a group; one for a tensor with copies on several GPUs
    devices: tuple[tuple[int, ...], ...] = ()  # by member, its GPUs in order; empty for CPU arrays
    # By member: for an allgather the rows of each of its tensors, for an alltoall the rows that it
    # sends to each member. The first dimensions in `tensors` mean nothing for these two.
    rows: tuple[tuple[int, ...], ...] = ()
    nbytes: int = 0  # on one device; for an allgather, of the result
    fusion_class: int = 0  # equal for entries that may share a batch
    # A mask of the members that did not ask. They stand in if they have joined; an error passes them by.
    absent: int = 0
    failure: Failure | None = None

    @property
    def error(self) -> str:
        return self.failure.message if self.failure else ""


@dataclass(eq=False)
class Batch:
    """Entries that run as one. A batch that recurs is the same object, so `prepared` can hold its plan."""

    entries: Sequence[Entry]  # all have the first one's process set, devices and operation, label aside
    dtypes: tuple[DType, ...]  # several only where a group mixes them
    nbytes: int
    divisor: int  # the result is divided by this after the postscale; integers truncate toward zero
    tiered: bool  # False forces the flat algorithm
    bits: bytes = b""  # the entries' cache bits as int32, if they all come from the cache
    outcome: int = 0  # the id of a new process set
    rings: int = 1  # GPU batches take turns on this many
    prepared: Any = None  # belongs to the back end

    def __post_init__(self) -> None:
        first = self.entries[0]
        self.process_set = first.process_set
        self.operation = first.operation
        self.devices = first.devices
        self.absent = first.absent
        self.error = first.error

    @cached_property
    def names(self) -> list[bytes]:
        return [entry.name for entry in self.entries]
