"""The launches of cuda/two_bit.cu for the tensors of one type in a batch."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kvstore_hvd.backends.nccl.layout import starts
from kvstore_hvd.backends.nccl.plan import Address, Base, Kernel, Plan, Table
from kvstore_hvd.control.operation import DType

_TILE = 2048
_THREADS = 256
_FIELDS = 7
_ADDRESSES = {2: Base.INPUT, 3: Base.RESIDUAL, 4: Base.OUTPUT, 5: Base.BUFFER}  # by field


class Coded(NamedTuple):
    """The arrays are as in a Move."""

    dtype: DType
    wire: DType
    threshold: float
    worth: float  # of one code in the result
    tensors: np.ndarray
    offsets: np.ndarray
    counts: np.ndarray


def kernel_names(dtype: DType, wire: DType) -> list[str]:
    return [
        f"{name}<{dtype.name}, {wire.name}>" for name in ("find_overflows", "encode_pieces", "decode_pieces")
    ]


def add_codes(plan: Plan, coded: Coded) -> None:
    """Their table stays in the scratch memory from the encoding to the decoding."""
    pieces, tiles = np.zeros((len(coded.tensors), _FIELDS), np.int64), coded.counts // _TILE + 1
    pieces[:, 0], pieces[:, 1], pieces[:, 5] = starts(tiles), coded.counts, coded.offsets
    patches = [
        (index * _FIELDS + field, base, row)
        for index, row in enumerate(coded.tensors)
        for field, base in _ADDRESSES.items()
    ]
    table = Table(pieces, np.array(patches), plan.scratch_bytes)
    plan.scratch_bytes += pieces.nbytes

    def kernel(name: str, number: float) -> Kernel:
        arguments = Address(Base.SCRATCH, table.offset), len(pieces), float(number)
        return Kernel(name, int(tiles.sum()), _THREADS, arguments)

    find, encode, decode = kernel_names(coded.dtype, coded.wire)
    plan.encodes += [table, kernel(find, coded.threshold), kernel(encode, coded.threshold)]
    plan.decodes.append(kernel(decode, coded.worth))
