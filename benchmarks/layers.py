"""What SyncBatchNorm and 2bit compression cost: whole steps of 20 dense layers with normalization."""

import argparse
import statistics
import time

import mxnet as mx
from mxnet.gluon import nn

import kvstore_hvd as hvd

LAYERS, WIDTH, BATCH = 20, 256, 64
SIDES = {
    "BatchNorm": (nn.BatchNorm, None),
    "SyncBatchNorm": (hvd.SyncBatchNorm, None),
    "2bit": (nn.BatchNorm, {"type": "2bit", "threshold": 0.5}),
}


def make_step(norm, compression, context, hybridize):
    net = nn.HybridSequential()
    for _ in range(LAYERS):
        net.add(nn.Dense(WIDTH), norm(), nn.Activation("relu"))
    net.initialize(mx.init.Xavier(), context)
    net.hybridize(hybridize, static_alloc=True, static_shape=True)
    options = {"learning_rate": 1e-3, "momentum": 0.9}
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", options, "horovod", compression)
    x = mx.nd.random.normal(hvd.rank(), shape=(BATCH, WIDTH), ctx=context)

    def step():
        with mx.autograd.record():
            y = net(x)
        y.backward(x)
        trainer.step(BATCH * hvd.size())
        mx.nd.waitall()

    return step


def milliseconds(steps, turns):
    """The median step of each side. They take turns of five steps, after one turn to warm up."""
    times = {name: [] for name in steps}
    for _ in range(1 + turns):
        for name, step in steps.items():
            for _ in range(5):
                start = time.perf_counter()
                step()
                times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(each[5:]) for name, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--turns", type=int, default=12)
    options = parser.parse_args()
    hvd.init()
    context = mx.gpu(hvd.local_rank()) if options.gpu else mx.cpu()
    for hybridize in (False, True):
        steps = {name: make_step(*side, context, hybridize) for name, side in SIDES.items()}
        medians = milliseconds(steps, options.turns)
        cells = [f"{name} {ms:.1f} ms ({ms / medians['BatchNorm']:.2f}x)" for name, ms in medians.items()]
        if hvd.rank() == 0:
            print(f"{'hybridized' if hybridize else 'imperative'}: {', '.join(cells)}")


if __name__ == "__main__":
    main()
