"""The forms in which dense gradients can travel."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kvstore_hvd.collectives.compression import Compression, PowerSgd
from kvstore_hvd.control.low_rank import as_matrix
from kvstore_hvd.control.operation import DType, TensorSpec, Term
from kvstore_hvd.training.arrays import Arrays
from kvstore_hvd.training.feedback import Feedback

Decode = Callable[[Any, Any], None]  # given the summed array, and the array for the result


class Codec:
    """This one leaves gradients as they are, or has the back end cast them while it packs."""

    terms: tuple[Term, ...] = ()  # what all ranks' codecs must share
    threshold, low_rank = 0.0, 0  # see Operation

    def __init__(self, name: str = "none") -> None:
        self.name, self.half_on_wire = name, name == "fp16"

    def residuals(self, keys: Sequence[object], gradients: Sequence[Any]) -> list[Any] | None:
        """For `Communicator.push`. None if these gradients need none."""
        return None

    def next_rank(self, names: Sequence[str]) -> int:
        """`Operation.low_rank` for the next sum of the tensors that are counted under these names."""
        return 0

    def count_sum(self, names: Sequence[str]) -> int:
        """Returns `next_rank`, and counts that sum."""
        return 0

    def follow_loss_scale(self, overflowed: bool, factor: float) -> None:
        """AMP has looked at a step's sums, and the next step's loss scale is `factor` times this one's."""

    def applies_to(self, gradient: Any) -> bool:
        """Whether the gradient goes through `encode`."""
        return False

    def encode(self, key: object, gradient: Any) -> tuple[Any, Decode]:
        """The array to sum in place of the gradient."""
        raise NotImplementedError


class _TwoBit(Codec):
    """The back end codes and decodes. A residual has what its key's last value left over."""

    def __init__(self, threshold: float, arrays: Arrays, feedback: Feedback) -> None:
        if not 0 < threshold < math.inf:
            raise ValueError(f"The threshold of 2bit compression must be above 0, not {threshold}.")
        super().__init__("2bit")
        self.threshold, self._arrays, self._feedback = threshold, arrays, feedback
        self.terms = (Term("threshold of 2bit compression", repr(threshold)),)

    def residuals(self, keys: Sequence[object], gradients: Sequence[Any]) -> list[Any] | None:
        arrays = self._arrays
        return [
            self._feedback.residual(key, *arrays.layout_of(each), each) if arrays.is_float(each) else None
            for key, each in zip(keys, gradients)
        ]


class _PowerSgd(Codec):
    """The back end computes and sums the factors. This gives it the residuals, and tells when to start."""

    def __init__(self, settings: PowerSgd, arrays: Arrays, feedback: Feedback) -> None:
        super().__init__("powersgd")
        self.low_rank, self._start_step = settings.rank, settings.start_step
        self._arrays, self._feedback = arrays, feedback
        value = f"rank={settings.rank}, start_step={settings.start_step}"
        self.terms = (Term("setting of PowerSGD", value, remedy="Compress alike on every rank"),)

    def residuals(self, keys: Sequence[object], gradients: Sequence[Any]) -> list[Any] | None:
        found = list(map(self._residual, keys, gradients))
        return found if any(each is not None for each in found) else None

    def _residual(self, key: object, gradient: Any) -> Any:
        shape, dtype = self._arrays.layout_of(gradient)
        matrix = as_matrix(TensorSpec(DType[dtype], shape), self.low_rank)
        return matrix and self._feedback.residual(key, matrix.residual_shape, matrix.dtype.name, gradient)

    def next_rank(self, names: Sequence[str]) -> int:
        return self.low_rank if max(map(self._feedback.counts.__getitem__, names)) >= self._start_step else 0

    def count_sum(self, names: Sequence[str]) -> int:
        rank = self.next_rank(names)
        self._feedback.counts.update(names)
        return rank

    def follow_loss_scale(self, overflowed: bool, factor: float) -> None:
        self._feedback.follow_loss_scale(overflowed, factor)


class _ScriptsOwn(Codec):
    def __init__(self, compressor: Any, arrays: Arrays) -> None:
        if not (hasattr(compressor, "compress") and hasattr(compressor, "decompress")):
            raise TypeError(
                f"compression is {compressor!r}. Give Compression.none, Compression.fp16, "
                "Compression.powersgd(rank=4), or a class with compress() and decompress()."
            )
        super().__init__("custom")
        self._compressor, self._arrays = compressor, arrays

    def applies_to(self, gradient: Any) -> bool:
        return True

    def encode(self, key: object, gradient: Any) -> tuple[Any, Decode]:
        compressed, context = self._compressor.compress(gradient)
        return compressed, lambda total, out: self._arrays.copy_into(
            self._compressor.decompress(total, context), out
        )


def is_built_in(compressor: Any) -> bool:
    """Whether it is a member of `Compression`, as opposed to a script's own."""
    if compressor is PowerSgd:
        raise TypeError("Compression.powersgd takes settings. Call it, as in Compression.powersgd(rank=4).")
    return isinstance(compressor, PowerSgd) or compressor in (Compression.none, Compression.fp16)


def codec_for(compressor: Any, arrays: Arrays, feedback: Feedback) -> Codec:
    """For a member of `Compression`, or a class with Horovod's `compress` and `decompress`."""
    if not is_built_in(compressor):
        return _ScriptsOwn(compressor, arrays)
    if isinstance(compressor, PowerSgd):
        return _PowerSgd(compressor, arrays, feedback)
    return Codec("fp16" if compressor is Compression.fp16 else "none")


def codec_of(params: Mapping[str, Any], present: Codec, arrays: Arrays, feedback: Feedback) -> Codec:
    """For MXNet's compression parameters. If they describe `present`, it stays."""
    kind, settings = params.get("type"), {name: value for name, value in params.items() if name != "type"}
    allowed = {"none": set(), "fp16": set(), "2bit": {"threshold"}, "powersgd": {"rank", "start_step"}}
    if kind not in allowed or not set(settings) <= allowed[kind]:
        raise ValueError(
            f"Gradient compression {dict(params)} is not known. Use {{'type': 'fp16'}}, "
            "{'type': '2bit', 'threshold': 0.5} or {'type': 'powersgd', 'rank': 4, 'start_step': 0}."
        )
    codec: Codec
    if kind == "2bit":
        codec = _TwoBit(float(settings.get("threshold", 0.5)), arrays, feedback)
    elif kind == "powersgd":
        codec = _PowerSgd(PowerSgd(**settings), arrays, feedback)
    else:
        return Codec(kind)
    return present if present.terms == codec.terms else codec
