"""The store against the traps of MXNet's engine and of oneDNN's layouts."""

import ctypes
import gc
import json
import threading

import mxnet as mx
import numpy as np
import pytest
from mxnet.base import _LIB, check_call

from support.training import (
    BATCH,
    RANK,
    SIZE,
    WORLD,
    array,
    assert_replicas,
    backward,
    batch,
    net_and_reference,
    train_and_compare,
    trainers,
)

IMAGE = (16, 6, 6)
RANK_SUM = sum(range(SIZE))


@pytest.fixture
def kv():
    return mx.kv.create("horovod")


def is_blocked(tensor):
    """DLPack refuses exactly the arrays that are in oneDNN's layout."""
    tensor.wait_to_read()
    exported = ctypes.c_void_p()
    if _LIB.MXNDArrayToDLPack(tensor.handle, ctypes.byref(exported)):
        return True
    check_call(_LIB.MXNDArrayCallDLPackDeleter(exported))
    return False


def activation(rank, step=0):
    """A convolution's output, which is blocked once computed."""
    weight = mx.nd.array(np.random.RandomState(0).normal(size=(16, 16, 3, 3)))
    return mx.nd.Convolution(
        mx.nd.array(batch(step, rank, IMAGE)), weight, kernel=(3, 3), num_filter=16, no_bias=True
    )


def activation_sum():
    return sum(activation(rank).asnumpy() for rank in range(SIZE))


@pytest.mark.parametrize("computed", [False, True])
def test_blocked_inputs_and_outputs(kv, computed):
    in_place, source, out, sent, received = arrays = [activation(RANK) for _ in range(5)]
    if computed:
        assert all(map(is_blocked, arrays))
    kv.pushpull(0, in_place)
    kv.pushpull(1, source, out=out)
    kv.broadcast(2, sent, out=received)
    expected = [activation_sum(), activation_sum(), activation(0).asnumpy()]
    assert_replicas([each.asnumpy() for each in (in_place, out, received)], expected)
    np.testing.assert_array_equal(source.asnumpy(), activation(RANK).asnumpy())


def test_views_of_blocked_arrays(kv):
    written, read, out = activation(RANK), activation(RANK), activation(RANK, step=1)
    expected = [activation(RANK).asnumpy(), activation(RANK, step=1).asnumpy()]
    assert all(map(is_blocked, (written, read, out)))
    kv.pushpull(0, written[1:3])
    kv.pushpull(1, read[1:3], out=out[1:3])
    for each, wanted in zip((written, out), expected):
        wanted[1:3] = activation_sum()[1:3]
        np.testing.assert_allclose(each.asnumpy(), wanted, atol=1e-4)


class Positional(mx.gluon.nn.Block):
    """The gradient of a learned input comes out of a convolution, so it is blocked."""

    def __init__(self):
        super().__init__()
        declare = self.params.get if mx.__version__ < "2" else mx.gluon.Parameter
        self.position = declare("position_weight", shape=(1, *IMAGE))
        self.conv = mx.gluon.nn.Conv2D(16, 3, in_channels=16)

    def forward(self, inputs):
        return (self.conv(self.position.data()) + self.conv(inputs)) * 0.05


def test_training_between_inference_passes_that_block_the_weights():
    net, reference = net_and_reference(Positional)
    pair = trainers(net, reference)
    for step in range(3):
        if step % SIZE == RANK:
            net(array(batch(0, 0, IMAGE)))
        train_and_compare(net, reference, *pair, steps=[step], shape=IMAGE, tolerance=1e-4)
    backward(net, batch(0, RANK, IMAGE))
    assert is_blocked(net.position.grad())


def test_views_of_one_array(kv):
    whole = mx.nd.arange(12).reshape(4, 3) + RANK
    kv.pushpull([0, 1], [whole[0], whole[1:2]])
    kv.pushpull(2, whole[2], out=whole[3])
    expected = SIZE * np.arange(12.0).reshape(4, 3) + RANK_SUM
    expected[3], expected[2] = expected[2], np.arange(6, 9) + RANK
    np.testing.assert_array_equal(whole.asnumpy(), expected)


