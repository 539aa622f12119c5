"""How operations on other libraries' GPU arrays are ordered with their streams, on a stand-in for CUDA."""

import contextlib
import weakref

import numpy as np
import pytest

import kvstore_hvd as hvd
from kvstore_hvd.backends.nccl import aborts, loading
from kvstore_hvd.collectives.checksums import checksums
from kvstore_hvd.runtime import session
from support.collective_cases import RANK, assert_same, combined, everyones
from support.gpu_library import Cupy, Plain, WithExchangeApi
from support.gpu_on_host import RELAXED
from support.gpu_stand_in import CUDA, stand_in

both_kinds = pytest.mark.parametrize("kind", [Plain, WithExchangeApi])


@pytest.fixture(autouse=True)
def library(monkeypatch):
    stand_in(monkeypatch)
    monkeypatch.setattr(loading, "load_cupy", Cupy)
    hvd.init()
    CUDA.use(0)
    Plain.cuda, Plain.stream = CUDA, CUDA.stream().ptr
    hvd.grouped_allreduce_([Plain(np.ones(3)), Plain(np.ones(3))])  # the set-up waits for the device
    CUDA.log.clear()


@contextlib.contextmanager
def busy_device():
    CUDA.running.clear()
    try:
        yield
    finally:
        CUDA.running.set()


def calls(name):
    return [call[1:] for call in CUDA.log if call[0] == name]


@both_kinds
def test_a_group_in_place_follows_the_current_stream(kind):
    inputs = [everyones(shape) for shape in [(3, 4), (), (0, 2), (5000,)]]
    arrays = [kind(np.array(each[RANK])) for each in inputs]
    hvd.grouped_allreduce_(arrays, op=hvd.Sum)
    for array, each in zip(arrays, inputs):
        assert_same(array.values, combined(each))
    (ring,) = {stream for _, stream, *_ in calls("allreduce")}
    waits = calls("wait_event")  # each a stream, and the one that it follows
    assert waits[-1][0] == ring
    if kind is WithExchangeApi:
        assert waits == [(ring, Plain.stream)]
    else:
        assert set(waits[:-1]) == {(waits[-1][1], Plain.stream)}


@both_kinds
def test_a_result_has_memory_of_its_library_and_stream(kind):
    inputs = everyones((7, 2))
    result = hvd.allreduce(kind(inputs[RANK]), op=hvd.Sum)
    assert type(result) is kind and calls("new_empty") == [(Plain.stream,)]
    assert_same(result.values, combined(inputs))


@both_kinds
def test_an_array_with_gaps_is_not_done_until_it_is_written_back(kind):
    inputs = everyones((4, 6))
    array = kind(inputs[RANK].copy().T)
    handle = hvd.allreduce_async_(array, op=hvd.Sum)
    assert handle.ends_within(20) or handle.ends_within(20)
    with busy_device():
        assert not handle.done() and calls("write_back") == [(Plain.stream,)]
    assert handle.done() and handle.wait() is array and len(calls("write_back")) == 1
    assert_same(array.values, combined(inputs).T)


def test_wait_on_stream_holds_up_the_stream_and_not_the_host():
    inputs = everyones((9,))
    array = WithExchangeApi(inputs[RANK].copy())
    with busy_device():
        handle = hvd.allreduce_async_(array, op=hvd.Sum)
        Plain.stream = CUDA.stream().ptr
        assert handle.wait_on_stream() is array and not handle.done()
        assert calls("wait_event")[-1] == (Plain.stream, calls("allreduce")[0][1])
        assert_same(array.values, combined(inputs))
        alive = weakref.ref(array)
        del array, handle
        hvd.allreduce(np.ones(1))
        assert alive()
    session.runtime.finish_pending()
    hvd.allreduce_async_(WithExchangeApi(np.ones(1))).wait_on_stream()
    hvd.allreduce(np.ones(1))
    assert not alive()


def test_streams_wait_for_no_event_once_an_abort_has_begun(monkeypatch):
    monkeypatch.setattr(aborts, "_chosen", {})
    assert aborts.may_abort()
    handle = hvd.allreduce_async_(WithExchangeApi(np.ones(3)))
    handle.wait_on_stream()
    assert handle.ends_within(0) and Plain.stream not in [stream for stream, _ in calls("wait_event")]


