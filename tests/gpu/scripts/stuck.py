"""Rank 0's kernel waits for a rank that never launches its own, and then NCCL reports an error.

The script swallows the exception, so only the watchdog can end the job.
"""

import ctypes
import sys
import threading

import cupy
from harness import RANK, hvd, own

from kvstore_hvd.backends.nccl.api import Nccl
from kvstore_hvd.backends.nccl.loading import load_nccl

# Native code takes these addresses once. The third is ncclAllReduce's.
functions, abort = (ctypes.c_size_t * 12).from_buffer_copy(load_nccl().functions), Nccl.abort
AllReduce = ctypes.CFUNCTYPE(
    ctypes.c_int, *[ctypes.c_size_t] * 3, *[ctypes.c_int] * 2, *[ctypes.c_size_t] * 2
)
allreduce = AllReduce(functions[2])
armed, reported, never = threading.Event(), threading.Event(), threading.Event()


@AllReduce
def launch_and_fail(*arguments):
    if armed.is_set() and RANK:
        never.wait()
    if armed.is_set():
        threading.Timer(0.2, setattr, (Nccl, "async_error", lambda self, comm: "a planted error")).start()
    return allreduce(*arguments)


def abort_and_await_report(*arguments):
    abort(*arguments)
    reported.wait()


functions[2] = ctypes.cast(launch_and_fail, ctypes.c_void_p).value
load_nccl().functions = bytes(functions)
hvd.allreduce(own(1000))
hvd.barrier()
Nccl.abort = abort_and_await_report
armed.set()
if "on_stream" in sys.argv:
    hvd.allreduce_async(own(1000)).wait_on_stream()
    print("the stream is waiting", flush=True)
    cupy.cuda.get_current_stream().synchronize()
    print("the stream has gone on", flush=True)
try:
    hvd.allreduce(own(1000))
except hvd.CollectiveError as error:
    cupy.cuda.Device().synchronize()
    print(f"the kernel has ended: {error}", flush=True)
reported.set()
never.wait()
