"""Checks that the memory in use stays flat over many steps of a Trainer. Run it on an otherwise idle GPU.

The ranks share GPU 0. Every hundredth step also sums and gathers new arrays of changing sizes.
"""

from __future__ import annotations

import argparse
import os
import resource
import time

from mpi4py import MPI

WORLD = MPI.COMM_WORLD
os.environ.update(NCCL_HOSTID=f"rank{WORLD.rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")

import mxnet as mx  # noqa: E402
from steps import adam_on_the_gpu  # noqa: E402
from timing import cupy, machine  # noqa: E402

import kvstore_hvd as hvd  # noqa: E402

REPORTS = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    steps = parser.parse_args().steps
    trainer, weights = adam_on_the_gpu([(64, 32), (64,), (10, 64), (10,)], WORLD.rank)
    start, used = time.monotonic(), []
    for step in range(1, steps + 1):
        for weight in weights:
            weight._fresh_grad = True  # as backward does
        trainer.step(1)
        mx.nd.waitall()
        if step % 100 == 0:
            arrays = [cupy.ones(1000 + step % 700, "float32") for _ in range(3)]
            assert hvd.allgather(hvd.grouped_allreduce(arrays)[0]).min() == 1
        if step % (steps // REPORTS) == 0:
            WORLD.Barrier()
            free, total = cupy.cuda.runtime.memGetInfo()
            used.append(total - free)
            host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
            WORLD.Barrier()
            if WORLD.rank == 0:
                seconds = time.monotonic() - start
                print(f"step {step}, {seconds:.0f} s: GPU {used[-1] / 2**20:.0f} MiB, host {host:.0f} MiB")
    assert max(used) == used[0], "the GPU's memory has grown"
    if WORLD.rank == 0:
        print(f"Flat on {WORLD.size} ranks: {machine()}")


if __name__ == "__main__":
    main()
