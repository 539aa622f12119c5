"""Rank 0 forks in each way while an exchange waits for rank 1."""

import multiprocessing
import os
import subprocess
import sys
import time

import mxnet as mx
import numpy as np

import kvstore_hvd as hvd

store = mx.kv.create("horovod")


def load_data():
    loader = mx.gluon.data.DataLoader(mx.gluon.data.ArrayDataset(np.arange(8.0)), 4, num_workers=2)
    assert sum(batch.sum().asscalar() for batch in loader) == 28


def exchange_in_child():
    calls = [
        lambda: store.pushpull("in the child", mx.nd.ones(1)),
        lambda: hvd.allreduce(np.ones(1)),
        hvd.barrier,
        hvd.init,
        hvd.join,
        hvd.stats,
    ]
    for call in calls:
        try:
            call()
        except RuntimeError as error:
            assert "A forked child process" in str(error), error
        else:
            raise AssertionError(f"{call} was not refused")
    hvd.shutdown()


def use_multiprocessing():
    child = multiprocessing.get_context("fork").Process(target=exchange_in_child)
    child.start()
    child.join()
    assert child.exitcode == 0


def use_subprocess():
    assert subprocess.check_output(["echo", "plain"]) == b"plain\n"
    assert subprocess.check_output(["echo", "forked"], preexec_fn=os.getpid) == b"forked\n"


def fork_and(end, status):
    """The child leaves through the interpreter's whole exit, where MPI would be finalized."""
    if (child := os.fork()) == 0:
        end()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status


def fail():
    raise ValueError("only the child fails")


for fork in [
    load_data,
    use_multiprocessing,
    use_subprocess,
    lambda: fork_and(sys.exit, 0),
    lambda: fork_and(lambda: sys.exit(9), 9),
    lambda: fork_and(fail, 1),
]:
    hvd.barrier()
    value = mx.nd.full(1000, store.rank + 1)
    time.sleep(0.2 * store.rank)
    store.pushpull("gradient", value)
    if store.rank == 0:
        fork()
    assert (value.asnumpy() == 3).all()

# These submit their exchanges later. With `group`, subprocess forks without Python's hooks.
layers = mx.gluon.nn.Sequential()
layers.add(*(hvd.SyncBatchNorm(in_channels=1) for _ in range(10)))
layers.initialize()
time.sleep(0.2 * store.rank)
with mx.autograd.train_mode():
    value = layers(mx.nd.array([[store.rank]]))
if store.rank == 0:
    subprocess.run(["true"], group=os.getgid(), check=True)
np.testing.assert_allclose(value.asnumpy(), 2 * store.rank - 1, rtol=1e-3)
print(f"rank {store.rank} is done")
