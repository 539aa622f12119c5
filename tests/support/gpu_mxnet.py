"""Gives MXNet's CPU build a GPU context that is enough for a Trainer's steps.

Arrays on it are real GPU memory in MXNet's real engine, so exchanges and fused updates run as on a CUDA
build. MXNet's own operators and their backward pass run on copies in host memory, and wait. There are no
sparse arrays, hybridized blocks or Modules.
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
_ADD = 3  # among MXNet's requests for a gradient
# By a GPU array's address, which is never used twice.
_variables = {}  # the array, its gradient and the request
_recorded = {}  # the host array that stands for it in the graph
_leaves = []  # for each recorded use of a variable: its address, and the copy that gets the gradient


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


def _array_of(handle):
    own = ctypes.c_void_p()
    _LIB.MXShallowCopyNDArray(ctypes.cast(handle, ctypes.c_void_p), ctypes.byref(own))
    return NDArray(own)


def _copying(original, to_host):
    """For the calls of MXNet's C API that copy between an array and host memory."""

    def call(handle, host, count):
        if not _is_on_gpu(array := _array_of(handle)):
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


def _on_host(array):
    if not mx.autograd.is_recording():
        return _moved(array, mx.cpu())
    if (address := compat.address_of(array)) in _recorded:
        return _recorded[address].reshape(array.shape)
    host = _moved(array, mx.cpu())
    if address in _variables:
        host.attach_grad()
        _leaves.append((address, host))
    return host


def _on_gpu(result):
    moved = _moved(result, mx.gpu())
    if mx.autograd.is_recording():
        _recorded[compat.address_of(moved)] = result
    return moved


def _marking(original):
    def call(count, arrays, requests, gradients):
        status = original(count, arrays, requests, gradients)  # first, so that our handles share the marks
        for index in range(count):
            if _is_on_gpu(array := _array_of(arrays[index])) and requests[index]:
                _variables[compat.address_of(array)] = array, _array_of(gradients[index]), requests[index]
        return status

    return call


def _differentiating(original):
    def call(count, heads, *options):
        arrays = [_array_of(heads[index]) for index in range(count)]
        hosts = [_recorded[compat.address_of(each)] if _is_on_gpu(each) else each for each in arrays]
        status, sums = original(count, mx.base.c_handle_array(hosts), *options), {}
        for address, host in _leaves:
            if host._fresh_grad:
                sums[address] = sums.get(address, 0) + host.grad.asnumpy()
        _leaves[:] = [each for each in _leaves if not each[1]._fresh_grad]
        for address, total in sums.items():
            array, gradient, request = _variables[address]
            gradient._sync_copyfrom(total + gradient.asnumpy() if request == _ADD else total)
            array._fresh_grad = True
        return status

    return call


def _invoking(operator, inputs, keys, values, out, *flags):
    outs = [out] if isinstance(out, NDArray) else list(out or ())
    on_gpu = {id(each): each for each in (*inputs, *outs) if _is_on_gpu(each)}
    texts = [str(each).replace("gpu(", "cpu(") if key == "ctx" else each for key, each in zip(keys, values)]
    if not on_gpu and "gpu(0)" not in map(str, values):
        return _invoke(operator, inputs, keys, values, out, *flags)
    hosts = {key: _on_host(each) for key, each in on_gpu.items()}
    before = {key: each.asnumpy().tobytes() for key, each in hosts.items()}
    host_inputs, host_outs = ([hosts.get(id(each), each) for each in some] for some in (inputs, outs))
    results = _invoke(operator, host_inputs, keys, texts, host_outs or None, *flags)
    for key, each in on_gpu.items():  # optimizers also write their inputs
        if (now := hosts[key].asnumpy()).tobytes() != before[key]:
            each._sync_copyfrom(now)
    if outs:
        return out
    return _on_gpu(results) if isinstance(results, NDArray) else list(map(_on_gpu, results))


def add_gpu_context():
    if NDArray.__getstate__ is not _get_state:
        return
    for module in [module for name, module in sys.modules.items() if name.startswith("mxnet.")]:
        for name, replacement in (("_imperative_invoke", _invoking), ("_new_alloc_handle", _allocating)):
            if name in vars(module):
                setattr(module, name, replacement)
    _LIB.MXNDArraySyncCopyToCPU = _copying(_LIB.MXNDArraySyncCopyToCPU, to_host=True)
    _LIB.MXNDArraySyncCopyFromCPU = _copying(_LIB.MXNDArraySyncCopyFromCPU, to_host=False)
    _LIB.MXAutogradMarkVariables = _marking(_LIB.MXAutogradMarkVariables)
    _LIB.MXAutogradBackwardEx = _differentiating(_LIB.MXAutogradBackwardEx)
    NDArray.__getstate__ = lambda array: _get_state(_moved(array, mx.cpu()) if _is_on_gpu(array) else array)
