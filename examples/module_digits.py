"""Trains a small network on handwritten digits with Module.fit.

    mpiexec -n 2 python examples/module_digits.py

This is plain MXNet, as written for its parameter server. It runs without one.
"""

import digits
import mxnet as mx
import numpy as np
import replicas

store = mx.kv.create("dist_sync")
mx.random.seed(store.rank)  # Each rank draws different weights. The store replaces them by rank 0's.
np.random.seed(store.rank)

net = mx.sym.flatten(mx.sym.Variable("data"))
for width in (128, 64):
    net = mx.sym.relu(mx.sym.FullyConnected(net, num_hidden=width))
module = mx.mod.Module(mx.sym.SoftmaxOutput(mx.sym.FullyConnected(net, num_hidden=10), name="softmax"))


def report(progress: mx.model.BatchEndParam) -> None:
    if store.rank == 0:
        print(
            f"epoch {progress.epoch + 1:2}  held-out accuracy {progress.eval_metric.get()[1]:.1%}", flush=True
        )


train, held_out = digits.load(store.rank, store.num_workers)
batch_size = 64 // store.num_workers  # Module divides the summed gradients by the global batch by itself.
module.fit(
    mx.io.NDArrayIter(*train, batch_size, shuffle=True, last_batch_handle="discard"),
    eval_data=mx.io.NDArrayIter(*held_out, batch_size),
    eval_end_callback=report,
    kvstore=store,
    initializer=mx.init.Xavier(),
    optimizer_params={"learning_rate": 0.1, "momentum": 0.9},
    num_epoch=15,
)

weights, _ = module.get_params()
replicas.compare(weights[name] for name in sorted(weights))
