"""What a step guarantees, on every way to train, against one process on the joined batch."""

import pickle
import re
from fractions import Fraction

import mxnet as mx
import numpy as np
import pytest

import kvstore_hvd as hvd
from kvstore_hvd.training.buckets import Bucket
from support.training import BATCH, RANK, SIZE, WORLD, assert_replicas
from support.ways import (
    MODULES,
    TRAINERS,
    WAYS,
    assert_trains_alike,
    make_net,
    model_of,
    optimizer,
    pair,
    rows_of,
    warnings_of_the_job,
)

hvd.init()
OTHERS = "rank 1" if SIZE == 2 else "ranks 1, 2"


@pytest.mark.parametrize("way", TRAINERS)
def test_a_short_last_batch_counts_as_in_the_joined_batch(way):
    with warnings_of_the_job() as logged:
        assert_trains_alike(*pair(way), rows=lambda step, rank: 1 + rank if step % 2 else BATCH)
    assert not logged


@pytest.mark.parametrize("way", WAYS)
def test_rank_0s_settings_apply_with_one_warning_each(way):
    ours, alone = pair(
        way,
        settings={"momentum": 0.9, "wd": 0.1},
        own={"momentum": 0.5 * (way == "wrapped updater"), "clip_gradient": 0.01},
    )
    with warnings_of_the_job() as logged:
        for step in range(4):
            for model in [alone, ours] if RANK == 0 and step else [alone] * bool(step):
                model.optimizer.set_learning_rate(0.01 * step)
            assert_trains_alike(ours, alone, [step])
    assert len(logged) == 3
    for setting in (r"clip_gradient is unset", r"momentum is 0\.9", r"learning_rate \(lr\) is 0\.01"):
        assert any(re.search(f"{setting} on rank 0 but \\S+ on {OTHERS}\\.", line) for line in logged), logged


def decaying(rate):
    return lambda updates: 0.05 * rate**updates


SCHEDULES = {
    "another factor": lambda rank: mx.lr_scheduler.FactorScheduler(1, 0.9 if rank else 0.5, base_lr=0.05),
    "none": lambda rank: None if rank else mx.lr_scheduler.CosineScheduler(6, 0.05),
    "a function": lambda rank: decaying(0.9 if rank else 0.5),
}


