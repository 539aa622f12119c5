"""Maps the windows that the ranks of a host share.

They are a plain file in /dev/shm rather than an MPI window: its space can be reserved, so a small /dev/shm
is an error here and not a SIGBUS later, and it is unlinked as soon as all have it open.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import re
import tempfile
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from kvstore_hvd._native import Window
from kvstore_hvd.backends.cores import has_a_spare_core
from kvstore_hvd.backends.cpu_quota import cpu_quota
from kvstore_hvd.backends.group import Group
from kvstore_hvd.backends.mpi import allgather_objects

DIRECTORY = "/dev/shm"

# Longer than a peer takes for a piece, and about what it costs to sleep and be woken.
_SPIN_SECONDS = 40e-6
_LONG_SPIN_SECONDS = 300e-6  # a rank that sleeps makes the others wait and sleep in their turn


class SharedWindows:
    """Keeps the memory mapped. A rank that is alone on its host has no `windows`."""

    def __init__(self, group: Group, slot_bytes: Sequence[int]) -> None:
        """All members call this, with the size of each window's slots. A failure is an OSError on all."""
        self.windows: list[Window] = []
        size = len(group.local)
        *starts, nbytes = accumulate((Window.bytes_needed(each, size) for each in slot_bytes), initial=0)
        with contextlib.ExitStack() as cleanup:
            path = problem = ""
            try:
                if size > 1 and group.local_position == 0:
                    file = cleanup.enter_context(
                        tempfile.NamedTemporaryFile(dir=DIRECTORY, prefix=f"kvstore_hvd-{os.getpid()}-")
                    )
                    os.posix_fallocate(file.fileno(), 0, nbytes)
                    path = file.name
            except OSError as error:
                problem = error.strerror or str(error)
            path = allgather_objects(group.comm, path)[group.local[0]]
            try:
                if path:
                    with open(path, "r+b") as shared:
                        self._memory = mmap.mmap(shared.fileno(), nbytes)
            except OSError as error:
                problem = error.strerror or str(error)
            reports = allgather_objects(group.comm, (problem, os.sched_getaffinity(0)))
        for rank, (problem, _) in zip(group.ranks, reports):
            if problem:
                raise OSError(f"rank {rank} cannot get {nbytes // 1024} KiB in {DIRECTORY} ({problem})")
        if path:
            cores = set().union(*(reports[position][1] for position in group.local))
            address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
            # With more ranks than cores, spinning only keeps the awaited peer from running.
            spin = _SPIN_SECONDS if size <= min(len(cores), cpu_quota()) else 0.0
            spin = _LONG_SPIN_SECONDS if has_a_spare_core(size) else spin
            self.windows = [
                Window(address + start, each, group.local_position, size, spin)
                for start, each in zip(starts, slot_bytes)
            ]


def unlink_mpi_segments(prefixes: str = "mpich_shm|sm_segment") -> None:
    """Remove the names of MPI's own shared memory, once no other rank needs to open it."""
    with contextlib.suppress(OSError):
        mapped = Path("/proc/self/maps").read_text(errors="replace")
        for path in set(re.findall(rf"/dev/shm/(?:{prefixes})\S*$", mapped, re.MULTILINE)):
            Path(path).unlink(missing_ok=True)
