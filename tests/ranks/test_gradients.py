"""Collectives under autograd give the gradient of the sum of all ranks' losses."""

import contextlib
import warnings

import mxnet as mx
import numpy as np
import pytest

import kvstore_hvd as hvd
from support.reinit import initialized
from support.training import RANK, SIZE, Seeded, array, with_rank_0_ahead

RANKS = range(SIZE)


@pytest.fixture(autouse=True)
def job():
    hvd.init()


def splits(rank):
    return [(rank + other) % 2 + 1 for other in RANKS]


def exchanged(inputs, rank):
    return np.concatenate([np.split(x, np.cumsum(splits(r)))[rank] for r, x in enumerate(inputs)])


# Each has the call, what it gives a rank for all ranks' inputs, and a rank's number of rows.
CASES = {
    "average": (hvd.allreduce, lambda xs, _: np.mean(xs, 0), lambda _: 2),
    "scaled sum": (
        lambda x: hvd.allreduce(x, op=hvd.Sum, name="sum", prescale_factor=0.5, postscale_factor=3),
        lambda xs, _: 1.5 * np.sum(xs, 0),
        lambda _: 2,
    ),
    "max": (lambda x: hvd.allreduce(x, op=hvd.Max), lambda xs, _: np.max(xs, 0), lambda _: 2),
    "product": (
        lambda x: hvd.allreduce(x, op=hvd.Product, prescale_factor=2),
        lambda xs, _: np.prod(xs, 0) * 2**SIZE,
        lambda _: 2,
    ),
    "grouped": (
        lambda x: sum(hvd.grouped_allreduce([x, x * x])),
        lambda xs, _: np.mean(xs + np.square(xs), 0),
        lambda _: 2,
    ),
    "asynchronous": (lambda x: hvd.allreduce_async(x).wait(), lambda xs, _: np.mean(xs, 0), lambda _: 2),
    "broadcast": (lambda x: hvd.broadcast(x, 1), lambda xs, _: xs[1], lambda _: 2),
    "allgather": (hvd.allgather, lambda xs, _: np.concatenate(xs), lambda rank: rank + 1),
    "alltoall": (lambda x: hvd.alltoall(x, splits(RANK))[0], exchanged, lambda _: 2 * SIZE),
    "reducescatter": (
        hvd.reducescatter,
        lambda xs, r: np.array_split(np.mean(xs, 0), SIZE)[r],
        lambda _: SIZE + 1,
    ),
    "scattered min": (
        lambda x: hvd.reducescatter(x, hvd.Min),
        lambda xs, rank: np.array_split(np.min(xs, 0), SIZE)[rank],
        lambda _: SIZE + 1,
    ),
}


def by_differences(loss, inputs):
    gradient = np.zeros_like(inputs[RANK])
    for index in np.ndindex(gradient.shape):
        for sign in (1, -1):
            moved = [each.copy() for each in inputs]
            moved[RANK][index] += sign * 1e-6
            gradient[index] += sign * loss(moved) / 2e-6
    return gradient


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_that_of_all_losses(case):
    call, formula, rows = CASES[case]
    inputs = [np.random.RandomState(rank).normal(size=(rows(rank), 3)) for rank in RANKS]
    expected = by_differences(lambda xs: sum(((formula(xs, r) + r) ** 2).sum() for r in RANKS), inputs)
    x = array(inputs[RANK])
    x.attach_grad("add")
    for _ in range(2):
        with mx.autograd.record():
            y = call(x)
            loss = ((y + RANK) ** 2).sum() + (10 * x).sum()
        loss.backward()
    assert type(y) is type(x)
    np.testing.assert_allclose(y.asnumpy(), formula(inputs, RANK))
    np.testing.assert_allclose(x.grad.asnumpy(), 2 * (expected + 10), rtol=1e-5, atol=1e-5)


def test_a_broadcast_into_placeholders():
    x = array(np.ones(2, "float32"))
    x.attach_grad()
    with mx.autograd.record():
        loss = (hvd.broadcast(x if RANK == 0 else array(np.zeros(2, "float32")), 0) * (RANK + 1)).sum()
    loss.backward()
    assert x.grad.asnumpy().tolist() == [0 if RANK else sum(range(SIZE + 1))] * 2


