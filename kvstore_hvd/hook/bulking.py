"""Lets gradients leave as backward makes them.

MXNet runs up to 15 operators as one engine op, so their gradients all become ready at its end, and the
next forward pass needs all their weights at its start. It reads the limit as its library loads. That is
before the job starts, so the launcher's variables must tell the route.
"""

from __future__ import annotations

import os

_LIMIT = "MXNET_EXEC_BULK_EXEC_MAX_NODE_TRAIN"
_USERS_OWN = ("MXNET_EXEC_BULK_EXEC_TRAIN", _LIMIT, f"{_LIMIT}_FWD", f"{_LIMIT}_BWD")
# The ranks in the job and on this host, from Open MPI and from MPICH.
_COUNTS = (("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"), ("PMI_SIZE", "MPI_LOCALNRANKS"))


def spans_hosts() -> bool:
    """Within one host the exchange is too quick for overlap to repay the cost of more engine ops."""
    environ = os.environ
    for in_job, on_host in _COUNTS:
        if in_job in environ and on_host in environ:
            return environ[in_job] != environ[on_host]
    return environ.get("SLURM_STEP_NUM_NODES", "1") != "1"


def choose() -> None:
    # A GPU pays for each engine op with a wait for its stream, so there MXNet's limit stays.
    hides_gpus = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    has_gpus = os.path.exists("/dev/nvidiactl") and not hides_gpus
    if spans_hosts() and not has_gpus and not any(name in os.environ for name in _USERS_OWN):
        os.environ[_LIMIT] = "1"
