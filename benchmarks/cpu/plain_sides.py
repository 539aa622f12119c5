"""What a side is, and the sides that sum NumPy's memory without MXNet."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

Shapes = Sequence[tuple[int, ...]]


class Side:
    rank: int
    size: int
    sums = updates = True

    def allocate(self, work: str, shapes: Shapes, dtype: str) -> None:
        """Make the tensors that `submit` sums in place."""
        self.arrays = [np.zeros(math.prod(shape), dtype) for shape in shapes]

    def views(self) -> list[np.ndarray]:
        """Each tensor's memory, flat."""
        return self.arrays

    def submit(self) -> None:
        """One call for each tensor."""
        raise NotImplementedError

    def wait(self) -> None:
        """Until all that was submitted has been summed."""

    def barrier(self) -> None:
        raise NotImplementedError


class BlockingMpi(Side):
    def __init__(self) -> None:
        from mpi4py import MPI

        self.mpi, self.world, self.rank = MPI, MPI.COMM_WORLD, MPI.COMM_WORLD.rank
        self.size = self.world.size

    def submit(self) -> None:
        for array in self.arrays:
            self.world.Allreduce(self.mpi.IN_PLACE, array)

    def barrier(self) -> None:
        self.world.Barrier()


class Gloo(Side):
    """PyTorch's, on gradients that are views of DDP's buckets. Open MPI only launches it."""

    _BUCKET_BYTES = 25 * 2**20

    def __init__(self, meeting_file: str) -> None:
        import torch.distributed

        self.torch = torch
        self.rank, self.size = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
        store = torch.distributed.FileStore(meeting_file, self.size)
        torch.distributed.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size)

    def allocate(self, work: str, shapes: Shapes, dtype: str) -> None:
        buckets: list[list[int]] = []
        for shape in reversed(shapes):
            if not buckets or sum(buckets[-1]) * np.dtype(dtype).itemsize >= self._BUCKET_BYTES:
                buckets.append([])
            buckets[-1].append(math.prod(shape))
        flats = [np.zeros(sum(sizes), dtype) for sizes in buckets]
        self.arrays = [
            part for flat, sizes in zip(flats, buckets) for part in np.split(flat, np.cumsum(sizes)[:-1])
        ]
        self._buckets: list[Any] = list(map(self.torch.from_numpy, flats))

    def submit(self) -> None:
        self._pending = [self.torch.distributed.all_reduce(each, async_op=True) for each in self._buckets]

    def wait(self) -> None:
        for each in self._pending:
            each.wait()

    def barrier(self) -> None:
        self.torch.distributed.barrier()
