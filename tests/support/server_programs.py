"""Programs for the stores of MXNet's parameter server, and a run of them on the real one."""

import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
from pathlib import Path

import mxnet as mx
import numpy as np

BATCH, STEPS = 4, 3
OPTIMIZER = "sgd", {"learning_rate": 0.1, "momentum": 0.9}


def data(step, rank):
    return mx.nd.array(np.random.RandomState(100 * step + rank).normal(size=(BATCH, 5)))


def push_and_pull(store):
    out, seen = mx.nd.zeros((BATCH, 5)), []
    store.init(7, data(9, store.rank))
    for step in range(STEPS):
        store.pull(7, out)
        seen.append(out.asnumpy())
        store._barrier()
        store.push(7, data(step, store.rank))
    store.pull(7, out)
    return [*seen, out.asnumpy()]


def trainer(store):
    net = mx.gluon.nn.Dense(3, "tanh", in_units=5)
    # The real store sends rank 0's weights only after the first backward pass, so all start alike.
    mx.random.seed(0)
    net.initialize(mx.init.Xavier())
    stepper = mx.gluon.Trainer(net.collect_params(), *OPTIMIZER, kvstore=store)
    for step in range(STEPS):
        with mx.autograd.record():
            loss = ((net(data(step, store.rank)) - 1) ** 2).sum()
        loss.backward()
        stepper.step(BATCH * store.num_workers)
    return [net.weight.data().asnumpy(), net.bias.data().asnumpy()]


def module(store):
    dense = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=5, name="dense")
    model = mx.mod.Module(mx.sym.LinearRegressionOutput(dense, mx.sym.var("softmax_label")))
    inputs = mx.nd.concat(*[data(step, store.rank) for step in range(STEPS)], dim=0)
    mx.random.seed(store.rank)
    model.fit(
        mx.io.NDArrayIter(inputs, inputs, BATCH),
        eval_metric="mse",
        kvstore=store,
        optimizer_params=OPTIMIZER[1],
        initializer=mx.init.Xavier(),
        num_epoch=2,
    )
    return [array.asnumpy() for _, array in sorted(model.get_params()[0].items())]


# Without an optimizer first, as a server keeps the one that it has.
CASES = [
    (push_and_pull, "dist_sync"),
    (trainer, "dist_sync"),
    (trainer, "dist_device_sync"),
    (module, "dist_sync"),
    (module, "dist_sync_device"),
    (module, "dist"),
]


class _View(mx.kv.KVStore):
    """A second real store would hang, so each case gets the first, with its own name and keys."""

    type = None

    def __init__(self, real, name, first_key):
        vars(self).update(vars(real), type=name, _first_key=first_key, _numbers={})

    def __del__(self):
        pass

    def _own(self, key):
        return self._first_key + self._numbers.setdefault(key, len(self._numbers))

    def init(self, key, *args, **kwargs):
        super().init(self._own(key), *args, **kwargs)

    def broadcast(self, key, *args, **kwargs):
        super().broadcast(self._own(key), *args, **kwargs)

    def push(self, key, *args, **kwargs):
        super().push(self._own(key), *args, **kwargs)

    def pull(self, key, *args, **kwargs):
        super().pull(self._own(key), *args, **kwargs)

    def pushpull(self, key, *args, **kwargs):
        super().pushpull(self._own(key), *args, **kwargs)


def on_the_real_server(workers, folder):
    """Worker 0's result of each case."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {
        **{name: value for name, value in os.environ.items() if not name.startswith(("PMI", "OMPI"))},
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(port),
        "DMLC_NUM_SERVER": "1",
        "DMLC_NUM_WORKER": str(workers),
    }
    result = Path(folder, "results")
    subprocess.run([sys.executable, __file__, result], env={**env, "DMLC_ROLE": "worker"}, check=True)
    return pickle.loads(result.read_bytes())


def _play(role):
    signal.alarm(60)
    os.environ["DMLC_ROLE"] = role
    mx.kvstore.kvstore_server._init_kvstore_server_module()  # only a worker comes back
    real, results = mx.kv.create("dist_sync"), []
    assert type(real) is mx.kv.KVStore and "mpi4py" not in sys.modules
    for number, (program, name) in enumerate(CASES):
        results.append(program(_View(real, name, 100 * number)))
        real._barrier()
    if real.rank == 0:
        Path(sys.argv[1]).write_bytes(pickle.dumps(results))
    real._barrier()
    os._exit(0)


if __name__ == "__main__":
    # Forks spare each process the import of MXNet.
    roles = ["scheduler", "server", *["worker"] * int(os.environ["DMLC_NUM_WORKER"])]
    fork = multiprocessing.get_context("fork").Process
    processes = [fork(target=_play, args=(role,), daemon=True) for role in roles]
    for each in processes:
        each.start()
    for each in processes[2:]:
        each.join()
    sys.exit(any(each.exitcode for each in processes[2:]))
