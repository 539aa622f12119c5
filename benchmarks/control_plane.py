"""Rank 0's share of the control plane, with a real controller and queue for each simulated rank.

Every rank allreduces ResNet-50's gradients on a GPU of its own, 8 to a host. No data moves and there is
no network: times are rank 0's CPU time from taking the requests out of its queue to releasing them.
"""

from __future__ import annotations

import argparse
import gc
import pickle
import statistics
import time

from models import RESNET50

from kvstore_hvd.control.controller import Rules
from kvstore_hvd.control.messages import Decision, Report, Tuning
from kvstore_hvd.control.names import NAMED, space_prefix
from support.cluster import Rank, and_of, signature

RANKS_PER_HOST = 8
FIRST_STEPS, STEADY_STEPS = 3, 500
PREFIX = space_prefix(0, NAMED)
SIGNATURES = [
    [signature(shape, device=gpu, priority=-key).encode() for key, shape in enumerate(RESNET50)]
    for gpu in range(RANKS_PER_HOST)
]


def dumps(message: Report | Decision) -> bytes:
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


def merged(messages: list[bytes]) -> Report:
    return Report.merged(map(pickle.loads, messages))


def new_rank(number: int, size: int) -> Rank:
    return Rank(number, Rules(size, cache_capacity=1024), Tuning(128 * 2**20))


def submit_step(rank: Rank) -> None:
    for key, encoded in enumerate(SIGNATURES[rank.number % RANKS_PER_HOST]):
        rank.queue.submit(PREFIX, key, encoded, b"", 0, 0)


def offer(rank: Rank) -> bytes:
    rank.offer = None
    rank.move(0.0)
    return rank.offer


def first_step_of_rank_0(size: int, local: list[bytes], leaders: list[bytes]) -> tuple[float, Rank, bytes]:
    """Its seconds, the rank afterwards, and its decision."""
    root = new_rank(0, size)
    submit_step(root)
    start = time.thread_time()
    root.controller.on_round(offer(root))
    report = merged([dumps(root.controller.report()), *local])
    if leaders:
        report = merged([dumps(report), *leaders])
    decision = root.controller.decide(report)
    sent = dumps(decision)
    root.run(root.controller.apply(decision))
    return time.thread_time() - start, root, sent


def steady_step_of_rank_0(root: Rank, agreed: bytes) -> float:
    submit_step(root)
    start = time.thread_time()
    offer(root)
    runs, negotiate = root.controller.on_round(agreed)
    for batch, _ in runs:
        root.queue.take(batch.bits).finish()
    seconds = time.thread_time() - start
    assert not negotiate and not root.queue.pending()
    return seconds


def measure(size: int) -> list[str]:
    others = [new_rank(number, size) for number in range(1, size)]
    reports = []
    for rank in others:
        submit_step(rank)
        offer(rank)
        reports.append(dumps(rank.controller.report()))
    local = RANKS_PER_HOST - 1
    leaders = [
        dumps(merged(reports[at : at + RANKS_PER_HOST])) for at in range(local, size - 1, RANKS_PER_HOST)
    ]

    rows, roots = [], []
    for mode, inbox in (("flat", (reports, [])), ("two-stage", (reports[:local], leaders))):
        seconds, root, decision = min(
            (first_step_of_rank_0(size, *inbox) for _ in range(FIRST_STEPS)), key=lambda run: run[0]
        )
        received = [*inbox[0], *inbox[1]]
        rows.append(
            f"| {size:,} | {mode} | {len(received):,} | {sum(map(len, received)) / 1024:,.0f} "
            f"| {len(decision) / 1024:.0f} | {seconds * 1e3:,.0f} "
        )
        roots.append(root)

    agreed_decision = pickle.loads(decision)
    for rank in others:
        rank.run(rank.controller.apply(agreed_decision))
        submit_step(rank)
    offers = [offer(rank) for rank in others]
    agreed = and_of(offers)
    reports_sent = sum(bool(rank.controller.report()) for rank in others)
    for index, root in enumerate(roots):
        seconds = statistics.median(steady_step_of_rank_0(root, agreed) for _ in range(STEADY_STEPS))
        rows[index] += f"| {reports_sent} | {len(agreed)} | {seconds * 1e6:.0f} |"
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[8, 64, 512, 4096])
    gc.disable()  # it would charge rank 0 for the objects of all ranks
    print(
        "| ranks | mode | first step: reports in | KiB in | KiB out | ms "
        "| steady step: reports in | bytes of flags and bits | µs |\n" + "|---" * 9 + "|"
    )
    for size in parser.parse_args().sizes:
        print("\n".join(measure(size)), flush=True)


if __name__ == "__main__":
    main()
