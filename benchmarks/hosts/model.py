"""A cost model of the schedules. `model.py FILE.json` fits it to the sweep in a run of `make bench-hosts`.

It is fitted to the unthrottled sums alone, and without the largest job, on which it is then tested.
"""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from cells import OURS, RESNET_BYTES
from report import table
from scipy.optimize import nnls
from tables import Results, Turns, link_name

from kvstore_hvd.backends.host_route import piece_bytes
from support.schedules import flat_schedules

ESTIMATED_HOSTS = 8, 64, 512
_ROUND_BYTES = 64


class Load(NamedTuple):
    """What a sum asks of its busiest host."""

    waits: int  # steps that follow each other: the round's, and one piece's
    messages: int
    sent: float  # bytes

    @classmethod
    def of(cls, hosts: int, size: int) -> Load:
        pieces = math.ceil(size / piece_bytes(hosts))
        of_round, of_piece = (flat_schedules(hosts, each) for each in (_ROUND_BYTES, size // pieces))
        waits = sum(max(len(steps) for _, steps, *_ in each) for each in (of_round, of_piece))
        sends = [
            [count / parts for sent, *_ in steps for _, _, count, _ in sent] for parts, steps, *_ in of_piece
        ]
        return cls(waits, pieces * max(map(len, sends)), size * max(map(sum, sends)))


class Model(NamedTuple):
    """Seconds."""

    call: float
    wait: float
    message: float
    byte: float

    @classmethod
    def fit(cls, sums: Sequence[Turns]) -> Model:
        """With the least squares of the relative errors."""
        rows = np.array([(1, *_load_of(each)) for each in sums]) / [[each.seconds] for each in sums]
        scales = rows.max(axis=0)
        return cls(*nnls(rows / scales, np.ones(len(rows)))[0] / scales)

    def seconds(self, load: Load, gbits: float) -> float:
        """The pieces overlap, so the slower of the core and the wire sets their pace."""
        core = self.message * load.messages + self.byte * load.sent
        return self.call + self.wait * load.waits + max(core, 8e-9 * load.sent / gbits if gbits else 0)


def _hosts(cell: Turns) -> int:
    return int(cell.first["shape"])


def _load_of(cell: Turns) -> Load:
    return Load.of(_hosts(cell), cell.first["size"])


def _errors(model: Model, sums: Sequence[Turns]) -> list[str]:
    errors = [abs(model.seconds(_load_of(each), each.first["rate"]) / each.seconds - 1) for each in sums]
    return [str(len(errors)), f"{median(errors):.0%}", f"{max(errors):.0%}"]


def main(path: str) -> None:
    sums = Results(json.loads(Path(path).read_text())["cells"]).select(work="sweep", side=OURS)
    largest = max(map(_hosts, sums))
    fitted = [each for each in sums if _hosts(each) < largest and not each.first["rate"]]
    model = Model.fit(fitted)
    print(
        f"{1e6 * model.call:.0f} µs a call, {1e6 * model.wait:.0f} µs a step, "
        f"{1e6 * model.message:.0f} µs a message and {1e9 * model.byte:.2f} ns a byte.\n"
    )
    checks = [["fitted", *_errors(model, fitted)]]
    for rate in dict.fromkeys(each.first["rate"] for each in sums):
        left_out = [each for each in sums if (_hosts(each), each.first["rate"]) == (largest, rate)]
        checks.append([f"left out: {largest} hosts, {link_name(rate)}", *_errors(model, left_out)])
    print(table(["sums", "number", "median error", "largest"], checks), end="\n\n")

    works = [("4 KiB", 4096, 0), *(("ResNet-50", RESNET_BYTES, rate) for rate in (0, 10, 1))]
    estimates = [
        [f"{name}, {link_name(rate)}"]
        + [f"{1e3 * model.seconds(Load.of(hosts, size), rate):,.4g}" for hosts in ESTIMATED_HOSTS]
        for name, size, rate in works
    ]
    print(table(["estimated ms", *(f"{hosts} hosts" for hosts in ESTIMATED_HOSTS)], estimates))


if __name__ == "__main__":
    main(*sys.argv[1:])
