"""Every way to train goes on from a checkpoint, bit for bit as the unbroken run does."""

import mxnet as mx
import numpy as np
import pytest
from mxnet.contrib import amp
from mxnet.gluon import nn

import kvstore_hvd as hvd
from support.horovod_training import assert_close
from support.training import BATCH, RANK, SIZE
from support.ways import MODULES, TRAINERS, WAYS, WIDTH, model_of, rows_of

hvd.init()


def adam():
    return mx.optimizer.Adam(0.05, lr_scheduler=mx.lr_scheduler.FactorScheduler(2, 0.5))


def checkpoint_of(model, folder):
    return hvd.Checkpoint(folder, *([model.holder] if model.way in MODULES else [model.net, model.holder]))


@pytest.mark.parametrize(("way", "devices"), [*((way, 1) for way in WAYS), ("store", 3), ("Module", 2)])
def test_every_way_resumes(way, devices, tmp_path):
    options = {"layers": ("dense", "batch norm", "dense"), "contexts": list(map(mx.cpu, range(devices)))}
    unbroken = model_of(way, adam(), **options)
    unbroken.train(range(3))
    saving = checkpoint_of(unbroken, tmp_path)
    saving.save(step=3)
    expected = unbroken.train(range(3, 6))
    saving.wait()

    shifted = 0 if way in MODULES else 8 * RANK
    resumed = model_of(way, adam(), seed=1 + RANK, first_number=shifted, **options)
    assert checkpoint_of(resumed, tmp_path).restore() == {"step": 3}
    assert resumed.optimizer.num_update == 3, "the script's own optimizer is the one that goes on"
    assert_close(resumed.train(range(3, 6)), expected, 0)
    saving.restore()  # in the middle of a run too
    assert_close(unbroken.train(range(3, 6)), expected, 0)


@pytest.mark.parametrize("way", ["store", "Module"])
def test_mxnet_opens_the_files(way, tmp_path):
    model = model_of(way, adam())
    expected = model.train(range(2))
    checkpoint = checkpoint_of(model, tmp_path)
    checkpoint.save()
    checkpoint.wait()
    if RANK == 0:
        plain, folder = model_of(way, adam(), alone=True, seed=5), tmp_path / "checkpoint-000001"
        load = plain.net.load_parameters if way in TRAINERS else plain.holder.load_params
        load(str(next(folder.glob("*.params"))))
        plain.load(str(next(folder.glob("*.states"))))
    later = model.train(range(2, 4))
    if RANK == 0:
        assert_close(plain.weights(), expected, 0)
        assert_close(plain.train(range(2, 4)), later)


def deferred_net(sparse):
    net = nn.Sequential()
    if sparse:
        net.add(mx.gluon.contrib.nn.SparseEmbedding(50, 2))
    net.add(nn.Dense(5), nn.BatchNorm(), nn.Dense(1))
    net.initialize(mx.init.Xavier())
    return net


@pytest.mark.parametrize("kind", ["Horovod", "store", "sparse", "loss scale"])
def test_deferred_nets_two_trainers_and_each_ranks_running_statistics(kind, tmp_path):
    def build():
        nets = [deferred_net(kind == "sparse") for _ in range(2)]
        if kind == "Horovod":
            for net in nets:
                if RANK == 0:
                    net(mx.nd.ones((1, WIDTH)))
                hvd.broadcast_parameters(net.collect_params())
            trainers = [hvd.DistributedTrainer(net.collect_params(), adam()) for net in nets]
        else:
            trainers = [mx.gluon.Trainer(net.collect_params(), adam(), kvstore="horovod") for net in nets]
        if kind == "loss scale":
            trainers[0]._amp_loss_scaler = amp.loss_scaler.LossScaler()
        return nets, trainers, hvd.Checkpoint(tmp_path, *nets, *trainers)

    def train(nets, trainers, steps):
        for step in steps:
            for net, trainer in zip(nets, trainers):
                with mx.autograd.record():
                    loss = (net(mx.nd.array(np.abs(rows_of(step, RANK)) * 5)) - 1) ** 2
                loss.backward()
                trainer.step(BATCH)
        return [param._reduce().asnumpy() for net in nets for param in net.collect_params().values()]

    nets, trainers, checkpoint = build()
    train(nets, trainers, range(2))
    checkpoint.save()
    expected = train(nets, trainers, range(2, 4))
    checkpoint.wait()
    nets, resumed, checkpoint = build()
    checkpoint.restore()
    assert_close(train(nets, resumed, range(2, 4)), expected, 0)
    if kind == "loss scale":
        assert resumed[0]._amp_loss_scaler._unskipped == trainers[0]._amp_loss_scaler._unskipped == 4


