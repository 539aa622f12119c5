"""The ways out of a script: a normal end waits for the other ranks, and any other ends the job."""

from __future__ import annotations

import atexit
from typing import Protocol

import mpi4py.run
from mpi4py import MPI

from kvstore_hvd import _native
from kvstore_hvd.backends.shared_memory import unlink_mpi_segments
from kvstore_hvd.process import exceptions, exit_order, mpi_finalize, system_exit
from kvstore_hvd.process.abort import has_peers

_CLEAN_UP_SECONDS = 2


class Job(Protocol):
    """What an ending process asks of the runtime."""

    def report_failure(self, what: str, error: BaseException | None) -> None:
        """Log why the job ends. `what` completes "Rank 3 ..."."""

    def leave(self) -> None:
        """The script has ended well. Wait for the other ranks."""

    def abandon(self, status: int) -> None:
        """The script has failed. Return only if the process can clean up without the other ranks."""


_job: Job | None = None
_failed_with = 0  # the exit status, once the script has failed


def install(job: Job) -> None:
    """The first call installs the hooks. Each puts our exit handler ahead of those registered since."""
    global _job
    if _job is None:
        exceptions.watch(_fail)
        system_exit.watch(_fail)
        mpi_finalize.precede_with(_leave)
    _job = job
    exit_order.run_first(_at_exit)


def finalize_mpi_at_exit() -> None:
    atexit.register(_finalize_mpi)


def _finalize_mpi() -> None:
    if not (_failed_with or _native.in_forked_child() or MPI.Is_finalized()):
        MPI.Finalize()


def _fail(what: str, status: int, error: BaseException | None = None) -> None:
    """Let Python clean up and flush its files, briefly, and then end the whole job."""
    global _failed_with
    if _failed_with:
        return
    if _native.in_forked_child():
        _failed_with = status % 256
    if _job is None or not has_peers():
        return
    _failed_with = status % 256 or 1
    mpi4py.run.set_abort_status(_failed_with)
    _job.report_failure(what, error)
    unlink_mpi_segments()
    _native.exit_after(_CLEAN_UP_SECONDS, _failed_with)


def _at_exit() -> None:
    exceptions.check_at_exit(_fail)
    if _native.in_forked_child():
        _native.skip_native_exit_handlers(_failed_with)  # MPI_Finalize would speak for the parent
    _leave()


def _leave() -> None:
    if _job is None or _native.in_forked_child():
        return
    if _failed_with:
        _job.abandon(_failed_with)
    else:
        _job.leave()
