"""The schedules between hosts, in the simulator."""

import gc
from types import SimpleNamespace

import pytest

from kvstore_hvd import _native
from kvstore_hvd.backends.group import Group
from kvstore_hvd.backends.host_route import piece_bytes
from kvstore_hvd.backends.tiers import host_tiers, sized_tiers
from support.sample import LONG
from support.schedules import Simulation, Sum, broadcast_schedules, flat_schedules

KIB = 1024
LARGE = [pytest.param(size, marks=LONG) for size in (1000, 2049, 4095)]


@pytest.fixture(autouse=True)
def _no_collections():
    """A large job is millions of tuples, which the collector would scan again and again."""
    gc.disable()
    yield
    gc.enable()


def everyone(size):
    return (1 << size) - 1


def load(messages, run):
    """The most that any rank sends, or receives, as a multiple of the piece."""
    return max(sum(length for length, _ in each) for each in messages) / run.length


def check_sums(size, lengths):
    results = {Simulation(flat_schedules(size, nbytes)).result() for nbytes in lengths}
    sharing = Simulation(flat_schedules(size, 0, shares=True))
    total = sharing.result()
    assert results == {total}, "the order of the sums depends on the size"
    assert total.ranks == everyone(size)
    owners = _native.owners_of_parts(size)
    assert sharing.at_turn == {rank: ((part, part + 1), total) for part, rank in enumerate(owners)}


def test_every_element_is_summed_in_one_order_whatever_the_size_of_its_piece():
    for size in [*range(1, 28), 41, 75]:
        check_sums(size, [8, *(33 * KIB << doublings for doublings in range(size.bit_length()))])


@pytest.mark.parametrize("size", [257, *LARGE, pytest.param(4096, marks=LONG)])
def test_that_holds_in_large_jobs(size):
    check_sums(size, [piece_bytes(size), 8])


@pytest.mark.parametrize("size", [*range(2, 20), 24, 33, 64, 100, 512, *LARGE, 4096])
def test_a_long_sum_loads_no_link_much_beyond_the_limit_and_in_large_messages(size):
    nbytes = piece_bytes(size)
    run, limit = Simulation(flat_schedules(size, nbytes)), 2 * (size - 1) / size
    assert run.result().ranks == everyone(size)
    allowed = 1.04 if size <= 8 or size & (size - 1) == 0 else 1.14
    assert max(load(run.sent, run), load(run.received, run)) <= allowed * limit
    assert min(length for each in run.sent for length, _ in each) * nbytes / run.length >= 32 * KIB


@pytest.mark.parametrize("size", [2, 8, 16, 64, 1024])
def test_a_short_sum_takes_one_message_for_each_doubling(size):
    assert {len(each) for each in Simulation(flat_schedules(size, 4 * KIB)).sent} == {size.bit_length() - 1}


@pytest.mark.parametrize(("size", "saving"), [(2, 12), (8, 8), (64, 5), (512, 4)])
def test_2bit_saves_bytes_at_any_size(size, saving):
    run = Simulation(flat_schedules(size, piece_bytes(size)))
    bits = max(sum(length * (2 * summands).bit_length() for length, summands in each) for each in run.sent)
    assert 32 * 2 * (size - 1) / size / (bits / run.length) >= saving


@pytest.mark.parametrize("nbytes", [8, 2**20])
def test_a_broadcast_reaches_each_rank_once(nbytes):
    for size in [*range(1, 12), 100, 1025]:
        for root in {0, size // 2, size - 1}:
            run = Simulation(broadcast_schedules(size, root, nbytes), lambda rank: Sum(1 << rank, rank))
            assert run.result() == (1 << root, root)
            assert [len(each) for each in run.received] == [rank != root for rank in range(size)]
            assert load(run.sent, run) <= (1 if nbytes > 8 and size <= 8 else 2)


@pytest.mark.parametrize(
    ("host_of", "sizes"),
    [("aaab", ()), ("aabbccc", ()), ("aaabbcccc", ()), ("abcdefghi" * 2, ()), ("a" * 12, (2, 2, 3))],
)
def test_tiers_above_the_last_without_shared_memory(host_of, sizes):
    size = len(host_of)
    groups = [Group(0, SimpleNamespace(rank=rank, size=size), range(size), host_of) for rank in range(size)]
    tiers = [
        [(peers, peers.index(rank), *rest) for peers, *rest in sized_tiers(g, sizes) if sizes]
        or [(peers, peers.index(rank), *rest) for peers, *rest in host_tiers(g)]
        for rank, g in enumerate(groups)
    ]
    (result,) = {
        Simulation([_native.sum_schedule(own, (1, size), nbytes, False) for own in tiers]).result()
        for nbytes in (8, 2**17, 2**21)
    }
    assert result.ranks == everyone(size)
