"""A signal's handler, or the exception that it raises, may cut into the script's handling of a vote."""

import pickle
import sys
from unittest import mock

import mxnet as mx
import numpy as np
import pytest

import kvstore_hvd as hvd
from kvstore_hvd.training import voting
from support.training import RANK, SIZE
from support.ways import assert_trains_alike, pair, rows_of, warm_up

hvd.init()


def steady_pair():
    """After step 5, whose forecast has come true and whose votes are not counted yet."""
    ours, alone = pair("store", "sgd", {"momentum": 0.9})
    warm_up(ours, alone)
    return ours, alone


def momenta_of(model, path):
    model.save(str(path))
    states, _ = pickle.loads(path.read_bytes())
    return np.concatenate([states[key].asnumpy().ravel() for key in sorted(states)])


def test_a_handler_may_save_the_states_at_any_line_of_a_vote(tmp_path):
    ours, alone = steady_pair()
    expected, saved = momenta_of(alone, tmp_path / "alone"), []

    def handler(frame, _event, _argument):
        if frame.f_code.co_filename != voting.__file__:
            return None
        saved.append(momenta_of(ours, tmp_path / "ours"))
        return handler

    sys.settrace(handler if RANK == 0 else None)
    try:
        ours.step(rows_of(6, RANK))
    finally:
        sys.settrace(None)
    alone.train([6])
    assert saved or RANK > 0
    for each in saved:
        np.testing.assert_allclose(each, expected, atol=1e-5)
    assert_trains_alike(ours, alone, [7])


def test_after_an_interrupted_count_the_states_can_be_saved_and_no_step_hangs(tmp_path):
    ours, alone = steady_pair()
    if RANK == 0:
        with (
            mock.patch.object(voting.Voter, "count", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            ours.step(rows_of(6, RANK))
    saved = momenta_of(ours, tmp_path / "ours")
    np.testing.assert_allclose(saved, momenta_of(alone, tmp_path / "alone"), atol=1e-5)
    if SIZE == 1:
        assert_trains_alike(ours, alone, [6, 7])
    else:
        with pytest.raises(mx.MXNetError, match="has cut into a step of trainer"):
            ours.train([6, 7])
