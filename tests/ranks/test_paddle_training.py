"""DataParallel gives the weights of one process that sees all the data."""

import copy
import dataclasses
import time

import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer

import kvstore_hvd as hvd
from kvstore_hvd.paddle import DataParallel
from support.paddle_training import (
    RANK,
    SIZE,
    SMALL_BUCKETS,
    Net,
    adam,
    assert_close,
    assert_identical,
    assert_trains_as_one_process,
    features,
    inner,
    mean_square,
    mlp,
    momentum,
    overlap,
    plain_backward,
    seeded,
    train,
    without_sync,
    words,
)


@pytest.fixture(autouse=True, params=["held", "overlapped"])
def buckets(request, monkeypatch):
    if request.param == "overlapped":
        overlap(monkeypatch)


def clipped_adamw(parameters):
    return paddle.optimizer.AdamW(0.01, parameters=parameters, grad_clip=nn.ClipGradByGlobalNorm(0.1))


@pytest.mark.parametrize(("optimizer", "megabytes"), [(momentum, 0), (adam, 25), (clipped_adamw, 0)])
def test_it_equals_one_process_on_the_joined_batch(optimizer, megabytes):
    def on_all_data(model, _, step, scale):
        (model(paddle.concat([features(rank, step) for rank in range(SIZE)])) - 1).square().mean().backward()

    model, alone = DataParallel(seeded(mlp, RANK), comm_buffer_size=megabytes), seeded(mlp, 0)
    train(model, optimizer=optimizer(model.parameters()))
    assert_identical(model)
    assert_close(model, train(alone, on_all_data, optimizer(alone.parameters())))


@pytest.mark.parametrize("buckets", ["held", "overlapped"], indirect=True)
def test_averages_take_the_gradients_memory():
    model, written = DataParallel(seeded(mlp, RANK), **SMALL_BUCKETS), {}
    for weight in model.parameters():
        weight.register_hook(lambda gradient, name=weight.name: written.update({name: gradient.data_ptr()}))
    for step in range(3):
        model.clear_gradients()
        plain_backward(model, RANK, step, 1)
        assert {each.name: each.grad.data_ptr() for each in model.parameters()} == written


@pytest.mark.parametrize("buckets", ["overlapped"], indirect=True)
def test_buckets_travel_while_backward_runs():
    def wait_for_the_last_layers(_):
        deadline = time.monotonic() + 20
        while hvd.stats()["bytes"] - before < 4 * (8 * 3 + 3):
            assert time.monotonic() < deadline
            time.sleep(0.002)
        waited.append(True)

    def run(net, x):
        hidden = net.first(x)
        if before:
            hidden.register_hook(wait_for_the_last_layers)
        return net.rest(hidden)

    before, waited = 0, []
    model = DataParallel(Net(run, first=nn.Linear(6, 6), rest=mlp()), **SMALL_BUCKETS)
    train(model, steps=[0])
    before = hvd.stats()["bytes"]
    train(model, steps=[1])
    assert waited


@pytest.mark.parametrize("how", ["no_sync", "every_pass", "two_forwards_first", "retained", "one_backward"])
def test_gradients_accumulate(how):
    def backward(model, rank, step, scale):
        def loss(part):
            return mean_square(model, rank, 10 * step + part) * scale

        if how == "no_sync":
            with without_sync(model):
                loss(0).backward()
            loss(1).backward()
        elif how == "one_backward":
            paddle.autograd.backward([loss(0), loss(1)])
        elif how == "retained":
            first = loss(0)
            first.backward(retain_graph=True)
            (3 * first).backward()
        else:
            for each in map(loss, range(2)) if how == "every_pass" else [loss(0), loss(1)]:
                each.backward()

    assert_trains_as_one_process(backward=backward)


def test_each_backward_pass_through_a_dataclass_averages():
    output = dataclasses.make_dataclass("Output", ["logits"])

    def backward(model, rank, step, scale):
        for each in [model(features(rank, 10 * step + part)) for part in range(2)]:
            (each.logits.square().mean() * scale).backward()

    assert_trains_as_one_process(lambda: Net(lambda net, x: output(net.body(x)), body=mlp()), backward)