def test_named_calls_in_different_orders():
    x = array(np.ones(2, "float32"))
    x.attach_grad()
    with mx.autograd.record():
        parts = {n: hvd.allreduce(x * n, op=hvd.Sum, name=n) for n in ([1, 10] if RANK else [10, 1])}
        loss = (parts[1] * 2 + parts[10] * 3).sum()
    loss.backward()
    assert x.grad.asnumpy().tolist() == [32 * SIZE] * 2


@pytest.mark.parametrize("case", sorted(CASES.keys() - {"grouped"}))  # it has operators of its own
def test_a_pending_backward_pass_holds_up_no_other_operator(case):
    call, _, rows = CASES[case]
    values = np.random.RandomState(RANK).normal(size=(rows(RANK), 3))
    gradients = []
    for run in (lambda start: start(), with_rank_0_ahead):
        x = array(values)
        x.attach_grad()
        with mx.autograd.record():
            y = call(x)
        y.wait_to_read()
        run(y.backward)
        gradients.append(x.grad.asnumpy())
    np.testing.assert_array_equal(*gradients)


def variable():
    x = array(np.full(2, RANK + 1, "float32"))
    x.attach_grad()
    return x


MEAN = (SIZE + 1) / 2  # of the ranks' variables


def constant_as(why):
    return pytest.warns(UserWarning, match=f"counts as a constant, as {why}")


def test_collectives_in_a_chain_and_in_a_later_pass():
    x, other = variable(), variable()
    with mx.autograd.record():
        loss, unrelated = hvd.allreduce(hvd.allreduce(x * 2, op=hvd.Sum) * 3, op=hvd.Sum).sum(), other * 2
    mx.autograd.backward(heads=[unrelated])
    assert mx.autograd.grad(loss, [x], retain_graph=True)[0].asnumpy().tolist() == [6 * SIZE**2] * 2
    loss.backward()
    assert x.grad.asnumpy().tolist() == [6 * SIZE**2] * 2


def test_results_that_are_logged_in_place():
    x, total, latest = variable(), *(array(np.zeros(2, "float32")) for _ in range(2))
    for _ in range(3):
        with mx.autograd.record(), constant_as("its result is used in an operation in place"):
            loss = x * 3
            mean = hvd.allreduce(loss)
            mean /= 3
            total += hvd.allreduce(loss)
            latest[:] = hvd.allreduce(loss)
            loss = loss + hvd.allreduce(x, op=hvd.Sum)
        loss.backward()
        assert x.grad.asnumpy().tolist() == [3 + SIZE] * 2
    assert [each.asnumpy()[0] for each in (mean, total, latest)] == [MEAN, 9 * MEAN, 3 * MEAN]


def test_a_result_that_one_rank_changes_in_place_is_a_constant():
    x = variable()
    with constant_as("its result .* in place"):
        with mx.autograd.record():
            mean = hvd.allreduce(x)
            loss = mean * x
            if RANK == 0:
                mean += 0
                with pytest.raises(mx.MXNetError, match="Assigning to NDArrays"):
                    own = mean * x
                    own += 1
        loss.backward()
        mx.nd.waitall()
    assert x.grad.asnumpy().tolist() == [MEAN] * 2


@pytest.mark.parametrize("others", ["ignore it", "pass a constant", "only step"])
def test_a_result_that_only_one_rank_differentiates_is_a_constant(others):
    x, net = variable(), mx.gluon.nn.Dense(1, in_units=1)
    net.initialize()
    trainer = hvd.DistributedTrainer(net.collect_params(), "sgd")
    with constant_as("only some ranks") if RANK == 0 else contextlib.nullcontext():
        with mx.autograd.record():
            mean = hvd.allreduce(x.detach() if RANK and others == "pass a constant" else x)
            loss = x * (MEAN if RANK and others == "ignore it" else mean)
        if RANK == 0 or others != "only step":
            loss.backward()
        trainer.step(1, ignore_stale_grad=True)
        mx.nd.waitall()
    assert x.grad.asnumpy().tolist() == [0 if RANK and others == "only step" else MEAN] * 2


def test_the_last_steps_result_is_a_constant():
    x, baseline = variable(), 0
    with constant_as("an earlier backward pass"):
        for _ in range(3):
            with mx.autograd.record():
                reward = x * 1
                loss = reward * baseline
                baseline = 1.5 * hvd.allreduce(reward)
            loss.backward()
        mx.nd.waitall()
    assert x.grad.asnumpy().tolist() == [1.5 * MEAN] * 2


