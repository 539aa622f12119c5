"""What compression carries from one step to the next."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from kvstore_hvd.training.arrays import Arrays


class Feedback:
    """The state of one store's or model's compression. It outlives a change of codec.

    Both tables go by the repr of a tensor's key. The residuals are each rank's own. The counts of sums,
    which tell when PowerSGD starts, are equal on all ranks.
    """

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self.residuals: dict[str, Any] = {}
        self.counts: Counter[str] = Counter()

    def residual(self, key: object, shape: tuple[int, ...], dtype: str, gradient: Any) -> Any:
        """On the gradient's device. It starts as zeros, and does so again if its shape or type changes."""
        arrays, residual = self._arrays, self.residuals.get(repr(key))
        if residual is None or arrays.layout_of(residual) != (shape, dtype):
            residual = arrays.zeros(shape, dtype, gradient)
        elif arrays.describe(residual)[1] != arrays.describe(gradient)[1]:
            residual = arrays.beside(residual, gradient)
        self.residuals[repr(key)] = residual
        return residual

    def clear(self, keys: Iterable[object] | None = None) -> None:
        """Set the residuals of these keys, or all, to zero."""
        for name in self.residuals if keys is None else self.residuals.keys() & map(repr, keys):
            self._arrays.zero(self.residuals[name])

    def follow_loss_scale(self, overflowed: bool, factor: float) -> None:
        """As `Codec.follow_loss_scale`."""
        if overflowed:  # the matrices that stayed finite hold parts of a step that is skipped
            self.clear()
        elif factor != 1:
            for residual in self.residuals.values():
                self._arrays.scale(residual, factor)

    def restore(self, residuals: Mapping[str, Any], counts: Mapping[str, int]) -> None:
        """Take a checkpoint's. Arrays that exist are overwritten, as buckets refer to them."""
        arrays = self._arrays
        for name, own in self.residuals.items():
            if name in residuals and arrays.layout_of(residuals[name]) == arrays.layout_of(own):
                arrays.copy_into(arrays.beside(residuals[name], own), own)
            else:
                arrays.zero(own)
        self.residuals = {**residuals, **self.residuals}
        self.counts = Counter(counts)
