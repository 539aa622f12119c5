"""SyncBatchNorm against BatchNorm on the joined batch."""

import contextlib
import copy
import os
import threading

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

import kvstore_hvd as hvd
from kvstore_hvd.backends.nccl import loading
from kvstore_hvd.mx import sync_batch_norm
from support.collective_cases import LAST, RANK, SIZE
from support.horovod_training import assert_close, weights_of

hvd.init()


def data(step, rank, shape, offset=0):
    """Unequal batches with different means."""
    size = (1 + 2 * rank, *shape)
    return np.random.RandomState(100 * step + rank).normal(offset + rank, 1, size).astype("float32")


class Twice(nn.HybridBlock):
    """One layer on two branches, whose order is up to the engine."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def hybrid_forward(self, F, x):
        return self.layer(x) * self.layer(F.sin(x))


def between_convolutions(layer):
    net = nn.HybridSequential()
    net.add(nn.Conv2D(8, 1, weight_initializer=mx.init.Constant(np.linspace(-1, 1, 24).reshape(8, 3, 1, 1))))
    net.add(layer, nn.Activation("tanh"), nn.Conv2D(2, 3, weight_initializer=mx.init.Constant(0.05)))
    return net


def pair(wrap=lambda layer: layer, **options):
    options.update(gamma_initializer=mx.init.Constant(1.5 if options.get("scale", True) else 1))
    layers = [kind(beta_initializer="ones", **options) for kind in (hvd.SyncBatchNorm, nn.BatchNorm)]
    layers[1]._kwargs["cudnn_off"] = True  # cuDNN keeps the unbiased variance, and MXNet the biased one
    nets = list(map(wrap, layers))
    for net in nets:
        net.initialize()
    return nets


def one_pass(net, inputs, dtype="float32"):
    x = mx.nd.array(inputs, dtype=dtype)
    x.attach_grad()
    with mx.autograd.record():
        y = net(x)
        loss = mx.nd.sin(y)
    loss.backward()
    return y, x.grad


def gradients_of(net):
    return [param.grad() for param in net.collect_params().values() if param.grad_req != "null"]


def compare(net, reference, step, shape=(3, 4, 4), ranks=range(SIZE), dtype="float32", tolerance=2e-4):
    parts = [data(step, rank, shape) for rank in ranks]
    start = sum(map(len, parts[: list(ranks).index(RANK)]))
    own = one_pass(net, data(step, RANK, shape), dtype)
    whole = one_pass(reference, np.concatenate(parts), dtype)
    sums = hvd.grouped_allreduce(gradients_of(net), op=hvd.Sum)
    actual = [each.asnumpy() for each in (*own, *sums)]
    expected = [each.asnumpy()[start : start + len(own[0])] for each in whole]
    expected += [each.asnumpy() for each in gradients_of(reference)]
    assert_close(actual + weights_of(net), expected + weights_of(reference), tolerance)


CASES = {
    "images": ({}, (3, 4, 4)),
    "features": ({"momentum": 0.5, "epsilon": 0.01}, (6,)),
    "channels last": ({"axis": -1}, (4, 3)),
    "no scale": ({"scale": False}, (3, 2)),
    "no center": ({"center": False, "in_channels": 3}, (3, 2)),
    "frozen": ({"use_global_stats": True}, (3, 2)),
    # BatchNorm updates its statistics in the backward pass, so in the other order. This momentum hides that.
    "called twice": ({"wrap": Twice, "momentum": 0.997}, (3, 2)),
    "between convolutions": ({"wrap": between_convolutions}, (3, 4, 4)),
}


@pytest.mark.parametrize(
    "mode", [{"active": False}, {}, {"static_alloc": True, "static_shape": True}], ids=str
)
@pytest.mark.parametrize("case", CASES)
def test_it_equals_batch_norm(case, mode):
    options, shape = CASES[case]
    net, reference = pair(**options)
    net.hybridize(**mode)
    for step in range(2):
        compare(net, reference, step, shape)
    if RANK == 0:  # inference needs no other rank
        x = mx.nd.array(data(9, LAST, shape))
        assert_close([net(x).asnumpy()], [reference(x).asnumpy()], 2e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 2e-2), ("float64", 1e-6)])
def test_other_types(dtype, tolerance):
    net, reference = pair()
    net.cast(dtype)
    reference.cast(dtype)
    compare(net, reference, 0, dtype=dtype, tolerance=tolerance)


def test_a_mean_far_from_zero():
    net, _ = pair()
    whole = np.concatenate([data(0, rank, (3, 8), 1e4) for rank in range(SIZE)]).astype("float64")
    own = data(0, RANK, (3, 8), 1e4)
    expected = (own - whole.mean((0, 2), keepdims=True)) / whole.std((0, 2), keepdims=True) * 1.5 + 1
    assert_close([one_pass(net, own)[0].asnumpy()], [expected], 1e-2)


def test_it_does_not_wait_behind_pending_gradients():
    net, reference = pair()
    gradient = mx.nd.ones(100_000)
    if RANK == 0:
        hvd.allreduce_(gradient, average=False, name="pending")
    compare(net, reference, 0)
    if RANK != 0:
        hvd.allreduce_(gradient, average=False, name="pending")
    assert (gradient.asnumpy() == SIZE).all()


def test_a_copy_trains_beside_its_original():
    net, reference = pair(in_channels=3)
    twin = copy.deepcopy(net)
    runs = [(net, 0), (twin, 1)][:: -1 if RANK else 1]
    with mx.autograd.train_mode():
        outputs = {step: each(mx.nd.array(data(step, RANK, (3,)))) for each, step in runs}
        for step, output in outputs.items():
            whole = reference(mx.nd.array(np.concatenate([data(step, rank, (3,)) for rank in range(SIZE)])))
            assert_close([output.asnumpy()], [whole.asnumpy()[RANK**2 : (RANK + 1) ** 2]], 2e-4)


def test_with_join():
    net, reference = pair(in_channels=3)
    for step in range(1 + RANK):
        compare(net, reference, step, ranks=range(step, SIZE))
    assert hvd.join() == LAST
    for each in (net, reference):
        hvd.broadcast_parameters(each.collect_params(), LAST)
    compare(net, reference, SIZE)


def test_more_calls_before_a_backward_pass_than_there_are_numbers():
    def chain(layer):
        net = nn.Sequential()
        net.add(*[layer] * 20)
        return net

    compare(*pair(chain, in_channels=3, momentum=1), 0)


def test_training_needs_a_job_and_goes_on_in_the_next():
    net, reference = pair(in_channels=3)
    compare(net, reference, 0)
    hvd.shutdown()
    with pytest.raises(mx.MXNetError, match=r"Call hvd.init\(\)"), mx.autograd.train_mode():
        pair()[0](mx.nd.ones((2, 3))).wait_to_read()
    with contextlib.suppress(mx.MXNetError):
        mx.nd.waitall()
    hvd.init()
    compare(net, reference, 1)


def test_checkpoints_move_to_batch_norm(tmp_path):
    net, reference = pair(in_channels=3)
    one_pass(net, data(0, RANK, (3, 2)))
    net.save_parameters(str(tmp_path / "weights"))
    reference.load_parameters(str(tmp_path / "weights"))
    assert_close(weights_of(reference), weights_of(net), 0)


def test_ranks_with_different_channels_get_an_error():
    net, _ = pair()
    with pytest.raises(mx.MXNetError, match=r"SyncBatchNorm layer.*shape"), mx.autograd.train_mode():
        net(mx.nd.ones((2, 3 + RANK))).wait_to_read()
    with contextlib.suppress(mx.MXNetError):  # the running statistics carry it too
        mx.nd.waitall()
    compare(*pair(), 0)


def test_parallel_towers_whose_sizes_are_swapped_between_the_ranks():
    towers = [pair(in_channels=16)[0] for _ in range(2)]
    for _ in range(5):
        inputs = [mx.nd.full(((8192, 16)[(RANK + side) % 2], 16), RANK) for side in (0, 1)]
        with mx.autograd.record():
            outputs = [tower(x * 2) * 3 for tower, x in zip(towers, inputs)]
        mx.autograd.backward(outputs)
        for side, output in enumerate(outputs):
            whole = np.repeat(range(SIZE), [(8192, 16)[(rank + side) % 2] for rank in range(SIZE)])
            expected = 3 * ((RANK - whole.mean()) / whole.std() * 1.5 + 1)
            np.testing.assert_allclose(output.asnumpy(), expected, 2e-3)


@pytest.mark.parametrize(
    "requests", [("null", "write", "null"), ("null", "null", "add"), ("add",) * 3], ids=str
)
def test_gradients_that_are_added_or_not_wanted(requests):
    net, reference = pair(in_channels=3)
    parts = [data(0, rank, (3, 200, 200)) for rank in range(SIZE)]  # freeing these unmaps them
    results = []
    for layer, values in ((net, parts[RANK]), (reference, np.concatenate(parts))):
        x = mx.nd.array(values, dtype="float64")
        layer.cast("float64")
        x.attach_grad(requests[0])
        layer.gamma.grad_req, layer.beta.grad_req = requests[1:]
        for _ in range(2):
            with mx.autograd.record():
                loss = mx.nd.sin(layer(x))
            loss.backward()
        results.append((x.grad, gradients_of(layer)))
    (own, partial), (whole, expected) = results
    sums = hvd.grouped_allreduce(partial, op=hvd.Sum)
    assert_close([each.asnumpy() for each in sums], [each.asnumpy() for each in expected], 1e-5)
    if requests[0] != "null":
        assert_close([own.asnumpy()], [whole.asnumpy()[RANK**2 : (RANK + 1) ** 2]], 1e-5)


def test_a_saved_symbol_loads_and_runs(tmp_path):
    net, reference = pair(between_convolutions)
    net.hybridize()
    compare(net, reference, 0)
    net.export(str(tmp_path / "net"), remove_amp_cast=False)
    files = [str(tmp_path / name) for name in ("net-symbol.json", "net-0000.params")]
    loaded = mx.gluon.SymbolBlock.imports(files[0], "data", files[1], mx.current_context())
    x = mx.nd.array(data(1, RANK, (3, 4, 4)))
    assert_close([loaded(x).asnumpy()], [reference(x).asnumpy()], 2e-4)
    with mx.autograd.train_mode():
        assert_close([loaded(x).asnumpy()], [net(x).asnumpy()], 0)


@pytest.mark.parametrize(("hybridized", "device"), [(False, 5), (True, 6)])
def test_cupy_is_imported_where_it_may_fork(monkeypatch, hybridized, device):
    threads = []

    def import_cupy():
        threads.append(threading.current_thread())
        child = os.fork() or os._exit(0)
        os.waitpid(child, 0)

    monkeypatch.setattr(sync_batch_norm, "_GPU", "cpu")
    monkeypatch.setattr(loading, "cuda_available", import_cupy)
    with mx.cpu(device):
        layer, reference = pair(in_channels=3)
        layer.hybridize(hybridized)
        x = mx.nd.array(data(0, RANK, (3,)))
        assert_close([layer(layer(x)).asnumpy()], [reference(reference(x)).asnumpy()], 1e-5)
    assert threads == [threading.main_thread()]


def test_an_input_that_cannot_be_normalised_is_refused():
    with pytest.raises(mx.MXNetError, match="axis is 2, but its input has 2"):
        pair(in_channels=3, axis=2)[0](mx.nd.ones((2, 3)))
    with pytest.raises(mx.MXNetError, match="takes float16, float32 or float64"):
        pair(in_channels=3)[0](mx.nd.ones((2, 3), dtype="int32"))


def test_a_retained_call_goes_backward_again_beside_a_new_one():
    gradients = []
    for layer, ranks in zip(pair(in_channels=3), ([RANK], range(SIZE))):
        inputs = [
            mx.nd.array(np.concatenate([data(step, rank, (3,)) for rank in ranks])) for step in range(3)
        ]
        losses = []
        for x in inputs:
            x.attach_grad()
            with mx.autograd.record():
                losses.append(mx.nd.sin(layer(x)))
            mx.autograd.backward(losses[:: -1 if RANK else 1], retain_graph=True)
        gradients.append([x.grad.asnumpy() for x in inputs])
    assert_close(gradients[0], [each[RANK**2 : (RANK + 1) ** 2] for each in gradients[1]], 2e-4)
