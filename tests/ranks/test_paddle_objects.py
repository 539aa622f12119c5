"""The package's own functions, on Paddle's tensors, layers, optimizers and loaders."""

from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn

import kvstore_hvd as hvd
from kvstore_hvd.collectives import paddle_tensors
from kvstore_hvd.paddle import DataParallel
from support.paddle_training import (
    RANK,
    SIZE,
    adam,
    assert_close,
    assert_identical,
    mlp,
    momentum,
    seeded,
    train,
    words,
)

VIEWS = {
    "transposed": lambda x: x.T,
    "columns": lambda x: x[:, :2],
    "column": lambda x: x[:, 1],
    "rows": lambda x: x[1:],
}


@pytest.fixture(autouse=True)
def job():
    hvd.init()


def grid(rank):
    return np.arange(12, dtype="float32").reshape(3, 4) + 100 * rank


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("operation", ["allreduce_", "grouped", "async", "broadcast_"])
def test_an_operation_in_place_on_a_view_changes_what_it_views(view, operation):
    tensor, expected = paddle.to_tensor(grid(RANK)), grid(RANK)
    part, result = VIEWS[view](tensor), grid(1) if operation == "broadcast_" else sum(map(grid, range(SIZE)))
    np.testing.assert_array_equal(hvd.broadcast(part, 1), VIEWS[view](grid(1)))
    {
        "allreduce_": lambda: hvd.allreduce_(part, op=hvd.Sum),
        "grouped": lambda: hvd.grouped_allreduce_([part, paddle.ones([2])], op=hvd.Sum),
        "async": lambda: hvd.allreduce_async_(part, op=hvd.Sum).wait(),
        "broadcast_": lambda: hvd.broadcast_(part, 1),
    }[operation]()
    VIEWS[view](expected)[...] = VIEWS[view](result)
    np.testing.assert_array_equal(tensor, expected)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "int64"])
