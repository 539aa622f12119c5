"""Against paddle.DataParallel. It changes the process for good, so this file comes last in its suite."""

import paddle
import pytest

from kvstore_hvd.paddle import DataParallel
from support.paddle_gloo import start_gloo
from support.paddle_training import (
    RANK,
    SIZE,
    WORLD,
    adam,
    assert_close,
    mlp,
    momentum,
    plain_backward,
    seeded,
    train,
)


@pytest.fixture(scope="module", autouse=True)
def gloo():
    start_gloo(WORLD)


def accumulating(model, rank, step, scale):
    with model.no_sync():
        plain_backward(model, rank, step + 10, scale)
    plain_backward(model, rank, step, scale)


@pytest.mark.parametrize("optimizer", [momentum, adam])
@pytest.mark.parametrize("backward", [plain_backward, accumulating])
def test_it_equals_paddles_own(optimizer, backward):
    ours, theirs = (wrap(seeded(mlp, RANK)) for wrap in (DataParallel, paddle.DataParallel))
    for model in (ours, theirs):
        train(model, backward, optimizer(model.parameters()))
    assert_close(ours, theirs, 0 if SIZE == 2 else 2e-6)  # three numbers can be added in several orders
