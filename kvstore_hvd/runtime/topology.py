"""Which ranks share a host.

MPI_Comm_split_type would tell, but on some builds of Open MPI 4.1 it hangs if several hosts have several
ranks, and on others, as on MPICH without shared memory, it puts each rank on a host of its own.
"""

from __future__ import annotations

import os
import socket
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mpi4py import MPI

from kvstore_hvd.backends.mpi import allgather_objects
from kvstore_hvd.backends.shared_memory import DIRECTORY

_LOCAL_RANKS = "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"


class Place(NamedTuple):
    machine: tuple[str, str]  # its name, and its kernel's boot id, as clones may have one name
    local_rank: str | None  # as the launcher counts
    shm_device: int | None


def discover_hosts(comm: MPI.Intracomm) -> list[int]:
    """For each rank, the lowest rank on its host."""
    own = Place(
        (socket.gethostname(), Path("/proc/sys/kernel/random/boot_id").read_text()),
        next(filter(None, map(os.environ.get, _LOCAL_RANKS)), None),
        os.stat(DIRECTORY).st_dev if os.path.exists(DIRECTORY) else None,
    )
    return leaders(allgather_objects(comm, own))


def leaders(places: Sequence[Place]) -> list[int]:
    """Where the launcher counts a machine's ranks from 0 twice, its containers are hosts of their own."""
    uses = Counter((each.machine, each.local_rank) for each in places if each.local_rank)
    divided = {machine for (machine, _), count in uses.items() if count > 1}
    first: dict[object, int] = {}
    return [
        first.setdefault((each.machine, each.machine in divided and each.shm_device), rank)
        for rank, each in enumerate(places)
    ]