def test_compression_casts_wide_floats(dtype):
    tensor = paddle.full([3], RANK + 1).astype(dtype)
    wire, context = hvd.Compression.fp16.compress(tensor)
    assert wire.dtype == (paddle.float16 if dtype.startswith("float") else tensor.dtype)
    total = hvd.Compression.fp16.decompress(hvd.allreduce(wire, op=hvd.Sum), context)
    assert total.dtype == tensor.dtype and total.astype("int64").tolist() == [SIZE * (SIZE + 1) // 2] * 3


def test_scalars_and_empty_tensors():
    assert hvd.allreduce(paddle.to_tensor(RANK + 1.0), op=hvd.Max).item() == SIZE
    assert hvd.allgather(paddle.ones([RANK, 2])).shape == [sum(range(SIZE)), 2]


def sparse_gradient():
    table = nn.Embedding(30, 2, sparse=True)
    (table(words(RANK, 0).tile([2])) * (RANK + 1)).sum().backward()
    return table.weight


def test_a_sparse_gradient_is_averaged():
    counts = sum(2 * (rank + 1) * np.bincount(words(rank, 0), minlength=30) for rank in range(SIZE))
    rows, weight = np.flatnonzero(counts), sparse_gradient()
    own_rows, total = weight.grad.rows(), hvd.allreduce(weight.grad, op=hvd.Sum)
    assert total.rows() == rows.tolist() and weight.grad.rows() == own_rows
    np.testing.assert_array_equal(total.numpy()[:, 0], counts[rows])

    before = weight.numpy().copy()
    hvd.allreduce_async_(weight.grad).wait()
    paddle.optimizer.SGD(1.0, [weight]).step()
    np.testing.assert_allclose((before - weight.numpy())[:, 1], counts / SIZE, atol=1e-5)


def test_other_uses_of_sparse_tensors_are_refused():
    gradient = sparse_gradient().grad
    for call in (
        lambda: hvd.broadcast(gradient, 0),
        lambda: hvd.grouped_allreduce([gradient, paddle.ones([1])]),
        lambda: hvd.allreduce(paddle.eye(2).to_sparse_coo(2)),
        lambda: hvd.allreduce(gradient, op=hvd.Max),
    ):
        with pytest.raises((TypeError, ValueError), match="sparse"):
            call()


def test_a_view_is_copied_and_written_back_on_its_own_device(monkeypatch):
    """Paddle runs an operator on its current GPU, whichever the tensor is on."""
    view, guard, seen = paddle.ones([2, 3]).T, mock.MagicMock(), []

    def noting(name, original):
        def method(*arguments):
            seen.append((name, guard.__enter__.call_count > guard.__exit__.call_count))
            return original(*arguments)

        return method

    guard.__exit__.return_value = False
    monkeypatch.setattr(paddle_tensors, "on_device_of", lambda _: guard)
    for name in ("clone", "__setitem__"):
        monkeypatch.setattr(paddle.Tensor, name, noting(name, getattr(paddle.Tensor, name)))
    assert (hvd.allreduce_(view, op=hvd.Sum).numpy() == hvd.size()).all()
    assert seen == [("clone", True), ("__setitem__", True)]


@pytest.mark.parametrize("release", ["_clear", "_clear_data", "_clear_dataptr", None])
@pytest.mark.parametrize("call", [hvd.allreduce, hvd.allreduce_])
def test_a_tensor_without_memory_is_refused(call, release):
    if release:
        getattr(tensor := paddle.ones([3]), release)()
    else:
        with paddle.LazyGuard():
            tensor = nn.Linear(2, 2).weight
    with pytest.raises(ValueError, match="has no memory"):
        call(tensor)
    assert hvd.allreduce(paddle.to_tensor(RANK + 1.0), op=hvd.Max).item() == SIZE


@pytest.mark.parametrize("form", ["layer", "state_dict", "parameters", "named_parameters"])
def test_parameters_are_broadcast_and_checked(form):
    def given():
        return layer if form == "layer" else getattr(layer, form)()

    for _ in range(RANK):  # Paddle numbers its names by what the process has built
        mlp()
    layer = seeded(mlp, RANK)
    with pytest.raises(hvd.CollectiveError, match=r"replicas differ in 3 of 6.*rank 1"):
        hvd.check_replicas(given())
    hvd.broadcast_parameters(given(), root_rank=1)
    assert_close(layer, seeded(mlp, 1), 0)
    hvd.check_replicas(given())


def scheduled_groups(parameters):
    groups = [{"params": parameters[:2]}, {"params": parameters[2:], "learning_rate": 0.5}]
    return paddle.optimizer.AdamW(paddle.optimizer.lr.ExponentialDecay(0.1, 0.5), parameters=groups)


def nadam(parameters):
    return paddle.optimizer.NAdam(0.01, parameters=parameters)


@pytest.mark.parametrize("make", [momentum, adam, nadam, scheduled_groups])
@pytest.mark.parametrize("root_has", ["stepped", "loaded", "nothing"])
def test_every_rank_goes_on_with_the_roots_optimizer(make, root_has):
    def start(steps):
        layer = seeded(mlp, 0)
        optimizer = make(layer.parameters())
        train(layer, optimizer=optimizer, steps=range(steps), ranks=[0])
        if steps:
            optimizer._learning_rate.step() if make is scheduled_groups else optimizer.set_lr(0.02)
        return layer, optimizer

    for _ in range(RANK):
        mlp()
    own_steps, other_steps = (0, 2) if root_has == "nothing" else (2, 0)
    with paddle.utils.unique_name.guard():
        alone, unbroken = start(own_steps)
    if root_has == "loaded" and RANK == 0:
        with paddle.utils.unique_name.guard():
            layer, optimizer = start(0)
        layer.set_state_dict(alone.state_dict())
        optimizer.set_state_dict(unbroken.state_dict())
        if make is not scheduled_groups:
            optimizer.set_lr(0.02)
    else:
        layer, optimizer = start(other_steps if RANK else own_steps)
    hvd.broadcast_optimizer_state(optimizer)
    model = train(DataParallel(layer), optimizer=optimizer)
    assert_identical(model)
    assert_close(model, train(alone, optimizer=unbroken, ranks=range(SIZE)))


def test_master_weights_are_broadcast():
    layer = nn.Linear(2, 2).to(dtype="float16")
    optimizer = paddle.optimizer.SGD(0.1, layer.parameters(), multi_precision=True)
    if RANK == 0:
        optimizer._create_master_weight(layer.weight).set_value(np.full((2, 2), 1.00001, "float32"))
    hvd.broadcast_optimizer_state(optimizer)
    np.testing.assert_array_equal(
        optimizer.state_dict()["master_weights"][layer.weight.name], np.float32(1.00001)
    )


def test_an_optimizer_that_does_not_fit_is_named():
    optimizer = (adam if RANK else momentum)(mlp().parameters())
    if RANK == 0:
        return hvd.broadcast_optimizer_state(optimizer)
    with pytest.raises(ValueError, match=r"Rank 0 has the states of Momentum for 6 .* this is Adam"):
        hvd.broadcast_optimizer_state(optimizer)
    with pytest.raises(ValueError, match="not a Sequential"):
        hvd.broadcast_optimizer_state(mlp())


@pytest.mark.parametrize("whose", ["paddles", "ours"])
def test_a_sampler_gives_each_rank_its_share(whose, world):
    data = paddle.io.TensorDataset([paddle.arange(23)])
    if whose == "paddles":
        batches = paddle.io.DistributedBatchSampler(data, 4, shuffle=True)
    else:
        batches = paddle.io.BatchSampler(sampler=hvd.DistributedSampler(data), batch_size=4)
    own = [
        value
        for (batch,) in paddle.io.DataLoader(data, batch_sampler=batches)
        for value in batch.flatten().tolist()
    ]
    assert len(own) == 24 // SIZE
    assert set().union(*world.allgather(own)) == set(range(23))


def test_a_sampler_keeps_the_ranks_that_it_is_given():
    assert list(paddle.io.DistributedBatchSampler(range(4), 4, num_replicas=1)) == [[0, 1, 2, 3]]
    assert list(paddle.io.DistributedBatchSampler(range(4), 1, 4, 3)) == [[3]]


def test_paddle_reports_the_jobs_ranks():
    env = paddle.distributed.ParallelEnv()
    assert (env.rank, env.world_size) == (env.local_rank, env.nranks) == (RANK, SIZE)
    hvd.shutdown()
    assert (paddle.distributed.get_rank(), paddle.distributed.get_world_size()) == (RANK, SIZE)
    assert not hvd.is_initialized()
