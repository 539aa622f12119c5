"""Makes `paddle.distributed` and `fleet` run on our job, in place of Paddle's rendezvous and back ends."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle

from kvstore_hvd.collectives import allgather_object, barrier, process_sets
from kvstore_hvd.hook import paddle_variables
from kvstore_hvd.paddle import compat, saves, sync_batch_norm
from kvstore_hvd.paddle.data_parallel import DataParallel
from kvstore_hvd.paddle.process_group import ProcessGroup
from kvstore_hvd.process import children
from kvstore_hvd.runtime import session

if TYPE_CHECKING:
    from kvstore_hvd.runtime.runtime import Runtime

_DEGREES = {
    "mp_degree": "tensor parallelism",
    "pp_degree": "pipeline parallelism",
    "sharding_degree": "sharding",
    "sep_degree": "segment parallelism",
    "cp_degree": "context parallelism",
    "ep_degree": "expert parallelism",
}
_SWITCHES = {
    "tensor_parallel": "tensor parallelism",
    "pipeline": "pipeline parallelism",
    "sharding": "sharding",
}
_groups: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()


def take_over() -> None:
    """Paddle stays as it is under its own launcher."""
    if paddle_variables.are_paddles():
        return
    paddle_variables.describe_launch()  # the hook may be off
    compat.replace("DataParallel", lambda _: DataParallel)
    compat.wrap("init_parallel_env", _init_parallel_env)
    compat.wrap("new_group", _new_group)
    compat.wrap("wait", _wait)
    compat.wrap("synchronize", _synchronize)
    compat.wrap("fleet.init", _init_fleet)
    compat.wrap("fleet's barrier", lambda *_, **__: barrier())
    compat.wrap("fleet's all_gather", _gather_for_fleet)
    compat.wrap("fleet's all_reduce", _reduce_for_fleet)
    compat.wrap("sharding", _refusing("sharding"))
    compat.wrap("ProcessMesh", _refusing("auto-parallel meshes"))
    compat.wrap("launchers", _launch_by_paddle)
    compat.replace("SyncBatchNorm.forward", lambda _: sync_batch_norm.forward)
    compat.wrap("save", saves.save)
    compat.allow_averages()
    session.observe(_follow)


def _follow(runtime: Runtime | None) -> None:
    """After a shutdown Paddle still reports the last job's ranks, but has no groups."""
    if paddle_variables.are_paddles():
        return
    if runtime:
        host_of = {rank: host[0] for host in runtime.world.hosts for rank in host}
        paddle_variables.describe_job(runtime.rank, [host_of[rank] for rank in range(runtime.size)])
    compat.forget_parallel_env()


def _refuse(what: str) -> None:
    if paddle_variables.are_ours():
        raise NotImplementedError(
            f"kvstore_hvd runs Paddle's data parallelism in dynamic mode, and not {what}. "
            "Start this script with `python -m paddle.distributed.launch`."
        )


def _refusing(what: str) -> Callable[..., Any]:
    def call(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        _refuse(what)
        return original(*arguments, **options)

    return call


def _launch_by_paddle(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    paddle_variables.hand_back()
    compat.undo_patches()  # for children that are forked
    compat.forget_parallel_env()
    return original(*arguments, **options)


def _start_job() -> Runtime:
    """A rank's child would become a job of one, but may have taken its share of the data as that rank."""
    if children.has_parents_variables() and (given := paddle.distributed.ParallelEnv()).world_size > 1:
        raise RuntimeError(
            f"Rank {given.rank} of {given.world_size} has started this program, which has inherited its "
            "PADDLE_* variables but cannot join its job. To run a program alone, start it with an "
            "environment that lacks them. For a worker that imports the script again, move this call under "
            "`if __name__ == '__main__':`."
        )
    return session.start()


def _init_parallel_env(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if paddle_variables.are_paddles():  # the script has set up Paddle's own exchange by hand
        compat.undo_patches()
        return original(*arguments, **options)
    if not paddle.in_dynamic_mode():
        _refuse("static graphs")
    runtime = _start_job()
    if runtime.size == 1:
        return original(*arguments, **options)
    if paddle.get_device().startswith("gpu"):
        paddle.set_device("gpu")  # the one in FLAGS_selected_gpus
    if not paddle.distributed.is_initialized():
        compat.set_default_group(runtime.rank, runtime.size, _group_of(process_sets.global_process_set, 0))
    return paddle.distributed.get_group()


def _new_group(original: Callable[..., Any], ranks: Any = None, *arguments: Any, **options: Any) -> Any:
    """All ranks call this, but Paddle makes a process group only on the members of a group of several."""
    if not paddle.in_dynamic_mode():
        _refuse("static graphs")
    if not paddle.distributed.is_initialized() or (ranks is not None and len(ranks) < 2):
        return original(ranks, *arguments, **options)
    members = sorted(range(session.current().size) if ranks is None else ranks)
    process_set = process_sets.find_process_set(members) or process_sets.add_process_set(members)
    with compat.making_process_groups(lambda group_id: _group_of(process_set, group_id)):
        return original(members, *arguments, **options)


def _group_of(process_set: process_sets.ProcessSet, group_id: int) -> ProcessGroup:
    _groups.add(group := ProcessGroup(process_set, group_id))
    return group


def _wait(_: Callable[..., Any], tensor: Any, group: Any = None, use_calc_stream: bool = True) -> None:
    _finish_calls(group)


def _finish_calls(group: Any = None) -> None:
    for each in list(_groups):
        if group is None or group.process_group is each:
            each.finish()


def _synchronize(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """On NCCL, waiting for the device completes the calls in flight."""
    _finish_calls()
    return original(*arguments, **options)


def _init_fleet(
    original: Callable[..., Any],
    fleet: Any,
    role_maker: Any = None,
    is_collective: bool = False,
    strategy: Any = None,
    *arguments: Any,
    **options: Any,
) -> Any:
    if not paddle.in_dynamic_mode():
        _refuse("static graphs")
    if not (is_collective if role_maker is None else compat.is_collective(role_maker)):
        _refuse("the parameter server, which fleet.init() chooses without is_collective=True")
    if strategy is not None:
        for name, what in _DEGREES.items():
            if (degree := strategy.hybrid_configs.get(name, 1)) > 1:
                _refuse(f"{what} ({name}={degree})")
        for name, what in _SWITCHES.items():
            if getattr(strategy, name):
                _refuse(f"{what} (strategy.{name})")
    _start_job()  # fleet reads the variables, which then have the true hosts
    return original(fleet, role_maker, is_collective, strategy, *arguments, **options)


def _gather_for_fleet(_: Any, gloo: Any, value: Any, comm_world: str = "worker") -> list[Any]:
    return allgather_object(value, "fleet")


def _reduce_for_fleet(_: Any, gloo: Any, value: Any, mode: str = "sum", comm_world: str = "worker") -> Any:
    if mode not in ("sum", "max", "min"):
        raise ValueError(f"mode must be 'sum', 'max' or 'min', not {mode!r}.")
    return getattr(np, mode)(allgather_object(np.array(value), "fleet"), axis=0)
