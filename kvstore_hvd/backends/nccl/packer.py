"""Moves pieces of tensors on one stream, and keeps their tile tables on the device."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kvstore_hvd.backends.nccl.cuda import Cuda
from kvstore_hvd.backends.nccl.tiles import BYTES, NO_SOURCE, THREADS, Cast, cut, simplest

Job = tuple[Cast, np.ndarray]  # the array has a row for each piece: source, target, element count

_FIRST_ARENA_BYTES = 2**20
_FULL_ARENA_BYTES = 32 * 2**20  # the tables of 10 GiB of tensors, both ways
_MAX_CACHED = 1024


class Launch(NamedTuple):
    cast: Cast
    kernel: Any = None  # None for plain copies without a table
    table: int = 0
    blocks: int = 0
    pieces: Sequence[Sequence[int]] = ()  # moved one by one where there is no table


Launches = tuple[list[Launch], list[Launch]]  # pack, unpack


class Packer:
    """Tables are appended to an arena, which starts afresh when it is full.

    The stream orders each overwrite after the old table's last use, so that never waits.
    """

    def __init__(self, cuda: Cuda, stream: Any, batched: bool, settle: Callable[[], None]) -> None:
        """`settle` waits until nothing is in flight. It is called before memory or kernels are got."""
        self._cuda, self._stream, self._batched, self._settle = cuda, stream, batched, settle
        self._kernels: dict[str, Any] = {}
        self._cache: dict[Hashable, Launches] = {}
        self._arena: Any = None
        self._capacity = self._used = 0

    def cached(self, key: Hashable) -> Launches | None:
        return self._cache.get(key)

    def prepare(self, key: Hashable, packs: list[Job], unpacks: list[Job], keep: list[Any]) -> Launches:
        """Upload the tables and cache the launches. What is added to `keep` must outlive the upload."""
        jobs = [simplest(*job) for job in (*packs, *unpacks)]
        tables = [cut(*job) if self._batched and len(job[1]) > 1 else None for job in jobs]
        address = self._upload([table for table in tables if table is not None], keep)
        launches = []
        for (cast, pieces), table in zip(jobs, tables):
            if table is None:
                plain = cast == BYTES and not self._batched and (pieces[:, 0] != NO_SOURCE).all()
                launches.append(
                    Launch(cast, None if plain else self.kernel(cast.kernel_name), pieces=pieces.tolist())
                )
            else:
                launches.append(Launch(cast, self.kernel(cast.kernel_name), address, len(table)))
                address += table.nbytes
        if len(self._cache) >= _MAX_CACHED:
            del self._cache[next(iter(self._cache))]
        self._cache[key] = launches[: len(packs)], launches[len(packs) :]
        return self._cache[key]

    def launch(self, launches: list[Launch], source_base: int, target_base: int) -> None:
        for cast, kernel, table, blocks, pieces in launches:
            if blocks:
                arguments = (table, source_base, target_base, 0, *cast[2:])
                kernel((blocks,), (THREADS,), arguments, stream=self._stream)
            for source, target, count in pieces:
                source += 0 if source == NO_SOURCE else source_base
                if kernel is None:
                    self._cuda.copy(target_base + target, source, count, self._stream)
                else:
                    arguments = (0, source, target_base + target, count, *cast[2:])
                    kernel((-(-count // cast.tile_count),), (THREADS,), arguments, stream=self._stream)

    def kernel(self, name: str) -> Any:
        if name not in self._kernels:
            self._settle()
            self._kernels[name] = self._cuda.kernel(name)
        return self._kernels[name]

    def upload(self, address: int, table: np.ndarray, keep: list[Any]) -> None:
        staging = self._cuda.allocate_pinned(table.nbytes)
        keep.append(staging)
        ctypes.memmove(staging.ptr, table.ctypes.data, table.nbytes)
        self._cuda.copy(address, staging.ptr, table.nbytes, self._stream)

    def _upload(self, tables: list[np.ndarray], keep: list[Any]) -> int:
        nbytes = sum(table.nbytes for table in tables)
        if not nbytes:
            return 0
        if self._used + nbytes > self._capacity:
            self._start_afresh(nbytes)
        address: int = self._arena.ptr + self._used
        self.upload(address, np.concatenate(tables), keep)
        self._used += nbytes
        return address

    def _start_afresh(self, nbytes: int) -> None:
        self._cache.clear()
        self._used = 0
        wanted = max(min(4 * self._capacity, _FULL_ARENA_BYTES), _FIRST_ARENA_BYTES, nbytes)
        if wanted > self._capacity:
            self._settle()
            self._arena = None
            self._arena, self._capacity = self._cuda.allocate(wanted), wanted
