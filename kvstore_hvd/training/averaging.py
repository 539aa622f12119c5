"""Horovod's options for averaging gradients over a process set."""

from __future__ import annotations

import math

from kvstore_hvd.collectives.process_sets import ProcessSet
from kvstore_hvd.training.arrays import Arrays
from kvstore_hvd.training.exchange import Exchange


class Averaging:
    def __init__(self, process_set: ProcessSet, predivide: float, groups: int) -> None:
        if not 0 < predivide < math.inf or groups < 0:
            raise ValueError(
                f"gradient_predivide_factor must be above 0 and num_groups at least 0, not {predivide} and "
                f"{groups}."
            )
        self.size, self.predivide, self.groups = len(process_set.members()), float(predivide), int(groups)
        self._process_set = process_set

    def open(self, kind: str, arrays: Arrays) -> Exchange | None:
        """None on a rank outside the process set, which then trains alone."""
        if not self._process_set.included():
            return None
        return Exchange(kind, self._process_set.communicator, arrays, 1 / self.predivide)
