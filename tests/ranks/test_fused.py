"""Fused updates against MXNet's own in one process. Suites run this with and without a sharded optimizer."""

import itertools
import os
import pickle
import re
import time
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest

import kvstore_hvd as hvd
from kvstore_hvd import _native
from kvstore_hvd.training.updates.shards import map_states
from support.training import BATCH, RANK, SIZE, WORLD, assert_replicas
from support.ways import MODULES, TRAINERS, model_of, rows_of, warnings_of_the_job

hvd.init()
SHARDED = bool(os.environ.get("KVSTORE_HVD_SHARD_OPTIMIZER"))
FUSED = "fused and sharded" if SHARDED else "fused"

OPTIMIZERS = {
    "sgd": ("sgd", {}),
    "momentum": ("sgd", {"momentum": 0.9}),
    "nag": ("nag", {"momentum": 0.8}),
    "adam": ("adam", {"beta1": 0.8, "epsilon": 1e-4}),
    "adagrad": ("adagrad", {"eps": 1e-3}),
    "rmsprop": ("rmsprop", {"gamma1": 0.7, "epsilon": 1e-3, "clip_weights": 0.9}),
    "centered": ("rmsprop", {"centered": True, "gamma2": 0.5, "epsilon": 1e-3}),
    "lamb": ("lamb", {"epsilon": 1e-3}),
    "bounded lamb": ("lamb", {"bias_correction": False, "lower_bound": 2.0, "upper_bound": 9.0}),
}
# Around the lengths of a vector, a block, a slot of shared memory and a bucket.
SHAPES = [(1,), (2,), (7, 5), (1031,), (300, 233), (270_001,)]


def last_updates():
    return list(hvd.stats()["updates"].values())[-1]


def make_params(dtype="float32", shapes=SHAPES):
    params = [mx.gluon.Parameter(f"p{n}", shape=shape, dtype=dtype) for n, shape in enumerate(shapes)]
    for number, param in enumerate(params):
        param.initialize()
        param.set_data(mx.nd.array(np.random.RandomState(number).uniform(-1, 1, param.shape), dtype=dtype))
    params[1].lr_mult, params[2].wd_mult = 0.5, 3.0
    return params


def set_gradients(params, step, ranks):
    """Small multiples of 1/8, so that their sums are exact in every type."""
    for param in params:
        draws = [np.random.RandomState(100 * step + rank).randint(-9, 10, param.shape) / 8 for rank in ranks]
        param.grad()[:] = mx.nd.array(sum(draws), dtype=param.dtype)
        param.data()._fresh_grad = True


def train(name, settings, alone, dtype="float32", steps=range(3), shapes=SHAPES):
    params = make_params(dtype, shapes)
    schedule = mx.lr_scheduler.FactorScheduler(1, 0.8)
    settings = {"learning_rate": 0.05, "lr_scheduler": schedule, "wd": 0.1, **settings}
    trainer = mx.gluon.Trainer(params, name, settings, kvstore=None if alone else "horovod")
    go_on(params, trainer, alone, steps)
    return params, trainer


def go_on(params, trainer, alone, steps):
    for step in steps:
        set_gradients(params, step, range(SIZE) if alone else [RANK])
        trainer.step(3)


def weights_and_states(params, trainer, folder):
    trainer.save_states(str(folder / "states"))
    states, optimizer = pickle.loads((folder / "states").read_bytes())
    arrays = [param.data().asnumpy() for param in params]
    for slot in sorted(states):
        map_states(lambda array: arrays.append(array.asnumpy()), states[slot])
    return [*arrays, np.array([optimizer.num_update, *optimizer._index_update_count.values()])]


@pytest.fixture
def unlike_hosts():
    """Ranks differ in their instruction sets and threads."""
    _native.use_simd(RANK == 0)
    _native.set_update_threads(1 + 2 * (RANK % 2))
    yield
    _native.use_simd(True)
    _native.set_update_threads(1)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("form", ["plain", "clipped", "multi_precision"])
