"""The broadcasts that a script asks for: of parameters, and of an optimizer's states."""

from __future__ import annotations

import functools
from typing import Any

import mxnet as mx

from kvstore_hvd.collectives.communicator import checked_root
from kvstore_hvd.collectives.process_sets import global_process_set
from kvstore_hvd.mx import arrays, compat
from kvstore_hvd.mx.distributed_optimizer import DistributedOptimizer
from kvstore_hvd.mx.optimizer_states import OptimizerStates
from kvstore_hvd.mx.store import Horovod
from kvstore_hvd.mx.watch import watch_of
from kvstore_hvd.training.exchange import send_arrays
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
    call = internal.runtime.next_number(("broadcast_parameters", prefix)) % _CALL_NUMBERS

    def send(key: str, label: str, param: Any) -> bool:
        send_arrays(internal, arrays, key, label, compat.data_of(param), root, detached=True)
        return True

    for position, (name, value) in enumerate(pairs):
        key, label = f"{prefix or ''} {call} {position}", f"parameter '{name}'"
        if isinstance(value, arrays.NDArray):
            send_arrays(internal, arrays, key, label, [value], root, detached=False)
        elif compat.data_of(value) is None:
            watch_of(value).actions[object()] = functools.partial(send, key, label, value)
        else:
            send(key, label, value)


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
