"""The ways to sum tensors over the ranks that are compared, each as its users would call it."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import mxnet as mx
import numpy as np
from plain_sides import BlockingMpi, Shapes, Side


def as_numpy(array: Any) -> np.ndarray:
    """The same memory."""
    array.wait_to_read()
    pointer = ctypes.c_void_p()
    mx.base.check_call(mx.base._LIB.MXNDArrayGetData(array.handle, ctypes.byref(pointer)))
    memory = (ctypes.c_char * (array.size * np.dtype(array.dtype).itemsize)).from_address(pointer.value)
    return np.frombuffer(memory, array.dtype)


class MxnetSide(Side):
    def allocate(self, work: str, shapes: Shapes, dtype: str) -> None:
        self.arrays = [mx.nd.zeros(shape, dtype=dtype) for shape in shapes]
        self.names = [f"{work} {index}" for index in range(len(shapes))]

    def views(self) -> list[np.ndarray]:
        return list(map(as_numpy, self.arrays))

    def wait(self) -> None:
        if len(self.arrays) == 1:
            self.arrays[0].wait_to_read()
        else:
            mx.nd.waitall()


class HorovodApi(MxnetSide):
    """Horovod itself, or kvstore_hvd standing in for it: that depends on the environment."""

    def __init__(self) -> None:
        import horovod.mxnet as hvd

        hvd.init()
        self.hvd, self.rank, self.size = hvd, hvd.rank(), hvd.size()
        self._compression = hvd.Compression.none

    def compress(self, params: dict[str, Any]) -> None:
        """For the trainers that are made from now on."""
        self._compression = getattr(self.hvd.Compression, params["type"])

    def submit(self) -> None:
        for name, array in zip(self.names, self.arrays):
            self.hvd.allreduce_(array, average=False, name=name)

    def submit_group(self) -> None:
        self.hvd.grouped_allreduce_(self.arrays, average=False, name=self.names[0])

    def barrier(self) -> None:
        self.hvd.allreduce_(mx.nd.zeros(1), name="barrier").wait_to_read()

    def trainer(self, params: Any, name: str, options: dict[str, float], batch: int) -> tuple[Any, int]:
        self.hvd.broadcast_parameters(params)
        return self.hvd.DistributedTrainer(params, name, options, compression=self._compression), batch


class Store(MxnetSide):
    kind = "horovod"

    def __init__(self) -> None:
        self.store = mx.kv.create(self.kind)
        self.rank, self.size = self.store.rank, self.store.num_workers

    def compress(self, params: dict[str, Any]) -> None:
        """Go on with a new store, which compresses so."""
        self.store = mx.kv.create(self.kind)
        self.store.set_gradient_compression(params)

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
    kind = "dist_sync"
    _next_key = 100  # a Trainer's keys are integers from 0, and a store cannot mix in strings

    def allocate(self, work: str, shapes: Shapes, dtype: str) -> None:
        super().allocate(work, shapes, dtype)
        self.names = list(range(self._next_key, self._next_key + len(shapes)))
        self._next_key += len(shapes)
        self.store.init(self.names, self.arrays)


class Floor(BlockingMpi):
    """No communication: one in-place pass over the same bytes, and training alone."""

    sums = False

    def allocate(self, work: str, shapes: Shapes, dtype: str) -> None:
        self.arrays = []
        # As one flat array, so that neither Python's loop nor NumPy's float16 is timed.
        self.flat = np.ones(sum(map(math.prod, shapes)) * np.dtype(dtype).itemsize // 4, np.int32)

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
