"""The ways to sum tensors over the ranks that are compared, each as its users would call it."""

from __future__ import annotations

import ctypes
from typing import Any

import mxnet as mx
import numpy as np


def as_numpy(array: Any) -> np.ndarray:
    """The same memory."""
    array.wait_to_read()
    pointer = ctypes.c_void_p()
    mx.base.check_call(mx.base._LIB.MXNDArrayGetData(array.handle, ctypes.byref(pointer)))
    memory = (ctypes.c_char * (array.size * np.dtype(array.dtype).itemsize)).from_address(pointer.value)
    return np.frombuffer(memory, array.dtype)


class Side:
    rank: int
    size: int
    sums = updates = True
    is_ours = False

    def adopt(self, work: str, arrays: list[Any]) -> None:
        self.arrays = arrays
        self.names = [f"{work} {index}" for index in range(len(arrays))]

    def submit(self) -> None:
        """One call for each tensor."""
        raise NotImplementedError

    def wait(self) -> None:
        if len(self.arrays) == 1:
            self.arrays[0].wait_to_read()
        else:
            mx.nd.waitall()

    def barrier(self) -> None:
        raise NotImplementedError


class HorovodApi(Side):
    """Horovod itself, or kvstore_hvd standing in for it: that depends on the environment."""

    def __init__(self) -> None:
        import horovod.mxnet as hvd

        hvd.init()
        self.hvd, self.rank, self.size = hvd, hvd.rank(), hvd.size()
        self.is_ours = hvd.init.__module__.startswith("kvstore_hvd")

    def submit(self) -> None:
        for name, array in zip(self.names, self.arrays):
            self.hvd.allreduce_(array, average=False, name=name)

    def submit_group(self) -> None:
        self.hvd.grouped_allreduce_(self.arrays, average=False, name=self.names[0])

    def barrier(self) -> None:
        self.hvd.allreduce_(mx.nd.zeros(1), name="barrier").wait_to_read()

    def trainer(self, params: Any, name: str, options: dict[str, float], batch: int) -> tuple[Any, int]:
        self.hvd.broadcast_parameters(params)
        return self.hvd.DistributedTrainer(params, name, options), batch


class Store(Side):
    kind, is_ours = "horovod", True

    def __init__(self) -> None:
        self.store = mx.kv.create(self.kind)
        self.rank, self.size = self.store.rank, self.store.num_workers

    def submit(self) -> None:
        for name, array in zip(self.names, self.arrays):
            self.store.pushpull(name, array)

    def barrier(self) -> None:
        self.store._barrier()

    def trainer(self, params: Any, name: str, options: dict[str, float], batch: int) -> tuple[Any, int]:
        return mx.gluon.Trainer(
            params, name, options, kvstore=self.store, update_on_kvstore=False
        ), self.size * batch


class DistSync(Store):
    kind, is_ours = "dist_sync", False
    _next_key = 100  # a Trainer's keys are integers from 0, and a store cannot mix in strings

    def adopt(self, work: str, arrays: list[Any]) -> None:
        self.arrays = arrays
        self.names = list(range(self._next_key, self._next_key + len(arrays)))
        self._next_key += len(arrays)
        self.store.init(self.names, arrays)


class BlockingMpi(Side):
    def __init__(self) -> None:
        from mpi4py import MPI

        self.mpi, self.world, self.rank = MPI, MPI.COMM_WORLD, MPI.COMM_WORLD.rank
        self.size = self.world.size

    def adopt(self, work: str, arrays: list[Any]) -> None:
        self.views = list(map(as_numpy, arrays))

    def submit(self) -> None:
        for view in self.views:
            self.world.Allreduce(self.mpi.IN_PLACE, view)

    def wait(self) -> None:
        """The calls have blocked."""

    def barrier(self) -> None:
        self.world.Barrier()


class Floor(BlockingMpi):
    """No communication: one in-place pass over the same bytes, and training alone."""

    sums = False

    def adopt(self, work: str, arrays: list[Any]) -> None:
        # As one flat array, so that neither Python's loop nor NumPy's float16 is timed.
        self.flat = np.ones(sum(as_numpy(array).nbytes for array in arrays) // 4, np.int32)

    def submit(self) -> None:
        self.flat += 1

    def trainer(self, params: Any, name: str, options: dict[str, float], batch: int) -> tuple[Any, int]:
        return mx.gluon.Trainer(params, name, options, kvstore=None), batch


class Passes(Floor):
    """Forward and backward alone, which no exchange or optimizer can beat."""

    updates = False


SIDES = {
    "api": HorovodApi,
    "store": Store,
    "dist_sync": DistSync,
    "mpi4py": BlockingMpi,
    "floor": Floor,
    "passes": Passes,
}
