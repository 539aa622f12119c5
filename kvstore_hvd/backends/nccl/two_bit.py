"""The launches of cuda/two_bit.cu for the tensors of one type in a batch."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from kvstore_hvd.backends.nccl.layout import Blocks, starts
from kvstore_hvd.backends.nccl.plan import Address, Base, Kernel, Plan, Table
from kvstore_hvd.control.operation import DType

WORD = DType.int64  # in which codes are summed
_THREADS = 256
_FIELDS = 8
_ADDRESSES = {3: Base.INPUT, 4: Base.RESIDUAL, 5: Base.OUTPUT, 6: Base.BUFFER}  # by field


class Coded(NamedTuple):
    """The arrays are as in a Move."""

    dtype: DType
    threshold: float
    worth: float  # of one code in the result
    tensors: np.ndarray
    counts: np.ndarray


def kernel_names(dtype: DType) -> list[str]:
    return [f"{name}<{dtype.name}>" for name in ("find_overflows", "encode_pieces", "decode_pieces")]


def bits_for(summands: int) -> int:
    """Of a sum of so many codes."""
    return (2 * summands).bit_length()


def add_codes(plan: Plan, coded: Coded, summands: int, multiple: int) -> Blocks:
    """Returns the words to sum. Their table stays in the scratch memory from the encoding to the decoding."""
    bits = bits_for(summands)
    words = -(-coded.counts // (8 * WORD.itemsize // bits))
    blocks, tiles = Blocks(plan, (words[None] + 1) * WORD.itemsize, multiple), words // _THREADS + 1
    pieces = np.zeros((len(coded.tensors), _FIELDS), np.int64)
    pieces[:, 0], pieces[:, 1], pieces[:, 2] = starts(tiles), coded.counts, words
    pieces[:, 6] = blocks.offsets[0]
    patches = [
        (index * _FIELDS + field, base, row)
        for index, row in enumerate(coded.tensors)
        for field, base in _ADDRESSES.items()
    ]
    table = Table(pieces, np.array(patches), plan.scratch_bytes)
    plan.scratch_bytes += pieces.nbytes

    def kernel(name: str, *numbers: float) -> Kernel:
        place = Address(Base.SCRATCH, table.offset)
        return Kernel(name, int(tiles.sum()), _THREADS, (place, len(pieces), *numbers))

    find, encode, decode = kernel_names(coded.dtype)
    plan.encodes += [table, kernel(find), kernel(encode, bits, float(coded.threshold))]
    plan.decodes.append(kernel(decode, bits, float(coded.worth)))
    return blocks
