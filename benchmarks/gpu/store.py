"""Times ResNet-50's gradients through the store on one NCCL rank, beside torch.distributed."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mxnet as mx
from models import RESNET50
from pack import Gradients
from timing import Time, cupy, device_times, machine, print_table, save, sum_as_torch_does, torch

from kvstore_hvd.backends.nccl.loading import load_cuda
from support.gpu_arrays import as_ndarray
from support.gpu_reference import Mover

WARM_UPS = 30
Step = Callable[[], dict[str, float]]


def store_step(arrays: list[Any]) -> Step:
    """One call for each gradient, in place, as a Trainer makes them."""
    os.environ["KVSTORE_HVD_FORCE_EXCHANGE"] = "1"  # a job of one would skip NCCL
    store, gradients = mx.kv.create("horovod"), list(map(as_ndarray, arrays))
    *earlier, last = enumerate(gradients)

    # On one rank a sum in place changes nothing, so only separate outputs show that the data moves.
    outputs = [cupy.full_like(array, -1) for array in arrays]
    cupy.cuda.Device().synchronize()
    store.pushpull(list(range(len(arrays))), gradients, list(map(as_ndarray, outputs)))
    mx.nd.waitall()
    assert all(map(cupy.array_equal, arrays, outputs)), "the store gave a wrong result"

    def step() -> dict[str, float]:
        start = time.perf_counter()
        for key, gradient in earlier:
            store.pushpull(key, gradient)
        before_last = time.perf_counter()
        store.pushpull(*last)
        mx.nd.waitall()
        end = time.perf_counter()
        return {"store, last push to release": end - before_last, "store, first push to release": end - start}

    return step


def torch_step(arrays: list[Any]) -> Step:
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    gradients = [torch.from_dlpack(array) for array in arrays]

    def step() -> dict[str, float]:
        start = time.perf_counter()
        sum_as_torch_does(gradients)
        torch.cuda.synchronize()
        return {"torch.distributed: flatten, all_reduce, unflatten": time.perf_counter() - start}

    return step


def device_time(repeats: int) -> Time:
    """Pack and unpack, back to back. On one rank NCCL has nothing to do in place."""
    mover = Mover(load_cuda())
    with mover.stream as stream:
        gradients = Gradients(RESNET50, False, mover)
        pack, unpack = gradients.our_sides(1.0).values()
        return device_times({"": lambda: (pack(), unpack())}, stream, repeats)[""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=300)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--one-core", action="store_true", help="leave out the hand-overs between cores")
    options = parser.parse_args()
    if options.one_core:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # our threads start later, and inherit it
    title = "ResNet-50, one rank" + (" on one core" if options.one_core else "")
    arrays = [cupy.random.rand(*shape, dtype="float32") for shape in RESNET50]
    before = cupy.concatenate(arrays, axis=None)
    steps = [store_step(arrays), *([torch_step(arrays)] if torch else [])]
    seconds: dict[str, list[float]] = {}
    for _ in range(WARM_UPS + options.repeats):
        for step in steps:
            for name, value in step().items():
                seconds.setdefault(name, []).append(value)
    assert cupy.array_equal(cupy.concatenate(arrays, axis=None), before), "an exchange gave a wrong result"
    times = {name: Time.of(values[WARM_UPS:]) for name, values in seconds.items()}
    own = times["the device's own time"] = device_time(31)
    beyond = times["store, last push to release"].median - own.median
    print(f"{machine()}\nMicroseconds, median (quartiles) of {options.repeats}\n")
    print_table([(title, "time"), *times.items(), ("last push, beyond the device", f"{beyond:.1f}")])
    save(options.json, {title: times})
    if torch:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
