"""Unusual but valid uses of MXNet arrays. The arguments choose which."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor

import mxnet as mx
import numpy as np
from mpi4py import MPI

import kvstore_hvd as hvd

store = mx.kv.create("horovod")
rank, size = store.rank, store.num_workers
TOTAL = size * (size + 1) // 2


def many_keys():
    table = mx.nd.arange(20_000) * (rank + 1)
    values = [table[key : key + 1].copy() for key in range(20_000)]
    for _ in range(2):  # the second time, from the cache
        for key in range(20_000)[:: -1 if rank else 1]:
            store.pushpull(key, values[key])
    np.testing.assert_array_equal(mx.nd.concat(*values, dim=0).asnumpy(), np.arange(20_000) * TOTAL * size)


def larger_than_the_fusion_buffer():
    values = [mx.nd.arange(count) * (rank + 1) for count in (5, 1_000_003, 7)]
    store.pushpull(["small", "large", "last"], values)
    for value in values:
        np.testing.assert_array_equal(value.asnumpy(), np.arange(value.size) * TOTAL)


def odd_arrays():
    with mx.np_shape(True):
        empty, scalar = mx.nd.zeros((0, 3)), mx.nd.array(np.float32(rank + 1))
        store.pushpull(["empty", "scalar"], [empty, scalar])
        assert (empty.asnumpy().shape, scalar.shape, scalar.asnumpy()) == ((0, 3), (), TOTAL)
    table, out = mx.nd.full((3, 2), rank + 1), mx.nd.zeros(100_000)
    store.pushpull("view", table[1])
    store.pushpull("temporary", mx.nd.ones(100_000) * (rank + 1), out=out)
    assert table.asnumpy()[:, 0].tolist() == [rank + 1, TOTAL, rank + 1]
    assert (out.asnumpy() == TOTAL).all()


def threads():
    def work(thread):
        for step in range(30):
            value = mx.nd.full(100, (rank + 1) * (thread + step))
            store.pushpull(f"thread {thread}", value)
            plain = hvd.allreduce(np.array([rank + 1]) * thread, name=f"thread {thread}", op=hvd.Sum)
            assert (value.asnumpy() == TOTAL * (thread + step)).all() and plain == TOTAL * thread

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def own_comm_world():
    world = MPI.COMM_WORLD
    unmatched = world.irecv(source=MPI.ANY_SOURCE, tag=MPI.ANY_TAG)  # it would catch a stray message of ours
    for step in range(20):
        value = mx.nd.full(50_000, rank + step)
        store.pushpull("beside MPI", value)
        assert world.allreduce(rank + step) == value.asnumpy()[-1]
    assert not unmatched.Test()
    world.Barrier()
    world.send("own", (rank + 1) % size)
    assert unmatched.wait() == "own"


def training():
    weight = mx.gluon.Parameter("weight", shape=(2,))
    weight.initialize(mx.init.Constant(rank))
    trainer = mx.gluon.Trainer([weight], "sgd", {"learning_rate": 1}, kvstore="horovod")
    for _ in range(3):
        with mx.autograd.record():
            loss = weight.data() * (rank + 1)
        loss.backward()
        trainer.step(1)
    assert weight.data().asnumpy().tolist() == [-3 * TOTAL] * 2


def batch_norm_under_the_gil():
    """A build with Cython's bindings keeps it while an operator is pushed."""
    layer, library = hvd.SyncBatchNorm(in_channels=1), mx.base._LIB
    layer.initialize()
    library.MXImperativeInvokeEx = ctypes.PyDLL(library._name).MXImperativeInvokeEx
    with mx.autograd.train_mode():
        np.testing.assert_allclose(layer(mx.nd.array([[rank]])).asnumpy(), 2 * rank - 1, rtol=1e-3)


def restart():
    global store
    old, pending = store, mx.nd.full(3, rank + 1)
    old.pushpull("pending", pending)
    hvd.shutdown()
    assert (pending.asnumpy() == TOTAL).all()
    store = mx.kv.create("horovod")
    try:
        old.pushpull("pending", pending)
    except mx.MXNetError as error:
        assert "hvd.shutdown()" in str(error)
    else:
        raise AssertionError("the old store still works")


def finalize():
    pending = mx.nd.full(3, rank + 1)
    store.pushpull("pending", pending)
    MPI.Finalize()
    assert (pending.asnumpy() == TOTAL).all()
    try:
        hvd.init()
    except hvd.CollectiveError as error:
        assert "MPI has been finalized" in str(error)
    else:
        raise AssertionError("MPI started again")


for case in sys.argv[1:]:
    globals()[case]()
print(f"rank {rank} is done")
