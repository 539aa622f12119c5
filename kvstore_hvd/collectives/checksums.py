"""Checksums of arrays of every kind."""

from __future__ import annotations

import ctypes
import zlib
from array import array
from typing import Any

import numpy as np

from kvstore_hvd._native import Transfer
from kvstore_hvd.collectives import dlpack
from kvstore_hvd.collectives.foreign import Sources, gpu_support
from kvstore_hvd.control.operation import CPU


def checksum(values: Any) -> int:
    """It waits for the array's computation."""
    values = values.asnumpy() if hasattr(values, "asnumpy") else values
    if (
        isinstance(values, np.ndarray) and not values.dtype.hasobject
    ):  # also of types that cannot be exchanged
        return zlib.crc32(values.tobytes(), zlib.crc32(repr((values.dtype, values.shape)).encode()))
    return _of_sources(Sources([values], written=False))[0]


def checksums(arrays: list[Any]) -> list[int]:
    """The `checksum` of each. Where one GPU has them all, it is waited for once."""
    taken = dlpack.take_in(arrays, False) if arrays else None
    return _of_sources(Sources(arrays, written=False)) if taken else list(map(checksum, arrays))


def _of_sources(sources: Sources) -> list[int]:
    addresses, sizes = sources.table[0::5], sources.table[2::5]
    starts = [zlib.crc32(repr(spec).encode()) for spec in sources.specs()]
    if sources.device == CPU:
        return list(map(_of_memory, addresses, sizes, starts))
    return list(
        map(zlib.crc32, gpu_support().download(sources.device, sources.record(), addresses, sizes), starts)
    )


def checksums_of_inputs(transfer: Transfer) -> list[int]:
    """For a transfer in host memory: the CRC-32 of each input's bytes."""
    table = array("q", transfer.table())
    return list(map(_of_memory, table[0::5], table[2::5]))


def _of_memory(address: int, nbytes: int, start: int = 0) -> int:
    return zlib.crc32((ctypes.c_char * nbytes).from_address(address), start) if nbytes else start
