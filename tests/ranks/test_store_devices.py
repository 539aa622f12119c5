"""What GPUs need of the store, as far as it shows on the CPU."""

import pickle
import struct
from unittest import mock

import mxnet as mx
import numpy as np
import pytest

from kvstore_hvd.backends.nccl import cuda
from kvstore_hvd.mx import arrays, host_pickle
from support.training import RANK, SIZE, with_rank_0_ahead


def two_devices(kv, key, dtype="float32", **options):
    values = [mx.nd.full(8, 2 * RANK + 4 * device, mx.cpu(device), dtype) for device in (0, 1)]
    for _ in range(2):  # the second sum waits for the first exchange
        kv.pushpull(key, values, **options)
    return values[1]


def two_bit(kv, key):
    kv.set_gradient_compression({"type": "2bit", "threshold": 0.5})
    value = mx.nd.ones(8)
    kv.pushpull(key, value)
    return value


def sparse_output(kv, key):
    out = mx.nd.sparse.zeros("row_sparse", (8, 1))
    kv.pushpull(key, mx.nd.ones((8, 1)), out=out)
    return out


def scaled(kv, key):
    """As Module.fit does while some ranks have no batch."""
    value = mx.nd.ones(8)
    kv.pushpull(key, value)
    arrays.scale(value, 1.5)
    return value


WAYS = {
    "two devices": (two_devices, 4 * SIZE**2 * (SIZE + 1)),
    "integer average": (lambda kv, key: two_devices(kv, key, "int32", average=True), SIZE + 1),
    "2bit": (two_bit, 0.5 * SIZE),
    "sparse output": (sparse_output, SIZE),
    "scaled": (scaled, 1.5 * SIZE),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_pending_exchange_holds_up_no_other_operator(way):
    (start, expected), kv = WAYS[way], mx.kv.create("horovod")
    result = with_rank_0_ahead(lambda: start(kv, "pending"))
    assert result.asnumpy().ravel().tolist() == [expected] * 8


@pytest.mark.parametrize("kinds", [("default", "row_sparse"), ("row_sparse", "default")], ids=str)
def test_an_output_of_another_storage_type_on_another_device(kinds):
    values = np.array([[0, 0], [1 + 2**-40, 2], [0, 0]])  # float32 cannot hold these
    value = mx.nd.array(values, mx.cpu(1), "float64").tostype(kinds[0])
    out = mx.nd.zeros(values.shape, dtype="float64", stype=kinds[1])
    mx.kv.create("horovod").broadcast("w", value, out)
    np.testing.assert_array_equal(out.asnumpy(), values)


def test_an_allocation_is_tried_again_on_a_gpu_that_mxnet_has_not_used(monkeypatch):
    cupy = mock.Mock()
    cupy.cuda.Memory.side_effect, cupy.cuda.runtime.CUDARuntimeError = [MemoryError, "memory"], MemoryError
    cupy.cuda.runtime.getDevice.return_value = 9
    monkeypatch.setattr(cuda, "_driver_function", lambda _: 0)
    assert cuda.cache_releasers and cuda.Cuda(cupy).allocate(1) == "memory"


@pytest.mark.parametrize("kind", ["default", "row_sparse", "numpy"])
def test_arrays_that_were_saved_from_a_gpu_load_on_the_cpu(kind):
    values = np.arange(6, dtype="float32").reshape(3, 2)
    kind = "numpy" if mx.is_np_array() else kind  # MXNet 2 pickles no sparse arrays
    with mx.np_shape(kind == "numpy"):
        array = mx.nd.array(values, mx.cpu(77))
        array = array.as_np_ndarray() if kind == "numpy" else array.tostype(kind)
        saved = pickle.dumps({0: (array, None)})
        assert saved.count(struct.pack("ii", 1, 77)) == 1
        loaded, _ = host_pickle.loads(saved.replace(struct.pack("ii", 1, 77), struct.pack("ii", 2, 5)))[0]
    assert type(loaded) is type(array) and loaded.context == mx.cpu(0)
    assert (loaded.asnumpy() == values).all()


def test_2bit_keys_in_opposite_orders_with_an_overflow():
    """The tensors span several slots of shared memory, and the overflow is far from the start."""
    kv, size = mx.kv.create("horovod"), 300_001
    kv.set_gradient_compression({"type": "2bit", "threshold": 0.5})
    for step, expected in enumerate([(0, 0), (np.nan, 0.5 * SIZE), (0.5 * SIZE, 0)]):
        values = np.full((2, size), 0.3, "float32")
        values[0, -2] = np.inf if (step, RANK) == (1, 0) else 0.3
        if (step, RANK > 0) == (2, True):
            values[0] = 0.45  # rank 0 has kept its residual of 0.3, and the others are left with 0.1
        gradients = [mx.nd.array(each) for each in values]
        for key in (0, 1)[:: -1 if RANK % 2 else 1]:
            kv.pushpull(key, gradients[key])
        for array, wanted in zip(gradients, expected):
            np.testing.assert_array_equal(array.asnumpy(), np.full(size, wanted))
