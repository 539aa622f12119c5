"""One rank gathers a sharded optimizer's states, whatever other trainers have come and gone."""

import gc
import pickle

import numpy as np
import pytest

import kvstore_hvd as hvd
from kvstore_hvd.runtime import session
from kvstore_hvd.training.updates import shards
from support.reinit import initialized
from support.training import RANK, WORLD
from support.ways import assert_trains_alike, make_net, pair


@pytest.fixture(autouse=True)
def _sharded():
    with initialized({"KVSTORE_HVD_SHARD_OPTIMIZER": 1}):
        yield


def trained_pair():
    ours, alone = pair("DistributedTrainer", "sgd", {"momentum": 0.9})
    assert_trains_alike(ours, alone, range(2))
    return ours, alone


def make_a_trainer_of(ranks):
    some = hvd.add_process_set(ranks)
    if some.included():
        hvd.DistributedTrainer(make_net().collect_params(), "sgd", process_set=some)
    hvd.remove_process_set(some)


def assert_saves_alike(models, path):
    saved = []
    for model in models:
        model.save(str(path))
        states, _ = pickle.loads(path.read_bytes())
        saved.append(np.concatenate([states[key].asnumpy().ravel() for key in sorted(states)]))
    np.testing.assert_allclose(*saved, atol=1e-5)


def test_after_a_trainer_of_some_ranks(tmp_path):
    make_a_trainer_of([0, 2])
    assert_saves_alike(trained_pair(), tmp_path / "states")


def test_after_the_others_have_dropped_it_and_made_a_trainer_of_their_own(tmp_path):
    models = trained_pair()
    session.current().finish_pending()
    if RANK > 0:
        del models
        gc.collect()
    make_a_trainer_of([1, 2])
    WORLD.barrier()
    if RANK == 0:
        assert_saves_alike(models, tmp_path / "states")
        del models
    session.current().finish_pending()
    gc.collect()
    dropped = set(shards.dropped())
    trained_pair()
    assert dropped and dropped.isdisjoint(shards.dropped())  # now that all have dropped it, it is freed


def test_after_a_trainer_from_before_a_shutdown_is_collected(tmp_path):
    earlier = trained_pair()
    hvd.shutdown()
    with initialized({"KVSTORE_HVD_SHARD_OPTIMIZER": 1}):
        del earlier
        gc.collect()
        assert_saves_alike(trained_pair(), tmp_path / "states")
