"""What cuda/pack.cu does to the elements that it moves."""

from __future__ import annotations

from typing import NamedTuple

from kvstore_hvd.control.operation import DType


class Cast(NamedTuple):
    """What happens to each element on its way. Only real types appear, and bool as uint8."""

    source: DType
    target: DType
    scale: float = 1.0
    divisor: int = 1
    neutral: int = 0  # the bits written where there is no source

    @property
    def is_scaled(self) -> bool:
        return self.scale != 1 or self.divisor != 1

    @property
    def is_copy(self) -> bool:
        return self.source is self.target and not self.is_scaled

    @property
    def kernel_name(self) -> str:
        return f"move_tiles<{self.source.name}, {self.target.name}, {str(self.is_scaled).lower()}>"


BYTES = Cast(DType.uint8, DType.uint8)


def simplest(cast: Cast) -> Cast:
    """The quickest equal cast. A plain copy goes as bytes, with one kernel for all types and alignments."""
    if "float" in cast.target.name and cast.divisor & (cast.divisor - 1) == 0:
        cast = cast._replace(scale=cast.scale / cast.divisor, divisor=1)  # exact for a power of two
    return BYTES if cast.is_copy and not cast.neutral else cast