def test_one_rank_alone_may_evaluate_or_keep_its_gradients():
    model = train(DataParallel(mlp()))
    before = hvd.stats()["bytes"]
    if RANK == 0:
        plain_backward(inner(model), 0, 0, 1)
        plain_backward(copy.deepcopy(model), 0, 0, 1)
        with model.no_sync():
            plain_backward(model, 0, 0, 1)
        paddle.grad(mean_square(model, 0, 0), model.parameters())
        model.clear_gradients()
    assert hvd.stats()["bytes"] == before
    assert_identical(train(model))


def experts():
    return Net(
        lambda net, x, choice: net.heads[choice](net.trunk(x)),
        trunk=nn.Linear(6, 6),
        heads=nn.LayerList(nn.Linear(6, 3) for _ in range(5)),
    )


@pytest.mark.parametrize("passes", ["one", "no_sync", "both_synced"])
def test_ranks_may_use_different_parameters(passes):
    def backward(model, rank, step, scale):
        def run(choice):
            (model(features(rank, step), choice).square().mean() * scale).backward()

        if passes == "no_sync":
            with without_sync(model):
                run(3 - rank)
        if passes == "both_synced":
            run(rank)
        run((rank + step) % 3)

    model = assert_trains_as_one_process(experts, backward, find_unused_parameters=True)
    assert inner(model).heads[4].weight.grad is None


def test_a_rank_may_use_no_parameter_at_all():
    def backward(model, rank, step, scale):
        x = features(rank, step)
        x.stop_gradient = False
        (model(x, rank == step).square().mean() * scale).backward()

    def build():
        return Net(lambda net, x, skip: 2 * x if skip else net.only(x), only=nn.Linear(6, 6))

    assert_trains_as_one_process(build, backward, find_unused_parameters=True)


class Sum(paddle.autograd.PyLayer):
    """Its inputs' gradients share their memory."""

    @staticmethod
    def forward(ctx, left, right):
        return left + right

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient


def shared():
    net = Net(lambda net, x: net.again(net.once(x).tanh()), once=nn.Linear(6, 6), again=nn.Linear(6, 6))
    net.again.weight = net.once.weight
    return net


def transposed():
    return Net(lambda net, x: x @ (net.square.weight.T + 1), square=nn.Linear(6, 6))  # its bias is never used


def recomputed():
    def run(net, x):
        return net.block(recompute(net.block, recompute(net.block, net.first(x)).tanh()))

    return Net(run, first=nn.Linear(6, 6), block=nn.Linear(6, 6))


def mixed_types():
    def run(net, x):
        return net.last(net.wide(net.first(x).astype("float64")).astype("float32"))

    return Net(run, first=nn.Linear(6, 6), wide=nn.Linear(6, 6).to(dtype="float64"), last=nn.Linear(6, 2))


@pytest.mark.parametrize("build", [shared, transposed, recomputed])
def test_unusual_models(build):
    assert_trains_as_one_process(build)


def test_parameters_whose_gradients_share_memory():
    left, right = (paddle.create_parameter([4, 6], "float32") for _ in range(2))
    layer = Net(lambda net, x: x * Sum.apply(net.left, net.right), left=left, right=right)
    DataParallel(layer, comm_buffer_size=0)(features(RANK, 0)).sum().backward()
    expected = sum(features(rank, 0) for rank in range(SIZE)) / SIZE
    assert all(paddle.allclose(each.grad, expected, atol=1e-6) for each in (left, right))


def test_parameters_of_several_types():
    class ByHand(list):  # Paddle's optimizers have one type of learning rate
        def step(self):
            for parameter in self:
                parameter.set_value(parameter - 0.1 * parameter.grad)

        def clear_grad(self):
            for parameter in self:
                parameter.clear_grad()

    assert_trains_as_one_process(mixed_types, optimizer=ByHand, comm_buffer_size=25)


