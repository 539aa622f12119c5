"""The broadcasts that a script asks for: of parameters, and of an optimizer's states."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from kvstore_hvd.collectives.communicator import Communicator, checked_root
from kvstore_hvd.collectives.process_sets import global_process_set
from kvstore_hvd.collectives.tally import Tally
from kvstore_hvd.control.names import describe_ranks
from kvstore_hvd.control.operation import CPU
from kvstore_hvd.training.arrays import Arrays
from kvstore_hvd.training.exchange import Exchange, send_arrays
from kvstore_hvd.training.late_broadcast import LateBroadcast
from kvstore_hvd.training.parameters import Parameter, in_agreed_order
from kvstore_hvd.training.replica import Replica

# Calls this far apart share names, so that a script that broadcasts at every step fills no cache.
_CALL_NUMBERS = 32

Layout = tuple[tuple[int, ...], str]  # a shape, and the name of a type


class Deferred(NamedTuple):
    """What is needed of a parameter that has no values yet."""

    allocate: Callable[[Layout], Any]
    # Runs an action at each read until it returns True, with the values and whether this is training.
    watch: Callable[[Callable[[list[Any], bool], bool]], None]


class Item(NamedTuple):
    name: str
    copies: list[Any] | Deferred
    detached: bool  # see send_arrays


class States(Protocol):
    def state(self) -> Any: ...
    def restore(self, state: Any, origin: str) -> None: ...


def broadcast_values(items: Iterable[Item], arrays: Arrays, root_rank: int, prefix: str | None) -> None:
    root, internal = global_process_set.checked_root(root_rank), global_process_set.communicator.internal
    internal.script_broadcasts()
    ordered = in_agreed_order((item.name, item) for item in items)
    call = internal.runtime.next_number(("broadcast_parameters", prefix))
    deferred, layouts = {}, {}
    for position, (name, copies, detached) in enumerate(ordered):
        key = f"{prefix or ''} {call % _CALL_NUMBERS} {position}"
        send = functools.partial(
            send_arrays, internal, arrays, key, f"parameter '{name}'", root=root, detached=detached
        )
        if isinstance(copies, Deferred):
            deferred[key] = copies, send
        else:
            send(copies)
            layouts[key] = arrays.layout_of(copies[0])
    note = {
        "call": (str(prefix), call),
        "deferred": list(deferred),
        "root's": layouts if internal.rank == root else {},
    }
    vote = internal.poll("hvd.broadcast_parameters()", note)
    if deferred and internal.size > 1:  # only such a rank waits to hear of the others
        _send_later(internal, arrays, deferred, vote.wait(), root)


def _send_later(
    internal: Communicator, arrays: Arrays, deferred: dict[str, tuple[Deferred, Any]], tally: Tally, root: int
) -> None:
    """So that no rank has an exchange pending on a parameter that another may not read for a while."""
    calls = tally.on(lambda note: note["call"])
    notes = [note for note, _ in tally.notes] if len(calls) == 1 else []
    layouts = {key: layout for note in notes for key, layout in note["root's"].items()}
    nowhere = set.intersection(*(set(note["deferred"]) for note in notes)) if notes else set()
    late = LateBroadcast(f"broadcast {calls[0][0]}", internal, arrays, root)

    def deliver(key: str, received: Any, copies: list[Any], training: bool) -> bool:
        send = deferred[key][1]
        if key in nowhere:
            return late.before_read(key, copies, training, lambda: send(copies))
        if received is None:
            send(copies)
        for array in copies if received is not None else ():
            arrays.copy_into(received, array)
        return True

    for key, (parameter, send) in deferred.items():
        received = parameter.allocate(layouts[key]) if key in layouts else None
        if received is not None:
            send([received])
        parameter.watch(functools.partial(deliver, key, received))


def send_model(exchange: Exchange, parameters: Sequence[Parameter], note: Any) -> Any:
    """Give these the values of their namesakes on the lowest rank, whose note it returns. It blocks."""
    communicator, arrays = exchange.communicator, exchange.arrays
    named = in_agreed_order((each.name, (each, values)) for each in parameters if (values := each.values()))
    layouts = {}
    for each, (first, *_) in named:
        shape, dtype = arrays.layout_of(first)
        device = "the CPU" if arrays.describe(first)[1] == CPU else "a GPU"
        layouts[each.name] = f"{dtype} of shape {shape} in {device}"
    with exchange.waiting():
        tally: Tally = communicator.internal.poll(exchange.about("the start"), (layouts, note)).wait()
    for name in {name: None for (theirs, _), _ in tally.notes for name in theirs}:
        if len(versions := tally.on(lambda note, name=name: note[0].get(name, "missing"))) > 1:  # type: ignore[misc]
            listed = " but ".join(f"{layout} on {describe_ranks(ranks)}" for layout, ranks in versions)
            exchange.fail(
                f"In {exchange.space.label}, '{name}' is {listed}. Build the same model on every rank."
            )
    with exchange.waiting():
        for position, (each, values) in enumerate(named):
            send_arrays(communicator, arrays, f"first {position}", each.label, values, tally.leader, False)
    return tally.notes[0][0][1]


def broadcast_states(states: States, replica: Replica | None, root_rank: int) -> None:
    ranks = replica.exchange.communicator if replica else global_process_set.communicator
    root = checked_root(root_rank, ranks.ranks)
    ranks.script_broadcasts()
    sent = states.state() if ranks.rank == root else None
    states.restore(
        ranks.common.broadcast_object("hvd.broadcast_optimizer_state()", sent, root), f"Rank {root}"
    )
    if replica:
        replica.agreement.forget_loads()
