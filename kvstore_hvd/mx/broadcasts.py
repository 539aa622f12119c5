"""The broadcasts that a script asks for: of parameters, and of an optimizer's states."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import mxnet as mx
import numpy as np

from kvstore_hvd.collectives.communicator import Communicator, checked_root
from kvstore_hvd.collectives.process_sets import global_process_set
from kvstore_hvd.collectives.tally import Tally
from kvstore_hvd.mx import arrays, compat
from kvstore_hvd.mx.distributed_optimizer import DistributedOptimizer
from kvstore_hvd.mx.optimizer_states import OptimizerStates
from kvstore_hvd.mx.store import Horovod
from kvstore_hvd.mx.watch import watch_of
from kvstore_hvd.training.exchange import send_arrays
from kvstore_hvd.training.late_broadcast import LateBroadcast
from kvstore_hvd.training.parameters import Table, in_agreed_order, named

# Calls this far apart share names, so that a script that broadcasts at every step fills no cache.
_CALL_NUMBERS = 32


def broadcast_parameters(params: Any, root_rank: int = 0, prefix: str | None = None) -> None:
    """Give every rank the values of `root_rank`. `params` is a dict or list of parameters or arrays.

    A parameter whose shape is deferred is sent when it has its values, before they are used.
    """
    root, internal = global_process_set.checked_root(root_rank), global_process_set.communicator.internal
    pairs = in_agreed_order((name, (name, value)) for name, value in named(params) if value is not None)
    for name, value in pairs:
        if not isinstance(value, (mx.gluon.Parameter, arrays.NDArray)):
            raise ValueError(f"{name!r} is a {type(value).__name__}, not a Parameter or an NDArray.")
        if isinstance(value, mx.gluon.Parameter):
            value.list_ctx()  # raises if it was never initialized
    call = internal.runtime.next_number(("broadcast_parameters", prefix))
    keyed = {f"{prefix or ''} {call % _CALL_NUMBERS} {position}": pair for position, pair in enumerate(pairs)}
    deferred = {}
    for key, (name, value) in keyed.items():
        is_array = isinstance(value, arrays.NDArray)
        if copies := [value] if is_array else compat.data_of(value):
            send_arrays(internal, arrays, key, f"parameter '{name}'", copies, root, detached=not is_array)
        else:
            deferred[key] = name, value
    # Only a rank with deferred parameters waits to hear of the others'.
    shapes = {
        key: _layout(value)
        for key, (_, value) in keyed.items()
        if internal.rank == root and key not in deferred
    }
    note = {"call": (str(prefix), call), "deferred": list(deferred), "root's": shapes}
    vote = internal.poll("hvd.broadcast_parameters()", note)
    if deferred and internal.size > 1:
        _send_later(internal, deferred, vote.wait(), root)


def _layout(value: Any) -> tuple[tuple[int, ...], str]:
    array = value if isinstance(value, arrays.NDArray) else compat.data_of(value)[0]
    return tuple(array.shape), np.dtype(array.dtype).name


def _send_later(
    internal: Communicator, deferred: dict[str, tuple[str, Any]], tally: Tally, root: int
) -> None:
    """So that no rank has an exchange pending on a parameter that another may not read for a while."""
    calls = tally.on(lambda note: note["call"])
    notes = [note for note, _ in tally.notes] if len(calls) == 1 else []
    layouts = {key: layout for note in notes for key, layout in note["root's"].items()}
    nowhere = set.intersection(*(set(note["deferred"]) for note in notes)) if notes else set()
    late = LateBroadcast(f"broadcast {calls[0][0]}", internal, arrays, root)

    def deliver(key: str, param: Any, send: Callable[[list[Any]], None], received: Any) -> bool:
        copies = compat.data_of(param)
        if key in nowhere:
            return late.before_read(key, copies, mx.autograd.is_recording(), lambda: send(copies))
        if received is None:
            send(copies)
        for array in copies if received is not None else ():
            arrays.copy_into(received, array)
        return True

    for key, (name, param) in deferred.items():
        send = functools.partial(
            send_arrays, internal, arrays, key, f"parameter '{name}'", root=root, detached=True
        )
        received = None
        if key in layouts:
            received = mx.nd.empty(layouts[key][0], param.list_ctx()[0], layouts[key][1])
            send([received])
        watch_of(param).actions[object()] = functools.partial(deliver, key, param, send, received)


def broadcast_optimizer_state(trainer_or_module: Any, root_rank: int = 0) -> None:
    """Give every rank the optimizer of `root_rank`: its states, update counts, schedule and loss scale.

    It takes a Trainer, a Module after `init_optimizer`, or a 'horovod' store with an optimizer.
    """
    holder = getattr(compat.InsideModule(trainer_or_module), "current_bucket", trainer_or_module)
    if isinstance(holder, Horovod):
        replica = holder.stored.replica and holder.replica()
    else:
        replica = getattr(compat.attached(holder), "replica", None)
    if replica:
        states: Any = replica.optimizer
    else:
        updaters = compat.updaters_of(holder)
        if not all(hasattr(updater, "get_states") for updater in updaters):
            raise ValueError(
                "Pass a Trainer, a Module after init_optimizer(), or a store after set_optimizer(). "
                "With a store other than 'horovod', set update_on_kvstore=False."
            )
        trainer = compat.InsideTrainer(holder) if isinstance(holder, mx.gluon.Trainer) else None
        states = OptimizerStates(lambda: updaters, Table(), trainer)
        if isinstance(updaters[0].optimizer, DistributedOptimizer):
            replica = updaters[0].optimizer.replica
    ranks = replica.exchange.communicator if replica else global_process_set.communicator
    root = checked_root(root_rank, ranks.ranks)
    sent = states.state() if ranks.rank == root else None
    states.restore(
        ranks.common.broadcast_object("hvd.broadcast_optimizer_state()", sent, root), f"Rank {root}"
    )
    if replica:
        replica.agreement.forget_loads()
