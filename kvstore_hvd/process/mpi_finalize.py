"""Learns that a script is calling MPI.Finalize itself."""

from __future__ import annotations

import functools
from collections.abc import Callable

from mpi4py import MPI


def precede_with(leave: Callable[[], None]) -> None:
    """MPICH drops its locks on entering MPI_Finalize, so our threads must have ended by then."""
    finalize = MPI.Finalize

    @functools.wraps(finalize)
    def leave_and_finalize() -> None:
        leave()
        finalize()

    MPI.Finalize = leave_and_finalize
    # MPI deletes this attribute first. It is the last resort for a call from C.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: leave()), True)
