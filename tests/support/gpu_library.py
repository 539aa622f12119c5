"""An array library like PyTorch, whose arrays claim to be on GPU 0 and lie in host memory."""

import ctypes
import struct
import threading
import types

import numpy as np

from support.gpu_on_host import c_functions, store

_CUDA = 2
_TYPE_CODES = {"i": 0, "u": 1, "f": 2}
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_char_p] * 3)(
    ("PyCapsule_New", ctypes.pythonapi)
)


_exported = []  # as a real export does, each keeps its array until it is deleted


def _delete(address):
    _exported.remove(next(each for each in _exported if ctypes.addressof(each.described) == address))


(_DELETER,) = struct.unpack("P", c_functions([(_delete, "w")], print))


class Plain:
    """Has only `__dlpack__`, so its streams are hidden. Set `cuda`, and `stream` to the current one."""

    cuda = stream = None

    def __init__(self, values):
        self.values, self.shape, self.dtype = values, values.shape, values.dtype
        self._sizes = np.array([values.shape, values.strides], np.int64) // [[1], [values.itemsize]]
        dtype = _TYPE_CODES[values.dtype.kind], 8 * values.itemsize, 1
        place, sizes = (values.ctypes.data, _CUDA, 0), [each.ctypes.data for each in self._sizes]
        words = 1, 0, 0, _DELETER, 0, *place, values.ndim, *dtype, *sizes, 0
        self.described = ctypes.create_string_buffer(struct.pack("IIPPQPiiiBBHPPQ", *words))

    def __dlpack_device__(self):
        return _CUDA, 0

    def __dlpack__(self, stream, max_version):
        self.cuda.device(0).record(self.stream).hold_up(stream)
        if self.stream in self.cuda.capturing:
            self.cuda.capturing.add(stream)
        return _new_capsule(self.described, b"dltensor_versioned", None)

    def __setitem__(self, where, other):
        self.cuda.log.append(("write_back", self.stream))
        self.values[where] = other.values

    def contiguous(self):
        return type(self)(np.ascontiguousarray(self.values))

    def clone(self):
        self.cuda.log.append(("clone", self.stream))
        return type(self)(self.values.copy())

    @classmethod
    def __array_namespace__(cls):
        return types.SimpleNamespace(from_dlpack=cls)

    def new_empty(self, shape):
        self.cuda.log.append(("new_empty", self.stream))
        return type(self)(np.full(shape, 99, self.dtype))


class _CupyArray(np.ndarray):
    @property
    def data(self):
        return types.SimpleNamespace(ptr=self.ctypes.data)


class Cupy:
    """As much as a staged result needs."""

    def empty(self, nbytes, dtype):
        Plain.cuda.log.append(("empty", Plain.cuda.capture_modes[threading.get_ident()]))
        return np.full(nbytes, 99, dtype).view(_CupyArray)


def _export(array, result):
    _exported.append(exported := ctypes.cast(array, ctypes.py_object).value)
    store(result, ctypes.addressof(exported.described))


_EXPORT, _STREAM = (
    c_functions([each], lambda _: -1)
    for each in [(_export, "ww"), (lambda _type, _device, result: store(result, Plain.stream), "iiw")]
)
_API = struct.pack("IIPP", 1, 2, 0, 0) + _EXPORT + bytes(16) + _STREAM
_API_NAME = b"dlpack_exchange_api"  # a capsule keeps only its address


class WithExchangeApi(Plain):
    __dlpack_c_exchange_api__ = _new_capsule(_API, _API_NAME, None)
