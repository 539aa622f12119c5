"""PowerSGD on the store and in MXNet's ways to train, against NumPy."""

import importlib
import math

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

import kvstore_hvd as hvd
from kvstore_hvd import _native
from support.powersgd import Reference, gradient
from support.training import BATCH, RANK, SIZE, WORLD, Seeded, array, assert_replicas, batch, values_of

hvd.init()
amp = importlib.import_module("mxnet.contrib.amp" if mx.__version__ < "2" else "mxnet.amp")

SHAPES = [(64, 48), (37, 5, 3, 3), (301, 259), (40, 9001), (9,), (3, 500), (6, 6), (1, 50, 50)]
TOLERANCES = {"float16": 2e-2, "float32": 2e-3, "float64": 1e-6}
WAYS = ["store", "on the store", "DistributedTrainer", "wrapped", "Module", "wrapped Module", "pushes"]


def store_with(**settings):
    store = mx.kv.create("horovod")
    store.set_gradient_compression({"type": "powersgd", **settings})
    return store


def summed(store, key, values):
    store.pushpull(key, value := array(values))
    return value.asnumpy()


def everyones(shape, step, dtype="float32"):
    return [gradient(shape, step, rank, dtype) for rank in range(SIZE)]


@pytest.mark.parametrize(("dtype", "rank"), [("float32", 4), ("float32", 1), ("float64", 6), ("float16", 3)])
def test_sums_follow_the_paper(dtype, rank):
    store, reference = store_with(rank=rank, start_step=1), Reference(rank, 1)
    for step in range(4):
        values = [array(gradient(shape, step, RANK, dtype)) for shape in SHAPES]
        for key in range(len(SHAPES))[:: -1 if RANK else 1]:
            store.pushpull(key, values[key])
        expected = [reference.sum(key, everyones(shape, step, dtype)) for key, shape in enumerate(SHAPES)]
        assert_replicas([each.asnumpy() for each in values], expected, TOLERANCES[dtype])


def test_averages_other_outputs_several_devices_and_integers():
    store, reference, shape = store_with(rank=2), Reference(2), (20, 30)
    for step in range(3):
        own = gradient(shape, step, RANK)
        values, out = [array(own * part, mx.cpu(n)) for n, part in enumerate((0.25, 0.75))], array(own * 0)
        store.pushpull("w", values, out, average=True)
        assert_replicas([out.asnumpy()], [reference.sum("w", everyones(shape, step)) / 2 / SIZE], 1e-3)
        np.testing.assert_array_equal(values[0].asnumpy(), own * 0.25)
    whole = np.arange(600, dtype="int32").reshape(shape) ** 2 % 101
    np.testing.assert_array_equal(summed(store, "counts", whole), whole * SIZE)


def test_ranks_with_and_without_vector_loops_get_the_same_bits():
    results = []
    for portable in (False, RANK == 0):
        store = store_with(rank=5)
        _native.use_simd(not portable)
        try:
            results.append([summed(store, 0, gradient((67, 131), step, RANK)) for step in range(3)])
        finally:
            _native.use_simd(True)
    assert_replicas(*results[::-1], tolerance=0)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_a_gradient_of_low_rank_arrives_at_once_at_any_scale(scale):
    store = store_with(rank=4)
    rows, columns = gradient((40, 2), 0, 0), gradient((2, 50), 0, RANK)
    for values in (rows @ columns, np.ones((40, 50), "float32"), rows @ columns):
        total = summed(store, 0, values * np.float32(scale))
        assert_replicas([total / np.float32(scale)], [WORLD.allreduce(values)], 1e-3)


def test_nothing_is_lost_even_where_the_last_step_had_only_zeros():
    store, sent, received = store_with(rank=2), 0, 0
    for step in range(40):
        values = np.zeros((24, 24), "float32")
        if step in (1, 9):
            values[step : step + 6, step : step + 6] = gradient((6, 6), step, RANK)
        sent, received = sent + WORLD.allreduce(values), received + summed(store, 0, values)
    assert_replicas([received], [sent], 1e-4)


@pytest.mark.parametrize("bad", [math.inf, math.nan, 3e38])
def test_an_overflow_reaches_all_ranks_and_leaves_the_state_as_it_was(bad):
    store, spared = store_with(), store_with()
    for step in range(3):
        values = gradient((32, 40), step, RANK)
        spoiled = values.copy()
        spoiled[:, -1] = bad if RANK == SIZE - 1 else 0
        assert np.isnan(summed(store, 0, spoiled)).all()
        assert_replicas([summed(store, 0, values)], [summed(spared, 0, values)], 0)


def test_ranks_that_have_joined_add_nothing_and_then_go_on():
    store, reference, shape, step = store_with(start_step=2), Reference(4, 2), (32, 40), 0
    for lengths in ([0, 3, 1], [3, 1, 2], [2, 2, 2]):
        for turn in range(max(lengths[:SIZE])):
            active = {rank: gradient(shape, step, rank) for rank in range(SIZE) if turn < lengths[rank]}
            expected, step = reference.sum(0, active), step + 1
            if RANK in active:
                np.testing.assert_allclose(summed(store, 0, active[RANK]), expected, atol=2e-3)
        hvd.join()