def test_weights_and_states_are_mxnets(optimizer, form, tmp_path, unlike_hosts):
    name, settings = OPTIMIZERS[optimizer]
    settings = {**settings, "clip_gradient": None if form == "plain" else 0.3, "multi_precision": True}
    dtype = "float16" if form == "multi_precision" else "float32"
    ours, alone = (
        weights_and_states(*train(name, settings, each, dtype), tmp_path) for each in (False, True)
    )
    assert last_updates() == ("fused" if name == "lamb" else FUSED)
    assert [(each.shape, each.dtype) for each in ours] == [(each.shape, each.dtype) for each in alone]
    assert_replicas(ours[: len(SHAPES)], alone[: len(SHAPES)], 1e-3 if dtype == "float16" else 2e-5)
    assert_replicas(ours[len(SHAPES) :], alone[len(SHAPES) :])


@pytest.mark.parametrize("optimizer", ["adam", "lamb"])
def test_the_weights_of_a_crowded_bucket_are_mxnets(optimizer):
    shapes = [(2100 + size,) for size in range(70)]  # more than two of a GPU's launches take
    ours, alone = (train(*OPTIMIZERS[optimizer], each, shapes=shapes)[0] for each in (False, True))
    assert_replicas(*([param.data().asnumpy() for param in each] for each in (ours, alone)))


@pytest.mark.parametrize("name", ["sgd", "adam", "adagrad", "lamb"])
@pytest.mark.parametrize("bound", [0, -0.3])
def test_a_clipping_bound_of_0_or_less_means_what_it_means_to_mxnet(name, bound):
    ours, alone = (
        train(name, {"clip_gradient": bound}, each, shapes=SHAPES[:4])[0] for each in (False, True)
    )
    assert_replicas(*([param.data().asnumpy() for param in each] for each in (ours, alone)))


@pytest.mark.parametrize("optimizer", ["lamb", "bounded lamb"])
def test_lamb_spreads_a_nan_as_mxnet_does(optimizer):
    results = []
    for alone in (False, True):
        params, trainer = train(*OPTIMIZERS[optimizer], alone, steps=[], shapes=SHAPES[:4])
        params[2].data()[0, 0] = np.nan
        go_on(params, trainer, alone, range(1))
        results.append([param.data().asnumpy() for param in params])
    for actual, expected in zip(*results):
        np.testing.assert_allclose(actual, expected, atol=2e-5)
    assert np.isnan(results[0][2]).all()


@pytest.mark.parametrize("optimizer", ["momentum", "adam"])
def test_float64(optimizer, tmp_path):
    ours, alone = (
        weights_and_states(*train(*OPTIMIZERS[optimizer], each, "float64"), tmp_path) for each in (0, 1)
    )
    assert last_updates() == FUSED
    assert_replicas(ours, alone, 1e-7)


@pytest.mark.parametrize("way", TRAINERS + MODULES)
def test_every_way_to_train_fuses_and_leaves_the_sums(way):
    ours, alone = (model_of(way, mx.optimizer.Adam(), each) for each in (False, True))
    assert_replicas(ours.train(range(3)), alone.train(range(3)))
    assert last_updates() == FUSED
    if way in TRAINERS and not SHARDED:
        assert_replicas(*([param.grad().asnumpy() for param in each.params] for each in (ours, alone)))


def test_clipping_between_the_sums_and_the_update():
    results = []
    for alone in (False, True):
        params, trainer = train(*OPTIMIZERS["adam"], alone, steps=[])
        for step in range(3):
            set_gradients(params, step, range(SIZE) if alone else [RANK])
            trainer.allreduce_grads()
            mx.gluon.utils.clip_global_norm([param.grad() for param in params], 1.0 + step)
            trainer.update(1e-3)
        results.append([param.data().asnumpy() for param in params])
    assert last_updates() == FUSED
    assert_replicas(*results)


def test_a_subclass_may_change_the_sums_in_a_step():
    class Halving(mx.gluon.Trainer):
        def _update(self, ignore_stale_grad=False):
            for param in self._params:
                param.grad()[:] = param.grad().abs() / 2
            super()._update(ignore_stale_grad)

    results = []
    for alone in (False, True):
        params = make_params(shapes=SHAPES[:3])
        go_on(params, Halving(params, "sgd", kvstore=None if alone else "horovod"), alone, range(3))
        results.append([param.data().asnumpy() for param in params])
    assert_replicas(*results)


