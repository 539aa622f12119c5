"""hvd.Checkpoint on Paddle's layers, optimizers and scalers."""

import signal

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
