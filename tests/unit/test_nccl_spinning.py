"""When the coordinator spins for GPU tensors and a watcher for events, and what a failure does."""

import resource
import threading
import time
from array import array

import numpy as np
import pytest

from kvstore_hvd._native import Cycle, Pipeline, Queue, Replays
from kvstore_hvd.control.operation import CPU, DType, Kind, Operation
from support.gpu_cluster import Cluster, make_batch
from support.gpu_on_host import ILLEGAL_ADDRESS, NOT_READY

LONG = 30.0  # a spin that only news can end


def spinning_queue(seconds):
    queue = Queue()
    queue.set_gpu_spin(seconds)
    return queue


def submit(queue, key, device=0):
    queue.submit(b"", key, b"", array("q", [0, 0, 4, DType.float32, device]).tobytes(), 0, 0)


def open_bucket(queue, device, cycle_seconds):
    """Key 0 learns that key 1 follows it, and then comes alone."""
    queue.set_batching(cycle_seconds, 8)  # two tensors fill it
    submit(queue, 0, device)
    submit(queue, 1, device)
    names = [name for name, _, _ in queue.misses()]
    for bit, name in enumerate(names):
        queue.bind(name, bit)
    queue.take(names).finish()
    submit(queue, 0, device)


def advance(queue):
    """The bits of the next round, and whether this thread slept before it."""
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    agreed = Cycle(queue, Replays(), Pipeline(), None).advance(bytes(8), bytes(8), LONG, False)
    return agreed[8], resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw > before


@pytest.mark.parametrize(
    ("device", "spin", "sleeps"), [(0, LONG, False), (0, 1e-3, True), (0, 0, True), (CPU, LONG, True)]
)
def test_only_a_bucket_of_gpu_tensors_is_spun_for_and_not_for_long(device, spin, sleeps):
    def attempt():
        queue = spinning_queue(spin)
        open_bucket(queue, device, cycle_seconds=0.3)
        return advance(queue)

    # Any thread may sleep for another cause now and then, such as the GIL or a page fault.
    assert (0b01, sleeps) in (attempt() for _ in range(1 if sleeps else 5))


@pytest.mark.parametrize(("is_running", "sleeps"), [(True, False), (False, True)])
def test_the_next_bucket_is_spun_for_while_a_gpu_batch_runs(is_running, sleeps):
    def attempt():
        queue = spinning_queue(LONG)
        submit(queue, 0)
        transfer = queue.take([name for name, _, _ in queue.misses()])
        if not is_running:
            transfer.finish()
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
        assert Cycle(queue, Replays(), Pipeline(), None).advance(bytes(8), bytes(8), 0.02, False) is None
        slept = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw > before
        transfer.finish()
        return slept

    assert sleeps in (attempt() for _ in range(1 if sleeps else 5))


def test_the_tensor_that_closes_the_bucket_ends_the_spin():
    queue = spinning_queue(LONG)
    open_bucket(queue, 0, cycle_seconds=LONG)
    threading.Timer(0.05, submit, (queue, 1)).start()
    start = time.monotonic()
    assert advance(queue)[0] == 0b11 and time.monotonic() - start < LONG / 2


@pytest.fixture
def solo(monkeypatch, request):
    with Cluster(monkeypatch, [0], request.param, force_exchange=True) as cluster:
        yield cluster.ranks[0]


def spinning(*seconds):
    return pytest.mark.parametrize("solo", seconds, indirect=True)


def start_sum(rank):
    arrays = [np.ones(10, "float32") for _ in range(2)]
    return rank.start(make_batch(Operation(Kind.ALLREDUCE), arrays, 1), list(zip(arrays, arrays)))


@spinning(LONG)
def test_the_watcher_does_not_sleep_for_a_short_batch(solo):
    answers = [NOT_READY, NOT_READY, 0, NOT_READY, 0]  # for the end of the exchange, and of the unpack
    solo.cuda.query = lambda: answers.pop(0)
    assert start_sum(solo).result() == "" and not answers and not solo.cuda.waiters


@spinning(0, 0.01)
def test_the_watcher_sleeps_for_a_long_batch(solo):
    solo.cuda.running.clear()
    transfer = start_sum(solo)
    while not solo.cuda.waiters:
        assert not transfer.ticket.wait(0.01)
    solo.cuda.running.set()
    assert transfer.result() == "" and threading.get_ident() not in solo.cuda.waiters


@spinning(0, LONG)
def test_an_event_that_an_abort_lets_happen_is_no_success(solo, monkeypatch):
    def abort_and_let_the_watcher_see_it(comm):
        abort(comm)
        transfer.ticket.wait(0.1)

    abort = solo.nccl.abort
    monkeypatch.setattr(solo.nccl, "abort", abort_and_let_the_watcher_see_it)
    solo.cuda.running.clear()
    transfer = start_sum(solo)
    solo.nccl.errors.update(dict.fromkeys(solo.nccl.seats, "remote process exited"))
    assert solo.backend.fault() == transfer.result() and "remote process exited" in transfer.result()


@spinning(0, LONG)
def test_a_cuda_error_is_no_success(solo):
    solo.cuda.query, solo.cuda.status_of_waits = lambda: ILLEGAL_ADDRESS, ILLEGAL_ADDRESS
    transfer = start_sum(solo)
    assert "ILLEGAL_ADDRESS" in solo.await_fault() == transfer.result()