@pytest.mark.parametrize("late", [0, 1])
def test_steps_return_while_a_peer_is_late_and_rank_0s_numbers_apply(late):
    (params, trainer), reference = (train("adam", {"lr_scheduler": None}, each, steps=[0]) for each in (0, 1))
    mx.nd.waitall()
    if late == RANK:
        WORLD.barrier()  # which the others reach only if their steps return
    for each in (trainer, reference[1]) if RANK == 0 else [reference[1]]:
        each.set_learning_rate(0.3)
    with warnings_of_the_job() as logged:
        go_on(params, trainer, False, range(1, 4))
        if late != RANK:
            WORLD.barrier()
    go_on(params, trainer, False, [4])
    go_on(*reference, True, range(1, 5))
    assert_replicas(*([param.data().asnumpy() for param in each] for each in (params, reference[0])))
    assert trainer.learning_rate == 0.3 and sum("learning_rate" in line for line in logged) == 1


class Own(mx.optimizer.SGD):
    pass


def patched(optimizer):
    update = optimizer.update_multi_precision
    optimizer.update_multi_precision = lambda *arguments: update(*arguments)
    return optimizer


def test_a_change_to_the_optimizer_on_one_rank_is_overruled():
    params, optimizer = make_params(), mx.optimizer.Adam()
    with warnings_of_the_job() as logged:
        trainer = mx.gluon.Trainer(params, patched(optimizer) if RANK == 1 else optimizer, kvstore="horovod")
        go_on(params, trainer, False, range(3))
    assert_replicas([param.data().asnumpy() for param in params])
    assert len(logged) == 1 and "On this rank alone, the script has changed how Adam" in logged[0]


def test_buckets_follow_rank_0s_layers():
    layers = ("dense", "layer norm") * 2
    ours, alone = (model_of("store", mx.optimizer.Adam(), each, layers=layers) for each in (False, True))
    ours.holder = mx.gluon.Trainer(ours.params[:: -1 if RANK else 1], ours.optimizer, kvstore="horovod")
    assert_replicas(ours.train(range(2)), alone.train(range(2)))
    (bucket,) = ours.holder._hvd.replica._fused.buckets
    assert [each.name for each in bucket.parameters] == [param.name for param in ours.params]


@pytest.mark.parametrize(
    ("make", "dtype", "reason"),
    [
        (Own, "float32", "only SGD, NAG.* and not Own"),
        (mx.optimizer.Signum, "float32", "only .* and not Signum"),
        (lambda: patched(mx.optimizer.SGD()), "float32", "the script has changed how SGD"),
        (mx.optimizer.SGD, "float16", "parameter 'p0' is float16 without multi_precision"),
    ],
    ids=["subclass", "other", "patched", "float16"],
)
def test_mxnets_own_code_runs_where_it_must(make, dtype, reason):
    results = []
    with warnings_of_the_job() as logged:
        for store in ("horovod", None):
            params = make_params(dtype, SHAPES[:4])
            go_on(params, mx.gluon.Trainer(params, make(), kvstore=store), not store, range(3))
            results.append([param.data().asnumpy() for param in params])
    assert_replicas(*results, tolerance=0)
    assert re.match(f"not fused, as {reason}", last_updates())
    assert len(logged) == SHARDED and all(re.search(f"is not sharded, as {reason}", line) for line in logged)


@pytest.mark.parametrize("own_schedule", [False, True])
def test_dense_parameters_are_fused_beside_a_sparse_one(own_schedule):
    results = []
    for store in ("horovod", None):
        mx.random.seed(0)
        net = mx.gluon.nn.Sequential()
        net.add(mx.gluon.nn.Embedding(9, 4, sparse_grad=True), mx.gluon.nn.Dense(2, in_units=4))
        net.initialize()
        trainer = mx.gluon.Trainer(net.collect_params(), "adam", kvstore=store)
        if own_schedule:
            trainer.optimizer.lr_scheduler = lambda _, calls=itertools.count(1): 0.1 / next(calls)  # noqa: B008
        for step in range(3):
            with mx.autograd.record():
                loss = net(mx.nd.array([step + rank for rank in ([RANK] if store else range(SIZE))])) ** 2
            loss.backward()
            trainer.step(SIZE)
        results.append([param.data().asnumpy() for param in net.collect_params().values()])
    assert_replicas(*results)
    how = (
        "not fused, as only some"
        if own_schedule
        else f"partly {FUSED}, as parameter 'embedding\\d+_weight' is sparse"
    )
    assert re.match(how, last_updates())


