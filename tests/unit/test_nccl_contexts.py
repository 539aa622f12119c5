"""Devices, rings, the order of making and destroying, and faults, on a recording NCCL."""

import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from kvstore_hvd.backends.nccl import aborts, loading
from kvstore_hvd.control.operation import Kind, Operation
from kvstore_hvd.errors import CollectiveError
from support.gpu_cluster import Cluster, make_batch

SUM = Operation(Kind.ALLREDUCE)


def ones(tensors=2, count=10):
    return [np.ones(count, "float32") for _ in range(tensors)]


def start_sum(rank, arrays, devices=1, process_set=0, rings=1, **options):
    batch = make_batch(SUM, arrays, devices, process_set=process_set, rings=rings)
    return rank.start(batch, list(zip(arrays, arrays)), **options)


def created(rank):
    return [comm for _, comms in rank.calls("create") for comm in comms]


@pytest.fixture
def solo(monkeypatch):
    """One rank that takes the whole path."""
    with Cluster(monkeypatch, [0], force_exchange=True, rings=2, stall_shutdown_seconds=5) as cluster:
        yield cluster.ranks[0]


@pytest.mark.parametrize("tensors", [1, 3])
@pytest.mark.parametrize(
    "settings", [{}, {"torus_allreduce": True}, {"hierarchical_allreduce": True}], ids=str
)
def test_several_devices_in_a_process_sum_over_all_of_them(monkeypatch, tensors, settings):
    devices = ((0, 1), (3, 2), (1, 0), (2, 5))

    def run(rank):
        rows = [
            np.arange(70.0) + 2 ** (2 * rank.number + slot) + k for k in range(tensors) for slot in (0, 1)
        ]
        batch = make_batch(Operation(Kind.ALLREDUCE, copies=2), rows[::2], devices, tiered=bool(settings))
        rank.run(batch, list(zip(rows, rows)))
        for index, row in enumerate(rows):
            assert row.tolist() == (8 * (np.arange(70) + index // 2) + 255).tolist()
        return [(seat.device, seat.rank, seat.size) for seat in rank.nccl.seats.values()]

    with Cluster(monkeypatch, [0, 0, 1, 1], **settings) as cluster:
        seats = cluster.each(run)
    assert seats[1][:2] == ([(3, 2, 4), (2, 3, 4)] if settings else [(3, 2, 8), (2, 3, 8)])


def test_another_ranks_device_order_makes_new_communicators(monkeypatch):
    def run(rank):
        for devices in (((0,), (1,)), ((0,), (2,)), ((0,), (1,))):
            assert start_sum(rank, ones(), devices).result() == ""
        first, second, third = (call[1] for call in rank.calls("allreduce"))
        assert first == third != second

    with Cluster(monkeypatch, [0, 0]) as cluster:
        cluster.each(run)


def test_rings_are_made_together_and_each_has_its_own_communicator_and_stream(solo):
    for _ in range(4):
        assert start_sum(solo, ones(), rings=2).result() == ""
    comms = created(solo)
    assert [call[0] for call in solo.calls("create", "allreduce")][:3] == ["create", "create", "allreduce"]
    assert [call[1] for call in solo.calls("allreduce")] == comms * 2
    assert len({call[2] for call in solo.calls("allreduce")}) == 2


def test_each_process_set_takes_the_rings_in_turn(solo):
    solo.join_set(1, [0])
    transfers = [start_sum(solo, ones(), process_set=set_id, rings=2) for set_id in (0, 0, 1, 0, 1, 1)]
    assert [transfer.native.ring() for transfer in transfers] == [0, 1, 0, 0, 1, 0]


def test_a_group_that_is_still_in_progress_is_waited_for(solo):
    solo.nccl.polls_per_group = 3
    for _ in range(2):
        solo.run(make_batch(SUM, ones(), 1), [(each, each) for each in ones()])


def test_communicators_that_share_a_gpu_take_turns_and_pack_meanwhile(solo):
    solo.join_set(1, [0])
    ways = [{"rings": 2}, {"process_set": 1}, {"devices": ((1,),)}, {"rings": 2}]
    for options in ways:
        assert start_sum(solo, ones(), **options).result() == ""
    for options, waits in zip(ways, (1, 1, 0, 1)):
        solo.log.clear()
        assert start_sum(solo, ones(), **options).result() == ""
        calls = [call[0] for call in solo.calls("kernel", "wait_event", "allreduce")]
        assert calls == ["kernel", *["wait_event"] * waits, "allreduce", "kernel"]


def test_a_batch_waits_for_one_on_another_ring_that_has_its_array(solo):
    whole, apart = np.ones(20, "float32"), ones()
    for _ in range(2):
        start_sum(solo, ones(), rings=2).result()
    for arrays, waits in (([apart[0], whole[10:]], 0), ([apart[0], whole[9:19]], 1)):
        solo.cuda.running.clear()
        transfers = [start_sum(solo, [whole[:10], apart[1]], rings=2, event=77)]
        first_ring = solo.log[-1][1]
        solo.log.clear()
        transfers.append(start_sum(solo, arrays, rings=2, event=77))
        solo.cuda.running.set()
        calls = solo.calls("wait_event", "kernel")
        before_pack = calls[: [call[0] for call in calls].index("kernel")]
        assert [call[2] for call in before_pack] == [77, *[first_ring] * waits]
        assert [transfer.result() for transfer in transfers] == ["", ""]


def test_the_recording_nccl_rejects_an_unordered_pair(solo, monkeypatch):
    monkeypatch.setattr(solo.cuda, "wait_event", lambda *_: None)
    start_sum(solo, ones()).result()
    start_sum(solo, ones(), rings=2)
    assert "unordered launches on GPU 0" in solo.await_fault()


def test_ranks_on_one_gpu_are_told_to_take_their_own(monkeypatch):
    def refuse(*_):
        raise CollectiveError("ncclGroupEnd failed: invalid usage")

    def run(rank):
        rank.nccl.create = refuse
        transfer = start_sum(rank, ones(), ((0,), (0,), (1,), (1,)))
        fault = rank.backend.fault()
        assert transfer.result() == fault
        return fault

    with Cluster(monkeypatch, [0, 1, 2, 2]) as cluster:
        for fault in cluster.each(run):
            assert "Ranks [2, 3] use the same GPU" in fault and "mx.gpu(hvd.local_rank())" in fault


def test_the_steady_state_is_two_launches_and_one_nccl_call(solo):
    arrays = ones(200)
    batch, rows = make_batch(SUM, arrays, 1), list(zip(arrays, arrays))
    solo.run(batch, rows)
    solo.log.clear()
    solo.run(batch, rows, event=77)
    assert [call[0] for call in solo.log] == ["wait_event", "kernel", "allreduce", "kernel"]
    assert solo.log[0] == ("wait_event", solo.log[1][1], 77)


def test_a_recurring_batch_follows_its_arrays_to_new_addresses(monkeypatch):
    def run(rank):
        batch, generations = make_batch(SUM, ones(), 2), [ones(), ones()]
        for arrays in generations:
            rank.run(batch, list(zip(arrays, arrays)))
        assert np.all(np.array(generations) == 2)

    with Cluster(monkeypatch, [0, 0]) as cluster:
        cluster.each(run)


def test_one_device_alone_leaves_nccl_and_its_arrays_untouched(monkeypatch):
    with Cluster(monkeypatch, [0]) as cluster:
        assert start_sum(cluster.ranks[0], ones()).result() == ""
        assert cluster.ranks[0].log == []


def test_only_the_watcher_waits_for_the_stream(solo):
    start_sum(solo, ones()).result()
    solo.cuda.running.clear()
    transfers = [start_sum(solo, ones(), timed=True) for _ in range(3)]
    assert not any(transfer.is_finished for transfer in transfers)
    solo.cuda.running.set()
    assert [transfer.result() for transfer in transfers] == [""] * 3
    assert [transfer.native.times()[1:] for transfer in transfers] == [(0.25,) * 3] * 3
    assert threading.get_ident() not in solo.cuda.waiters


@pytest.mark.parametrize("change", ["create", "free", "destroy"])
def test_nothing_is_made_or_freed_during_a_collective(solo, change):
    other = solo.join_set(1, [0])
    start_sum(solo, ones(), process_set=1).result()
    start_sum(solo, ones()).result()
    solo.cuda.running.clear()
    in_flight = start_sum(solo, ones())
    solo.log.clear()
    steps = {
        "create": lambda: start_sum(solo, ones(), devices=((1,),)),
        "free": lambda: start_sum(solo, ones(2, 2**19), process_set=1),
        "destroy": lambda: solo.backend.release(other),
    }
    thread = threading.Thread(target=steps[change])
    thread.start()
    thread.join(0.2)
    assert solo.calls("create", "allocate", "free", "destroy") == []
    solo.cuda.running.set()
    thread.join()
    assert in_flight.result() == "" and solo.calls(change)


def test_a_set_is_destroyed_in_the_order_of_its_making_and_before_its_memory(solo):
    other = solo.join_set(1, [0])
    for process_set, device in ((1, 0), (0, 0), (1, 1)):
        start_sum(solo, ones(), ((device,),), process_set).result()
    first, third = created(solo)[:2], created(solo)[4:]
    solo.log.clear()
    solo.backend.release(other)
    assert solo.log[:4] == [("destroy", comm) for comm in first + third]
    assert [call[0] for call in solo.log[4:]] == ["free"] * 4  # a buffer and tables for each ordering
    assert start_sum(solo, ones()).result() == "" and not solo.calls("create")


def test_closing_leaves_no_thread(monkeypatch):
    def threads():
        return set(os.listdir("/proc/self/task"))

    before, deadline = threads(), time.monotonic() + 20
    with Cluster(monkeypatch, [0, 0, 1, 1], rings=2, hierarchical_allreduce=True) as cluster:
        cluster.each(lambda rank: rank.run(make_batch(SUM, ones(1), 4, tiered=True), [(None, None)]))
    while threads() - before:  # one that was joined is listed a moment longer
        assert time.monotonic() < deadline


def test_an_asynchronous_error_aborts_all_and_fails_what_is_pending(solo):
    for _ in range(2):
        start_sum(solo, ones(), rings=2).result()
    assert solo.backend.fault() == ""
    solo.cuda.running.clear()
    pending = [start_sum(solo, ones(), rings=2) for _ in range(2)]
    comms = created(solo)
    solo.nccl.errors[comms[1]] = "remote process exited"
    fault = solo.backend.fault(lambda reason: f"Rank 1 is gone. {reason}")
    assert fault == "Rank 1 is gone. NCCL failed on GPU 0, among ranks [0]: remote process exited"
    assert [transfer.result() for transfer in pending] == [fault] * 2
    launched = solo.calls("allreduce")
    assert start_sum(solo, ones()).result() == solo.backend.fault() == fault
    solo.close()
    assert sorted(solo.calls("abort")) == [("abort", comm) for comm in comms]
    assert solo.calls("allreduce", "destroy") == launched


def test_no_abort_lets_a_stream_of_the_script_go_on(solo, monkeypatch):
    monkeypatch.setattr(aborts, "_chosen", {})
    start_sum(solo, ones()).result()
    solo.cuda.running.clear()
    pending = start_sum(solo, ones())
    assert aborts.streams_may_wait()
    solo.nccl.errors[created(solo)[0]] = "remote process exited"
    fault = solo.backend.fault()
    assert "remote process exited" in fault and pending.result() == fault
    assert solo.calls("abort") == []


@pytest.mark.parametrize("call", ["create", "allreduce"])  # peers connect in the first collective
def test_a_set_up_that_never_ends_is_a_fault(solo, monkeypatch, call):
    entered, leave, transfers = threading.Event(), threading.Event(), []

    def hang(*_):
        entered.set()
        leave.wait(20)
        return [1] if call == "create" else None

    monkeypatch.setattr(solo.nccl, call, hang)
    thread = threading.Thread(target=lambda: transfers.append(start_sum(solo, ones())))
    thread.start()
    assert entered.wait(20)
    assert solo.backend.fault() == ""
    solo.now = 5
    assert solo.backend.fault() == ""
    solo.now = 5.1
    fault = solo.backend.fault()
    assert "set-up among ranks [0] has not ended after 5 s" in fault
    leave.set()
    thread.join()
    assert transfers[0].result() == fault and not solo.calls("allreduce")


def test_a_buffer_that_does_not_fit_is_a_fault(solo, monkeypatch):
    def refuse(_):
        raise CollectiveError("GPU 0 has no room")

    monkeypatch.setattr(solo.cuda, "allocate", refuse)
    transfer = start_sum(solo, ones())
    assert "GPU 0 has no room" in solo.await_fault() == transfer.result()


def test_missing_libraries_say_what_to_install(monkeypatch, tmp_path):
    broken = tmp_path / "libnccl.so.2"
    broken.write_text("not a library")
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(loading, "_candidates", lambda: [(str(broken), 0)])
    with pytest.raises(CollectiveError, match=r"need CuPy.*kvstore-hvd\[cuda12\]"):
        loading.load_cupy.__wrapped__()
    with pytest.raises(CollectiveError, match=rf"(?s)need NCCL.*kvstore-hvd\[cuda12\].*{broken}"):
        loading.load_nccl.__wrapped__()


def test_the_wheels_nccl_is_tried_before_the_systems(monkeypatch, tmp_path):
    library = tmp_path / "nvidia" / "nccl" / "lib" / "libnccl.so.2"
    library.parent.mkdir(parents=True)
    library.touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert [path for path, _ in loading._candidates()[1:3]] == [str(library), "libnccl.so.2"]


def test_neither_cupy_nor_mpi_is_loaded_before_it_is_needed(tmp_path):
    (tmp_path / "cupy.py").write_text("raise SystemExit('CuPy was imported')")
    script = (
        "import sys; from kvstore_hvd.backends import nccl; from kvstore_hvd.settings import Settings\n"
        "nccl.version(); assert 'mpi4py.MPI' not in sys.modules\n"
        "backend = nccl.NcclBackend(Settings()); assert backend.fault() == ''; backend.close()"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr
