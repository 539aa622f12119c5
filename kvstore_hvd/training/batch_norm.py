"""A pass of BatchNorm over the joined batch of all ranks: measure, sum over the ranks, apply."""

from __future__ import annotations

import numpy as np

from kvstore_hvd.backends.batch_norm import SUM_ROWS, HostLoops, Loops, Pass
from kvstore_hvd.backends.nccl.batch_norm import borrowed_loops
from kvstore_hvd.backends.nccl.loading import load_cuda
from kvstore_hvd.collectives.process_sets import global_process_set
from kvstore_hvd.control.operation import CPU

_CALLS = 16  # of one layer, before one backward pass
_CLOSED = -1
_HOST = HostLoops()


def run_pass(layer: str, pass_bytes: memoryview, sum_bytes: memoryview) -> str:
    """It blocks, and returns its error or "". Both buffers last from a forward pass to its backward one."""
    work, sums = Pass.from_buffer(pass_bytes), np.frombuffer(sum_bytes).reshape(SUM_ROWS, -1)
    try:
        if work.device == CPU:
            _run(_HOST, layer, work, sums)
        else:
            with borrowed_loops(load_cuda(), work.device) as loops:
                _run(loops, layer, work, sums)
    except Exception as error:
        return str(error) or repr(error)
    return ""


def _run(loops: Loops, layer: str, work: Pass, sums: np.ndarray) -> None:
    if work.backward:
        loops.measure(work, sums[5:])
        if work.training:
            sums[3:5] = sums[5:]
            _sum_over_ranks(layer, work, f"backward pass, {_close_call(layer, work)}", sums[3:5])
    elif work.training:
        _open_call(layer, work)
        sums[0] = work.outer * work.inner
        loops.measure(work, sums[1:3])
        _sum_over_ranks(layer, work, "forward pass", sums[:3])
    loops.apply(work, sums)


def _open_call(layer: str, work: Pass) -> None:
    """Take the lowest number that no call awaiting its backward pass has, so that names recur.

    A forward pass writes the running statistics and a backward one reads them. So the engine orders a
    layer's passes alike on all ranks, except backward ones among themselves.
    """
    ranks = global_process_set.communicator
    work.serial = ranks.next_number((__name__, layer)) % _CALLS
    work.call = next((call for call in range(_CALLS) if not ranks.calls[__name__, layer, call]), work.serial)
    ranks.calls[__name__, layer, work.call] = True


def _close_call(layer: str, work: Pass) -> str:
    call, work.call = work.call, _CLOSED
    if call == _CLOSED:  # the graph was retained, and another call may have the number by now
        return f"repeat {work.serial}"
    global_process_set.communicator.calls[__name__, layer, call] = False
    return f"call {call}"


def _sum_over_ranks(layer: str, work: Pass, stage: str, rows: np.ndarray) -> None:
    """In host memory and on a coordinator of their own, these never wait for gradients."""
    ranks = global_process_set.communicator
    if ranks.size > 1 or ranks.runtime.settings.force_exchange:
        ranks.express.sum_at_once(f"SyncBatchNorm layer {layer} ({stage})", rows, work.device != CPU)
