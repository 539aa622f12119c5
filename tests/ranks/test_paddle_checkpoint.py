"""hvd.Checkpoint on Paddle's layers, optimizers and scalers."""

import pickle
import signal
import tarfile
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle import nn

import kvstore_hvd as hvd
from kvstore_hvd.paddle import DataParallel
from support.paddle_training import (
    RANK,
    adam,
    assert_close,
    mean_square,
    mlp,
    momentum,
    seeded,
    train,
    working_scaler,
)


@pytest.fixture
def folder(world, tmp_path):
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)}
    yield world.bcast(tmp_path)
    for number, handler in handlers.items():
        signal.signal(number, handler or signal.SIG_DFL)


class Run:
    def __init__(self, folder, seed):
        layer = seeded(lambda: nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1D(6), mlp()), seed + RANK)
        layer[0].bias.no_sync = True
        self.model, self.schedule = DataParallel(layer), paddle.optimizer.lr.ExponentialDecay(0.05, 0.8)
        self.optimizer = paddle.optimizer.AdamW(self.schedule, parameters=self.model.parameters())
        self.scaler = working_scaler(init_loss_scaling=8, incr_every_n_steps=2)
        self.checkpoint = hvd.Checkpoint(folder, self.model, self.optimizer, self.scaler)

    def train(self, steps):
        for step in steps:
            with paddle.amp.auto_cast():
                loss = mean_square(self.model, RANK, step)
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.clear_grad()
            self.schedule.step()


@pytest.mark.parametrize(("saved_after", "restored_after"), [(3, 0), (3, 1), (0, 2)])
def test_a_resumed_run_equals_an_unbroken_one(folder, saved_after, restored_after):
    unbroken = Run(folder, seed=0)
    assert unbroken.checkpoint.restore() is None
    unbroken.train(range(saved_after))
    unbroken.checkpoint.save(step=saved_after)
    unbroken.train(range(saved_after, 6))
    unbroken.checkpoint.wait()

    resumed = Run(folder, seed=10)
    resumed.train(range(restored_after))
    resumed.train(range(resumed.checkpoint.restore()["step"], 6))
    assert_close(resumed.model, unbroken.model, 0)
    assert resumed.scaler.state_dict()["scale"] == unbroken.scaler.state_dict()["scale"] == 64


def test_the_files_load_in_plain_paddle(folder):
    with paddle.utils.unique_name.guard():
        model = DataParallel(mlp())
        optimizer = adam(model.parameters())
        train(model, optimizer=optimizer)
    checkpoint = hvd.Checkpoint(folder, model, optimizer)
    checkpoint.save()
    checkpoint.wait()
    with paddle.utils.unique_name.guard():
        plain = mlp()
        its_optimizer = adam(plain.parameters())
        for target, suffix in ((plain, "pdparams"), (its_optimizer, "pdopt")):
            target.set_state_dict(paddle.load(str(next(folder.rglob(f"*.{suffix}")))))
        train(plain, optimizer=its_optimizer)
    assert_close(plain, train(model._layers, optimizer=optimizer), 0)


def test_a_checkpoint_that_does_not_fit_changes_nothing(folder):
    saved = mlp()
    checkpoint = hvd.Checkpoint(folder, saved, adam(saved.parameters()))
    checkpoint.save()
    checkpoint.wait()
    layer = seeded(mlp, 1)
    with pytest.raises(hvd.CheckpointError, match=r"Adam for 6 .* there, but Momentum"):
        hvd.Checkpoint(folder, layer, momentum(layer.parameters())).restore()
    assert_close(layer, seeded(mlp, 1), 0)
    layer[4] = nn.Linear(8, 4)
    with pytest.raises(hvd.CheckpointError, match=r"'4.weight' is .*\[8, 3\].* there"):
        hvd.Checkpoint(folder, layer, adam(layer.parameters())).restore()


def run_until(end, folder, schedule, seed=0, **settings):
    paddle.seed(RANK)
    model = DataParallel(seeded(lambda: nn.Sequential(mlp(), nn.Dropout(0.3)), seed))
    optimizer = paddle.optimizer.Momentum(schedule, parameters=model.parameters(), **settings)
    sampler = hvd.DistributedSampler(14)
    loader = paddle.io.DataLoader(
        Numbers(), batch_sampler=paddle.io.BatchSampler(sampler=sampler, batch_size=2)
    )
    checkpoint = hvd.Checkpoint(folder, model, optimizer, sampler)
    step = (checkpoint.restore() or {"step": 0})["step"]
    while True:
        for batch in loader:
            if step == 1:
                model.parameters()[0].optimize_attr["learning_rate"] = 3.0
            mean_square(model, RANK, int(batch.sum())).backward()
            optimizer.step()
            optimizer.clear_grad()
            schedule.step()
            checkpoint.save(step=(step := step + 1))
            if step == end:
                checkpoint.wait()
                return model


