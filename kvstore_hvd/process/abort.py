"""Ends every rank of the job at once."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import NoReturn

from mpi4py import MPI

from kvstore_hvd import _native
from kvstore_hvd.backends.shared_memory import unlink_mpi_segments

FORWARDING_SECONDS = 0.1  # a launcher may drop the output that it has not yet forwarded
_ABORT_SECONDS = 2


def has_peers() -> bool:
    return not _native.in_forked_child() and not MPI.Is_finalized() and MPI.COMM_WORLD.size > 1


def abort_job(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    unlink_mpi_segments()
    time.sleep(FORWARDING_SECONDS)
    # MPI_Abort can wait for a launcher that is cut off, and it keeps the GIL meanwhile.
    _native.exit_after(_ABORT_SECONDS, status)
    if has_peers():
        MPI.COMM_WORLD.Abort(status)
    os._exit(status)