def test_a_gradient_whose_memory_backward_still_needs_is_left_alone():
    def run(net, x):
        hidden = net.first(x)
        hidden.register_hook(lambda _: time.sleep(0.02))
        return Sum.apply(net.offset, hidden).tanh()

    def build():
        return Net(run, first=nn.Linear(6, 6), offset=paddle.create_parameter([4, 6], "float32"))

    model, alone = DataParallel(seeded(build, RANK), comm_buffer_size=0), seeded(build, 0)
    train(model)
    assert_close(model, train(alone, ranks=range(SIZE)))


def test_parameters_may_be_frozen_and_thawed():
    def build():
        net = mlp()
        net[0].weight.trainable = False
        return net

    def backward(model, rank, step, scale):
        inner(model)[0].weight.trainable = step >= 2
        inner(model)[2].weight.stop_gradient = step == 1
        plain_backward(model, rank, step, scale)

    assert_trains_as_one_process(build, backward)


def test_two_models_share_a_backward_pass_or_take_turns():
    def run(wrap, seed, ranks):
        first, second = wrap(seeded(lambda: nn.Linear(6, 6), seed)), wrap(seeded(mlp, seed))

        def backward(_, rank, step, scale):
            for parameter in second.parameters():
                parameter.stop_gradient = step == 2
            plain_backward(lambda x: second(first(x)), rank, step, scale)

        return train(nn.LayerList([first, second]), backward, ranks=ranks)

    for ours, alone in zip(run(DataParallel, RANK, [RANK]), run(lambda net: net, 0, range(SIZE))):
        assert_close(ours, alone)


class SometimesBiased(nn.Layer):
    def __init__(self, weight):
        super().__init__()
        self.weight, self.bias = weight, self.create_parameter([1], is_bias=True)

    def forward(self, x, is_biased):
        return x * self.weight + self.bias if is_biased else x * self.weight


def test_two_models_share_a_parameter_beside_one_that_a_rank_leaves_unused():
    weight = paddle.create_parameter([1], "float32", is_bias=True)
    first, second = (DataParallel(SometimesBiased(weight), find_unused_parameters=True) for _ in range(2))
    for _ in range(3):
        weight.clear_gradient()
        x = paddle.full([1], RANK + 1.0)
        (first(x, RANK == 0) + second(x, True)).sum().backward()
        assert weight.grad.item() == pytest.approx(SIZE + 1)


@pytest.mark.parametrize("models", [1, 2])
@pytest.mark.parametrize("kept", ["in a fused buffer", "as main_grad", "from the first pass"])
def test_gradients_that_the_script_refers_to_get_the_averages(kept, models):
    weight = paddle.create_parameter([1], "float32", is_bias=True)
    wrapped = [DataParallel(SometimesBiased(weight), find_unused_parameters=True) for _ in range(models)]
    parameters, x = [weight, inner(wrapped[0]).bias], paddle.full([1], RANK + 1.0)
    fused = paddle.zeros([2])
    gradients = [fused._slice(0, 1), fused._slice(1, 2)]
    if kept == "from the first pass":
        sum(model(x, True) for model in wrapped).backward()
        gradients = [each.grad.detach() for each in parameters]
    elif kept == "as main_grad":
        MixPrecisionLayer(inner(wrapped[0]))
        weight.main_grad, parameters[1].main_grad = gradients
    else:
        for parameter, gradient in zip(parameters, gradients):
            parameter._copy_gradient_from(gradient)
    for step in range(3):
        for each in gradients:
            each.zero_()
        sum(model(x, step % SIZE == RANK) for model in wrapped).backward()
        assert [each.item() for each in gradients] == pytest.approx([models * (SIZE + 1) / 2, 1 / SIZE])


def test_a_gradient_penalty():
    def backward(model, rank, step, scale):
        x = features(rank, step)
        x.stop_gradient = False
        output = model(x)
        (slope,) = paddle.grad(output.sum(), x, create_graph=True)
        ((output.square().mean() + slope.square().mean()) * scale).backward()

    assert_trains_as_one_process(backward=backward)


