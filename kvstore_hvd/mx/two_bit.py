"""2-bit gradient compression with error feedback.

Each value becomes +threshold, -threshold or 0, and what that leaves over is added to the key's next
gradient. The codes travel as bytes, so that they can be summed on the way: packed codes would need an
allgather, which moves more from five ranks on.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import mxnet as mx

from kvstore_hvd.control.operation import Term
from kvstore_hvd.mx.arrays import classic, copy_into, is_float, unrecorded
from kvstore_hvd.training.compression import Codec, Decode

_INT8_MAX = 127


def codec_of(params: Mapping[str, Any], present: Codec, ranks: int) -> Codec:
    """For MXNet's compression parameters. If they describe `present`, it stays, with its residuals."""
    kind = params.get("type")
    allowed = {"none": set(), "fp16": set(), "2bit": {"threshold"}}
    if kind not in allowed or not set(params) <= {"type", *allowed[kind]}:
        raise ValueError(
            f"Gradient compression {dict(params)} is not known. "
            "Use {'type': 'fp16'} or {'type': '2bit', 'threshold': 0.5}."
        )
    if kind != "2bit":
        return Codec(half_on_wire=kind == "fp16")
    codec = TwoBit(float(params.get("threshold", 0.5)), ranks)
    return present if present.terms == codec.terms else codec


class TwoBit(Codec):
    scales_after = True  # the codes are integers

    def __init__(self, threshold: float, ranks: int) -> None:
        if not 0 < threshold < math.inf:
            raise ValueError(f"The threshold of 2bit compression must be above 0, not {threshold}.")
        super().__init__()
        self.threshold = threshold
        self.terms = (Term("threshold of 2bit compression", repr(threshold)),)
        self._code_type = "int8" if ranks <= _INT8_MAX else "int32"
        self._residuals: dict[object, Any] = {}

    def applies_to(self, gradient: Any) -> bool:
        return is_float(gradient)

    def encode(self, key: object, gradient: Any) -> tuple[Any, Decode]:
        """A code for each value, and a last one that tells of an overflow, which AMP must still see."""
        with unrecorded():
            values = classic(gradient).reshape((-1,))
            residual = self._residuals.get(key)
            if residual is None or (residual.shape, residual.dtype) != (values.shape, values.dtype):
                residual = mx.nd.zeros_like(values)
            total = residual + values
            codes = (total >= self.threshold) - (total <= -self.threshold)
            finite = mx.nd.all_finite(total).astype(total.dtype)
            self._residuals[key] = mx.nd.where(
                finite.broadcast_like(total), total - codes * self.threshold, residual
            )
            return mx.nd.concat(codes, 1 - finite, dim=0).astype(self._code_type), self._decode

    def _decode(self, summed_codes: Any, out: Any, scale: float) -> None:
        with unrecorded():
            codes = summed_codes.astype(out.dtype)
            finite = codes[-1:] == 0
            values = mx.nd.broadcast_div(codes[:-1] * (self.threshold * scale), finite)
            copy_into(values.reshape(out.shape), out)
