"""Random jobs on real controllers: all ranks get the same batches and rings, and nothing starves."""

import itertools
import random
from collections import Counter
from typing import NamedTuple

import pytest

from kvstore_hvd.control.messages import Tuning
from kvstore_hvd.control.operation import CPU, DType, Kind, Signature
from support.cluster import Cluster, signature

SEEDS = 25
MOST_MOVES = 20_000
KINDS = [Kind.ALLREDUCE] * 5 + [Kind.BROADCAST, Kind.ALLGATHER, Kind.REDUCESCATTER, Kind.BARRIER]


class Call(NamedTuple):
    key: object
    process_set: int
    signatures: dict[int, Signature]  # by the ranks that make the call
    failure: str = ""  # a part of the error that all of them must get


class Script:
    """Phases of calls. Each rank makes a phase's calls in its own order, and may then wait for them."""

    def __init__(self, rng, size, features):
        self.rng, self.size, self.features = rng, size, features
        self.sets = {0: tuple(range(size))}
        self.set_ids = itertools.count(1)
        self.habits = {}
        self.phases = []  # the calls, and whether every rank waits for them
        for _ in range(rng.randint(4, 10)):
            event = rng.choice([None, None, *features])
            if event == "sets":
                self.change_sets()
            elif event == "join":
                self.run_out_of_data()
            self.phases.append((self.step(), False))
        if "leave" in features:
            stayers = rng.sample(range(size), rng.randint(1, size - 1))
            self.phases.append(([self.call("extra", 0, stayers, failure="finished without it")], False))

    def call(self, key, process_set, ranks, failure="", **what):
        return Call(key, process_set, dict.fromkeys(ranks, signature(**what)), failure)

    def alone(self, **what):
        self.phases += [([], True), ([self.call("control", 0, self.sets[0], **what)], True)]

    def change_sets(self):
        rng = self.rng
        if len(self.sets) > 2 and rng.random() < 0.6:
            gone = rng.choice(list(self.sets)[1:])
            self.alone(kind=Kind.REMOVE_PROCESS_SET, detail=(gone,))
            straggler = self.sets.pop(gone)[:1]
            self.phases.append(([self.call(0, gone, straggler, failure="was removed")], False))
        for _ in range(2):
            members = tuple(sorted(rng.sample(range(self.size), rng.randint(1, self.size - 1))))
            self.alone(kind=Kind.ADD_PROCESS_SET, detail=members)
            self.sets[next(self.set_ids)] = members

    def run_out_of_data(self):
        steps = [self.rng.randint(0, 3) for _ in range(self.size)]
        for step in range(max(steps)):
            calls = []
            for set_id, members in self.sets.items():
                active = [rank for rank in members if steps[rank] > step]
                calls += [self.call(key, set_id, active, device=key - 1) for key in range(3)]
            self.phases.append((calls, False))
        self.alone(kind=Kind.JOIN)

    def step(self):
        rng, calls = self.rng, []
        for set_id, members in self.sets.items():
            keys = range(4) if "steady" in self.features else rng.choices(range(6), k=rng.randint(1, 7))
            for key in keys:
                if (set_id, key) not in self.habits or rng.random() < 0.15:
                    self.habits[set_id, key] = {
                        "kind": Kind.ALLREDUCE if "steady" in self.features else rng.choice(KINDS),
                        "shape": (rng.choice([1, 8, 64]),),
                        "dtype": rng.choice([DType.float32, DType.float16]),
                        "device": rng.choice([CPU, 0]),
                        "priority": rng.randint(0, 2),
                    }
                calls.append(self.vary(self.call(key, set_id, members, **self.habits[set_id, key])))
        return calls

    def vary(self, call):
        """Change one rank's part of the call, in a way that is allowed or in one that is not."""
        rank = self.rng.choice(list(call.signatures))
        old = call.signatures[rank]
        if not old.tensors or self.rng.random() > 0.2:
            return call
        (tensor,) = old.tensors
        if "mismatch" in self.features and len(call.signatures) > 1 and self.rng.random() < 0.5:
            other = Kind.BROADCAST if old.operation.kind is Kind.ALLREDUCE else Kind.ALLREDUCE
            call.signatures[rank] = self.rng.choice(
                [
                    old._replace(tensors=(tensor._replace(dtype=DType.int8),)),
                    old._replace(operation=old.operation._replace(kind=other)),
                ]
            )
            return call._replace(failure="the ranks disagree")
        if old.operation.kind is Kind.ALLGATHER:
            call.signatures[rank] = old._replace(tensors=(tensor._replace(shape=(3,)),))
        elif old.devices != (CPU,):
            call.signatures[rank] = old._replace(devices=(1,))
        return call