@pytest.mark.parametrize("buckets", [False, True])
def test_fit_resumes(buckets, tmp_path):
    def symbol(_key=None):
        with mx.name.NameManager():
            hidden = mx.sym.BatchNorm(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=3))
            return mx.sym.SoftmaxOutput(hidden, name="softmax"), ["data"], ["softmax_label"]

    class Batches(mx.io.NDArrayIter):
        def next(self):
            batch = super().next()
            batch.bucket_key, batch.provide_data, batch.provide_label = (
                0,
                self.provide_data,
                self.provide_label,
            )
            return batch

    def fit(folder, epochs):
        data = Batches(rows_of(0, RANK, 2 * BATCH), np.arange(2 * BATCH) % 3, BATCH)
        module = mx.mod.BucketingModule(symbol, 0) if buckets else mx.mod.Module(symbol()[0])
        if buckets:
            module.bind(data.provide_data, data.provide_label)
        checkpoint = hvd.Checkpoint(folder, module)
        mx.random.seed(epochs if (start := (checkpoint.restore() or {"epoch": 0})["epoch"]) else 0)
        module.fit(
            data,
            kvstore="horovod",
            optimizer="adam",
            begin_epoch=start,
            num_epoch=epochs,
            epoch_end_callback=lambda epoch, *_: checkpoint.save(epoch=epoch + 1),
        )
        checkpoint.wait()
        return [array.asnumpy() for part in module.get_params() for _, array in sorted(part.items())]

    fit(tmp_path / "broken", 2)
    assert_close(fit(tmp_path / "broken", 4), fit(tmp_path / "unbroken", 4), 0)


@pytest.mark.parametrize("way", ["store", "Module"])
def test_it_loads_on_another_number_of_ranks(way, tmp_path, world):
    folder = world.bcast(tmp_path)
    hvd.shutdown()
    if RANK == 0:
        hvd.init([0])
        model = model_of(way, adam())
        model.optimizer.rescale_grad = 1 / BATCH
        model.ranks, model.alone = [0], True
        model.train(range(3))
        checkpoint = checkpoint_of(model, folder)
        checkpoint.save()
        checkpoint.wait()
        hvd.shutdown()
    hvd.init()
    resumed = model_of(way, adam(), seed=3)
    checkpoint_of(resumed, folder).restore()

    # Plain MXNet: three steps on rank 0's batches, and then on all ranks'.
    plain = model_of(way, adam(), alone=True)
    plain.optimizer.rescale_grad = 1 / (BATCH * SIZE)
    for step in range(3):
        plain.step(np.tile(rows_of(step, 0), (SIZE, 1)))
    assert_close(resumed.train(range(3, 6)), plain.train(range(3, 6)), 1e-4)


def test_another_model_or_optimizer_is_named(tmp_path):
    model = model_of("store", adam())
    model.train(range(1))
    checkpoint = checkpoint_of(model, tmp_path)
    checkpoint.save()
    checkpoint.wait()
    for other, message in [
        (model_of("store", mx.optimizer.SGD()), "1-trainer, the optimizer is Adam there, but SGD"),
        (model_of("store", adam(), layers=["dense"] * 2), "0-net, it has parameter '2.weight'"),
        (model_of("store", adam(), layers=["conv"] * 3), "0-net, it lacks parameter '0.1.weight'"),
    ]:
        with pytest.raises(hvd.CheckpointError, match=message):
            checkpoint_of(other, tmp_path).restore()
    model.net.cast("float64")
    with pytest.raises(hvd.CheckpointError, match=r"'0.weight' is \['float32', \[4, 4\]\] there"):
        checkpoint.restore()
