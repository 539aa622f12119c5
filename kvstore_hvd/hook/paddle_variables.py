"""Describes the job in the variables that Paddle's launcher would set. It needs neither Paddle nor MPI."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence

from kvstore_hvd.process import children
from kvstore_hvd.runtime.launchers import launched

_REPLACED = "KVSTORE_HVD_PADDLE_REPLACED"  # JSON: the launch, and the values that ours have replaced
_NOTHING = '["", {}]'
_HANDED_BACK = "KVSTORE_HVD_PADDLE_LAUNCHES"
_ENDPOINT = "PADDLE_CURRENT_ENDPOINT"
_NOWHERE = ".invalid:"  # Paddle counts ranks and hosts by their endpoints, but nothing listens at ours
_LOCAL = {
    "PMI_SIZE": ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "OMPI_COMM_WORLD_SIZE": ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    "SLURM_STEP_NUM_TASKS": ("", ""),
}


def are_ours() -> bool:
    """Whether they describe a job of ours, which then has several ranks."""
    return _NOWHERE in os.environ.get(_ENDPOINT, "")


def are_paddles() -> bool:
    """Whether Paddle's launcher or `spawn` has started this process, or runs in it."""
    return not are_ours() and (_ENDPOINT in os.environ or _HANDED_BACK in os.environ)


def describe_launch() -> None:
    """Before MPI starts, a rank knows only its own host, and takes the others to be like it.

    A program that a running rank starts keeps what it was given, as under Paddle's launcher.
    """
    if are_paddles() or children.has_parents_variables() or _were_removed():
        return
    _restore()
    size, rank, local_rank, local_size = _launch()
    first = rank - local_rank
    _describe(rank, [(each - first) // local_size for each in range(size)], local_rank)


def describe_job(rank: int, hosts: Sequence[int]) -> None:
    """`hosts` tells each rank's. The job may be a part of the launch, whose local ranks choose the GPUs."""
    if are_paddles():
        return
    _restore()
    _, _, local_rank, local_size = _launch()
    _describe(rank, hosts, local_rank if local_size > 1 else hosts[:rank].count(hosts[rank]))


def hand_back() -> None:
    """Paddle is about to start processes of its own, and reads its variables for that."""
    _restore()
    os.environ[_HANDED_BACK] = "1"


def _launch() -> tuple[int, int, int, int]:
    """The size, the rank, the local rank and the local size."""
    size, rank, variable = launched({k: v for k, v in os.environ.items() if not k.startswith("PADDLE_")})
    slurms = os.environ.get("SLURM_STEP_NUM_TASKS"), os.environ.get("SLURM_PROCID")
    if variable == "WORLD_SIZE" and slurms == (str(size), str(rank)):  # a wrapper's copies, not torchrun's
        variable = "SLURM_STEP_NUM_TASKS"
    if variable not in _LOCAL:
        return 1, 0, 0, 1
    if _LOCAL[variable][0] in os.environ:
        local_rank, local_size = (int(os.environ[name]) for name in _LOCAL[variable])
        return size, rank, local_rank, local_size
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))  # 4(x2),3
    sizes = [int(tasks) for tasks, hosts in runs for _ in range(int(hosts or 1))]
    local_rank = int(os.environ.get("SLURM_LOCALID", 0))
    return size, rank, local_rank, sizes[int(os.environ.get("SLURM_NODEID", 0))] if sizes else local_rank + 1


def _describe(rank: int, hosts: Sequence[int], gpu: int) -> None:
    if len(hosts) == 1:
        return
    counts: dict[int, int] = {}
    endpoints = []
    for host in hosts:
        counts[host] = counts.get(host, 0) + 1
        endpoints.append(f"h{host - hosts[0]}{_NOWHERE}{10000 + counts[host]}")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    values = {
        **dict.fromkeys(("PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK"), rank),
        **dict.fromkeys(("PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE"), len(hosts)),
        **dict.fromkeys(("PADDLE_RANK_IN_NODE", "PADDLE_LOCAL_RANK"), hosts[:rank].count(hosts[rank])),
        "PADDLE_LOCAL_SIZE": counts[hosts[rank]],
        "PADDLE_NNODES": len(counts),
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        _ENDPOINT: endpoints[rank],
        "FLAGS_selected_gpus": 0 if visible and "," not in visible else gpu,  # a scheduler may show it one
    }
    replaced = {name: os.environ.get(name) for name in values}
    os.environ[_REPLACED] = json.dumps([children.this_launch(), replaced])
    os.environ.update({name: str(value) for name, value in values.items()})


def _were_removed() -> bool:
    """By a script, so that a program runs alone."""
    return not are_ours() and children.is_within(json.loads(os.environ.get(_REPLACED, _NOTHING))[0])


def _restore() -> None:
    _, replaced = json.loads(os.environ.pop(_REPLACED, _NOTHING))
    for name, text in replaced.items() if are_ours() else ():
        os.environ.pop(name, None)
        if text is not None:
            os.environ[name] = text