class Numbers(paddle.io.Dataset):
    def __len__(self):
        return 14

    def __getitem__(self, index):
        return np.array([index])


def test_dropout_a_loader_that_reads_ahead_multipliers_and_warm_restarts_go_on(folder):
    def schedule():
        return paddle.optimizer.lr.LinearWarmup(
            paddle.optimizer.lr.CosineAnnealingWarmRestarts(0.1, 2, 2), 1, 0.01, 0.1
        )

    for make in (schedule, lambda: schedule().learning_rate):
        broken, unbroken = folder / type(make()).__name__, folder / f"unbroken {type(make()).__name__}"
        for end in (3, 4, 5):
            run_until(end, broken, make())
        assert_close(run_until(9, broken, make(), seed=1), run_until(9, unbroken, make()), 0)


def test_a_longer_schedule_applies(folder):
    run_until(4, folder, paddle.optimizer.lr.CosineAnnealingDecay(0.1, 4))
    run_until(5, folder, schedule := paddle.optimizer.lr.CosineAnnealingDecay(0.05, 12))
    assert schedule() == pytest.approx(0.05 * (1 + np.cos(np.pi * 5 / 12)) / 2)


def test_another_decay_and_rate_leave_a_recursive_schedule_on_its_course(folder):
    run_until(3, folder, paddle.optimizer.lr.LinearLR(0.1, 8))
    run_until(4, folder, paddle.optimizer.lr.LinearLR(0.1, 8), weight_decay=0.1)
    run_until(5, folder, schedule := paddle.optimizer.lr.LinearLR(0.05, 8), weight_decay=0.1)
    assert schedule() == pytest.approx(0.05 * (1 / 3 + 2 / 3 * 5 / 8))


def test_a_schedule_and_a_groups_decay_that_were_replaced_during_the_run_and_a_scalers_new_ratio(folder):
    def make(ratio):
        groups = [{"params": mlp().parameters(), "weight_decay": 0.1}]
        optimizer = paddle.optimizer.AdamW(paddle.optimizer.lr.StepDecay(0.05, 9), parameters=groups)
        scaler = working_scaler(incr_ratio=ratio)
        return optimizer, scaler, hvd.Checkpoint(folder, optimizer, scaler)

    optimizer, _, checkpoint = make(2.0)
    optimizer.set_lr_scheduler(paddle.optimizer.lr.CosineAnnealingDecay(0.001, 5))
    optimizer._param_groups[0]["weight_decay"] = 0.3
    checkpoint.save()
    optimizer, scaler, checkpoint = make(3.0)
    checkpoint.restore()
    assert (optimizer.get_lr(), optimizer._param_groups[0]["weight_decay"]) == (0.001, 0.3)
    assert scaler.get_incr_ratio() == 3


def test_a_dict_of_tensors(folder):
    saved = {"own": paddle.full([2, 3], RANK + 1.0), "half": paddle.to_tensor([1.5], "bfloat16")}
    hvd.Checkpoint(folder, saved).save()
    given = {"own": paddle.zeros([2, 3])}
    hvd.Checkpoint(folder, given).restore()
    assert (given["own"].numpy() == RANK + 1).all() and given["half"].astype("float32").item() == 1.5


def test_format_1_goes_on_as_it_did(folder):
    """The release saved this after three steps on two ranks, and `expected.npz` after three more."""
    if RANK == 0:
        with tarfile.open(Path(__file__).parents[1] / "fixtures" / "checkpoints-1.tar.gz") as archive:
            archive.extractall(folder, filter="data")
    resumed = Run(folder / "Paddle", seed=10)
    step, tensors = resumed.checkpoint.restore()["step"], resumed.model.state_dict()
    own = pickle.loads((folder / "Paddle" / "checkpoint-000001" / f"0-net.rank{RANK}.own").read_bytes())
    # Before a BatchNorm, a bias's gradient is only rounding errors. AdamW follows them, and they vary by CPU.
    for name in ("0.bias", "1._mean"):
        np.testing.assert_array_equal(tensors.pop(name).numpy(), own[name])
    resumed.train(range(step, 6))
    expected = np.load(folder / "Paddle" / f"expected{RANK}.npz")
    for name, tensor in tensors.items():
        np.testing.assert_allclose(tensor.numpy(), expected[name], atol=1e-6, err_msg=name)
