"""A poll: each rank casts a number and a note, and all learn the numbers' sum and who wrote which note.

Notes are usually equal, which one small allreduce of their digests shows. They travel only if they differ.
"""

from __future__ import annotations

from array import array

from kvstore_hvd._native import Route, Transfer
from kvstore_hvd.backends import mpi
from kvstore_hvd.backends.group import Group
from kvstore_hvd.control.names import count_ranks
from kvstore_hvd.control.operation import CPU, DType, Reduction
from kvstore_hvd.control.poll_terms import is_unanimous, terms_of

_SUM = [(DType.float64, DType.float64, Reduction.SUM, 1.0, 1.0, 1)]


def run_poll(
    group: Group, route: Route, voters: int, summed: bytes, number: float = 0.0, note: bytes | None = None
) -> tuple[float, dict[bytes, int]]:
    """`voters` is a mask of the ranks that have a vote. Each note is given with a mask of its writers.

    `summed` has the sums if a replay has made them already.
    """
    sums = array("d", summed) or terms_of(number, note)
    if not summed:
        address = sums.buffer_info()[0]
        row = array("q", (address, address, 8 * len(sums), DType.float64, CPU))
        route.allreduce(Transfer(row.tobytes()), _SUM)
    if is_unanimous(sums, count_ranks(voters)):
        return sums[0], {} if note is None else {note: voters}
    writers: dict[bytes, int] = {}
    for rank, each in zip(group.ranks, mpi.gather_objects(group.comm, note)):
        if each is not None:
            writers[each] = writers.get(each, 0) | 1 << rank
    return sums[0], mpi.broadcast_object(group.comm, writers)
