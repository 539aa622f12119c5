"""Learns that a script is calling MPI.Finalize itself."""

from __future__ import annotations

import functools
from collections.abc import Callable

from mpi4py import MPI

from kvstore_hvd.process import hooks


def precede_with(leave: Callable[[], None]) -> None:
    """MPICH drops its locks on entering MPI_Finalize, so our threads must have ended by then."""

    def wrapper_of(finalize: Callable[[], None]) -> Callable[[], None]:
        @functools.wraps(finalize)
        def leave_and_finalize() -> None:
            leave()
            finalize()

        return leave_and_finalize

    hooks.wrap(MPI, "Finalize", wrapper_of)
    _catch_calls_from_c(leave)


@functools.cache
def _catch_calls_from_c(leave: Callable[[], None]) -> None:
    """MPI deletes this attribute first."""
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: leave()), True)
