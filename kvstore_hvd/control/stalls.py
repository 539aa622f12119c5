"""Words a stall: which tensors wait, who has sent them, and where the others are."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from kvstore_hvd.control.names import describe_name, describe_ranks, mask_of, process_set_of, ranks_in

_MOST_NAMES = 8
_MOST_STACKS = 4


class Waiting(NamedTuple):
    name: bytes
    label: str
    ready: bool  # or else submitted, and still being computed
    seconds: float


class Status(NamedTuple):
    """A rank's answer when asked how it is doing."""

    waiting: list[Waiting]
    stack: str  # of its main thread
    joined: bool
    recent: list[str]  # its last few operations
    running: float = 0.0  # seconds in an exchange that has begun
    idle: float = 0.0  # seconds since its last batch


def describe_stall(
    statuses: Mapping[int, Status], sets: Mapping[int, int], size: int, threshold: float
) -> str:
    """Empty if nothing has waited for `threshold` seconds. Ranks that gave no status did not answer."""
    sent: dict[bytes, int] = {}
    computing: dict[bytes, int] = {}
    stalled: dict[bytes, Waiting] = {}
    for rank, status in statuses.items():
        for use in status.waiting:
            ranks = sent if use.ready else computing
            ranks[use.name] = ranks.get(use.name, 0) | 1 << rank
            if use.ready and use.seconds >= max(threshold, stalled.get(use.name, use).seconds):
                stalled[use.name] = use
    running = {rank: status.running for rank, status in statuses.items() if status.running > threshold}
    joined = mask_of(rank for rank, status in statuses.items() if status.joined)
    waits = [*running.values(), *(use.seconds for use in stalled.values())]
    # Waiting for ranks with more data is no stall, as long as they keep exchanging.
    idle = min(status.idle for status in statuses.values())
    join_stalled = joined and not waits and idle > threshold
    if not waits and not join_stalled:
        return ""

    names_by_ranks: dict[tuple[int, int, int], list[str]] = {}
    for name, use in sorted(stalled.items()):
        missing = sets.get(process_set_of(name), 0) & ~sent[name] & ~joined
        ranks_key = sent[name], missing, computing.get(name, 0)
        names_by_ranks.setdefault(ranks_key, []).append(describe_name(name, use.label))

    lines = [f"Stalled for {max(waits, default=idle):.0f} s:"]
    if running:
        latest = "".join(f" (the last to begin: {line})" for line in statuses[min(running)].recent[-1:])
        lines.append(f"  an exchange has begun but not ended on {describe_ranks(mask_of(running))}{latest}")
    awaited = ((1 << size) - 1) & ~joined if join_stalled else 0
    if awaited:
        lines.append(f"  hvd.join(): called by {describe_ranks(joined)}, not by {describe_ranks(awaited)}")
    for (senders, missing, busy), names in names_by_ranks.items():
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        lacking = f", not by {describe_ranks(missing)}" if missing else ", and held up by an earlier exchange"
        aside = f" (submitted but still being computed on {describe_ranks(busy)})" if busy else ""
        lines.append(
            f"  {', '.join(names[:_MOST_NAMES])}{more}: sent by {describe_ranks(senders)}{lacking}{aside}"
        )
        awaited |= missing
    lines += _stacks(statuses, awaited)
    if silent := ((1 << size) - 1) & ~mask_of(statuses):
        lines.append(f"No answer came from {describe_ranks(silent)}: frozen, cut off or holding the GIL.")
    elif awaited:
        lines.append("Every rank must make the same calls. If some have less data, end with hvd.join().")
    return "\n".join(lines)


def _stacks(statuses: Mapping[int, Status], awaited: int) -> list[str]:
    ranks_by_stack: dict[str, int] = {}
    for rank in ranks_in(awaited):
        if rank in statuses:
            stack = statuses[rank].stack
            ranks_by_stack[stack] = ranks_by_stack.get(stack, 0) | 1 << rank
    stacks = [
        f"The main thread of {describe_ranks(ranks)} is at:\n{stack.rstrip()}"
        for stack, ranks in ranks_by_stack.items()
    ]
    if len(stacks) > _MOST_STACKS:
        stacks[_MOST_STACKS:] = [f"({len(stacks) - _MOST_STACKS} more places)"]
    return stacks
