"""Tries what the native code assumes about an engine, for a version that is new to us."""

from __future__ import annotations

import threading
import time
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np

from kvstore_hvd import _native
from kvstore_hvd._native import describe_ndarray as describe
from kvstore_hvd.control.operation import DType, Kind, Operation

_PATIENCE_SECONDS = 30


def find_problem(on_host: Callable[[np.ndarray], Any], read_back: Callable[[Any], np.ndarray]) -> str:
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    source, target = on_host(values), on_host(0 * values)
    if not describe(source)[2] == describe(source[1])[2] != describe(target)[2]:
        return "its arrays do not start with a pointer to their memory's owner"
    # A queue of its own, as no other rank takes part. NaiveEngine waits inside the push.
    queue, doubling = _native.Queue(), Operation(Kind.ALLREDUCE).encode()
    threading.Thread(target=queue.push, args=(b"", 0, doubling, 0, source, target), daemon=True).start()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (ready := queue.misses()):
        if time.monotonic() > deadline:
            return "its engine did not run our operation"
        time.sleep(0.001)
    ((name, _, fault),) = ready
    transfer = queue.take([name])
    if not fault:
        read, written, nbytes, *_ = array("q", transfer.table())
        _native.convert(written, DType.float32, read, DType.float32, nbytes // 4, 2.0)
    transfer.finish()
    if fault or not np.array_equal(read_back(target), 2 * values):
        return f"an operation on an array's memory went wrong ({fault or 'other values came back'})"
    return ""