@pytest.mark.parametrize(
    "settings",
    [{"rank": 0}, {"rank": 2.5}, {"rank": "4"}, {"rank": True}, {"start_step": -1}, {"start_step": None}],
    ids=str,
)
def test_bad_settings_are_refused_at_the_call(settings):
    params, compression = make_net().collect_params(), {"type": "powersgd", **settings}
    for call in (
        lambda: store_with(**settings),
        lambda: hvd.Compression.powersgd(**settings),
        lambda: mx.gluon.Trainer(params, "sgd", None, "horovod", compression),
    ):
        with pytest.raises(ValueError, match=f"PowerSGD's {next(iter(settings))} must be a whole number"):
            call()


def test_other_mistakes_are_refused_at_the_call():
    with pytest.raises(ValueError, match=r"is not known.*'rank': 4"):
        store_with(threshold=0.5)
    for compression, message in ((hvd.Compression.powersgd, "Call it"), ("powersgd", "Give Compression")):
        with pytest.raises(TypeError, match=message):
            hvd.DistributedTrainer(make_net().collect_params(), "sgd", compression=compression)


@pytest.mark.parametrize(
    ("others", "described"),
    [({"rank": 2}, "rank=2, start_step=9"), ({"start_step": 8}, "rank=4, start_step=8"), (None, "unset")],
)
def test_ranks_that_disagree_are_named_in_the_first_step(others, described):
    store = store_with(start_step=9)
    if RANK:
        store.set_gradient_compression(
            {"type": "powersgd", "start_step": 9, **others} if others else {"type": "none"}
        )
    with pytest.raises(mx.MXNetError, match=f"rank=4, start_step=9 on rank 0 but {described} on ranks? 1"):
        summed(store, 0, gradient((32, 40), 0, RANK))


def make_net():
    net = nn.HybridSequential()
    net.add(nn.Conv2D(12, 3, padding=1, in_channels=2, activation="tanh"), nn.Flatten())
    net.add(nn.Dense(20, "tanh", in_units=108), nn.Dense(2, in_units=20))
    net.initialize(Seeded(0))
    net(array(inputs_of(0, 0)))  # MXNet 2 defers a convolution's weight even if its shape is given
    return net


def inputs_of(step, rank):
    return batch(step, rank, (2, 3, 3)) / 4


def backward(net, inputs, scale=lambda loss: loss):
    with mx.autograd.record():
        loss = scale(((net(array(inputs)) - 1) ** 2).sum())
    loss.backward()
    return [each.grad() for each in net.collect_params().values()]


class Model:
    """Trains with momentum, by the mean over all ranks' rows."""

    def __init__(self, way, rank=2, start_step=1):
        with mx.name.NameManager():
            self.way, self.net = way, make_net()
        params, compression = (
            self.net.collect_params(),
            {"type": "powersgd", "rank": rank, "start_step": start_step},
        )
        self.rows = BATCH if "wrapped" in way or way == "DistributedTrainer" else BATCH * SIZE
        optimizer = mx.optimizer.SGD(learning_rate=0.02, momentum=0.9)
        optimizer.rescale_grad = 1 / self.rows if "Module" in way or way == "pushes" else 1
        optimizer = hvd.DistributedOptimizer(optimizer) if "wrapped" in way else optimizer
        store = None if "wrapped" in way else "horovod"
        if way == "DistributedTrainer":
            compressor = hvd.Compression.powersgd(rank, start_step)
            self.holder = hvd.DistributedTrainer(params, optimizer, compression=compressor)
        elif way == "pushes":
            self.holder = store_with(rank=rank, start_step=start_step)
            self.holder.init(list(range(len(params.keys()))), [each.data() for each in params.values()])
            self.holder.set_optimizer(optimizer)
        elif "Module" in way:
            loss = mx.sym.MakeLoss(mx.sym.sum((self.net(mx.sym.var("data")) - 1) ** 2, axis=1))
            self.holder = mx.mod.Module(
                loss, label_names=None, context=mx.current_context(), compression_params=compression
            )
            self.holder.bind([("data", inputs_of(0, 0).shape)])
            self.holder.init_params(None, {name: each.data() for name, each in params.items()})
            self.holder.init_optimizer(store, optimizer)
        else:
            self.holder = mx.gluon.Trainer(
                params, optimizer, None, store, compression, way == "on the store" or None
            )

    def train(self, steps):
        for step in steps:
            if "Module" in self.way:
                self.holder.forward_backward(mx.io.DataBatch([array(inputs_of(step, RANK))]))
                self.holder.update()
                continue
            backward(self.net, inputs_of(step, RANK))
            if self.way != "pushes":
                self.holder.step(self.rows)
            for key, param in enumerate(self.net.collect_params().values()) if self.way == "pushes" else ():
                self.holder.pushpull(key, param.grad(), param.data())
        if "Module" in self.way:
            return [self.holder.get_params()[0][name].asnumpy() for name in self.net.collect_params()]
        return values_of(self.net)

    def checkpoint(self, folder):
        return hvd.Checkpoint(folder, *([self.holder] if "Module" in self.way else [self.net, self.holder]))