@pytest.mark.parametrize("way", ["store", "wrapped Module", "pushes"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_rank_0s_schedule_applies(way, schedule):
    ours, alone = pair(way, "adam")
    ours.optimizer.lr_scheduler, alone.optimizer.lr_scheduler = map(SCHEDULES[schedule], (RANK, 0))
    with warnings_of_the_job() as logged:
        assert_trains_alike(ours, alone)
    assert len(logged) == 1 and "lr_scheduler" in logged[0]


def test_logging_the_rate_on_one_rank_is_no_difference():
    ours = model_of(
        "store", optimizer(lr_scheduler=mx.lr_scheduler.CosineScheduler(9, 0.05), begin_num_update=3)
    )
    with warnings_of_the_job() as logged:
        for step in range(3):
            assert RANK or ours.holder.learning_rate < 0.05
            ours.train([step])
    assert not logged


@pytest.mark.parametrize("way", WAYS)
def test_rank_0s_multipliers_apply(way):
    ours, alone = pair(way, settings={"wd": 0.1}, first_number=8 * RANK)
    for model, index, factor in [(ours, 2 if RANK else 0, 3.0), (alone, 0, 3.0)]:
        if way in TRAINERS:
            model.params[index].lr_mult = factor
        else:
            model.optimizer.set_lr_mult({model.params[index].name if way in MODULES else index: factor})
    with warnings_of_the_job() as logged:
        assert_trains_alike(ours, alone)
    assert len(logged) == 1 and re.search("lr_mult for (parameter 'dense0_weight'|key 0) is 3.0", logged[0])


@pytest.mark.parametrize("way", WAYS)
def test_another_optimizer_class_is_an_error_that_sticks(way):
    ours = model_of(way, optimizer("adam" if RANK else "sgd"))
    for _ in range(2):
        with pytest.raises(mx.MXNetError, match=f"is SGD on rank 0 but Adam on {OTHERS}"):
            ours.train([0])


def test_a_parameter_that_is_frozen_on_some_ranks_is_an_error():
    ours = model_of("store", optimizer())
    ours.params[2].grad_req = "null" if RANK else "write"
    ours.backward(rows_of(0, RANK))
    with pytest.raises(mx.MXNetError, match="'dense1_weight' is trained on rank 0 but frozen"):
        ours.holder.update(BATCH)
        ours.weights()


class Jittery(mx.optimizer.SGD):
    def update_multi_precision(self, index, weight, grad, state):
        super().update_multi_precision(index, weight, grad, state)
        for each in weight if isinstance(weight, (list, tuple)) else [weight]:
            each += mx.nd.array(np.random.normal(0, 0.1, each.shape), each.context)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("make", [mx.optimizer.SGLD, Jittery])
def test_noise_is_rank_0s(way, make):
    results = []
    for alone in (False, True):
        model = model_of(way, make(learning_rate=0.05), alone)
        mx.random.seed(0 if alone else RANK)
        np.random.seed(0 if alone else RANK)
        results.append(model.train(range(3)))
    assert_replicas(*results, tolerance=1e-4)


def test_an_optimizer_of_the_scripts_own_sends_no_weights_unless_it_draws_noise():
    class Plain(mx.optimizer.SGD):
        pass

    sent = []
    for make in (mx.optimizer.SGD, Plain):
        model = model_of("DistributedTrainer", make())
        mx.nd.waitall()
        before = hvd.stats()["bytes"]
        model.train(range(3))
        mx.nd.waitall()
        sent.append(hvd.stats()["bytes"] - before)
    assert sent[0] == sent[1] > 0


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["nadam", "lbsgd", "lars"])
def test_updates_go_in_rank_0s_order(way, name):
    settings = {"lr_scheduler": mx.lr_scheduler.FactorScheduler(1, 0.7, base_lr=0.05)}
    ours, alone = pair(way, name, {} if name == "nadam" else {"momentum": 0.9}, first_number=8 * RANK)
    for model in (ours, alone):
        model.optimizer.lr_scheduler = pickle.loads(pickle.dumps(settings["lr_scheduler"]))
    assert_trains_alike(ours, alone)


@pytest.mark.parametrize("way", ["store", "wrapped", "Module"])
def test_the_devices_of_one_rank_stay_equal_under_nadam(way):
    assert_trains_alike(*pair(way, "nadam", contexts=[mx.cpu(0), mx.cpu(1)] if RANK else None))


@pytest.mark.parametrize("make", [hvd.DistributedTrainer, None], ids=["DistributedTrainer", "wrapped"])
def test_groups_follow_rank_0s_layers_whatever_the_others_list(make, monkeypatch):
    layers = ("dense", "layer norm") * 2
    ours, alone = (model_of("wrapped", optimizer(), True, layers=layers) for _ in range(2))
    ours.ranks, listed = [RANK], ours.params[:: -1 if RANK else 1]
    if make:
        ours.holder = make(listed, ours.optimizer, num_groups=2)
    else:
        ours.holder = mx.gluon.Trainer(listed, hvd.DistributedOptimizer(ours.optimizer, num_groups=2))
    sum_bucket, groups = Bucket.sum, []
    monkeypatch.setattr(Bucket, "sum", lambda *call: (groups.append(call[0].gradients), sum_bucket(*call)))
    assert_trains_alike(ours, alone, [0])
    gradients = [id(param.grad()) for param in ours.params]
    assert [list(map(id, group)) for group in groups] == [gradients[4:], gradients[:4]]


def test_a_wrapped_optimizer_with_another_bucket_on_each_rank():
    variables = [(mx.sym.var(f"fc{n}_weight"), mx.sym.var(f"fc{n}_bias")) for n in range(3)]

    def bucket(layers_by_rank):
        parts, losses = mx.sym.split(mx.sym.var("data"), len(layers_by_rank), axis=0), []
        for index, layers in enumerate(layers_by_rank):
            x = parts[index]
            for layer in layers:
                x = mx.sym.tanh(mx.sym.FullyConnected(x, *variables[layer], num_hidden=4))
            losses.append(mx.sym.sum((x - 1) ** 2, axis=1))
        return mx.sym.MakeLoss(mx.sym.concat(*losses, dim=0)), ["data"], None

    results = []
    for ranks in ([RANK], range(SIZE)):
        whole, shapes = ((0, 1, 2),) * len(ranks), [("data", (BATCH * len(ranks), 4))]
        module = mx.mod.BucketingModule(bucket, whole)
        module.bind(shapes)
        mx.random.seed(0)
        module.init_params(mx.init.Uniform(0.5))
        inner = optimizer(rescale_grad=1 / (BATCH * len(ranks)))
        module.init_optimizer(None, hvd.DistributedOptimizer(inner) if len(ranks) == 1 else inner)
        for step in range(3):
            key = tuple([(0, 1), (2,), (2, 0)][(step + rank) % 3] for rank in ranks)
            data = mx.nd.array(np.concatenate([rows_of(step, rank) for rank in ranks]))
            module.forward_backward(mx.io.DataBatch([data], bucket_key=key, provide_data=shapes))
            module.update()
        module.switch_bucket(whole, shapes)
        results.append([array.asnumpy() for _, array in sorted(module.get_params()[0].items())])
    assert_replicas(*results)


def test_parameters_that_pair_up_under_other_names_get_a_warning():
    net = make_net()
    names = ["a0_weight", "a0_bias", "b_weight" if RANK else "c_weight", "d1", "d2", "d3"]
    with warnings_of_the_job() as logged:
        trainer = mx.gluon.Trainer(dict(zip(names, net.collect_params().values())), "sgd", kvstore="horovod")
        with mx.autograd.record():
            loss = net(mx.nd.array(rows_of(0, RANK)))
        loss.backward()
        trainer.step(BATCH)
    assert len(logged) == 1 and re.search(f"'c_weight' .* is paired with 'b_weight' on {OTHERS}", logged[0])


def test_numpy_scalars_as_factors_roots_and_priorities():
    ours, alone = pair("DistributedTrainer", settings={"wd": np.float32(0.1)})
    ours.holder = hvd.DistributedTrainer(
        ours.params, ours.optimizer, gradient_predivide_factor=np.sqrt(SIZE), num_groups=np.int64(2)
    )
    assert_trains_alike(ours, alone)
    store, total = mx.kv.create("horovod"), sum(range(SIZE))
    for make in (mx.nd.array, np.array):
        scaled = hvd.allreduce(
            make([1.0 * RANK]), np.False_, np.int8(3), np.int64(2), np.float32(2), np.float64(3)
        )
        sent = hvd.broadcast(make([1.0 * RANK]), np.int32(1), priority=np.uint8(1))
        assert (scaled[0], sent[0]) == (6 * total, 1)
    value = mx.nd.array([RANK])
    store.broadcast(np.int64(0), value, value, np.int16(-1), np.int64(1))
    store.pushpull(np.int64(0), value, priority=np.int64(5), average=np.True_)
    assert value.asscalar() == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda x: hvd.allreduce(x, priority=1.5),
        lambda x: hvd.allreduce(x, priority=2**40),
        lambda x: hvd.allreduce(x, prescale_factor="2"),
        lambda x: hvd.allgather(x, priority=None),
        lambda x: hvd.broadcast(x, 0.0),
    ],
)
@pytest.mark.parametrize("make", [mx.nd.array, np.array], ids=["MXNet", "NumPy"])
def test_a_call_that_throws_leaves_nothing_pending_and_takes_no_number(call, make):
    if RANK == 0:
        with pytest.raises((TypeError, ValueError)):
            call(make([1.0]))
    assert hvd.allreduce(make([RANK + 1.0]), op=hvd.Max)[0] == SIZE


