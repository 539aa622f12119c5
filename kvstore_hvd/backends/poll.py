"""A poll: each rank casts a number and a note, and all learn the numbers' sum and who wrote which note.

Notes are usually equal, which one small allreduce of their digests shows. They travel only if they differ.
"""

from __future__ import annotations

import hashlib
from array import array

from kvstore_hvd._native import Route, Transfer
from kvstore_hvd.backends import mpi
from kvstore_hvd.backends.group import Group
from kvstore_hvd.control.names import count_ranks
from kvstore_hvd.control.operation import CPU, DType, Reduction

_SUM = [(DType.float64, DType.float64, Reduction.SUM, 1.0, 1.0, 1)]
_PARTS = 4  # of 16 bits, so that the sums of their squares are exact in float64


def run_poll(
    group: Group, route: Route, voters: int, number: float = 0.0, note: bytes | None = None
) -> tuple[float, dict[bytes, int]]:
    """`voters` is a mask of the ranks that have a vote. Each note is given with a mask of its writers."""
    sums = array("d", [0.0] * (1 + 2 * _PARTS))
    if note is not None:
        parts = array("H", hashlib.blake2b(note, digest_size=2 * _PARTS).digest())
        sums = array("d", [number, *parts, *(part * part for part in parts)])
    address = sums.buffer_info()[0]
    route.allreduce(
        Transfer(array("q", (address, address, 8 * len(sums), DType.float64, CPU)).tobytes()), _SUM
    )
    # No variance means equal values. Ranks that stand in can tell that as well as those that voted.
    count = count_ranks(voters)
    if all(count * int(sums[at + _PARTS]) == int(sums[at]) ** 2 for at in range(1, 1 + _PARTS)):
        return sums[0], {} if note is None else {note: voters}
    writers: dict[bytes, int] = {}
    for rank, each in zip(group.ranks, mpi.gather_objects(group.comm, note)):
        if each is not None:
            writers[each] = writers.get(each, 0) | 1 << rank
    return sums[0], mpi.broadcast_object(group.comm, writers)
