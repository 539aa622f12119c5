"""Gives MXNet's CPU build a GPU context that is enough for a Trainer's steps.

Arrays on it are real GPU memory in MXNet's real engine, so exchanges and fused updates run as on a CUDA
build. MXNet's own operators run on copies in host memory, and wait. There is no backward pass.
"""

import ctypes
import math
import sys

import mxnet as mx
import numpy as np
from mxnet.base import _LIB

from kvstore_hvd.backends.nccl import loading
from kvstore_hvd.mx import compat
from support.gpu_arrays import handle_over

NDArray = mx.nd.NDArray
_invoke, _new_handle = mx.nd._internal._imperative_invoke, mx.nd.ndarray._new_alloc_handle
_get_state = NDArray.__getstate__


def _is_on_gpu(array):
    return array.context.device_type == "gpu"


def _copy(target, source, nbytes):
    cuda = loading.load_cuda()
    cuda.use(0)
    if not hasattr(_copy, "stream"):
        _copy.stream = cuda.stream()
    cuda.copy(target, source, nbytes, _copy.stream)
    _copy.stream.synchronize()


def _allocating(shape, context, delay, dtype=np.float32):
    if context.device_type != "gpu":
        return _new_handle(shape, context, delay, dtype)
    loading.load_cuda().use(0)
    memory = loading.load_cuda().allocate(max(math.prod(shape) * np.dtype(dtype).itemsize, 1))
    return handle_over(memory, memory.ptr, 0, shape, np.dtype(dtype))


def _copying(original, to_host):
    """For the calls of MXNet's C API that copy between an array and host memory."""

    def call(handle, host, count):
        own = ctypes.c_void_p()
        _LIB.MXShallowCopyNDArray(handle, ctypes.byref(own))
        if not _is_on_gpu(array := NDArray(own)):
            return original(handle, host, count)
        if status := (_LIB.MXNDArrayWaitToRead if to_host else _LIB.MXNDArrayWaitToWrite)(handle):
            return status
        ends = ctypes.cast(host, ctypes.c_void_p).value, compat.address_of(array)
        _copy(*ends[:: 1 if to_host else -1], count.value * np.dtype(array.dtype).itemsize)
        return 0

    return call


def _moved(array, context):
    values = array.asnumpy()
    moved = NDArray(_allocating(values.shape, context, False, values.dtype))
    moved._sync_copyfrom(values)
    return moved


def _invoking(operator, inputs, keys, values, out, *flags):
    outs = [out] if isinstance(out, NDArray) else list(out or ())
    on_gpu = {id(each): each for each in (*inputs, *outs) if _is_on_gpu(each)}
    texts = [str(each).replace("gpu(", "cpu(") if key == "ctx" else each for key, each in zip(keys, values)]
    if not on_gpu and "gpu(0)" not in map(str, values):
        return _invoke(operator, inputs, keys, values, out, *flags)
    hosts = {key: _moved(each, mx.cpu()) for key, each in on_gpu.items()}
    before = {key: each.asnumpy().tobytes() for key, each in hosts.items()}
    host_inputs, host_outs = ([hosts.get(id(each), each) for each in some] for some in (inputs, outs))
    results = _invoke(operator, host_inputs, keys, texts, host_outs or None, *flags)
    for key, each in on_gpu.items():  # optimizers also write their inputs
        if (now := hosts[key].asnumpy()).tobytes() != before[key]:
            each._sync_copyfrom(now)
    if outs:
        return out
    return (
        _moved(results, mx.gpu()) if isinstance(results, NDArray) else [_moved(r, mx.gpu()) for r in results]
    )


def add_gpu_context():
    if NDArray.__getstate__ is not _get_state:
        return
    for module in [module for name, module in sys.modules.items() if name.startswith("mxnet.")]:
        for name, replacement in (("_imperative_invoke", _invoking), ("_new_alloc_handle", _allocating)):
            if name in vars(module):
                setattr(module, name, replacement)
    _LIB.MXNDArraySyncCopyToCPU = _copying(_LIB.MXNDArraySyncCopyToCPU, to_host=True)
    _LIB.MXNDArraySyncCopyFromCPU = _copying(_LIB.MXNDArraySyncCopyFromCPU, to_host=False)
    NDArray.__getstate__ = lambda array: _get_state(_moved(array, mx.cpu()) if _is_on_gpu(array) else array)
