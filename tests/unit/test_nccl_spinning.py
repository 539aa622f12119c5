"""When the coordinator spins for GPU tensors, when it stops, and that it takes no failure for success."""

import ctypes
import resource
import threading
import time
from array import array

import numpy as np
import pytest

from kvstore_hvd._native import Cycle, Pipeline, Queue, Replays
from kvstore_hvd.control.operation import CPU, DType, Kind, Operation
from support.gpu_cluster import Cluster, make_batch
from support.gpu_on_host import NOT_READY, Event

LONG = 30.0  # a spin that only news can end
ILLEGAL_ADDRESS = 700


def spinning_queue(seconds):
    queue = Queue()
    queue.set_gpu_spin(seconds)
    return queue


def submit(queue, key, device=0):
    queue.submit(b"", key, b"", array("q", [0, 0, 4, DType.float32, device]).tobytes(), 0, 0)


def spin_for(queue, query, events=(1,)):
    function = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(query)
    return queue.spin_for_events(ctypes.cast(function, ctypes.c_void_p).value, events)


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


def test_the_tensor_that_closes_the_bucket_ends_the_spin():
    queue = spinning_queue(LONG)
    open_bucket(queue, 0, cycle_seconds=LONG)
    threading.Timer(0.05, submit, (queue, 1)).start()
    start = time.monotonic()
    assert advance(queue)[0] == 0b11 and time.monotonic() - start < LONG / 2


def test_every_event_must_have_happened():
    answers = {1: [NOT_READY, 0], 2: [NOT_READY, NOT_READY, 0]}
    assert spin_for(spinning_queue(LONG), lambda event: answers[event].pop(0), [1, 2])
    assert answers == {1: [], 2: []}


@pytest.mark.parametrize("news", [Queue.wake, lambda queue: submit(queue, 0)], ids=["woken", "a tensor"])
def test_news_ends_the_wait_for_events_and_prevents_the_next(news):
    queue, queries = spinning_queue(LONG), []

    def query(event):
        queries.append(event)
        news(queue)
        return NOT_READY

    assert not spin_for(queue, query) and not spin_for(queue, query)
    assert len(queries) == 1


def test_a_rank_that_awaits_an_answer_does_not_wait_for_events():
    queue = spinning_queue(LONG)
    submit(queue, 0)
    assert len(queue.misses()) == 1
    assert not spin_for(queue, lambda event: 0)


@pytest.fixture
def solo(monkeypatch):
    with Cluster(monkeypatch, [0], force_exchange=True) as cluster:
        yield cluster.ranks[0]


def start_sum(rank, spin_seconds, **options):
    arrays = [np.ones(10, "float32") for _ in range(2)]
    rows, spin = list(zip(arrays, arrays)), spinning_queue(spin_seconds).spin_for_events
    return rank.start(make_batch(Operation(Kind.ALLREDUCE), arrays, 1), rows, spin=spin, **options)


def test_a_short_batch_is_finished_without_the_watcher(solo):
    assert start_sum(solo, LONG).error == "" and not solo.cuda.waiters


def test_a_long_batch_goes_to_the_watcher(solo):
    solo.cuda.running.clear()
    transfer = start_sum(solo, 0.01)
    assert not transfer.finished.is_set()
    solo.cuda.running.set()
    assert transfer.result() == "" and threading.current_thread() not in solo.cuda.waiters


def test_the_timeline_still_gets_its_phases(solo):
    phases = []
    assert start_sum(solo, LONG, report=phases.extend).result() == "" and len(phases) == 3


def test_an_event_that_an_abort_lets_happen_is_no_success(solo, monkeypatch):
    aborted, finished, abort = threading.Event(), threading.Event(), solo.nccl.abort
    watchdog = threading.Thread(target=solo.backend.fault)

    def slow_abort(comm):
        abort(comm)
        aborted.set()
        finished.wait(LONG)

    def fail_and_happen():
        if not aborted.is_set():
            solo.nccl.errors.update(dict.fromkeys(solo.nccl.seats, "remote process exited"))
            watchdog.start()
            aborted.wait(LONG)
        return 0

    monkeypatch.setattr(solo.nccl, "abort", slow_abort)
    solo.cuda.query = fail_and_happen
    error = start_sum(solo, LONG).error
    finished.set()
    watchdog.join()
    assert "remote process exited" in error


def test_a_cuda_error_is_no_success(solo, monkeypatch):
    def fail(event):
        raise RuntimeError("cudaErrorIllegalAddress")

    solo.cuda.query = lambda: ILLEGAL_ADDRESS
    monkeypatch.setattr(Event, "synchronize", fail)
    transfer = start_sum(solo, 0.01)
    while not (fault := solo.backend.fault()):
        assert not transfer.finished.wait(0.01)
    assert "cudaErrorIllegalAddress" in fault and transfer.result() == fault
