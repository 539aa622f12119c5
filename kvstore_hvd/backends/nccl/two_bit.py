"""Launches cuda/two_bit.cu for the tensors of one type in a batch."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from kvstore_hvd.backends.nccl.contexts import Context
from kvstore_hvd.backends.nccl.layout import starts
from kvstore_hvd.backends.nccl.plan import Coded
from kvstore_hvd.control.operation import DType

_TILE = 2048
_THREADS = 256
_FIELDS = 7


class Coder(NamedTuple):
    """One run. Its table stays on the device from `encode` to `decode`."""

    coded: Coded
    context: Context
    table: int
    tiles: int
    kernels: list[Any]

    def encode(self) -> None:
        for kernel in self.kernels[:2]:
            self._launch(kernel, self.coded.threshold)

    def decode(self) -> None:
        self._launch(self.kernels[2], self.coded.worth)

    def _launch(self, kernel: Any, number: float) -> None:
        arguments = self.table, len(self.coded.tensors), number
        kernel((self.tiles,), (_THREADS,), arguments, stream=self.context.stream)


def kernel_names(dtype: DType, wire: DType) -> list[str]:
    return [
        f"{name}<{dtype.name}, {wire.name}>" for name in ("find_overflows", "encode_pieces", "decode_pieces")
    ]


def make_coders(
    sections: list[Coded], context: Context, table: bytes, residuals: bytes, buffer: int, keep: list[Any]
) -> list[Coder]:
    """What is added to `keep` must outlive the upload."""
    rows, kept = np.frombuffer(table, np.int64).reshape(-1, 5), np.frombuffer(residuals, np.int64)
    pieces = np.zeros((len(rows), _FIELDS), np.int64)
    memory, done, coders = context.scratch(pieces.nbytes), 0, []
    for coded in sections:
        own, tiles = pieces[done : done + len(coded.tensors)].T, coded.counts // _TILE + 1
        own[:3] = starts(tiles), coded.counts, rows[coded.tensors, 0]
        own[3:6] = kept[coded.tensors], rows[coded.tensors, 1], buffer + coded.offsets
        kernels = list(map(context.packer.kernel, kernel_names(coded.dtype, coded.wire)))
        coders.append(Coder(coded, context, memory + done * pieces.strides[0], int(tiles.sum()), kernels))
        done += len(coded.tensors)
    context.packer.upload(memory, pieces, keep)
    return coders
