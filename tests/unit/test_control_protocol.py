"""The cache, rings, joins and the fixed payload, on real controllers that are wired together in memory."""

import pytest

from kvstore_hvd.control.messages import Report, Tuning
from kvstore_hvd.control.operation import Kind, Reduction
from kvstore_hvd.control.payload import PATIENCE_SECONDS
from support.cluster import Cluster, name_of, over_the_wire, signature

TENSOR = signature()
JOIN = signature(kind=Kind.JOIN)


def succeeded(tickets):
    return all(ticket.wait(0) and not ticket.error() for ticket in tickets)


def requests_for(cluster, keys, what=TENSOR, **where):
    """Runs one step, and returns how many requests rank 0 got."""
    before = cluster.requests
    tickets = [ticket for key in keys for ticket in cluster.submit(key, what, **where)]
    cluster.settle()
    assert succeeded(tickets)
    return cluster.requests - before


def test_the_steady_state_needs_no_negotiation_and_reuses_its_batch():
    cluster = Cluster(3)
    assert [requests_for(cluster, "abc") for _ in range(3)] == [3, 0, 0]
    assert cluster.negotiations == 1
    _, second, third = cluster.ranks[1].ran
    assert second.batch is third.batch


def test_the_least_recently_used_entry_goes_first():
    cluster = Cluster(2, capacity=2)
    assert [requests_for(cluster, key) for key in "abacabc"] == [1, 1, 0, 1, 0, 1, 1]


def test_capacity_0_negotiates_every_use():
    cluster = Cluster(2, capacity=0)
    assert [requests_for(cluster, "ab") for _ in range(3)] == [2, 2, 2]


def test_a_change_on_one_rank_invalidates_only_that_entry_everywhere():
    cluster = Cluster(3)
    requests_for(cluster, "ab")
    tickets = cluster.submit("a", TENSOR, ranks=[0, 1]) + cluster.submit("a", signature((5,)), ranks=[2])
    cluster.settle()
    assert all("(4,) on ranks 0, 1 but (5,) on rank 2" in ticket.error() for ticket in tickets)
    assert [requests_for(cluster, key) for key in "baa"] == [0, 1, 0]


def test_an_idle_rank_holds_no_rounds():
    cluster = Cluster(2)
    requests_for(cluster, "a")
    # Without ending any round, which would clear the offers of ranks that had entered one.
    for rank in cluster.ranks:
        rank.move(cluster.now)
    assert [rank.offer for rank in cluster.ranks] == [None, None]


def test_a_new_tuning_replaces_the_plans_that_were_kept():
    cluster = Cluster(2)
    for _ in range(2):
        requests_for(cluster, "abc")
    cluster.ranks[0].controller.propose(Tuning(0, tiered_cpu=False))
    for _ in range(2):
        requests_for(cluster, "abc")
    for rank in cluster.ranks:
        assert [(len(ran.batch.entries), ran.batch.tiered) for ran in rank.ran[-3:]] == [(1, False)] * 3


@pytest.mark.parametrize(("reduction", "divisor"), [(Reduction.AVERAGE, 3), (Reduction.AVERAGE_OF_ACTIVE, 2)])
def test_a_joined_rank_stands_in_from_the_cache(reduction, divisor):
    cluster = Cluster(3)
    requests_for(cluster, "a", what := signature(reduction=reduction))
    cluster.submit("join", JOIN, ranks=[1])
    requests_for(cluster, "b", ranks=[0, 2])
    assert [requests_for(cluster, "a", what, ranks=[0, 2]) for _ in range(2)] == [1, 0]
    assert cluster.ranks[1].ran[-1].batch.divisor == divisor


def test_a_use_that_was_open_when_its_rank_joined_leaves_no_bit_to_wait_for():
    cluster = Cluster(2)
    cluster.submit("a", TENSOR, ranks=[1])
    cluster.submit("join", JOIN, ranks=[1])
    requests_for(cluster, "b", ranks=[0])
    assert [requests_for(cluster, "a", ranks=[0]) for _ in range(3)] == [1, 1, 0]


def test_a_report_carries_each_mask_once():
    requests = [(name_of(key), TENSOR.encode(), "") for key in range(100)]
    report = Report(dict.fromkeys(requests, 1 << 4095), {3: frozenset([b"x"])}, payload_problem="why")
    assert over_the_wire(report) == report
    assert len(report.__getstate__()["requests"]) == 1


