"""Times a Paddle model's steps with our DataParallel, with Paddle's on Gloo, and with no exchange.

    make bench-paddle

The three take turns in one job, on all ranks at once, so they share the machine's changes of speed. A time
with an exchange is the median without one, plus the median of the differences within a turn.
"""

import argparse
import statistics
import time

import paddle
from mpi4py import MPI
from paddle import nn

import kvstore_hvd.paddle
from support.paddle_gloo import start_gloo

WORLD = MPI.COMM_WORLD
BATCH, WARM_UP, STEPS_A_TURN = 32, 5, 3
WIDTHS = {"wide": [784, 1024, 1024, 1024, 1024, 10], "deep": [128] * 80 + [10]}
OPTIMIZERS = {"Adam": paddle.optimizer.Adam, "momentum": paddle.optimizer.Momentum}
WRAPPERS = [lambda net: net, paddle.DataParallel, kvstore_hvd.paddle.DataParallel]


def stepper(widths, make_optimizer, wrap):
    paddle.seed(0)
    layers = [part for pair in zip(widths, widths[1:]) for part in (nn.Linear(*pair), nn.Tanh())]
    model = wrap(nn.Sequential(*layers[:-1]))
    optimizer = make_optimizer(1e-4, parameters=model.parameters())
    paddle.seed(1 + WORLD.rank)
    features, labels = paddle.randn([BATCH, widths[0]]), paddle.randint(0, widths[-1], [BATCH])

    def step():
        nn.functional.cross_entropy(model(features), labels).backward()
        optimizer.step()
        optimizer.clear_grad()

    return step


def milliseconds(step, count):
    """For each step, until the slowest rank is done."""
    WORLD.Barrier()
    start = time.perf_counter()
    for _ in range(count):
        step()
    return WORLD.allreduce(time.perf_counter() - start, MPI.MAX) * 1000 / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=20)
    turns = parser.parse_args().turns
    kvstore_hvd.init()
    start_gloo(WORLD)
    lines = [
        f"Median ms a step on {WORLD.size} ranks, batch {BATCH} a rank, Paddle {paddle.__version__}\n",
        "| net | no exchange | `paddle.DataParallel` | ours | speed-up | our extra time against theirs |",
        "|---" * 6 + "|",
    ]
    for net, widths in WIDTHS.items():
        for name, make_optimizer in OPTIMIZERS.items():
            steps = [stepper(widths, make_optimizer, wrap) for wrap in WRAPPERS]
            for step in steps:
                milliseconds(step, WARM_UP)
            times = [[milliseconds(step, STEPS_A_TURN) for step in steps] for _ in range(turns)]
            alone = statistics.median(turn[0] for turn in times)
            theirs, ours = (
                alone + statistics.median(turn[side] - turn[0] for turn in times) for side in (1, 2)
            )
            lines.append(
                f"| {net}, {name} | {alone:.1f} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.2f}x "
                f"| {(ours - alone) / (theirs - alone):.0%} |"
            )
    if WORLD.rank == 0:
        print(*lines, sep="\n")


if __name__ == "__main__":
    main()
