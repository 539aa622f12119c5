"""Makes a program that a running rank starts a job of one. It inherits the variables that name that rank."""

from __future__ import annotations

import os
import re
import stat

_MARK = "KVSTORE_HVD_TAKEN_RANK"
_OF_THE_PARENT = re.compile(
    r"(PMI|PMIX|PRTE|HYDI)_.*|MPI_LOCAL.*|SLURM_STEP.*|OMPI_(?!MCA_).*|OMPI_MCA_(ess|orte|pmix|num_procs).*"
    r"|KVSTORE_HVD_(TAKEN_RANK|KEEPER)|HOROVOD_(TIMELINE|AUTOTUNE_LOG)|DDL_OPTIONS"
)

_has_started_mpi = False


def mark_rank_as_taken() -> None:
    """The variables stay, as scripts and their workers read them."""
    global _has_started_mpi
    _has_started_mpi = True
    if any(name.startswith(("PMI_", "PMIX_")) for name in os.environ):
        os.environ[_MARK] = this_launch()


def rank_is_taken() -> bool:
    """Whether this process, or the rank that has started it, has ever joined its launcher's job."""
    return _MARK in os.environ


def has_parents_variables() -> bool:
    """Whether they name the rank that has started this program, and not one of a launcher between them."""
    return not _has_started_mpi and is_within(os.environ.get(_MARK, ""))


def leave_parents_job() -> None:
    """Call this before MPI starts."""
    if has_parents_variables():
        for name in filter(_OF_THE_PARENT.fullmatch, list(os.environ)):
            del os.environ[name]


def this_launch() -> str:
    return f"{_socket()} {_job()}"


def is_within(launch: str) -> bool:
    """Whether no launcher stands between this process and the one whose `this_launch` that was."""
    socket, _, job = launch.partition(" ")
    return job == _job() and _socket() in (socket, "closed")


def _job() -> str:
    return " ".join(os.environ.get(name, "-") for name in ("PMIX_NAMESPACE", "PMI_PORT", "SLURM_STEP_ID"))


def _socket() -> str:
    """MPICH's launcher names no job, but has a socket for each rank."""
    try:
        file = os.fstat(int(os.environ["PMI_FD"]))
    except (KeyError, ValueError, OSError):
        return "closed"
    return str(file.st_ino) if stat.S_ISSOCK(file.st_mode) else "closed"
