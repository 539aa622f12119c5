"""The tiers of every layout, carried out on paper: each rank must end with each rank's part once."""

from collections import Counter
from types import SimpleNamespace

import pytest

from kvstore_hvd.backends.group import Group
from kvstore_hvd.backends.tiers import Step, flat_tiers, host_tiers, sized_tiers, steps
from kvstore_hvd.runtime.autotune import initial_tuning
from kvstore_hvd.settings import Settings

ELEMENTS = 48


def groups(host_of):
    """Each rank's view of a job; `host_of` has a letter for each rank."""
    size = len(host_of)
    return [Group(0, SimpleNamespace(rank=rank, size=size), range(size), host_of) for rank in range(size)]


def allreduce_on_paper(tiers_by_rank):
    """For each rank and element, how often each rank's value is in the result."""
    held = [{element: Counter([rank]) for element in range(ELEMENTS)} for rank in range(len(tiers_by_rank))]
    (depth,) = set(map(len, tiers_by_rank))
    for step, index in steps(depth):
        before = list(held)
        for rank, tiers in enumerate(tiers_by_rank):
            peers, owners, _ = tiers[index]
            assert all(tiers_by_rank[peer][index] == tiers[index] for peer in peers)
            if step is Step.ALLGATHER:
                held[rank] = {element: total for peer in peers for element, total in before[peer].items()}
                continue
            elements, position = sorted(before[rank]), peers.index(rank)
            if step is Step.REDUCE_SCATTER:
                elements = elements[position::owners] if position < owners else []
            held[rank] = {each: sum((before[peer][each] for peer in peers), Counter()) for each in elements}
    return held


def assert_sums(tiers_by_rank):
    ranks = range(len(tiers_by_rank))
    for held in allreduce_on_paper(tiers_by_rank):
        assert held == {element: Counter(ranks) for element in range(ELEMENTS)}


@pytest.mark.parametrize("host_of", ["a", "aaa", "abc", "aabb", "abab", "aaab", "abbb", "aaabbcccc"])
def test_host_tiers_sum_every_rank_once(host_of):
    assert_sums([host_tiers(group) for group in groups(host_of)])


@pytest.mark.parametrize("host_of", ["aaaaaaaaaaaa", "aaaabbbbcccc", "abcabcabcabc", "aaaaabbbbbbb"])
@pytest.mark.parametrize("sizes", [(12,), (4, 3), (2, 2, 3), (1, 6, 1, 2)])
def test_sized_tiers_sum_every_rank_once(host_of, sizes):
    assert_sums([sized_tiers(group, sizes) for group in groups(host_of)])


def test_the_first_tier_stays_within_the_host_however_ranks_are_placed():
    group = groups("abababab")[3]
    assert [tier.peers for tier in host_tiers(group)] == [(1, 3, 5, 7), (2, 3)]
    assert [tier.peers for tier in sized_tiers(group, (2, 2, 2))] == [(1, 3), (3, 7), (2, 3)]


def test_a_process_set_that_the_sizes_do_not_fit_is_flat():
    group = groups("aab")[0]
    assert sized_tiers(group, (2, 2)) == flat_tiers(group)


@pytest.mark.parametrize(
    ("variables", "threshold", "tiered_cpu", "tiered_gpu"),
    [
        ({}, 1000, True, False),
        ({"HOROVOD_TORUS_ALLREDUCE": "1"}, 3 * 384, True, True),
        ({"HOROVOD_ALLREDUCE_MODE": "1"}, 3 * 384, True, True),
        ({"DDL_OPTIONS": "-mode b:3x2"}, 2 * 768, True, True),
        ({"HOROVOD_ALLREDUCE_MODE": "7"}, 1000, False, False),
        ({"HOROVOD_ALLREDUCE_MODE": "1", "HOROVOD_HIERARCHICAL_ALLREDUCE": "1"}, 1000, False, False),
    ],
)
def test_a_mode_chooses_tiers_and_rounds_the_threshold(variables, threshold, tiered_cpu, tiered_gpu):
    settings = Settings.from_environment({"HOROVOD_FUSION_THRESHOLD": "1000", **variables})
    tuning = initial_tuning(settings, groups("aaabbb")[0])
    assert tuning.fusion_threshold == threshold
    assert (tuning.tiered_cpu, tuning.tiered_gpu) == (tiered_cpu, tiered_gpu)
