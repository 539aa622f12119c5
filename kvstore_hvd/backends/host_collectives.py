"""The collectives of CPU arrays that Python runs: alltoall, and a broadcast that compares checksums first."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from itertools import accumulate, zip_longest
from typing import Any

import numpy as np
from mpi4py import MPI

from kvstore_hvd._native import Route, Transfer
from kvstore_hvd.backends.group import Group
from kvstore_hvd.backends.mpi import wait
from kvstore_hvd.control.batch import Batch

CHUNK_BYTES = 4 * 2**20  # keeps every count within MPI's 32 bits
_TAG = 2  # those of routes are higher


def _rows(transfer: Transfer) -> np.ndarray:
    return np.frombuffer(transfer.table(), np.int64).reshape(-1, 5)


def _at(address: int, nbytes: int) -> np.ndarray:
    memory: Any = MPI.buffer.fromaddress(address, nbytes) if nbytes else bytearray()
    return np.frombuffer(memory, np.uint8)


def _cut(buffer: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    return [buffer[end - size : end] for size, end in zip(sizes, accumulate(sizes))]


def _chunks(buffer: np.ndarray) -> Iterator[np.ndarray]:
    return (buffer[start : start + CHUNK_BYTES] for start in range(0, len(buffer), CHUNK_BYTES))


def _exchange(comm: MPI.Intracomm, outgoing: list[np.ndarray], incoming: list[np.ndarray]) -> None:
    incoming[comm.rank][:] = outgoing[comm.rank]
    peers = [(comm.rank + distance) % comm.size for distance in range(1, comm.size)]
    receives = [(comm.Irecv, peer, _chunks(incoming[peer])) for peer in peers]
    sends = [(comm.Isend, peer, _chunks(outgoing[peer])) for peer in peers]
    # Both ends post a pair's nth chunk in their nth wave.
    for wave in zip_longest(*(chunks for _, _, chunks in receives + sends)):
        wait(
            *[
                post(chunk, peer, _TAG)
                for (post, peer, _), chunk in zip(receives + sends, wave)
                if chunk is not None
            ]
        )


def alltoall(group: Group, batch: Batch, transfer: Transfer) -> None:
    (entry,), ((source, target, nbytes, *_),) = batch.entries, _rows(transfer).tolist()
    row_bytes = entry.tensors[0].row_bytes
    outgoing = [count * row_bytes for count in entry.rows[group.position]]
    incoming = [splits[group.position] * row_bytes for splits in entry.rows]
    _exchange(group.comm, _cut(_at(source, nbytes), outgoing), _cut(_at(target, sum(incoming)), incoming))


def broadcast_unless_equal(
    group: Group, route: Route, root: tuple[int, bool, bool], transfer: Transfer
) -> int:
    """Returns the bytes that it did not have to send."""
    rows, is_root = _rows(transfer), root[1]
    # A rank that stands in has no arrays.
    buffers = [
        _at(source if is_root else target, nbytes) if source else np.zeros(nbytes, np.uint8)
        for source, target, nbytes, *_ in rows.tolist()
    ]
    checksums = np.array([zlib.crc32(buffer.data) for buffer in buffers], np.int64)
    extremes = np.stack([checksums, -checksums])
    wait(group.comm.Iallreduce(MPI.IN_PLACE, extremes, MPI.MAX))
    is_equal = extremes.sum(axis=0) == 0
    route.broadcast(Transfer(rows[~is_equal].tobytes()), root)
    for source, target, nbytes, *_ in rows[is_equal].tolist():
        if is_root and target not in (0, source):
            _at(target, nbytes)[:] = _at(source, nbytes)
    return int(rows[is_equal, 2].sum())