def test_the_devices_of_one_rank_stay_equal_under_a_schedule_and_unequal_counts():
    ours, alone = pair("store", "nag", contexts=[mx.cpu(0), mx.cpu(1)] if RANK else None)
    for model in (ours, alone):
        model.optimizer.lr_scheduler = mx.lr_scheduler.FactorScheduler(1, 0.5, base_lr=0.05)
    for step, request in enumerate(["null", "write", "write"]):
        for model in (ours, alone):
            model.net[0].collect_params().setattr("grad_req", request)
        assert_trains_alike(ours, alone, [step])


@pytest.mark.parametrize("calls", ["update", "allreduce_grads step", "allreduce_grads update"])
@pytest.mark.parametrize("devices", [1, 2])
def test_a_wrapped_optimizer_sums_once_when_it_updates(calls, devices):
    ours, alone = pair("wrapped", contexts=list(map(mx.cpu, range(devices))))
    ours.backward(rows_of(0, RANK))
    for call in calls.split():
        getattr(ours.holder, call)(*[BATCH] * (call != "allreduce_grads"))
        if call == "allreduce_grads":
            assert len(set(WORLD.allgather(ours.params[0].list_grad()[0].asnumpy().tobytes()))) == SIZE
    assert_replicas(ours.weights(), alone.train([0]))


def test_a_module_that_borrows_an_optimizer_updates_its_own_weights():
    results = []
    for alone in (False, True):
        owner, borrower = (model_of("Module", optimizer(), alone, seed=seed) for seed in (0, 1))
        borrower.holder.borrow_optimizer(owner.holder)
        results.append(borrower.train(range(2)) + owner.weights())
    assert_replicas(*results)


