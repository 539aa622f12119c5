"""What GPUs need of the store, as far as it shows on the CPU."""

import pickle
import struct

import mxnet as mx
import numpy as np
import pytest

from kvstore_hvd.mx import host_pickle
from support.training import RANK, SIZE, WORLD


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


WAYS = {
    "two devices": (two_devices, 4 * SIZE**2 * (SIZE + 1)),
    "integer average": (lambda kv, key: two_devices(kv, key, "int32", average=True), SIZE + 1),
    "2bit": (two_bit, 0.5 * SIZE),
}


@pytest.mark.parametrize("way", [*WAYS][:2])
def test_a_pending_exchange_holds_up_no_other_operator(way):
    (start, expected), kv = WAYS[way], mx.kv.create("horovod")
    if RANK == 0:
        result = start(kv, "pending")
        for _ in range(8):  # these take each of MXNet's temp spaces in turn
            assert (mx.nd.ones(1) * 3).asscalar() == 3
    WORLD.Barrier()
    result = result if RANK == 0 else start(kv, "pending")
    assert result.asnumpy().tolist() == [expected] * 8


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