def test_temporaries_live_until_their_exchange(kv):
    outs = [mx.nd.zeros(5000) for _ in range(10)]
    if RANK == 0:
        WORLD.barrier()
    for key, out in enumerate(outs):
        kv.pushpull(key, mx.nd.full(5000, key + RANK), out=out)
        kv.pushpull("dropped", mx.nd.ones(5000))
    gc.collect()
    reusers = [mx.nd.full(5000, -1) for _ in range(20)]
    if RANK != 0:
        reusers[-1].wait_to_read()
        WORLD.barrier()
    for key, out in enumerate(outs):
        assert (out.asnumpy() == SIZE * key + RANK_SUM).all()
    assert all((each.asnumpy() == -1).all() for each in reusers)


class Computation:
    """An operator that writes `output`, and keeps the worker of cpu(`device`) busy until it is released."""

    def __init__(self, output, device):
        self.started, self.release, self.ended = threading.Event(), threading.Event(), False
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(self._run)
        context, writes = (ctypes.c_int32 * 2)(1, device), (ctypes.c_void_p * 1)(output.handle.value)
        check_call(
            _LIB.MXEnginePushSyncND(self._function, None, None, context, None, 0, writes, 1, None, 0, b"busy")
        )

    def _run(self, _context, _parameter):
        self.started.set()
        self.release.wait(30)
        self.ended = True


def test_an_exchange_overlaps_the_computation_of_other_arrays(kv):
    gradient, other = mx.nd.ones(3) * RANK, mx.nd.ones(3)
    mx.nd.waitall()
    producer, later_layers = Computation(gradient, device=1), Computation(other, device=0)
    kv.pushpull(0, gradient)
    update = Computation(gradient, device=1)  # wait_to_read() itself would queue on cpu(0)
    assert later_layers.started.wait(30) and not update.started.is_set()
    producer.release.set()
    overlapped = update.started.wait(30) and not later_layers.ended
    for each in (update, later_layers):
        each.release.set()
    mx.nd.waitall()
    assert overlapped and (gradient.asnumpy() == RANK_SUM).all()


def test_the_profiler_shows_exchanges(kv, tmp_path):
    mx.profiler.set_config(profile_all=True, continuous_dump=False, filename=str(tmp_path / "profile.json"))
    mx.profiler.set_state("run")
    value = mx.nd.dot(mx.nd.ones((200, 200)), mx.nd.ones((200, 1))) * RANK
    kv.pushpull(0, value)
    mx.nd.waitall()
    mx.profiler.set_state("stop")
    mx.profiler.dump()
    events = json.loads((tmp_path / "profile.json").read_text())["traceEvents"]
    assert "kvstore_hvd" in {event.get("name") for event in events}
    assert (value.asnumpy() == 200 * RANK_SUM).all()


def test_priority_follows_the_layers_and_not_their_names():
    layers = {name: mx.gluon.nn.Dense(600, use_bias=False, in_units=600) for name in ("stem", "body", "head")}
    net = mx.gluon.nn.Sequential()
    net.add(*layers.values())
    net.initialize()
    trainer = mx.gluon.Trainer({name: each.weight for name, each in layers.items()}, "sgd", None, "horovod")
    communicator, priorities = trainer._hvd.replica.exchange.communicator, {}
    push = communicator.push

    def recording_push(key, operation, priority, bucket, *rest):
        priorities[bucket] = priority
        push(key, operation, priority, bucket, *rest)

    communicator.push = recording_push
    backward(net, batch(0, RANK, (600,)))
    trainer.step(BATCH * SIZE)
    held = {id(each.gradients[0]): each.held for each in trainer._hvd.replica.trained().buckets().together}
    stem, body, head = (priorities[held[id(layer.weight.grad())]] for layer in layers.values())
    assert stem > body > head


def test_a_failed_gradient_stops_the_trainer_although_mxnet_raises_only_once():
    net = mx.gluon.nn.Dense(2, in_units=5)
    net.initialize()
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", kvstore="horovod")
    backward(net, batch(0, RANK))
    trainer.step(BATCH * SIZE)
    mx.nd.waitall()
    dtype = "float64" if RANK else "float32"
    net.cast(dtype)
    backward(net, batch(1, RANK).astype(dtype))
    with pytest.raises(mx.MXNetError, match="float32 on rank 0 but float64"):
        trainer.allreduce_grads()
        mx.nd.waitall()
    mx.nd.waitall()
    for call in (lambda: trainer.step(1), lambda: trainer.update(1), lambda: trainer.save_states("unused")):
        with pytest.raises(mx.MXNetError, match=r"(weight|bias)'.*float32 on rank 0 but float64"):
            call()
