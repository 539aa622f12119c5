"""Times collectives on PyTorch's tensors, and whole steps, on one NCCL rank with the exchange forced."""

from __future__ import annotations

import argparse
import copy
import os
import time
from collections.abc import Callable

import torch
import torchvision
from models import RESNET50
from timing import in_turns, machine, print_table, sum_as_torch_does

import kvstore_hvd as hvd
from support.torch_replica import TorchReplica

Step = Callable[[], float]  # it returns its seconds
STEPS_IN_A_ROW = 5  # so that the host may run ahead of the device, as in training


def timed(work: Callable[[], object], count: int = 1) -> Step:
    def step() -> float:
        start = time.perf_counter()
        for _ in range(count):
            work()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    return step


def grouped_sums() -> tuple[Step, Step]:
    tensors = [torch.randn(shape, device="cuda") for shape in RESNET50]
    # On one rank a sum changes nothing, so only a scale shows that the data moves.
    expected = [2 * each for each in tensors]
    hvd.grouped_allreduce_(tensors, op=hvd.Sum, prescale_factor=2)
    assert all(map(torch.equal, tensors, expected)), "a wrong sum"
    return (
        timed(lambda: hvd.grouped_allreduce_(tensors, op=hvd.Sum, name="group")),
        timed(lambda: sum_as_torch_does(tensors)),
    )


def small_sums() -> tuple[Step, Step]:
    """The script polls, and so never lets go of the GIL by itself."""
    tensor = torch.ones(1024, device="cuda")

    def polling(start: Callable[[], Callable[[], bool]]) -> Step:
        def step() -> float:
            began, is_done = time.perf_counter(), start()
            while not is_done():
                pass
            return time.perf_counter() - began

        return step

    return (
        polling(lambda: hvd.allreduce_async_(tensor, op=hvd.Sum, name="small").done),
        polling(lambda: torch.distributed.all_reduce(tensor, async_op=True).is_completed),
    )


def whole_steps(mixed: bool) -> list[Step]:
    """Ours, DDP's, and one without any exchange. With `mixed` precision, the host is the limit."""
    nets = [first := torchvision.models.resnet50().cuda(), copy.deepcopy(first), copy.deepcopy(first)]
    replica = TorchReplica(nets[0])
    before = first.fc.weight.detach().clone()
    replica.replica._equal.clear()  # on several ranks the statistics differ, and are averaged
    nets[1] = torch.nn.parallel.DistributedDataParallel(nets[1])
    x, y = torch.randn(32, 3, 224, 224, device="cuda"), torch.randint(1000, (32,), device="cuda")

    def stepping(net: torch.nn.Module, backward: Callable[[torch.Tensor], None]) -> Step:
        optimizer = torch.optim.SGD(net.parameters(), 1e-3, momentum=0.9, fused=True)

        def step() -> None:
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, mixed):
                loss = torch.nn.functional.cross_entropy(net(x), y)
            backward(loss)
            optimizer.step()

        return timed(step, STEPS_IN_A_ROW)

    steps = list(map(stepping, nets, (replica.backward, torch.Tensor.backward, torch.Tensor.backward)))
    for step in steps:
        step()
    own, other = first.fc.weight - before, nets[2].fc.weight - before
    assert (own - other).norm() < 0.1 * other.norm(), "the weights differ"
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=120)
    repeats = parser.parse_args().repeats
    os.environ["KVSTORE_HVD_FORCE_EXCHANGE"] = "1"
    hvd.init()
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    works = {
        "grouped_allreduce_ of 161 tensors": in_turns(grouped_sums(), 20, repeats),
        "a 4 KiB sum while the script runs Python": in_turns(small_sums(), 20, repeats),
        "a ResNet-50 step at batch 32, against DDP": in_turns(whole_steps(False), 1, max(repeats // 10, 1)),
        "the same with autocast to bfloat16": in_turns(whole_steps(True), 1, max(repeats // 10, 1)),
    }
    rows = [
        (title, ours, theirs, f"{theirs.median / ours.median:.2f}x", *(alone or [""]))
        for title, (ours, theirs, *alone) in works.items()
    ]
    print(f"{machine()}\nMicroseconds, median (quartiles)\n")
    print_table([("", "ours", "PyTorch", "speed-up", "no exchange"), *rows])
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
