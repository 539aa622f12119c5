"""Every mode of the control plane and the data path. Run on 4 ranks, on two hosts."""

import os
from unittest import mock

import numpy as np
import pytest

import kvstore_hvd as hvd
from kvstore_hvd.control import payload
from kvstore_hvd.runtime import control_plane
from support.reinit import initialized
from support.sums import KIB, assert_sum, check_sums, values

RANKS = range(4)
PAIRS = [(0, 1), (2, 3)]

ONE_STAGE = {"HOROVOD_TWO_STAGE_LOOP": 0}
TORUS = {"HOROVOD_TORUS_ALLREDUCE": 1}
HIERARCHICAL = {"HOROVOD_HIERARCHICAL_ALLREDUCE": 1, "HOROVOD_HIERARCHICAL_ALLGATHER": 1}
DDL = {"DDL_OPTIONS": "-mode b:2x2"}
TUNING = {"HOROVOD_AUTOTUNE": 1, "HOROVOD_AUTOTUNE_WARMUP_SAMPLES": 0, "HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE": 1}

# The variables, the ranks that are summed first (None for those of each host), and the one warning.
MODES = {
    "default": ({}, None, ""),
    "torus": (TORUS | ONE_STAGE | {"HOROVOD_CACHE_CAPACITY": 2}, None, ""),
    "mode 1": (TORUS | {"HOROVOD_ALLREDUCE_MODE": 1, "KVSTORE_HVD_SHARED_MEMORY": 0}, None, ""),
    "hierarchical": (HIERARCHICAL | {"HOROVOD_FIXED_PAYLOAD": 1}, None, "HOROVOD_FIXED_PAYLOAD=1 does not"),
    "ddl": (DDL | {"HOROVOD_TWO_STAGE_LOOP": 1, "HOROVOD_FUSION_THRESHOLD": 1000}, PAIRS, ""),
    "invalid": ({"HOROVOD_ALLREDUCE_MODE": 2}, PAIRS, "HOROVOD_ALLREDUCE_MODE=2 is neither"),
    "conflicting": (TORUS | HIERARCHICAL | ONE_STAGE, PAIRS, "conflict"),
}


@pytest.fixture
def hosts(world):
    names = world.allgather(os.environ["KVSTORE_TEST_HOST"])
    assert len(names) == len(RANKS) and len(set(names)) == 2
    return [tuple(rank for rank in RANKS if names[rank] == name) for name in dict.fromkeys(names)]


def step(count):
    """Each rank starts with another tensor."""
    rank = hvd.rank()
    keys = np.roll(range(count), rank).tolist()
    for handle in [hvd.allreduce_async(values(rank, 100 + key), name=key, op=hvd.Sum) for key in keys]:
        assert_sum(handle.wait(), RANKS)


def check_other_collectives():
    rank = hvd.rank()
    np.testing.assert_array_equal(hvd.broadcast(values(rank, 50), 3), values(3, 50))
    for unit in (1, 50_000):
        gathered = hvd.allgather(values(rank, rank * unit), name="rows")
        np.testing.assert_array_equal(gathered, np.concatenate([values(each, each * unit) for each in RANKS]))
    np.testing.assert_array_equal(hvd.alltoall(values(rank, 4)), [values(each, 4)[rank] for each in RANKS])
    shard = hvd.reducescatter(values(rank, 8, "int32"), op=hvd.Sum)
    np.testing.assert_array_equal(shard, sum(values(each, 8, "int32") for each in RANKS)[2 * rank :][:2])
    hvd.barrier()


def check_mismatch_between_hosts(hosts):
    hvd.allreduce(np.ones(3), name="cached")
    with pytest.raises(hvd.CollectiveError, match=r"'cached'.*\(3,\) on ranks 0.* but \(4,\) on rank.*3"):
        hvd.allreduce(np.ones(3 if hvd.rank() in hosts[0] else 4), name="cached")


def check_overlapping_sets_and_join():
    rank = hvd.rank()
    sets = [hvd.add_process_set(ranks) for ranks in ([0, 1, 3], [1, 2, 3])]
    own = [each for each in sets[:: 1 if rank == 1 else -1] if each.included()]
    handles = [hvd.allreduce_async(values(rank, 200_000), op=hvd.Sum, process_set=each) for each in own]
    for handle, each in zip(handles, own):
        assert_sum(handle.wait(), each.ranks)
    hvd.remove_process_set(sets[0])
    for turn in range(rank):
        assert_sum(hvd.allreduce(values(rank, 9000), name="uneven", op=hvd.Sum), RANKS[turn + 1 :])
    assert hvd.join() == 3


@pytest.mark.parametrize("mode", MODES)
def test_mode(mode, hosts, world):
    variables, summed_first, warning = MODES[mode]
    with initialized(variables) as warnings:
        # Rounding shows the order of a float sum, and so the tiers that it took.
        expected = sum(sum(values(rank, 5000) for rank in ranks) for ranks in summed_first or hosts)
        np.testing.assert_array_equal(hvd.allreduce(values(hvd.rank(), 5000), op=hvd.Sum), expected)
        assert len(set(hvd.allgather_object(check_sums([128, 16 * KIB, 512 * KIB])))) == 1
        check_other_collectives()
        check_mismatch_between_hosts(hosts)
        check_overlapping_sets_and_join()
    assert len(warnings) == (bool(warning) and world.rank == 0), warnings
    assert all(warning in each for each in warnings), warnings


@pytest.mark.parametrize("variables", [{}, ONE_STAGE])
def test_with_two_stages_only_leaders_report_to_rank_0(variables, hosts, world):
    gather = mock.patch.object(control_plane, "gather_objects", wraps=control_plane.gather_objects)
    circles = set()
    with initialized(variables), gather as spy:
        step(2)
        for (comm, _), _ in spy.call_args_list:
            circles.add(tuple(comm.Get_group().Translate_ranks(None, world.Get_group())))
    expected = [tuple(RANKS)] if variables else [*hosts, tuple(host[0] for host in hosts)]
    assert circles == {circle for circle in expected if world.rank in circle and len(circle) > 1}


@pytest.mark.parametrize("variables", [TUNING, ONE_STAGE | DDL])
def test_the_right_payload_sends_no_request_to_rank_0(variables, monkeypatch):
    monkeypatch.setattr(payload, "PATIENCE_SECONDS", 60)
    with initialized(variables | {"HOROVOD_FIXED_PAYLOAD": 5}) as warnings:
        for _ in range(30):
            step(5)
        assert hvd.stats()["cache_hit_rate"] == 1
        check_other_collectives()
        step(5)
    assert not warnings


@pytest.mark.parametrize(("count", "metric"), [(161, False), (3, False), (5, True)])
def test_a_wrong_payload_or_a_lone_metric_gives_one_warning(count, metric, world, monkeypatch):
    monkeypatch.setattr(payload, "PATIENCE_SECONDS", 0.3)
    with initialized({"HOROVOD_FIXED_PAYLOAD": count}) as warnings:
        # Ranks outside a process set hold rounds all the time, and must lose patience all the same.
        for ranks in PAIRS:
            hvd.add_process_set(ranks)
        for _ in range(3):
            step(5)
            if metric:
                assert hvd.allreduce(np.array([world.rank * 2.0]), name="loss") == 3
    assert len(warnings) == (world.rank == 0), warnings
    assert all(f"HOROVOD_FIXED_PAYLOAD={count} does not fit" in each for each in warnings)
