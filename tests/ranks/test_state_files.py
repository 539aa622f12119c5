"""Optimizer states that are saved and loaded, on every way to train."""

import pickle
import re
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest

import kvstore_hvd as hvd
from support.training import BATCH, RANK, SIZE, WORLD, assert_replicas, shared_path
from support.ways import (
    LOOPS,
    MODULES,
    TRAINERS,
    assert_trains_alike,
    model_of,
    optimizer,
    pair,
    warnings_of_the_job,
)

hvd.init()
WITH_FILES = [*TRAINERS, *MODULES, "pushes"]


def resumed_copy(model, way, name, **options):
    """With the weights of `model` and a new optimizer."""
    copy = model_of(way, optimizer(name, begin_num_update=3 * (way in MODULES)), **options)
    values = dict(zip((param.name for param in copy.params), map(mx.nd.array, model.weights())))
    for param in copy.params:
        param.set_data(values[param.name])
    if way in MODULES:
        copy.holder.set_params(values, {})
    if way == "pushes":
        copy.holder.init(list(range(len(values))), list(values.values()))
    return copy


@pytest.mark.parametrize("way", WITH_FILES)
@pytest.mark.parametrize("saver", ["first", "last"])
def test_one_file_loads_on_other_devices_and_under_other_numbers(way, saver, tmp_path):
    path, options = shared_path(tmp_path, "states"), {"contexts": [mx.cpu(RANK)]}
    ours, alone = pair(way, "adam", first_number=8 * RANK, **options)
    ours.train(range(3))
    if (0 if saver == "first" else SIZE - 1) == RANK:
        ours.save(path)
    WORLD.barrier()
    resumed = resumed_copy(ours, way, "adam", first_number=8 * (RANK != 1), **options)
    with warnings_of_the_job() as logged:
        resumed.load(path)
        assert_replicas(resumed.train(range(3, 6)), alone.train(range(6)), 1e-4)
    assert not logged


def test_a_file_of_plain_mxnet_has_rank_0s_numbering_and_ours_opens_there(tmp_path):
    theirs, path = shared_path(tmp_path, "plain"), str(tmp_path / "ours")
    _, alone = pair("store", "adam")
    alone.train(range(3))
    if RANK == 0:
        alone.save(theirs)
    WORLD.barrier()
    resumed = resumed_copy(alone, "store", "adam", first_number=8 * RANK)
    resumed.load(theirs)
    assert_trains_alike(resumed, alone, range(3, 5))

    resumed.save(path)
    assert b"kvstore_hvd" not in Path(path).read_bytes()
    plain = resumed_copy(resumed, "store", "adam", alone=True, first_number=8 * RANK)
    plain.load(path)
    for actual, expected in zip(plain.train([5]), alone.train([5])):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("way", WITH_FILES)
@pytest.mark.parametrize("in_mid_training", [False, True])
def test_different_files_are_noticed_and_rank_0s_applies(way, in_mid_training, tmp_path):
    ours, alone = pair(way, settings={"momentum": 0.9})
    path = str(tmp_path / "states")
    for model, steps in [(ours, 1 + RANK), (alone, 1)]:
        source = model_of(way, optimizer(momentum=0.9), model is alone)
        for step in range(SIZE):
            source.train([step + 10])
            if step + 1 == steps and not (model is alone and way in LOOPS):
                source.save(path)
            elif step + 1 == steps:
                Path(path).write_bytes(source.holder.get_states(True))
        model.train(range(2 * in_mid_training))
        model.holder.set_states(Path(path).read_bytes()) if model is alone and way in LOOPS else model.load(
            path
        )
    with warnings_of_the_job() as logged:
        assert_trains_alike(ours, alone)
    assert len(logged) == 1 and re.search("loaded different optimizer states.*rank 0's", logged[0])


@pytest.mark.parametrize("way", ["on the store", "Module on the store", "pushes"])
def test_states_that_one_rank_loads_into_the_store_before_the_first_step_reach_all(way, tmp_path):
    ours, alone = pair(way, "adam")
    ours.train(range(3))
    resumed = resumed_copy(ours, way, "adam", first_number=8 * RANK)
    if RANK == SIZE - 1:
        ours.save(str(tmp_path / "states"))
        resumed.load(str(tmp_path / "states"))
    assert_replicas(resumed.train(range(3, 6)), alone.train(range(6)), 1e-4)


def test_a_modules_file_has_states_for_every_device(tmp_path):
    ours = model_of("Module", optimizer("nadam"), contexts=[mx.cpu(0), mx.cpu(1)])
    ours.train([0])
    ours.save(str(tmp_path / "states"))
    states = pickle.loads((tmp_path / "states").read_bytes())
    assert sorted(states) == list(range(12))
    np.testing.assert_array_equal(states[0][0].asnumpy(), states[1][0].asnumpy())


def test_a_new_optimizer_forgets_that_states_were_loaded(tmp_path):
    ours, alone = pair("pushes", settings={"momentum": 0.9})
    source = model_of("pushes", optimizer(momentum=0.9))
    source.train([0])
    if RANK == 0:
        source.save(str(tmp_path / "states"))
        ours.load(str(tmp_path / "states"))
    ours.holder.set_optimizer(optimizer(momentum=0.9, rescale_grad=1 / (BATCH * SIZE)))
    assert_trains_alike(ours, alone)