def test_requests_merge_although_each_rank_has_another_gpu():
    cluster = Cluster(4)
    for rank in cluster.ranks:
        rank.submit("a", signature(device=rank.number))
        rank.submit("b", signature(device=rank.number or 7))
    cluster.settle()
    assert cluster.requests == 3
    assert [ran.batch.devices for ran in cluster.ranks[3].ran] == [
        ((0,), (1,), (2,), (3,)),
        ((7,), (1,), (2,), (3,)),
    ]


def test_the_right_payload_sends_no_request_while_other_operations_go_on():
    cluster = Cluster(3, payload=3)
    for _ in range(3):
        tickets = cluster.submit("a", TENSOR) + cluster.submit("b", TENSOR, ranks=[0, 1])
        requests_for(cluster, ["root"], signature(kind=Kind.BROADCAST))
        assert not any(ticket.wait(0) for ticket in tickets)
        cluster.submit("b", TENSOR, ranks=[2])
        assert requests_for(cluster, "c") == 0
        assert succeeded(tickets)
    assert not cluster.warnings


def test_a_payload_on_gpus_asks_once_to_learn_the_devices():
    cluster = Cluster(2, payload=2)
    for _ in range(3):
        for rank in cluster.ranks:
            for key in "ab":
                rank.submit(key, signature(device=rank.number))
        cluster.settle()
    assert cluster.negotiations == 1
    assert [ran.batch.devices for ran in cluster.ranks[1].ran] == [((0,), (1,))] * 3


@pytest.mark.parametrize("device", [-1, 0])
def test_a_slow_rank_does_not_end_the_payload(device):
    cluster = Cluster(3, payload=1)
    # As outsiders, all ranks keep holding rounds.
    for members in ((0,), (1,)):
        requests_for(cluster, ["add"], signature(kind=Kind.ADD_PROCESS_SET, detail=members))
    cluster.submit("a", signature(device=device), ranks=[0, 1])
    cluster.settle(5 * PATIENCE_SECONDS)
    cluster.now += PATIENCE_SECONDS
    requests_for(cluster, "a", signature(device=device), ranks=[2])
    assert requests_for(cluster, "b", signature(device=device)) == 0
    assert not cluster.warnings


@pytest.mark.parametrize("count", [2, 5])
def test_a_wrong_payload_warns_once_and_goes_on_with_the_cache(count):
    cluster = Cluster(3, payload=count)
    requests_for(cluster, ["add"], signature(kind=Kind.ADD_PROCESS_SET, detail=(0,)))
    tickets = [ticket for key in "abc" for ticket in cluster.submit(key, TENSOR)]
    cluster.settle(2 * PATIENCE_SECONDS)
    assert succeeded(tickets)
    assert requests_for(cluster, "abc") == 0
    (warning,) = cluster.warnings
    assert f"HOROVOD_FIXED_PAYLOAD={count} does not fit" in warning and "had 3 ready" in warning


@pytest.mark.parametrize("cached", [False, True])
def test_a_payload_that_one_rank_never_starts_ends_in_the_mismatch_error(cached):
    cluster, broadcast = Cluster(2, payload=1), signature(kind=Kind.BROADCAST)
    if cached:
        requests_for(cluster, "a", broadcast)
    tickets = cluster.submit("a", TENSOR, ranks=[0]) + cluster.submit("a", broadcast, ranks=[1])
    cluster.settle(4 * PATIENCE_SECONDS)
    assert all("allreduce on rank 0 but broadcast on rank 1" in ticket.error() for ticket in tickets)


def test_a_payload_whose_tensors_all_failed_on_one_rank_fails_on_the_others():
    cluster = Cluster(2, payload=1)
    (ticket,) = cluster.submit("a", TENSOR, ranks=[0])
    cluster.submit("a", TENSOR, ranks=[1])
    failing = cluster.ranks[1]
    failing.controller.submit([(*miss[:2], "an earlier op failed") for miss in failing.queue.misses()], 0)
    cluster.settle(2 * PATIENCE_SECONDS)
    assert "on rank 1, an earlier op failed" in ticket.error()
