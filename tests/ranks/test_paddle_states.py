"""DataParallel with mixed precision, buffers and the state_dict."""

import numpy as np
import paddle
import pytest
from paddle import nn

import kvstore_hvd as hvd
from kvstore_hvd.paddle import DataParallel
from support.paddle_training import (
    RANK,
    SIZE,
    SMALL_BUCKETS,
    Net,
    assert_close,
    assert_identical,
    features,
    inner,
    mean_square,
    mlp,
    momentum,
    seeded,
    train,
    working_scaler,
)


def test_all_ranks_skip_a_step_that_overflows_on_one():
    model, alone = DataParallel(seeded(mlp, RANK), **SMALL_BUCKETS), seeded(mlp, 0)
    optimizer, scaler = momentum(model.parameters()), working_scaler(init_loss_scaling=1024)
    for step in range(4):
        with paddle.amp.auto_cast():
            loss = mean_square(model, RANK, step) * (np.inf if (RANK, step) == (1, 2) else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
    assert scaler.state_dict()["scale"] == 512
    assert_identical(model)
    assert_close(model, train(alone, steps=[0, 1, 3], ranks=range(SIZE)))

    scaler.set_init_loss_scaling(2.0**RANK)
    hvd.broadcast_optimizer_state(scaler, root_rank=1)
    assert scaler.state_dict()["scale"] == 2


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("master", [False, True])
def test_half_precision_gradients(dtype, master):
    """With `master`, they become float32 as backward ends, which is what amp.decorate's master_grad does."""
    net = Net(lambda net, x: net.weight.astype("float32") * x, weight=paddle.create_parameter([3], "float32"))
    model = DataParallel(net.to(dtype=dtype))
    for _ in range(3):
        if master:
            paddle.base.core.eager._add_backward_final_hook(
                lambda: paddle.base.core.eager.set_master_grads([net.weight])
            )
        model(paddle.full([3], 49152.0 - 12288 * RANK)).sum().backward()  # the sum is beyond float16
        assert net.weight.grad.dtype == getattr(paddle, "float32" if master else dtype)
        np.testing.assert_allclose(net.weight.grad.astype("float32"), 49152 - 6144 * (SIZE - 1), 1e-2)
        net.clear_gradients(False)


def test_buffers_start_equal_and_running_statistics_stay_so():
    def run(net, x):
        net.last_mean = x.mean(0)
        net.level.set_value(net.level + x.mean())
        return net.head(net.norm(x))

    def build():
        net = Net(run, norm=nn.BatchNorm1D(6), head=nn.Linear(6, 2))
        for name in ("last_mean", "level", "constant", "own"):
            net.register_buffer(name, paddle.rand([6]))
        net.register_buffer("cache", paddle.rand([6]), persistable=False)
        net.own.no_sync = True
        return net

    model, first = DataParallel(seeded(build, RANK)), seeded(build, 0)
    net = inner(train(model))
    assert net.own.tolist() == seeded(build, RANK).own.tolist()
    assert (net.cache.tolist(), net.constant.tolist()) == (first.cache.tolist(), first.constant.tolist())
    means = np.mean([[features(rank, step).numpy() for rank in range(SIZE)] for step in range(4)], (1, 2))
    np.testing.assert_allclose(net.norm._mean, 0.1 * 0.9 ** np.arange(4)[::-1] @ means, atol=1e-6)
    np.testing.assert_allclose(net.last_mean, means[-1], atol=1e-6)
    np.testing.assert_allclose(net.level, first.level + means.mean(1).sum(), atol=1e-6)
    hvd.check_replicas(model)
    del net.own
    assert_identical(model)


def test_a_tensor_that_was_assigned_to_a_buffer_keeps_its_values():
    def run(net, x):
        net.last = x.detach()
        return net.linear(x) * net.last

    def build():
        net = Net(run, linear=nn.Linear(6, 6))
        net.register_buffer("last", paddle.zeros([4, 6]))
        return net

    def backward(model, rank, step, scale):
        loss = model(features(rank, step)).square().mean() * scale
        loss.backward(retain_graph=True)
        loss.backward()

    model, alone = DataParallel(seeded(build, RANK)), seeded(build, 0)
    model(batch := features(RANK, 0))
    hvd.barrier()
    assert batch.equal_all(features(RANK, 0)) and inner(model).last.equal_all(features(0, 0))
    train(model, backward)
    assert_close(inner(model).linear, train(alone, backward, ranks=range(SIZE)).linear)
    assert inner(model).last.allclose(sum(features(rank, 3) for rank in range(SIZE)) / SIZE, atol=1e-6)


def test_a_buffer_that_two_layers_share_stays_shared_when_it_is_assigned():
    def run(net, x):
        net.last = net.linear.last = x.detach().mean(0)
        return net.linear(x)

    net, first = Net(run, linear=nn.Linear(6, 6)), paddle.zeros([6])
    net.register_buffer("last", first)
    net.linear.register_buffer("last", first)
    DataParallel(net)(features(RANK, 0)).sum().backward()
    assert net.linear.last is net.last
    assert net.last.allclose(sum(features(rank, 0).mean(0) for rank in range(SIZE)) / SIZE, atol=1e-6)


def test_statistics_that_are_equal_keep_their_bits():
    norm = nn.BatchNorm1D(6, use_global_stats=True)
    model, loaded = DataParallel(norm), np.random.RandomState(0).rand(6).astype("float32")
    train(model, steps=[0])
    norm._mean.set_value(loaded)
    before = hvd.stats()["bytes"]
    train(model)
    assert norm._mean.tolist() == loaded.tolist()
    assert hvd.stats()["bytes"] - before == 4 * (norm.weight.size + norm.bias.size) * 4


def test_the_state_dict_is_the_plain_layers(tmp_path):
    model, plain = DataParallel(seeded(mlp, RANK)), mlp()
    assert isinstance(model, paddle.DataParallel)
    paddle.save(model.state_dict(), str(tmp_path / "model.pdparams"))
    assert plain.set_state_dict(paddle.load(str(tmp_path / "model.pdparams"))) == ([], [])
    assert_close(plain, seeded(mlp, 0), 0)
    model.set_state_dict(seeded(mlp, 7).state_dict())
    assert_close(model, seeded(mlp, 7), 0)
