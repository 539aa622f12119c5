"""DataParallel's `compression`, against one process and NumPy."""

import math
import signal

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute

import kvstore_hvd as hvd
from kvstore_hvd.paddle import DataParallel
from support.paddle_training import (
    RANK,
    SIZE,
    Net,
    assert_close,
    assert_identical,
    features,
    mean_square,
    momentum,
    overlap,
    plain_backward,
    seeded,
    train,
    without_sync,
    working_scaler,
)
from support.powersgd import Reference


@pytest.fixture(params=["held", "overlapping"], autouse=True)
def _buckets(request, monkeypatch):
    if request.param == "overlapping":
        overlap(monkeypatch)


def build(run=lambda net, x, step=0: net.last(net.middle(net.first(x).tanh()).tanh())):
    return Net(run, first=nn.Linear(6, 24), middle=nn.Linear(24, 24), last=nn.Linear(24, 20))


def wrapped(layer, start_step=1, **options):
    compression = hvd.Compression.powersgd(rank=2, start_step=start_step)
    return DataParallel(layer, **{"comm_buffer_size": 3000 / 2**20, **options}, compression=compression)


def alone(build, backward, ranks_by_step, start_step=1, cleared_before=None):
    """`backward` is as for `train`. A gradient that no rank writes is left out."""
    layer, reference = seeded(build, 0), Reference(2)
    optimizer = momentum(layer.parameters())
    for number, (step, ranks) in enumerate(ranks_by_step.items()):
        if step == cleared_before:
            reference.clear()
        own = {}
        for rank in ranks:
            layer.clear_gradients(set_to_zero=False)
            backward(layer, rank, step, 1)
            own[rank] = [None if each.grad is None else each.grad.numpy() for each in layer.parameters()]
        layer.clear_gradients(set_to_zero=False)
        for key, weight in enumerate(layer.parameters()):
            if any(own[rank][key] is not None for rank in ranks):
                zeros = np.zeros(weight.shape, "float32")
                given = {rank: zeros if own[rank][key] is None else own[rank][key] for rank in ranks}
                total = reference.sum(key, given) if number >= start_step else sum(given.values())
                weight.grad_ = paddle.to_tensor((total / SIZE).astype("float32"))
                weight._unset_fake_empty()
        optimizer.step()
    return layer


def assert_follows_the_paper(build=build, backward=plain_backward, start_step=1, **options):
    model = wrapped(seeded(build, RANK), start_step, **options)
    optimizer = momentum(model.parameters())
    for step in range(6):
        backward(model, RANK, step, 1)
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
    assert_identical(model)
    assert_close(model, alone(build, backward, dict.fromkeys(range(6), range(SIZE)), start_step), 1e-4)


@pytest.mark.parametrize("start_step", [0, 2])
def test_powersgd(start_step):
    assert_follows_the_paper(start_step=start_step)


def test_fp16_rounds_the_averages():
    model = DataParallel(seeded(build, RANK), compression=hvd.Compression.fp16)
    assert_close(train(model), train(seeded(build, 0), ranks=range(SIZE)), 1e-3)
    assert_identical(model)
    mean_square(model, RANK, 9).backward()
    for gradient in (each.grad.numpy() for each in model.parameters()):
        np.testing.assert_array_equal(gradient, gradient.astype("float16"))


def test_passes_without_sync_are_compressed_once():
    def backward(model, rank, step, scale):
        with without_sync(model):
            plain_backward(model, rank, step + 50, scale)
        plain_backward(model, rank, step, scale)

    assert_follows_the_paper(backward=backward)


def test_a_layer_that_some_or_all_ranks_leave_out_keeps_its_residual():
    def run(net, x, uses_middle):
        x = net.first(x).tanh()
        return net.last(net.middle(x) if uses_middle else x)

    def backward(model, rank, step, _):
        uses_middle = {0: False, 2: rank == 0, 3: False}.get(step, True)
        (model(features(rank, step), uses_middle) - 1).square().mean().backward()

    assert_follows_the_paper(lambda: build(run), backward, 0, find_unused_parameters=True)


def twice_recomputed(net, x, times=2):
    x = net.first(x)
    for _ in range(times):
        x = recompute(net.middle, x).tanh()
    return net.last(x)


def test_a_gradient_that_each_pass_writes_twice_is_compressed_once():
    assert_follows_the_paper(lambda: build(twice_recomputed), start_step=0)