def test_one_rank_saves_alone_while_the_others_go_on_and_drop_their_trainers(tmp_path):
    def run(alone):
        params, trainer = train(*OPTIMIZERS["adam"], alone)
        saved = []
        for steps in (range(3, 5), []):
            if RANK == SIZE - 1:
                time.sleep(0.2)
                saved += weights_and_states(params, trainer, tmp_path)
            go_on(params, trainer, alone, steps)
        return saved

    ours = run(False)
    train("sgd", {}, False, steps=[0])
    for actual, expected in zip(ours, run(True)):
        np.testing.assert_allclose(actual, expected, atol=2e-5)
    assert bool(ours) == (RANK == SIZE - 1)


def test_a_file_moves_between_one_process_and_many(tmp_path):
    paths = [str(tmp_path / name) for name in ("ours", "plain")]
    runs = [train(*OPTIMIZERS["centered"], alone) for alone in (False, True)]
    for (_, trainer), path in zip(runs, paths):
        trainer.save_states(path)
    for (params, trainer), path, alone in zip(runs, paths[::-1], (False, True)):
        trainer.load_states(path)
        go_on(params, trainer, alone, range(3, 6))
    expected = weights_and_states(*train(*OPTIMIZERS["centered"], True, steps=range(6)), tmp_path)
    for run in runs:
        assert_replicas(weights_and_states(*run, tmp_path), expected)
    assert b"kvstore_hvd" not in Path(paths[0]).read_bytes()


def test_a_rank_holds_its_share_of_the_states():
    _, trainer = train(*OPTIMIZERS["adam"], False)
    shards, sizes = trainer._hvd.replica.shared.optimizer.shards, []
    for state in [
        *trainer._updaters[0].states.values(),
        *(s.state for s in (shards.own.values() if shards else ())),
    ]:
        map_states(lambda array: sizes.append(array.size), state)
    assert sum(sizes) == pytest.approx(2 * sum(map(np.prod, SHAPES)) / (SIZE if SHARDED else 1), abs=20)


def test_a_join_is_refused_only_by_a_sharded_optimizer():
    ours = model_of("DistributedTrainer", mx.optimizer.Adam())
    ours.train([0])
    if RANK and SHARDED:
        with pytest.raises(
            mx.MXNetError, match=r"rank 0 called hvd.join.*sharded optimizer needs every rank"
        ):
            ours.train([1])
    elif RANK:
        before = ours.weights()
        ours.backward(rows_of(1, RANK))
        ours.holder.step(BATCH)
        assert not np.array_equal(before[0], ours.weights()[0])
    hvd.join()


@pytest.mark.parametrize(
    ("name", "setting", "dtype"), [("rmsprop", "centered", "float32"), ("adam", "multi_precision", "float16")]
)
@pytest.mark.parametrize("on_rank_0", [False, True])
def test_rank_0_decides_which_states_there_are(name, setting, dtype, on_rank_0):
    ours, alone = (
        train(
            name, {"epsilon": 1e-3, setting: on_rank_0 == (each or RANK == 0)}, each, dtype, shapes=SHAPES[:4]
        )[0]
        for each in (False, True)
    )
    assert_replicas(*([param.data().asnumpy() for param in each] for each in (ours, alone)), 1e-3)


@pytest.mark.parametrize("name", ["sgd", "nag"])
def test_negative_zeros_stay_equal_without_momentum(name):
    params = make_params(shapes=SHAPES[:3])
    params[2].set_data(mx.nd.zeros(SHAPES[2]) * -1)
    trainer = mx.gluon.Trainer(params, name, kvstore="horovod")
    set_gradients(params, 0, [RANK])
    params[2].zero_grad()
    trainer.step(1)
    assert_replicas([param.data().asnumpy() for param in params])


def test_a_paused_momentum_is_kept(tmp_path):
    results = []
    for alone in (False, True):
        params, trainer = train(*OPTIMIZERS["momentum"], alone, shapes=SHAPES[:4])
        for step, momentum in enumerate([0.0, 0.9]):
            trainer.optimizer.momentum = momentum
            go_on(params, trainer, alone, [step])
        results.append(weights_and_states(params, trainer, tmp_path))
    assert_replicas(*results)


def test_rank_0s_schedule_reaches_the_others_optimizers():
    schedule = mx.lr_scheduler.FactorScheduler(1, 0.9 if RANK else 0.5)
    params, trainer = train("adam", {"lr_scheduler": schedule}, False, steps=[], shapes=SHAPES[:3])
    for step in range(4):
        go_on(params, trainer, False, [step])
        mx.nd.waitall()
    assert trainer.learning_rate == pytest.approx(0.05 * 0.5**3)
