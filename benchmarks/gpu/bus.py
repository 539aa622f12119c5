"""Compares our allreduce's bus bandwidth with plain NCCL's. Run it with one rank for each GPU."""

from __future__ import annotations

import argparse
import ctypes
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path

from models import BERT_BASE, RESNET50
from mpi4py import MPI
from timing import Time, cupy, machine, print_table, save

import kvstore_hvd as hvd
from kvstore_hvd.backends.nccl import default_device
from kvstore_hvd.backends.nccl.api import COMBINERS, TYPES, Seat
from kvstore_hvd.backends.nccl.loading import load_cuda, load_nccl
from kvstore_hvd.control.operation import DType, Reduction

WORK = {
    **{f"one tensor of {mib} MiB": [(mib * 2**18,)] for mib in (1, 16, 128, 1024)},
    "ResNet-50, as one group": RESNET50,
    "BERT-base, as one group": BERT_BASE,
}
WARM_UPS = 3


def measure(name: str, comm: int, warm_ups: int, repeats: int) -> dict[str, Time]:
    """Plain NCCL gets the same bytes as one flat array. A sample is the slowest rank's wall time."""
    world, stream = MPI.COMM_WORLD, cupy.cuda.get_current_stream()
    arrays = [cupy.empty(shape, "float32") for shape in WORK[name]]
    flat = cupy.empty(sum(each.size for each in arrays), "float32")

    allreduce = ctypes.CDLL("libnccl.so.2").ncclAllReduce  # the one that is loaded
    allreduce.argtypes = [*[ctypes.c_size_t] * 3, *[ctypes.c_int] * 2, *[ctypes.c_size_t] * 2]

    def plain() -> None:
        address = flat.data.ptr
        allreduce(
            address, address, flat.size, TYPES[DType.float32], COMBINERS[Reduction.SUM], comm, stream.ptr
        )
        stream.synchronize()

    def ours() -> None:
        hvd.grouped_allreduce_(arrays, op=hvd.Sum, name=name)

    def sample(side: Callable[[], None], data: list) -> float:
        for array in data:
            array.fill(world.rank + 1)
        stream.synchronize()
        world.Barrier()
        start = time.perf_counter()
        side()
        seconds = time.perf_counter() - start
        total = world.size * (world.size + 1) // 2
        assert bool((cupy.concatenate(data, axis=None) == total).all()), f"{name}: a wrong sum"
        return world.allreduce(seconds, MPI.MAX)

    turns = [(sample(plain, [flat]), sample(ours, arrays)) for _ in range(warm_ups + repeats)]
    return dict(zip(("NCCL", "kvstore_hvd"), map(Time.of, zip(*turns[warm_ups:]))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--check", action="store_true", help="only check the sums, which shared GPUs can do")
    options = parser.parse_args()
    hvd.init()
    world, device = MPI.COMM_WORLD, default_device(hvd.local_rank())
    cupy.cuda.Device(device).use()
    gpus = set(world.allgather((MPI.Get_processor_name(), cupy.cuda.Device().pci_bus_id)))
    if not options.check and not 1 < world.size == len(gpus):
        sys.exit(f"{world.size} ranks have {len(gpus)} GPUs. Start two or more ranks, with a GPU for each.")
    nccl = load_nccl()
    (comm,) = nccl.create(
        [Seat(device, world.bcast(nccl.unique_id()), world.size, world.rank)], load_cuda().use
    )
    turns = (0, 1) if options.check else (WARM_UPS, options.repeats)
    results = {name: measure(name, comm, *turns) for name in WORK}
    nccl.destroy(comm)
    if world.rank != 0:
        return
    if options.check:
        print("All sums are right.")
        return
    rows = [("work", "NCCL, us", "ours, us", "NCCL, GB/s", "ours, GB/s", "ratio")]
    for name, times in results.items():
        # Each byte crosses a rank's link 2(n-1)/n times in a ring.
        crossing = 4 * sum(map(math.prod, WORK[name])) * 2 * (world.size - 1) / world.size
        plain, ours = (crossing / each.median / 1000 for each in times.values())
        rows.append((name, *map(str, times.values()), f"{plain:.1f}", f"{ours:.1f}", f"{ours / plain:.0%}"))
    print(f"{world.size} x {machine()}\nMedian (quartiles) of {options.repeats}\n")
    print_table(rows)
    save(options.json, results)


if __name__ == "__main__":
    main()