def reference_weights(ranks_by_step, start_step=1, cleared_before=None):
    net, reference, velocities = make_net(), Reference(2, start_step), {}
    for step, ranks in ranks_by_step.items():
        if step == cleared_before:
            reference.clear()
        own = {rank: [each.asnumpy() for each in backward(net, inputs_of(step, rank))] for rank in ranks}
        for key, param in enumerate(net.collect_params().values()):
            mean = reference.sum(key, {rank: own[rank][key] for rank in ranks}) / (BATCH * SIZE)
            velocities[key] = 0.9 * velocities.get(key, 0) - 0.02 * mean
            param.set_data(array((param.data().asnumpy() + velocities[key]).astype("float32")))
    return values_of(net)


@pytest.mark.parametrize("way", WAYS)
def test_training(way):
    assert_replicas(Model(way).train(range(5)), reference_weights(dict.fromkeys(range(5), range(SIZE))), 2e-4)


def test_updates_stay_fused():
    model = Model("store")
    model.train(range(3))
    assert list(hvd.global_process_set.communicator.runtime.summary.updates.values())[-1] == "fused"


@pytest.mark.parametrize("way", ["store", "DistributedTrainer", "Module"])
def test_training_starts_to_compress_while_a_rank_has_joined(way):
    model = Model(way, start_step=2)
    model.train(range(4 if RANK == SIZE - 1 else 1))
    hvd.join()
    ranks = {step: [SIZE - 1] if 0 < step < 4 else range(SIZE) for step in range(6)}
    assert_replicas(model.train(range(4, 6)), reference_weights(ranks, 2), 2e-4)


def test_amp_skips_an_overflow_and_the_residuals_follow_its_scale(monkeypatch):
    monkeypatch.setattr(amp.amp, "_amp_initialized", True)
    monkeypatch.setattr(amp.amp, "_amp_loss_scale_initialized", True)
    model = Model("store", start_step=0)
    amp.init_trainer(trainer := model.holder)
    for step in range(5):
        with mx.autograd.record():
            loss = ((model.net(array(inputs_of(step, RANK))) - 1) ** 2).sum()
            with amp.scale_loss(loss, trainer) as scaled:
                scaled.backward()
        if step == 2 and RANK == SIZE - 1:
            model.net[0].weight.grad()[0, 0, 0, 0] = math.inf
        trainer.step(BATCH * SIZE)
    expected = reference_weights(dict.fromkeys([0, 1, 3, 4], range(SIZE)), 0, cleared_before=3)
    assert_replicas(values_of(model.net), expected, 2e-4)


@pytest.mark.parametrize("way", ["store", "DistributedTrainer", "wrapped Module", "pushes"])
def test_a_resumed_run_equals_an_unbroken_one(way, tmp_path):
    folder, unbroken = WORLD.bcast(tmp_path), Model(way, start_step=2).train(range(6))
    for steps in (range(1), range(1, 4), range(4, 6)):
        model = Model(way, start_step=2)
        (checkpoint := model.checkpoint(folder)).restore()
        weights = model.train(steps)
        if steps.stop < 6:
            checkpoint.save()
    assert_replicas(weights, unbroken, 0)
    checkpoint.restore()  # into a model that has state of its own
    assert_replicas(model.train(range(4, 6)), unbroken, 0)


@pytest.mark.parametrize("compression", [{"type": "powersgd", "start_step": 2}, {"type": "2bit"}], ids=str)
def test_a_store_without_an_optimizer_resumes_too(compression, tmp_path):
    def sums(steps, folder=None):
        (store := mx.kv.create("horovod")).set_gradient_compression(compression)
        if checkpoint := folder and hvd.Checkpoint(folder, store):
            checkpoint.restore()
        results = [summed(store, "w", gradient((32, 40), step, RANK)) for step in steps]
        if checkpoint:
            checkpoint.save()
            checkpoint.wait()
        return results

    folder = WORLD.bcast(tmp_path)
    resumed = [each for steps in ([0], [1, 2], [3, 4]) for each in sums(steps, folder)]
    assert_replicas(resumed, sums(range(5)), 0)
    (store := store_with()).set_optimizer(mx.optimizer.SGD())
    with pytest.raises(Exception, match="the optimizer is none there"):
        hvd.Checkpoint(folder, store).restore()


def test_a_run_may_resume_at_another_rank_of_the_factors(tmp_path):
    folder, first, second = WORLD.bcast(tmp_path), Model("store", rank=1), Model("store")
    second.train(range(2))
    saved = first.train(range(3))
    first.checkpoint(folder).save()
    second.checkpoint(folder).restore()
    assert_replicas(values_of(second.net), saved, 0)
    assert all(np.isfinite(each).all() for each in second.train(range(3, 5)))
