"""Lets gradients leave as backward makes them.

MXNet runs up to 15 operators as one engine op, so their gradients all become ready at its end, and the
next forward pass needs all their weights at its start. It reads the limit as its library loads. That is
before the job starts, so the launcher's variables must tell the route.
"""

from __future__ import annotations

import os

from kvstore_hvd.backends.cores import has_a_spare_core

_LIMIT = "MXNET_EXEC_BULK_EXEC_MAX_NODE_TRAIN"
_USERS_OWN = ("MXNET_EXEC_BULK_EXEC_TRAIN", _LIMIT, f"{_LIMIT}_FWD", f"{_LIMIT}_BWD")
# The ranks in the job and on this host, from Open MPI and from MPICH.
_COUNTS = (("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"), ("PMI_SIZE", "MPI_LOCALNRANKS"))


def exchange_can_overlap() -> bool:
    """With computation. On one host the exchange is work for a core, so there must be one to spare."""
    environ = os.environ
    for in_job, on_host in _COUNTS:
        if in_job in environ and on_host in environ:
            ranks, local = int(environ[in_job]), int(environ[on_host])
            return ranks > local or (ranks > 1 and has_a_spare_core(local))
    return environ.get("SLURM_STEP_NUM_NODES", "1") != "1"


def choose() -> None:
    # A GPU pays for each engine op with a wait for its stream, so there MXNet's limit stays.
    hides_gpus = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    has_gpus = os.path.exists("/dev/nvidiactl") and not hides_gpus
    if exchange_can_overlap() and not has_gpus and not any(name in os.environ for name in _USERS_OWN):
        os.environ[_LIMIT] = "1"
