"""Sums of arrays that hold only some of their rows. Only those rows travel."""

from __future__ import annotations

import numpy as np

from kvstore_hvd.collectives.communicator import Communicator, Name
from kvstore_hvd.control.operation import Operation

Rows = tuple[np.ndarray, np.ndarray]  # their numbers and their values


def sum_rows(
    communicator: Communicator, key: Name, gathering: Operation, priority: int, by_device: list[Rows]
) -> Rows:
    """It blocks until all ranks' rows are known."""
    own = by_device[0] if len(by_device) == 1 else _merged(*map(np.concatenate, zip(*by_device)))
    everyones, _ = communicator.start_ragged(key, gathering, priority, list(own)).wait()
    return _merged(*everyones)


def _merged(ids: np.ndarray, data: np.ndarray) -> Rows:
    """Rows with the same number are added in the order given, so every rank gets the same bits."""
    order = np.argsort(ids, kind="stable")
    distinct, firsts = np.unique(ids[order], return_index=True)
    if len(distinct) == len(ids):
        return distinct, data[order]
    return distinct, np.add.reduceat(data[order], firsts, axis=0, dtype=data.dtype)
