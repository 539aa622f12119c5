"""The results between hosts as Markdown tables. `tables.py FILE.json` prints them again."""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from cells import HOROVOD, MPI, PEERS, Shape
from report import milliseconds, table

Record = Mapping[str, Any]


def link_name(rate: float) -> str:
    return f"{rate:g} Gbit/s" if rate else "unthrottled"


def _label(record: Record) -> str:
    return f"{record['side']}, {record['compression']}".removesuffix(", none")


def describe(where: Record) -> str:
    """A job, or one of its cells."""
    text = f"turn {where['turn']}, {where['shape']} hosts, "
    if "work" not in where:
        return text + where["side"]
    fusion = "" if where["fusion"] is None else f", fusing {where['fusion'] >> 20} MiB"
    return f"{text}{_label(where)}{fusion}, {where['work']}, {link_name(where['rate'])}"


class Turns:
    """One cell's records, one from each turn."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.first, self._records = records[0], records
        self.seconds = self.median("seconds")

    def all(self, field: str) -> list[float]:
        return [record[field] for record in self._records]

    def median(self, field: str) -> float:
        return median(self.all(field))

    def limit(self) -> float:
        """The seconds that the wire needs for the uncompressed sum."""
        shape = Shape.parse(self.first["shape"])
        return 8 * shape.wire_bytes(self.first["size"]) / (1e9 * self.first["rate"])


class Results:
    """Of Horovod's thresholds, it keeps the one with the best median."""

    def __init__(self, records: Iterable[Record]) -> None:
        groups = defaultdict(list)
        for record in records:
            fields = ("work", "rate", "shape", "side", "compression", "size", "fusion")
            groups[tuple(record[field] for field in fields)].append(record)
        best: dict[tuple[Any, ...], Turns] = {}
        for key, group in groups.items():
            turns = Turns(group)
            best[key[:-1]] = min(best.get(key[:-1], turns), turns, key=lambda each: each.seconds)
        self._cells = list(best.values())

    def select(self, **fields: Any) -> list[Turns]:
        return [cell for cell in self._cells if fields.items() <= cell.first.items()]

    def beside(self, cell: Turns, **fields: Any) -> list[Turns]:
        """The cells of the same work, link and shape."""
        return self.select(**{name: cell.first[name] for name in ("work", "rate", "shape")}, **fields)


def _by_shape(title: str, entries: Iterable[tuple[str, Turns, str]]) -> list[str]:
    """A table with a column for each shape, from (row, cell, text)."""
    rows: dict[str, dict[str, str]] = defaultdict(dict)
    for row, cell, text in entries:
        rows[row][cell.first["shape"]] = text
    shapes = sorted({shape for row in rows.values() for shape in row}, key=lambda s: Shape.parse(s)[::-1])
    body = [[name, *(row.get(shape, "") for shape in shapes)] for name, row in rows.items()]
    return [table([title, *(f"{shape} hosts" for shape in shapes)], body)] if rows else []


def _ratios(results: Results, cell: Turns) -> Iterable[tuple[str, str]]:
    """The figures that one of our cells is judged by."""
    work, rate, compression = (cell.first[field] for field in ("work", "rate", "compression"))
    peers = {side: peer.seconds for side in PEERS for peer in results.beside(cell, side=side)}
    if work == "resnet" and compression == "none":
        name = f"ResNet-50, {link_name(rate)}"
        if peers:
            yield f"{name}: the best peer over ours", f"{min(peers.values()) / cell.seconds:.2f}x"
        if rate:
            yield f"{name}: over the wire's limit", f"{cell.seconds / cell.limit():.2f}"
            yield f"{name}: share of a core", f"{cell.median('core'):.0%}"
    elif work == "resnet":
        for plain in results.beside(cell, side=cell.first["side"], compression="none"):
            yield (
                f"ResNet-50, {link_name(rate)}: none over {compression}",
                f"{plain.seconds / cell.seconds:.2f}x",
            )
            saved = plain.median("wire_bytes") / cell.median("wire_bytes")
            yield f"bytes saved by {compression}", f"{saved:.1f}x"
    elif work == "small" and MPI in peers:
        yield f"one 4 KiB sum, {link_name(rate)}: over blocking MPI", f"{cell.seconds / peers[MPI]:.1f}"
    elif work == "train" and HOROVOD in peers:
        name = f"ResNet-18 step, {link_name(rate)}: Horovod with fp16 over {compression}"
        yield name, f"{peers[HOROVOD] / cell.seconds:.2f}x"
    elif work == "overlap":
        parts = zip(*map(cell.all, ("seconds", "compute", "exchange")))
        ratio = median(step / max(others) for step, *others in parts)
        yield "the throttled link's step, over the longer of compute and exchange", f"{ratio:.2f}"


def _times(results: Results, work: str, title: str, row: Callable[[Record], str]) -> list[str]:
    cells = sorted(results.select(work=work), key=lambda cell: -(cell.first["rate"] or float("inf")))
    return _by_shape(title, ((row(cell.first), cell, milliseconds(cell.all("seconds"))) for cell in cells))


def _health(cell: Turns) -> str:
    lost = "/".join(str(sum(cell.all(field))) for field in ("retransmissions", "drops"))
    sent = cell.median("wire_bytes") / 1e6
    return f"{1000 * max(cell.all('slowest')):.0f}, {cell.median('core'):.0%}, {sent:.0f}, {lost}"


def tables(run: Mapping[str, Any]) -> str:
    results = Results(run["cells"])

    def row(record: Record) -> str:
        return f"{link_name(record['rate'])}: {_label(record)}"

    def sweep_row(record: Record) -> str:
        return f"{row(record)}, {record['size'] >> 10} KiB"

    overlaps = (
        (f"{cell.first['side']}: {name}", cell, milliseconds(cell.all(field)))
        for cell in results.select(work="overlap")
        for name, field in (("compute", "compute"), ("exchange", "exchange"), ("step", "seconds"))
    )
    health = ((row(cell.first), cell, _health(cell)) for cell in results.select(work="resnet"))
    parts = [
        f"On {run['machine']}. Milliseconds are the median of the turns, and their range.",
        *_times(results, "sweep", "one sum", sweep_row),
        *_by_shape(
            "ResNet-50: slowest step, share of a core, MB sent by a host, retransmissions/drops", health
        ),
        *_times(results, "resnet", "ResNet-50's exchange", row),
        *_times(results, "small", "one 4 KiB sum", row),
        *_times(results, "train", "a ResNet-18 step", row),
        *_by_shape("heavy head, throttled link", overlaps),
    ]
    for side in dict.fromkeys(record["side"] for record in run["cells"] if record["side"] not in PEERS):
        cells = results.select(side=side)
        parts += _by_shape(
            side, ((name, cell, text) for cell in cells for name, text in _ratios(results, cell))
        )
    failures = [f"- {describe(each)}: {each['why'].splitlines()[0]}" for each in run["failures"]]
    return "\n\n".join([*parts, *(["Not measured:\n" + "\n".join(failures)] if failures else [])])


if __name__ == "__main__":
    print(tables(json.loads(Path(sys.argv[1]).read_text())))
