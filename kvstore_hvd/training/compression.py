"""The forms in which dense gradients can travel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kvstore_hvd.collectives.compression import Compression
from kvstore_hvd.control.operation import Term
from kvstore_hvd.training.arrays import Arrays

# Given the summed array, the array for the result, and the factor that is left to apply.
Decode = Callable[[Any, Any, float], None]


class Codec:
    """This one leaves gradients as they are, or has the back end cast them while it packs."""

    terms: tuple[Term, ...] = ()  # what all ranks' codecs must share
    scales_after = False  # whether its encoded arrays cannot be scaled on the way

    def __init__(self, half_on_wire: bool = False) -> None:
        self.half_on_wire = half_on_wire

    def applies_to(self, gradient: Any) -> bool:
        """Whether the gradient goes through `encode`."""
        return False

    def encode(self, key: object, gradient: Any) -> tuple[Any, Decode]:
        """The array to sum in place of the gradient."""
        raise NotImplementedError


class _ScriptsOwn(Codec):
    def __init__(self, compressor: Any, arrays: Arrays) -> None:
        super().__init__()
        self._compressor, self._arrays = compressor, arrays

    def applies_to(self, gradient: Any) -> bool:
        return True

    def encode(self, key: object, gradient: Any) -> tuple[Any, Decode]:
        compressed, context = self._compressor.compress(gradient)
        return compressed, lambda total, out, _: self._arrays.copy_into(
            self._compressor.decompress(total, context), out
        )


def codec_for(compressor: Any, arrays: Arrays) -> Codec:
    """For a class with Horovod's `compress` and `decompress`."""
    if compressor in (Compression.none, Compression.fp16):
        return Codec(half_on_wire=compressor is Compression.fp16)
    return _ScriptsOwn(compressor, arrays)
