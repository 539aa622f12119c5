"""Trains on handwritten digits, and goes on from its last checkpoint when it is started again.

    hvdrun -np 2 --max-restarts 3 python examples/resumable_digits.py checkpoints --epochs 100

Kill a rank, or send hvdrun a SIGTERM and run it again: it ends with the same bits as an unbroken run.
Only rank 0 needs the folder.
"""

import argparse
import sys
from pathlib import Path

import digits
import mxnet as mx
import numpy as np
import replicas
from mxnet import autograd, gluon

import kvstore_hvd as hvd

GLOBAL_BATCH = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=6)
    arguments = parser.parse_args()

    hvd.init()
    mx.random.seed(hvd.rank())
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Dense(128, activation="relu", in_units=64), gluon.nn.Dense(10, in_units=128))
    net.initialize(mx.init.Xavier())
    schedule = mx.lr_scheduler.FactorScheduler(step=100, factor=0.9, base_lr=0.02)
    optimizer = mx.optimizer.Adam(schedule.base_lr, lr_scheduler=schedule)
    trainer = hvd.DistributedTrainer(net.collect_params(), optimizer)
    loss_function = gluon.loss.SoftmaxCrossEntropyLoss()

    (images, labels), (test_images, test_labels) = digits.load(hvd.rank(), hvd.size())
    batch_size = GLOBAL_BATCH // hvd.size()
    steps_per_epoch = len(labels) // batch_size

    hvd.broadcast_parameters(net.collect_params())
    checkpoint = hvd.Checkpoint(arguments.folder, net, trainer)
    start = (checkpoint.restore() or {"step": 0})["step"]
    for step in range(start, arguments.epochs * steps_per_epoch):
        epoch, batch = divmod(step, steps_per_epoch)
        order = np.random.RandomState(epoch).permutation(len(labels))  # The same in a run that resumed.
        chosen = order[batch * batch_size : (batch + 1) * batch_size]
        with autograd.record():
            loss = loss_function(net(mx.nd.array(images[chosen])), mx.nd.array(labels[chosen]))
        loss.backward()
        trainer.step(batch_size)

        if checkpoint.stop_requested():
            checkpoint.save(step=step + 1)
            sys.exit(143)
        if batch + 1 == steps_per_epoch:
            checkpoint.save(step=step + 1)
            if hvd.rank() == 0:
                accuracy = np.mean(net(mx.nd.array(test_images)).asnumpy().argmax(axis=1) == test_labels)
                print(f"epoch {epoch + 1:2}  held-out accuracy {accuracy:.1%}", flush=True)

    replicas.compare(parameter.data() for parameter in net.collect_params().values())


if __name__ == "__main__":
    main()