def test_a_rate_for_each_key_with_keys_in_other_orders():
    store, rates = mx.kv.create("horovod"), {"a": 0.1, "b": 0.01}
    store.init(list(rates), [mx.nd.ones(2), mx.nd.ones(2)])
    store.set_optimizer(sgd := optimizer())
    values = {key: mx.nd.zeros(2) for key in rates}
    for key in list(rates)[:: -1 if RANK else 1]:
        sgd.set_learning_rate(rates[key])
        store.pushpull(key, mx.nd.ones(2), values[key])
    assert_replicas(
        [each.asnumpy() for each in values.values()], [1 - SIZE * rate for rate in rates.values()]
    )


@pytest.mark.parametrize("number", [np.array, Fraction, np.float32])
@pytest.mark.parametrize("way", ["store", "wrapped Module"])
def test_a_setting_may_be_any_kind_of_number(way, number):
    ours, alone = pair(way, "adam")
    for step, rate in enumerate([0.5, 0.25, 0.125]):
        ours.optimizer.set_learning_rate(number(rate))
        alone.optimizer.set_learning_rate(rate)
        assert_trains_alike(ours, alone, [step])


def test_all_may_return_to_the_rate_that_one_ranks_load_has_replaced(tmp_path):
    earlier, path = model_of("store", optimizer(learning_rate=0.001), alone=True), str(tmp_path / "states")
    earlier.train([0])
    earlier.save(path)
    ours, alone = pair("store")
    for model in [alone, ours][: 1 + (RANK == 1)]:
        model.load(path)
    for step in range(3):
        assert_trains_alike(ours, alone, [step])
        for model in (ours, alone):
            model.holder.set_learning_rate(0.05)


@pytest.mark.parametrize("way", ["store", "pushes"])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_pass_over_the_training_sampler_on_one_rank_alone_needs_set_epoch(way, sets_epoch):
    ours, sampler = (
        model_of(way, optimizer()),
        hvd.DistributedSampler(2 * SIZE, seed=len(way) + 9 * sets_epoch),
    )
    with warnings_of_the_job() as logged:
        for epoch in range(2):
            if sets_epoch:
                sampler.set_epoch(epoch)
            for index in sampler:
                ours.train([index])
            if RANK == 0:
                list(sampler)
    assert len(logged) == (not sets_epoch)
    assert sets_epoch or re.search(f"is 2 on rank 0 but 1 on {OTHERS}.*set_epoch", logged[0])


def test_a_schedule_may_use_a_variable_that_is_assigned_later():
    ours, alone = pair("store")
    ours.optimizer.lr_scheduler = lambda updates: 0.05 if updates < 100 else later
    assert_trains_alike(ours, alone)
    later = 0.01


class Counting:
    """A schedule whose rate falls with every call."""

    base_lr = 0.05

    def __call__(self, update):
        self.base_lr *= 0.95
        return self.base_lr


@pytest.mark.parametrize("way", ["store", "DistributedTrainer", "Module", "wrapped Module"])
@pytest.mark.parametrize("name", ["sgd", "adam", "lamb", "adadelta", "signum"])
def test_a_schedule_of_the_scripts_own_is_called_as_mxnet_calls_it(way, name):
    ours, alone = pair(way, name, contexts=[mx.cpu(0), mx.cpu(1)][: 1 + (name == "signum")])
    ours.optimizer.lr_scheduler, alone.optimizer.lr_scheduler = Counting(), Counting()
    assert_trains_alike(ours, alone)
    assert ours.optimizer.lr_scheduler.base_lr == alone.optimizer.lr_scheduler.base_lr


def test_the_work_of_a_step_does_not_grow_with_a_schedules_table():
    class Rate(float):
        looks = 0

        @property
        def __dict__(self):
            Rate.looks += 1
            return {}

    class Table:
        def __init__(self, length):
            self.rates = [Rate(0.05 / (1 + step)) for step in range(length)]

        def __call__(self, update):
            return self.rates[update]

    ours, alone = pair("store")
    ours.optimizer.lr_scheduler, alone.optimizer.lr_scheduler = Table(20_000), Table(9)
    assert_trains_alike(ours, alone)
    assert 0 < Rate.looks < 1000


@pytest.mark.parametrize("way", TRAINERS)
def test_a_trained_net_can_be_pickled(way):
    ours, alone = pair(way)
    assert_trains_alike(ours, alone, range(2))
    twin, inputs = pickle.loads(pickle.dumps(ours.net)), mx.nd.array(rows_of(0, 0))
    assert_replicas([twin(inputs).asnumpy()], [alone.net(inputs).asnumpy()], 1e-4)
    assert_trains_alike(ours, alone, [2])
