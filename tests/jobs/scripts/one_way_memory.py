"""Prints how many MiB each rank's peak memory grows by in a long collective whose bytes all go one way."""

import resource
import sys

import numpy as np

import kvstore_hvd as hvd


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


hvd.init()
members = hvd.add_process_set(range(hvd.size() - 1))  # no rounds come between the pieces of a set
row, spare = np.full((1, 48 * 2**20), hvd.rank() == 0, "uint8"), np.ones(2**21, "float32")
if members.included():
    hvd.allreduce_(spare, process_set=members)
    before = peak_mib()
    if sys.argv[1] == "broadcast":
        result, new_bytes = hvd.broadcast_(row, 0, process_set=members), 0
    else:
        result = hvd.reducescatter(row, op=hvd.Sum, process_set=members)  # rank 0 gets the one row
        new_bytes = result.nbytes
    print(f"grew by {peak_mib() - before - new_bytes / 2**20:.0f} MiB\n", end="")
    assert result.min(initial=1) == result.max(initial=1) == 1
hvd.barrier()
