"""Decides which of the agreed entries share a batch, and the order of the batches."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kvstore_hvd import _native
from kvstore_hvd.control.batch import Entry


def traits_of(entries: Sequence[Entry]) -> np.ndarray:
    """What `fuse` needs to know, a row for each entry."""
    return np.array(
        [(entry.priority, entry.fusion_class, entry.nbytes) for entry in entries], np.int64
    ).reshape(-1, 3)


def fuse(traits: np.ndarray, threshold: int) -> list[np.ndarray]:
    """Each batch as indexes into `traits`, by the rule that replayed rounds use too: ops/queue/fusion.h."""
    return [np.frombuffer(batch, np.int32) for batch in _native.fuse(traits.tobytes(), threshold)]
