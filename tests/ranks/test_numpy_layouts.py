"""Arrays that are not plain row-major NumPy ones: views, and those known only through DLPack."""

import ctypes
import struct

import numpy as np
import pytest

import kvstore_hvd as hvd
from support.collective_cases import LAST, RANK, SIZE, assert_same, combined, everyones, own_rows, values

hvd.init()

_TYPE_CODE_OFFSET, _BFLOAT = 20, 4  # in a DLTensor
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_char_p] * 3)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Foreign:
    """Has the DLPack protocol and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self):
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OfALibrary(Foreign):
    def __array_namespace__(self):
        return OfALibrary

    @staticmethod
    def from_dlpack(array):
        return OfALibrary(np.from_dlpack(array))

    def copy(self):
        return OfALibrary(self.array.copy())

    def __setitem__(self, where, other):
        self.array[where] = other.array


class Negated(Foreign):
    """Like PyTorch's `z.conj().imag`, whose memory holds the values without their sign."""

    def resolve_conj(self):
        return self

    def resolve_neg(self):
        return Foreign(-self.array)


class Bfloat16(Foreign):
    def __dlpack__(self):
        capsule = self.array.__dlpack__()
        ctypes.c_uint8.from_address(_pointer_of(capsule, b"dltensor") + _TYPE_CODE_OFFSET).value = _BFLOAT
        return capsule


def bfloat16_bits(array):
    return (array.view("int32") >> 16).astype("int16")


VIEWS = {
    "rows": lambda a: a[1:3],
    "columns": lambda a: a[:, 1:3],
    "transposed": lambda a: a.T,
    "reversed": lambda a: a[::-2],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("wrap", [lambda array: array, OfALibrary], ids=["numpy", "dlpack"])
def test_views(view, wrap):
    arrays = everyones((6, 4))
    own, expected = arrays[RANK].copy(), arrays[RANK].copy()
    joined = hvd.allgather(wrap(view(own)))
    assert type(joined) is type(wrap(own))
    assert_same(getattr(joined, "array", joined), np.concatenate(list(map(view, arrays))))
    hvd.allreduce_(wrap(view(own)), op=hvd.Sum)
    view(expected)[...] = view(combined(arrays))
    assert_same(own, expected)


def test_swapped_unaligned_and_read_only_arrays():
    total = combined(everyones((9,)))
    swapped = values(RANK, (9,)).astype(">f4")
    unaligned = np.zeros(37, "uint8")[1:].view("float32")
    unaligned[:] = swapped
    assert_same(hvd.allreduce(np.broadcast_to(swapped, (2, 9)), op=hvd.Sum), np.stack([total, total]))
    for array in (swapped, unaligned):
        assert hvd.allreduce_(array, op=hvd.Sum).tolist() == total.tolist()


@pytest.mark.parametrize("dtype", ["float16", "float64", "uint8", "int64", "bool", "complex64"])
def test_dlpack_alone_is_enough(dtype):
    arrays = everyones((SIZE, 2), dtype)
    own = Foreign(arrays[RANK].copy())
    assert_same(hvd.allgather(own), np.concatenate(arrays))
    assert_same(hvd.alltoall(own), np.concatenate(list(map(own_rows, arrays))))
    assert_same(hvd.reducescatter(own, hvd.Sum), own_rows(combined(arrays)))
    assert_same(hvd.broadcast(own, LAST), arrays[LAST])
    assert hvd.allreduce_(own, op=hvd.Sum) is own
    assert_same(own.array, combined(arrays))
    hvd.check_replicas([own])


@pytest.mark.parametrize("reduction", ["Sum", "Min", "Max"])
def test_bfloat16(reduction):
    arrays, op = everyones((40, 3)), getattr(hvd, reduction)
    own, expected = Bfloat16(bfloat16_bits(arrays[RANK])), bfloat16_bits(combined(arrays, reduction) / 2)
    assert_same(hvd.reducescatter(own, op, postscale_factor=0.5), own_rows(expected))
    assert_same(hvd.allreduce_(own, op=op, prescale_factor=0.5).array, expected)


def test_a_view_that_is_only_marked_as_negated():
    assert_same(hvd.allreduce(Negated(values(RANK)), op=hvd.Sum), -combined(everyones()))


class Versioned(Foreign):
    def __dlpack__(self, max_version=None):
        if np.__version__ >= "2.1":
            return self.array.__dlpack__(max_version=max_version)
        # DLPack 1.0's head, before the tensor of an older capsule.
        self._older = self.array.base.__dlpack__()
        tensor = ctypes.string_at(_pointer_of(self._older, b"dltensor"), 48)
        self._bytes = struct.pack("IIPPQ", *max_version, 0, 0, not self.array.flags.writeable) + tensor
        return _new_capsule(self._bytes, b"dltensor_versioned", None)


def test_a_read_only_export_is_an_input_and_never_an_output():
    own = values(RANK).copy().view()
    assert hvd.allreduce_(Versioned(own), op=hvd.Max).array is own
    own[...] = values(RANK)
    own.flags.writeable = False
    assert_same(hvd.allreduce(Versioned(own), op=hvd.Sum), combined(everyones()))
    with pytest.raises(ValueError, match="read-only"):
        hvd.allreduce_(Versioned(own))


def test_what_dlpack_alone_cannot_do():
    with pytest.raises(ValueError, match="row-major copy"):
        hvd.allreduce(Foreign(values(RANK).T))
    for collective in (hvd.allgather, hvd.alltoall, hvd.reducescatter):
        with pytest.raises(ValueError, match="at least one dimension"):
            collective(Foreign(np.array(1.0)))