def test_a_moving_average_in_the_graph_gets_the_way_out():
    x, baseline = variable(), 0
    with constant_as("an earlier"), pytest.raises(mx.MXNetError, match="RECORD_COLLECTIVES=0"):
        for _ in range(3):
            with mx.autograd.record():
                reward = x * 1
                loss, baseline = reward * baseline, 0.5 * baseline + hvd.allreduce(reward)
            loss.backward()
            mx.nd.waitall()


def test_recording_without_a_backward_pass_and_then_joining():
    for _ in range(RANK + 1):
        with mx.autograd.record():
            total = hvd.allreduce(variable(), op=hvd.Sum).asnumpy()
    hvd.join()
    assert total[0] == sum(range(RANK + 1, SIZE + 1))


def test_recording_can_be_turned_off():
    hvd.shutdown()
    with initialized({"KVSTORE_HVD_RECORD_COLLECTIVES": 0}):
        x = variable()
        with mx.autograd.record():
            loss = hvd.allreduce(x) * x
        loss.backward()
        assert x.grad.asnumpy().tolist() == [MEAN] * 2


def test_between_convolutions():
    """Their outputs and gradients are in oneDNN's blocked layout."""
    first, second = (mx.gluon.nn.Conv2D(16, 3, in_channels=16) for _ in range(2))
    for layer in (first, second):
        layer.initialize(Seeded(0))
    images = np.random.RandomState(0).normal(size=(SIZE, 16, 6, 6)).astype("float32")
    gradients = []
    for x, gather, share in [(images[RANK : RANK + 1], hvd.allgather, SIZE), (images, lambda y: y, 1)]:
        x = array(x)
        x.attach_grad()
        with mx.autograd.record():
            loss = (second(gather(first(x))) ** 2).mean() / share
        loss.backward()
        gradients.append(x.grad.asnumpy())
    np.testing.assert_allclose(gradients[0][0], gradients[1][RANK], atol=1e-4)


def test_scalars_and_empty_shares():
    with mx.np_shape(True):
        x = mx.np.ones((RANK, 2))
        x.attach_grad()
        with mx.autograd.record():
            loss = hvd.allreduce(hvd.allgather(x).sum() * (RANK + 1), op=hvd.Sum)
        loss.backward()
        assert loss.shape == () and loss.item() == 2 * sum(RANKS) * sum(range(SIZE + 1))
        assert x.grad.asnumpy().tolist() == [[SIZE * sum(range(SIZE + 1))] * 2] * RANK
    mx.nd.waitall()


def test_in_place_forms_warn_only_if_a_gradient_is_lost():
    x, constant = (array(np.ones(2, "float32")) for _ in range(2))
    x.attach_grad()
    calls = [hvd.allreduce_, lambda y: hvd.allreduce_(y, name="y"), lambda y: hvd.broadcast_(y, 0)]
    for call in [*calls, lambda y: hvd.grouped_allreduce_([y]), lambda y: hvd.reduce(y, 0)]:
        with mx.autograd.record(), pytest.warns(UserWarning, match="missing from the gradient"):
            call(x * 1)
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            call(x)
            with mx.autograd.record():
                call(constant)
    mx.nd.waitall()


def test_bad_roots_and_splits_are_value_errors_and_mxnet_errors():
    x = array(np.ones(SIZE + 1, "float32"))
    for call in [
        lambda: hvd.broadcast(x, SIZE),
        lambda: hvd.broadcast_(x, -1),
        lambda: hvd.alltoall(x),
        lambda: hvd.alltoall(x, [2] * SIZE),
        lambda: hvd.alltoall(x, array(np.ones(SIZE, "float32"))),
    ]:
        with pytest.raises(ValueError, match=r"root_rank|splits") as caught:
            call()
        assert isinstance(caught.value, mx.MXNetError)


def test_sync_batch_norm_in_the_present_mode():
    """In NumPy mode, set_np() has come before the layer's class was loaded."""
    layer = hvd.SyncBatchNorm(in_channels=3)
    layer.initialize()
    inputs = np.random.RandomState(0).normal(size=(SIZE, 2, 3)).astype("float32")
    x = array(inputs[RANK])
    x.attach_grad()
    with mx.autograd.record():
        y = layer(x)
    y.backward()
    expected = (inputs[RANK] - inputs.mean((0, 1))) / np.sqrt(inputs.var((0, 1)) + 1e-5)
    np.testing.assert_allclose(y.asnumpy(), expected, atol=1e-5)
    np.testing.assert_allclose(x.grad.asnumpy(), 0, atol=1e-5)
