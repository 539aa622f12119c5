"""The launches of cuda/powersgd.cu for the matrices of one type in a batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kvstore_hvd.backends.nccl.layout import Blocks, round_up, starts
from kvstore_hvd.backends.nccl.plan import Address, Base, Kernel, Plan, Table
from kvstore_hvd.control.low_rank import Matrix
from kvstore_hvd.control.operation import DType

_THREADS, _VECTORS_AT_ONCE, _BAND_ROWS = 128, 4, 8
# Q is summed over slabs of rows side by side. Each has a Q of its own in the scratch memory.
_FEWEST_SLAB_ROWS, _MOST_SLABS = 64, 64
_KERNELS = (
    *("find_p", "find_dots", "find_weights", "make_p_orthonormal"),
    *("sum_slabs", "find_q", "measure_q", "split_matrix"),
)
# The fields of a Matrix that follow its five numbers.
_ADDRESSES = (Base.INPUT, Base.OUTPUT, Base.RESIDUAL, *[Base.BUFFER] * 2, *[Base.SCRATCH] * 4)


class Factors(NamedTuple):
    """What is left to the exchange: to sum `p`, run the kernels `between`, and sum `q`."""

    dtype: DType
    p: Blocks
    between: list[Kernel]
    q: Blocks


def kernel_names(dtype: DType) -> list[str]:
    return [f"{name}<{dtype.name}>" for name in _KERNELS]


def add_factors(
    plan: Plan, matrices: Mapping[int, Matrix], dtype: DType, scales: tuple[float, float], multiple: int
) -> Factors:
    """`matrices` go by their index in the batch. The scales apply before and after the sum."""
    real, count = next(iter(matrices.values())).dtype, len(matrices)
    heights, widths, ranks = np.array([each[:3] for each in matrices.values()], np.int64).T
    slab_rows = np.maximum(_parts(heights, _MOST_SLABS), _FEWEST_SLAB_ROWS)
    slabs, tiles, groups = (
        _parts(heights, slab_rows),
        _parts(widths, _THREADS),
        _parts(ranks, _VECTORS_AT_ONCE),
    )
    q_bytes = widths * ranks * real.itemsize
    p, q = (Blocks(plan, each[None], multiple) for each in (heights * ranks * real.itemsize, q_bytes))
    scratch = [_reserve(plan, each) for each in (q_bytes, slabs * q_bytes, *[8 * ranks**2] * 2)]
    zeros = np.zeros(count, np.int64)
    fields = np.stack([heights, widths, ranks, slab_rows, *[zeros] * 4, *p.offsets, *q.offsets, *scratch], 1)
    blocks = np.stack(  # for each kernel and matrix
        [
            *(heights * groups, ranks**2, zeros + 1, _parts(heights, _THREADS)),
            *(
                slabs * tiles * groups,
                _parts(ranks * widths, _THREADS),
                ranks,
                _parts(heights, _BAND_ROWS) * tiles,
            ),
        ]
    )
    words = np.concatenate([fields.ravel(), starts(blocks, 1).ravel()])
    patches = [
        (number * fields.shape[1] + field, base, row)
        for number, row in enumerate(matrices)
        for field, base in enumerate(_ADDRESSES, 5)
    ]
    table = Table(words, np.array(patches), int(_reserve(plan, np.array([words.nbytes]))[0]))

    kernels = []
    numbers: dict[str, tuple[float, ...]] = {"find_q": scales[:1], "split_matrix": scales[1:]}
    for index, (kernel, name) in enumerate(zip(_KERNELS, kernel_names(dtype))):
        firsts = Address(Base.SCRATCH, table.offset + fields.nbytes + 8 * count * index)
        arguments: tuple[float | Address, ...] = Address(Base.SCRATCH, table.offset), firsts, count
        arguments += numbers.get(kernel, ())
        kernels.append(Kernel(name, int(blocks[index].sum()), _THREADS, arguments))
    plan.encodes += [table, kernels[0]]
    plan.decodes += kernels[-2:]
    return Factors(real, p, kernels[1:-2], q)


def _parts(counts: np.ndarray, each: np.ndarray | int) -> np.ndarray:
    return -(-counts // each)


def _reserve(plan: Plan, nbytes: np.ndarray) -> np.ndarray:
    """The offsets of so many bytes each, in the scratch memory."""
    padded = round_up(nbytes, 8)
    offsets = plan.scratch_bytes + starts(padded)
    plan.scratch_bytes += int(padded.sum())
    return offsets
