"""What the runtime asks of a back end, and what it hands over."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvstore_hvd._native import Replay, Transfer
from kvstore_hvd.backends.group import Group
from kvstore_hvd.control.batch import Batch

Phase = tuple[str, float]  # "pack", "reduce" or "unpack", and its seconds


class Work(NamedTuple):
    """One run of a batch on this rank.

    The transfer has a row for each tensor of each entry, in order; a tensor with copies has a row
    for each of this rank's devices, in order. A row's output address is 0 where this rank wants no
    result. Its input address is 0 where this rank has joined and stands in with the reduction's
    neutral element.
    """

    batch: Batch
    group: Group
    transfer: Transfer
    # Set while a timeline is recorded: call it with the phases just before finishing the transfer.
    report: Callable[[Sequence[Phase]], None] | None = None


class Backend(abc.ABC):
    """All members of a process set call these in one agreed order, on the coordinator thread."""

    @abc.abstractmethod
    def accepts(self, batch: Batch) -> bool:
        """Whether this back end can run the batch. The first that can, does."""

    @abc.abstractmethod
    def native_plan(self, batch: Batch, group: Group) -> Replay | None:
        """How the batch runs without Python, if it can. `HostBackend.run` takes the others.

        When the same cached entries come again, the native loop may start the plan without asking.
        """

    @abc.abstractmethod
    def release(self, group: Group) -> None:
        """Wait for the group's work and free all that was made for it, if anything."""

    @abc.abstractmethod
    def close(self) -> None:
        """Stop any threads. All groups have been released."""

    def fault(self, explain: Callable[[str], str] = str) -> str:
        """A failure that no call could report. The watchdog thread polls this and ends the job on one.

        Before returning one, fail the transfers in flight, with what `explain` makes of the reason.
        """
        return ""