def test_a_gradient_that_is_written_again_after_it_has_left_arrives_whole_in_the_end():
    model, layer = (seeded(lambda: build(twice_recomputed), 0) for _ in range(2))
    model, received = wrapped(model, 0, comm_buffer_size=0), 0
    for step in range(30):  # only the second has gradients
        model.clear_gradients()
        (model(features(RANK, 1), 1 + (step == 1)).square().mean() * (step == 1)).backward()
        received += np.concatenate([each.grad.numpy().ravel() for each in model.parameters()])
    for rank in range(SIZE):
        (layer(features(rank, 1)).square().mean() / SIZE).backward()
    expected = np.concatenate([each.grad.numpy().ravel() for each in layer.parameters()])
    np.testing.assert_allclose(received, expected, atol=1e-5)


def test_compression_starts_while_a_rank_has_joined():
    model = wrapped(seeded(build, RANK), 2)
    optimizer = momentum(model.parameters())
    train(model, optimizer=optimizer, steps=range(4 if RANK == SIZE - 1 else 1))
    hvd.join()
    train(model, optimizer=optimizer, steps=range(4, 6))
    assert_identical(model)
    ranks = {step: [SIZE - 1] if 0 < step < 4 else range(SIZE) for step in range(6)}
    assert_close(model, alone(build, plain_backward, ranks, 2), 1e-4)


@pytest.mark.parametrize("way", ["step", "minimize", "a fixed scale"])
def test_residuals_follow_their_own_scaler_and_drop_a_step_that_it_skips(way):
    model, other = (wrapped(seeded(build, RANK), 0) for _ in range(2))
    optimizer, others_optimizer = momentum(model.parameters()), momentum(other.parameters())
    scaler = working_scaler(
        decr_every_n_nan_or_inf=1, incr_every_n_steps=1, use_dynamic_loss_scaling=way != "a fixed scale"
    )
    factors = [1, 1, math.inf if RANK == SIZE - 1 else 1, 1, 1]
    model._layers.middle.weight.register_hook(lambda gradient: gradient * factors.pop(0))
    for step in range(5):
        with paddle.amp.auto_cast():  # without it, a dynamic scaler switches itself off
            loss = scaler.scale(mean_square(model, RANK, step))
        loss.backward()
        if way == "minimize":
            scaler.minimize(optimizer, loss)
        else:
            scaler.step(optimizer)
            scaler.update()
        optimizer.clear_grad()
        train(other, optimizer=others_optimizer, steps=[step])
    assert_close(other, alone(build, plain_backward, dict.fromkeys(range(5), range(SIZE)), 0), 1e-4)
    assert_identical(model)
    assert_close(model, alone(build, plain_backward, dict.fromkeys([0, 1, 3, 4], range(SIZE)), 0, 3), 1e-4)


@pytest.mark.parametrize("given", ["the wrapper", "the layer", "the layer before it is wrapped"])
def test_a_resumed_run_equals_an_unbroken_one(given, world, tmp_path):
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)}
    folder, unbroken = world.bcast(tmp_path), train(wrapped(seeded(build, 0), 2), steps=range(6))
    for steps in (range(1), range(1, 4), range(4, 6)):
        layer = seeded(build, steps.start)
        model, optimizer = None if "before" in given else wrapped(layer, 2), momentum(layer.parameters())
        checkpoint = hvd.Checkpoint(folder, model if given == "the wrapper" else layer, optimizer)
        checkpoint.restore()
        model = train(model or wrapped(layer, 2), optimizer=optimizer, steps=steps)
        if steps.stop < 6:
            checkpoint.save()
    assert_close(model, unbroken, 0)
    checkpoint.restore()  # into a model that has state of its own
    assert_close(train(model, optimizer=optimizer, steps=range(4, 6)), unbroken, 0)
    for number, handler in handlers.items():
        signal.signal(number, handler or signal.SIG_DFL)


def test_mistakes_get_an_error():
    for compression, message in ((hvd.Compression.powersgd, "Call it"), ("fp16", "takes only")):
        with pytest.raises(TypeError, match=message):
            DataParallel(build(), compression=compression)
    with pytest.raises(ValueError, match="wrapped already, with other compression"):
        wrapped(DataParallel(build()))
    with pytest.raises(hvd.CollectiveError, match="start_step=5 on rank 0 but rank=2, start_step=6 on rank"):
        train(wrapped(build(), 6 if RANK else 5))
