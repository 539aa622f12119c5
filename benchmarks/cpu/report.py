"""The benchmark's results as Markdown tables and as a chart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from works import TITLES, TRAININGS

STORE, API, SHARDED = "kvstore_hvd, store", "kvstore_hvd, Horovod API", "kvstore_hvd, sharded"
HOROVOD, TUNED, FLOOR, ALONE = "Horovod", "Horovod, tuned", "floor", "one process"
PASSES, CHECKED = "passes alone", "kvstore_hvd, replicas checked at every step"

Seconds = Mapping[str, Mapping[str, Sequence[float]]]  # by work, then by side: one value for each turn

_STEPS = [name for name, work in TRAININGS.items() if not work.throttled]
_EXCHANGES = ["one", "many", "group", "resnet", "resnet16", "busy", "tcp"]
_PEERS = [HOROVOD, TUNED, "dist_sync", "mpi4py", FLOOR, ALONE, PASSES]


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def milliseconds(values: Sequence[float] | None) -> str:
    if not values:
        return ""
    middle, low, high = (f"{float(f'{1000 * each(values):.3g}'):g}" for each in (median, min, max))
    return f"{middle} ({low}-{high})" if len(values) > 1 else middle


def _speedup(sides: Mapping[str, Sequence[float]], peer: str) -> float | None:
    """Of the slower of our two ways to make the calls. Where tuning has not helped, the defaults count."""
    if peer not in sides or not {STORE, API} & set(sides):
        return None
    ours = max(median(sides[name]) for name in (STORE, API) if name in sides)
    names = (TUNED, HOROVOD) if peer == TUNED else (peer,)
    return min(median(sides[name]) for name in names if name in sides) / ours


def _compared(seconds: Seconds, works: Sequence[str]) -> list[str]:
    works = [work for work in works if work in seconds]
    sides = [side for side in (STORE, API, SHARDED, *_PEERS) if any(side in seconds[work] for work in works)]
    peers = [side for side in sides if side in _PEERS]
    times = [[TITLES[work], *(milliseconds(seconds[work].get(side)) for side in sides)] for work in works]
    ratios = [
        [
            TITLES[work],
            *(f"{ratio:.2f}x" if (ratio := _speedup(seconds[work], peer)) else "" for peer in peers),
        ]
        for work in works
    ]
    return [table(["work", *sides], times), table(["work", *peers], ratios)] if works else []


def _overlap(seconds: Seconds) -> list[str]:
    rows = []
    for side, steps in seconds.get("throttled", {}).items():
        compute, exchange = (seconds[f"throttled, {part}"][side] for part in ("compute", "exchange"))
        ratio = median(step / max(others) for step, *others in zip(steps, compute, exchange))
        rows.append([side, *map(milliseconds, (compute, exchange, steps)), f"{ratio:.2f}"])
    return (
        [table([TITLES["throttled"], "compute", "exchange", "step", "over the longer"], rows)] if rows else []
    )


def _overheads(seconds: Seconds) -> dict[str, float]:
    """Our store's times over those that it would have if nothing were in its way."""
    pairs = {
        f"{TITLES[work]}: a step over its passes alone": (sides.get(STORE), sides.get(PASSES))
        for work, sides in seconds.items()
        if work in _STEPS
    }
    pairs["ResNet-50 with the main thread busy, over the same when idle"] = tuple(
        seconds.get(work, {}).get(STORE) for work in ("busy", "resnet")
    )
    return {name: median(ours) / median(least) for name, (ours, least) in pairs.items() if ours and least}


def tables(results: Mapping[str, Any]) -> str:
    seconds: Seconds = results["seconds"]
    others = dict(results["footprint"])
    for work, what in (("many", "tensors"), ("resnet", "bytes")) if others else ():
        growth = median(seconds[f"{work} x10"][STORE]) / median(seconds[work][STORE])
        others[f"time for ten times the {what}, as a multiple"] = growth
    if checked := [sides for sides in seconds.values() if CHECKED in sides and STORE in sides]:
        cost = max(median(sides[CHECKED]) / median(sides[STORE]) - 1 for sides in checked)
        others["one replica check, in steps"] = cost
    others |= _overheads(seconds)
    heading = (
        f"{results['ranks']} ranks on {results['machine']}. Milliseconds are the median of the turns, "
        "and their range.\nRatios are each peer's time over the slower of our store and our Horovod API."
    )
    parts = [heading, *_compared(seconds, _STEPS), *_overlap(seconds), *_compared(seconds, _EXCHANGES)]
    if others:
        parts.append(table(["kvstore_hvd", "measured"], [[name, f"{v:.2f}"] for name, v in others.items()]))
    return "\n\n".join(parts)


def chart(seconds: Seconds) -> str:
    works = [work for work in _STEPS if work in seconds]
    colours = {HOROVOD: ("#1f6feb", "with its defaults"), TUNED: ("#d9822b", "with its best settings")}
    left, top, row, width = 190, 56, 44, 430
    scale = width / max(_speedup(seconds[work], peer) or 0 for work in works for peer in colours)
    height = top + row * len(works) + 18
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{height}"',
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="22" font-weight="bold">Steps: times faster than Horovod 0.28.1, 2 CPU ranks</text>',
    ]
    for column, (peer, (colour, legend)) in enumerate(colours.items()):
        x = left + 170 * column
        parts.append(f'<rect x="{x}" y="33" width="12" height="12" fill="{colour}"/>')
        parts.append(f'<text x="{x + 17}" y="44">{legend}</text>')
        for number, work in enumerate(works):
            ratio, y = _speedup(seconds[work], peer) or 0, top + row * number + 17 * column
            parts.append(
                f'<rect x="{left}" y="{y}" width="{ratio * scale:.0f}" height="15" fill="{colour}"/>'
            )
            parts.append(f'<text x="{left + ratio * scale + 5:.0f}" y="{y + 12}">{ratio:.1f}x</text>')
    for number, work in enumerate(works):
        parts.append(
            f'<text x="{left - 8}" y="{top + row * number + 21}" text-anchor="end">{TITLES[work]}</text>'
        )
    level = f"{left + scale:.0f}"
    parts.append(f'<path d="M{level} {top - 4}V{height - 22}" stroke="black" stroke-dasharray="3"/>')
    parts.append(f'<text x="{level}" y="{height - 8}" text-anchor="middle">Horovod</text>')
    return "\n".join([*parts, "</svg>\n"])
