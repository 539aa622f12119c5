"""Where the pieces of a batch lie in the fusion buffer. Every member computes the same places."""

from __future__ import annotations

from typing import Any

import numpy as np

from kvstore_hvd.backends.group import Group
from kvstore_hvd.backends.nccl.casts import Cast
from kvstore_hvd.backends.nccl.plan import Link, Move, Plan

_PIECE_ALIGNMENT = 16  # so that aligned tensors are moved without shifting


def round_up(nbytes: Any, multiple: int) -> Any:
    return -(-nbytes // multiple) * multiple


def flat_link(group: Group) -> Link:
    return Link("flat", tuple(range(group.size)))


def starts(sizes: np.ndarray, axis: int | None = None) -> np.ndarray:
    """The offsets of things laid end to end."""
    return sizes.cumsum(axis).reshape(sizes.shape) - sizes


class Blocks:
    """Appends blocks to a plan's buffer. `nbytes` has a row for each block, with a piece for each tensor."""

    def __init__(self, plan: Plan, nbytes: np.ndarray, multiple: int = 1) -> None:
        """The whole is padded to a multiple of `multiple` bytes."""
        padded = nbytes if plan.lone else round_up(nbytes, _PIECE_ALIGNMENT)
        self.start = plan.nbytes
        self.nbytes: int = round_up(int(padded.sum()), multiple)
        self.offsets = self.start + starts(padded)
        self.block_starts: list[int] = self.offsets[:, 0].tolist()
        self.block_bytes: list[int] = padded.sum(1).tolist()
        plan.nbytes += self.nbytes


def add_move(moves: list[Move], cast: Cast, tensors: Any, within: Any, offsets: Any, counts: Any) -> None:
    """Append a move of the pieces that are not empty. The arguments are broadcast to `offsets`."""
    columns = np.empty((4, *offsets.shape), np.int64)
    columns[0], columns[1], columns[2], columns[3] = tensors, within, offsets, counts
    columns = columns[:, columns[3] > 0]
    if columns.size:
        moves.append(Move(cast, *columns))
