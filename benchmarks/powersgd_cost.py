"""What PowerSGD's arithmetic costs for ResNet-18's gradients. With one rank, nothing travels."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import mxnet as mx

import kvstore_hvd as hvd
from kvstore_hvd.control.low_rank import as_matrix
from kvstore_hvd.control.operation import DType, TensorSpec

RANKS_OF_FACTORS = (1, 4, 8, 16)


def median_milliseconds(work: Callable[[], Any], refill: Callable[[], Any]) -> float:
    times = []
    for _ in range(15):
        refill()
        mx.nd.waitall()
        start = time.perf_counter()
        work()
        mx.nd.waitall()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    context = mx.gpu() if parser.parse_args().gpu else mx.cpu()
    hvd.init()
    net = mx.gluon.model_zoo.vision.resnet18_v1(classes=10)
    net.initialize(ctx=context)
    net(mx.nd.ones((1, 3, 32, 32), context))
    gradients = [each.grad() for each in net.collect_params().values() if each.grad_req != "null"]
    pairs = [(mx.nd.random.normal(shape=each.shape, ctx=context), each) for each in gradients]
    specs = [TensorSpec(DType.float32, each.shape) for each in gradients]

    def refill() -> None:
        for values, gradient in pairs:
            values.copyto(gradient)

    copy = median_milliseconds(refill, refill)
    print("| rank | bytes, against none | ms | times a copy of the gradients |\n|---|---|---|---|")
    for rank in RANKS_OF_FACTORS:
        compression = hvd.Compression.powersgd(rank)
        trainer = hvd.DistributedTrainer(net.collect_params(), "sgd", compression=compression)
        cost = median_milliseconds(trainer.allreduce_grads, refill)
        ratio = sum(each.nbytes for each in specs) / sum(
            (as_matrix(each, rank) or each).nbytes for each in specs
        )
        print(f"| {rank} | 1/{ratio:.0f} | {cost:.3g} | {cost / copy:.1f} |", flush=True)


if __name__ == "__main__":
    main()