def test_wait_on_stream_rules_out_an_abort(monkeypatch):
    monkeypatch.setattr(aborts, "_chosen", {})
    hvd.allreduce_async_(WithExchangeApi(np.ones(3))).wait_on_stream()
    assert not aborts.may_abort()


def test_a_copy_outlives_a_handle_that_is_dropped_after_a_late_wait_on_stream():
    handle = hvd.allreduce_async_(WithExchangeApi(np.ones((4, 6)).T))
    session.runtime.finish_pending()
    hvd.allreduce_async_(WithExchangeApi(np.ones(1))).wait_on_stream()
    hvd.allreduce(np.ones(1))  # it finds the first one finished
    copy = weakref.ref(handle._sources._slow[0]._dense)
    with busy_device():
        handle.wait_on_stream()
        del handle
        assert calls("write_back") and copy()


@pytest.mark.parametrize("wrap", [Plain, np.array])
def test_wait_on_stream_is_wait_where_no_stream_can_be_seen(wrap):
    handle = hvd.allreduce_async_(wrap(np.ones(9)), op=hvd.Sum)
    result = handle.wait_on_stream()
    assert handle.ends_within(0) and (getattr(result, "values", result) == hvd.size()).all()


def test_wait_on_stream_raises_what_wait_would():
    with pytest.raises(hvd.CollectiveError, match="shape"):
        hvd.allreduce_async_(WithExchangeApi(np.ones(2 + RANK))).wait_on_stream()


@both_kinds
def test_a_call_during_a_capture_is_refused_and_the_job_goes_on(kind):
    inputs = everyones((5,))
    array = kind(inputs[RANK].copy())
    if RANK == 0:
        CUDA.capturing.add(Plain.stream)
        with pytest.raises(RuntimeError, match=r"CUDA graph.*before or after the capture"):
            hvd.allreduce_(array)
        CUDA.capturing.remove(Plain.stream)
    assert_same(hvd.allreduce_(array, op=hvd.Sum).values, combined(inputs))


@pytest.mark.parametrize("start", [hvd.allreduce_async_, hvd.allgather_async])
def test_a_wait_that_would_copy_during_a_capture_is_refused_and_can_be_repeated(start):
    handle = start(WithExchangeApi(np.ones((4, 6)).T))
    CUDA.capturing.add(Plain.stream)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        handle.wait()
    CUDA.capturing.remove(Plain.stream)
    assert calls("write_back") + calls("clone") == []
    assert (handle.wait().values == 1).all()
    assert calls("write_back") + calls("clone") == [(Plain.stream,)]


def test_an_allgather_allocates_without_spoiling_a_capture():
    inputs = everyones((3, 2))
    assert_same(hvd.allgather(WithExchangeApi(inputs[RANK])).values, np.concatenate(inputs))
    assert calls("empty") == [(RELAXED,)]


def test_a_bare_capsule_is_refused_as_it_has_no_stream():
    array = Plain(np.ones(3))
    with pytest.raises(TypeError, match="not PyCapsule"):
        hvd.allreduce_(array.__dlpack__(Plain.stream, None))


def test_a_recurring_batch_is_replayed_in_step_with_a_rank_that_uses_python():
    main, inputs = session.runtime.main, everyones((40,))
    main._replays.enable(RANK != 0)
    before = main.executor.history.replayed_entries
    for step in range(5):
        arrays = [WithExchangeApi(inputs[RANK] * step) for _ in range(2)]
        hvd.grouped_allreduce_(arrays, op=hvd.Sum, name="again")
        assert_same(arrays[1].values, combined(inputs) * step)
    main._replays.enable(True)
    assert (main.executor.history.replayed_entries > before) == (RANK != 0)


@both_kinds
def test_checksums_tell_gpu_arrays_apart(kind):
    values = [np.arange(6.0), np.arange(6.0).reshape(2, 3), np.arange(1.0, 7), np.zeros(0), np.arange(6.0)]
    sums = checksums(list(map(kind, values)))
    assert len(set(sums)) == 4 and sums[0] == sums[-1] == checksums([Plain(values[0])])[0]