@pytest.mark.parametrize("use", ["everywhere", "on_some_ranks", "tied", "tied_on_one_rank"])
def test_sparse_embeddings(use):
    def run(net, rank, step):
        skips = use == "on_some_ranks" and rank == step % SIZE
        hidden = net.mix(paddle.ones([2, 5]) if skips else net.table(words(rank, step)))
        is_tied = use == "tied" or (use == "tied_on_one_rank" and rank == 1)
        return hidden @ net.table.weight.T if is_tied else hidden

    def backward(model, rank, step, scale):
        with without_sync(model):
            (model(rank, step + SIZE).square().mean() * scale).backward()
        (model(rank, step).square().mean() * scale).backward()
        if isinstance(model, DataParallel):
            assert inner(model).table.weight.grad.is_selected_rows() != use.startswith("tied")

    def build():
        return Net(run, table=nn.Embedding(30, 5, sparse=True), mix=nn.Linear(5, 5))

    def lazy_adam(parameters):
        return paddle.optimizer.Adam(0.01, parameters=parameters, lazy_mode=True)

    assert_trains_as_one_process(build, backward, lazy_adam, find_unused_parameters=True)


def test_only_the_used_rows_of_an_embedding_travel():
    model = DataParallel(nn.Embedding(100_000, 8, sparse=True))
    before = hvd.stats()["bytes"]
    model(words(RANK, 0)).sum().backward()
    used = {word for rank in range(SIZE) for word in words(rank, 0).tolist()}
    assert inner(model).weight.grad.rows() == sorted(used)
    assert hvd.stats()["bytes"] - before < 2000


def test_the_layer_may_be_compiled():
    model = DataParallel(paddle.jit.to_static(seeded(mlp, RANK), full_graph=True))
    assert_close(train(model), train(seeded(mlp, 0), ranks=range(SIZE)))


@pytest.mark.parametrize("wrap", [DataParallel, lambda layer: layer], ids=["wrapped", "plain"])
def test_the_high_level_api_trains_on_shares_and_judges_on_all_data(wrap, tmp_path):
    data = paddle.concat([features(rank, 0) for rank in range(SIZE)])
    samples = paddle.io.TensorDataset([data, data[:, :3]])

    class Evaluations(paddle.callbacks.Callback):
        def on_eval_end(self, logs):
            assert logs["batch_size"] == len(data)

    def backward(model, rank, step, scale):
        (nn.functional.mse_loss(model(features(rank, 0)), features(rank, 0)[:, :3]) * scale).backward()

    def fit(network):
        model = paddle.Model(network, paddle.static.InputSpec([None, 6], name="x"))
        model.prepare(momentum(network.parameters()), nn.MSELoss())
        model.fit(
            samples, samples, 4, 3, save_dir=str(tmp_path), shuffle=False, verbose=0, callbacks=Evaluations()
        )
        return model

    model = fit(wrap(seeded(mlp, RANK)))
    assert_close(model.network, train(seeded(mlp, 0), backward, steps=range(3), ranks=range(SIZE)))
    assert (tmp_path / "final.pdparams").exists() == (RANK == 0)


def test_a_process_set_trains_by_itself():
    hvd.init()
    ranks = list(range(1, SIZE))
    group = hvd.add_process_set(ranks)
    if RANK in ranks:
        model = DataParallel(seeded(mlp, RANK), group=group)
        assert_close(train(model), train(seeded(mlp, 1), ranks=ranks))
    hvd.remove_process_set(group)


def test_ranks_that_run_out_of_data_may_join():
    def backward(model, rank, step, scale):
        choice = 1 if step == 2 else 0  # the ranks that have joined do not hear of this one
        if step < 2 or step > 3 or rank == 0:
            (model(features(rank, step), choice).square().mean() * scale).backward()

    def sgd(model):
        return paddle.optimizer.SGD(0.1, parameters=model.parameters())

    model, alone = DataParallel(seeded(experts, RANK), **SMALL_BUCKETS), seeded(experts, 0)
    train(model, backward, sgd(model), range(4 if RANK == 0 else 2))
    hvd.join()
    train(model, backward, sgd(model), range(4, 6))
    assert_close(model, train(alone, backward, sgd(alone), range(6), range(SIZE)))
