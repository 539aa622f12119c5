"""PyTorch's tensors with several streams and CUDA graphs. A long kernel holds a stream back meanwhile."""

import ctypes

import pytest
import torch
from harness import RANK, SIZE, hvd, run_checks

LONG = 10**9  # cycles
TOTAL = SIZE * (SIZE + 1) // 2


def own(*shape, scale=1.0):
    return torch.full(shape, scale * (RANK + 1), device="cuda")


def holds(tensor, value):
    torch.cuda.synchronize()
    return tensor.unique().tolist() == [value]


def check_a_result_that_is_dropped_on_a_side_stream_is_not_overwritten():
    for collective in (lambda x: hvd.allreduce(x, op=hvd.Sum), lambda x: hvd.allgather(x * 0 + x.shape[0])):
        for count in (70_001, 90_001):
            first, second = own(count), own(count, scale=50)
            expected = collective(first).clone()
            seen = torch.zeros_like(expected)
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                result = collective(first)
                torch.cuda._sleep(LONG)
                seen.copy_(result)
                del result
            later = [(hvd.allreduce(second), hvd.allgather(second)) for _ in range(2)]
            torch.cuda.synchronize()
            assert torch.equal(seen, expected) and len(later) == 2


def check_an_array_with_gaps_is_complete_on_every_stream():
    for _ in range(2):  # the first time, loading a kernel waits for the device
        tensor = own(8, 8, 3, 3).to(memory_format=torch.channels_last)
        seen, reader = torch.zeros_like(tensor), torch.cuda.Stream()
        torch.cuda.synchronize()
        handle = hvd.allreduce_async_(tensor, op=hvd.Sum)
        torch.cuda._sleep(LONG)
        handle.wait()
        with torch.cuda.stream(reader):
            seen.copy_(tensor)
        assert holds(seen, TOTAL)


def check_a_mean_of_float16_does_not_overflow():
    assert holds(hvd.allreduce(torch.full((4,), 40_000, dtype=torch.float16, device="cuda")), 40_000)


def check_wait_on_stream_orders_the_current_stream():
    for start in (hvd.allreduce_async, hvd.allreduce_async_):
        for view in (own(300, 2), own(2, 300).T):
            tensor, seen = torch.zeros_like(view), torch.zeros_like(view)
            torch.cuda.synchronize()
            torch.cuda._sleep(LONG // 4)
            handle = start(tensor.add_(view), op=hvd.Sum)
            with torch.cuda.stream(torch.cuda.Stream()):
                seen.copy_(result := handle.wait_on_stream())
            assert holds(seen, TOTAL) and handle.wait() is result
    gathered = hvd.allgather_async(torch.ones(RANK + 1, device="cuda")).wait_on_stream()
    assert gathered.sum().item() == TOTAL


def check_wait_on_stream_returns_while_the_device_is_busy():
    tensor, gate = own(9), torch.zeros(1, dtype=torch.int32).pin_memory()
    hvd.allreduce_(tensor, op=hvd.Max, name="gated")
    stream, driver = torch.cuda.Stream(), ctypes.CDLL("libcuda.so.1")
    words = map(ctypes.c_size_t, (stream.cuda_stream, gate.data_ptr()))
    assert driver.cuStreamWaitValue32_v2(*words, 1, 0) == 0
    with torch.cuda.stream(stream):
        handle = hvd.allreduce_async_(tensor, op=hvd.Sum, name="gated")
        handle.wait_on_stream()
    assert not handle.done()
    gate[0] = 1
    assert holds(tensor, SIZE**2)


def check_a_call_during_a_capture_is_refused():
    tensor, other, graph = own(100), own(100), torch.cuda.CUDAGraph()
    tensor.mul_(1)
    for _ in range(2):
        hvd.allreduce(other, name="beside")
    with torch.cuda.graph(graph):
        tensor.mul_(2)
        with torch.cuda.stream(torch.cuda.Stream()):
            pending = hvd.allreduce_async_(other, name="beside")
        for call in (hvd.allreduce_, hvd.allgather, lambda x: hvd.allreduce(x[::2])):
            with pytest.raises(RuntimeError, match="CUDA graph"):
                call(tensor)
        pending.wait()  # our threads' calls must not spoil the capture
    graph.replay()
    assert holds(hvd.allreduce(tensor, op=hvd.Sum), 2 * TOTAL) and holds(other, TOTAL / SIZE)


def check_a_recurring_sum_needs_no_gil():
    tensor, sleep_with_the_gil = own(1024), ctypes.PyDLL(None).usleep

    def ends_without_it():
        handle = hvd.allreduce_async_(tensor, op=hvd.Max, name="again")
        sleep_with_the_gil(500_000)
        ended = handle.ends_within(0)
        handle.wait()
        return ended

    # The first times are planned, and a rank's coordinator visits Python now and then.
    assert any([ends_without_it() for _ in range(6)]) and holds(tensor, SIZE)  # noqa: C419


run_checks(globals())
