"""Tries what the native code assumes about MXNet, before the first exchange on an untested version."""

from __future__ import annotations

import threading
import time
from array import array

import mxnet as mx
import numpy as np

from kvstore_hvd import _native
from kvstore_hvd.control.operation import DType, Kind, Operation
from kvstore_hvd.log import logger
from kvstore_hvd.mx import compat
from kvstore_hvd.mx.arrays import ExchangeError, describe, unrecorded

_PATIENCE_SECONDS = 30


def test_unless_known() -> None:
    if mx.__version__ in compat.TESTED:
        return
    with unrecorded():
        problem = find_problem()
    if problem:
        raise ExchangeError(
            f"kvstore_hvd cannot work with MXNet {mx.__version__}: {problem}. "
            f"Install MXNet {compat.TESTED[0]}."
        )
    logger.info("MXNet %s is new to kvstore_hvd, and has passed the self-test.", mx.__version__)


def find_problem() -> str:
    source, target = mx.nd.array(np.arange(6).reshape(2, 3), mx.cpu()), mx.nd.zeros((2, 3), mx.cpu())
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
    if fault or target.asnumpy().ravel().tolist() != [0, 2, 4, 6, 8, 10]:
        return f"an operation on an array's memory went wrong ({fault or 'other values came back'})"
    return ""
