"""The last rank is killed between two sums."""

import os
import signal

from harness import RANK, SIZE, hvd, own

for step in range(10**6):
    handle = hvd.allreduce_async(own(2**20), name="sum")
    if step == 5 and RANK == SIZE - 1:
        handle.wait_on_stream()
        os.kill(os.getpid(), signal.SIGKILL)
    handle.wait()