def play(rank, phases, rng, tickets):
    """The script's thread on one rank. It yields wherever it could be held up."""
    for calls, all_wait in phases:
        # Any order will do that keeps the uses of each name in theirs.
        own = [(tag, call) for tag, call in calls if rank.number in call.signatures]
        names = [call[:2] for _, call in own]
        for name in rng.sample(names, len(names)):
            tag, call = own.pop(next(at for at, (_, call) in enumerate(own) if call[:2] == name))
            ticket = rank.submit(call.key, call.signatures[rank.number], call.process_set, tag)
            tickets[rank.number, tag] = ticket
            yield
        if all_wait or rng.random() < 0.6:
            while rank.queue.pending():
                yield
    rank.loop.leaving = True


def run(seed, features, payload):
    rng = random.Random(seed)
    size = rng.randint(2, 6)
    capacity, threshold = rng.choice([0, 1, 2, 3, 70]), rng.choice([0, 64, 2**20])
    cluster = Cluster(size, capacity, payload, threshold, rings=rng.randint(1, 3))
    tags = itertools.count()
    phases = [([(next(tags), c) for c in calls], wait) for calls, wait in Script(rng, size, features).phases]
    tickets = {}
    threads = [play(rank, phases, rng, tickets) for rank in cluster.ranks]
    speeds = [rng.choice([1, 1, 4]) for _ in range(2 * size)]
    for mover in rng.choices(range(2 * size), speeds, k=MOST_MOVES):
        if cluster.ranks[0].controller.stopped:
            break
        cluster.now += 0.01
        if mover < size:
            next(threads[mover], None)
        else:
            cluster.ranks[mover - size].move(cluster.now)
            cluster.finish_round()
        if "retune" in features and rng.random() < 0.01 and cluster.ranks[0].offer is None:
            choice = rng.choice
            tuning = Tuning(choice([0, 64, 2**20]), 1.0, choice([True, False]), choice([1, 2, 4]))
            cluster.ranks[0].controller.propose(tuning._replace(tiered_cpu=choice([True, False])))
    return cluster, dict(call for calls, _ in phases for call in calls), tickets


def check_outcomes(cluster, calls, tickets):
    assert all(rank.controller.stopped for rank in cluster.ranks), "the job hangs"
    assert len(tickets) == sum(len(call.signatures) for call in calls.values())
    for (_, tag), ticket in tickets.items():
        assert ticket.wait(0)
        assert calls[tag].failure in ticket.error() and bool(ticket.error()) == bool(calls[tag].failure)
    assert len(cluster.warnings) <= 1


def check_agreement(cluster, calls):
    members = {0: range(len(cluster.ranks))}
    for batch, _ in cluster.ranks[0].ran:
        if batch.operation.kind is Kind.ADD_PROCESS_SET:
            members[batch.outcome] = batch.operation.detail
    histories = [[ran for ran in rank.ran if not ran.batch.error] for rank in cluster.ranks]
    for pair in itertools.combinations(members[0], 2):
        shared = {set_id for set_id, ranks in members.items() if set(pair) <= set(ranks)}
        ours, theirs = ([ran for ran in histories[r] if ran.batch.process_set in shared] for r in pair)
        assert len(ours) == len(theirs)
        for one, other in zip(ours, theirs):
            assert list(one.batch.entries) == list(other.batch.entries)
            assert (one.batch.rings, one.batch.tiered) == (other.batch.rings, other.batch.tiered)
            assert one.tags == other.tags or not one.tags or not other.tags, "uses were paired wrongly"
    for rank, history in enumerate(histories):
        for batch, tags in history:
            position = members[batch.process_set].index(rank)
            for entry, tag in zip(batch.entries, tags):
                check_entry(entry, calls[tag].signatures[rank], position)


def check_entry(entry, asked, position):
    """A stale cache entry would describe an earlier use."""
    assert entry.operation.kind is asked.operation.kind
    if entry.operation.kind is Kind.ALLGATHER:
        assert entry.rows[position] == asked.tensors[0].shape
    else:
        assert entry.tensors == asked.tensors
    assert (entry.devices[position] if entry.devices else (CPU,)) == (asked.devices or (CPU,))


@pytest.mark.share(0.5)
@pytest.mark.parametrize(
    ("features", "payload"),
    [
        ("", 0),
        ("sets mismatch", 0),
        ("join leave", 0),
        ("sets join leave mismatch retune", 0),
        ("steady retune", 4),
        ("steady sets mismatch", 4),
        ("steady sets join leave", 2),
        ("sets join leave mismatch retune", 1),
        ("sets mismatch retune", 3),
    ],
)
def test_random_jobs_agree_and_end(features, payload):
    seen = Counter()
    for seed in range(SEEDS):
        print("seed", seed)
        cluster, calls, tickets = run(seed, features.split(), payload)
        check_outcomes(cluster, calls, tickets)
        check_agreement(cluster, calls)
        for batch, _ in cluster.ranks[0].ran:
            seen.update(fused=len(batch.entries) > 1, several_rings=batch.rings > 1)
        seen.update(without_rank_0=cluster.ranks[0].controller.hits)
    assert all(seen.values()), seen
