"""Real loops, controllers and queues, wired together in memory. A test decides who moves when."""

import functools
import operator
import pickle
from typing import NamedTuple

from kvstore_hvd._native import Cycle, Pipeline, Queue, Replays
from kvstore_hvd.control.batch import Batch
from kvstore_hvd.control.controller import Controller, Rules
from kvstore_hvd.control.messages import Report, Tuning
from kvstore_hvd.control.names import NAMED, space_prefix
from kvstore_hvd.control.operation import CPU, DType, Kind, Operation, Signature, TensorSpec
from kvstore_hvd.runtime.round_loop import RoundLoop


def signature(shape=(4,), dtype=DType.float32, kind=Kind.ALLREDUCE, device=CPU, priority=0, **operation):
    if kind >= Kind.BARRIER:
        return Signature(Operation(kind, **operation), 0, (), ())
    return Signature(Operation(kind, **operation), priority, (TensorSpec(dtype, shape),), (device,))


def name_of(key, process_set=0):
    return space_prefix(process_set, NAMED) + repr(key).encode()


def over_the_wire(message):
    return pickle.loads(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))


def and_of(offers):
    assert len(set(map(len, offers))) == 1, "the ranks' bit vectors differ in length"
    total = functools.reduce(operator.and_, (int.from_bytes(offer, "little") for offer in offers))
    return total.to_bytes(len(offers[0]), "little")


class Ran(NamedTuple):
    batch: Batch
    tags: list  # of the uses that this rank gave; empty if it stood in


class LoneCycle:
    """A cycle that never sleeps and has no peers, so the result of its round is its own offer."""

    def __init__(self, queue):
        self._cycle = Cycle(queue, Replays(), Pipeline(), None)
        self.round, self.flush = self._cycle.round, self._cycle.flush

    def advance(self, header, standing, _patience, must_attend_rounds):
        return self._cycle.advance(header, standing, 0, must_attend_rounds)


class Rank:
    """A coordinator without a thread, a network or data to move."""

    def __init__(self, number, rules, tuning, negotiate=None):
        self.number = number
        self.queue = Queue()
        self.controller = Controller(number, rules, tuning, self.queue)
        self.offer = None  # set while it waits in a round
        self.ran, self.warnings, self.failed_spaces = [], [], []
        self._now = 0.0
        self.loop = RoundLoop(
            self.controller,
            self.queue,
            LoneCycle(self.queue),
            Replays(),
            negotiate=negotiate,
            execute=self.run,
            before_round=lambda: None,
            on_failed_space=lambda space, failure: self.failed_spaces.append((space, failure.message)),
            warn=self.warnings.append,
            clock=lambda: self._now,
        )

    def submit(self, key, what, process_set=0, tag=0, space=NAMED):
        return self.queue.submit(space_prefix(process_set, space), key, what.encode(), b"", 0, tag)

    def move(self, now):
        """Enter a round if there is a reason to. Once in one, the offer stands whatever else comes."""
        self._now = now
        if self.offer is None:
            self.offer = self.loop.hold_round()

    def run(self, runs):
        for batch in runs:
            tags = []
            if not batch.absent >> self.number & 1:
                transfer = self.queue.take(batch.bits or batch.names)
                tags = [tag for tag, _, _ in transfer.uses()]
                transfer.finish(batch.error)
            self.ran.append(Ran(batch, tags))


class Cluster:
    def __init__(self, size, capacity=64, payload=0, threshold=2**20, rings=1):
        rules, tuning = Rules(size, capacity, payload), Tuning(threshold, rings=rings)
        self.ranks = [Rank(number, rules, tuning, self._negotiate) for number in range(size)]
        self.now = 0.0
        self.requests = self.negotiations = 0  # that reached rank 0

    @property
    def warnings(self):
        return [warning for rank in self.ranks for warning in rank.warnings]

    def submit(self, key, what, process_set=0, ranks=None, space=NAMED):
        chosen = self.ranks if ranks is None else [self.ranks[number] for number in ranks]
        return [rank.submit(key, what, process_set, space=space) for rank in chosen]

    def finish_round(self):
        """Only a round that all ranks have entered can end."""
        if any(rank.offer is None for rank in self.ranks):
            return
        self._agreed = and_of([rank.offer for rank in self.ranks])
        self._reports, self._decision = [], None
        self._follow_round()

    def _follow_round(self):
        # Backwards, so that rank 0 comes last and finds all reports.
        for rank in reversed(self.ranks):
            if rank.offer is not None:
                rank.offer = None
                rank.loop.follow(self._agreed)

    def _negotiate(self, report, decide):
        """Where a real rank would wait for the others' reports, this one runs the others."""
        self._reports.insert(0, over_the_wire(report))
        if len(self._reports) == len(self.ranks):
            # Through leaders, as on hosts of two ranks.
            hosts = [self._reports[at : at + 2] for at in range(0, len(self.ranks), 2)]
            report = Report.merged([over_the_wire(Report.merged(host)) for host in hosts])
            self._decision = decide(report)
            self.negotiations += 1
            self.requests += len(report.requests)
        self._follow_round()
        assert self._decision is not None, "some rank did not negotiate"
        return over_the_wire(self._decision)

    def settle(self, seconds=0.0):
        """Let all ranks move for long enough to do whatever can be done, while this much time passes."""
        moves = 20
        for _ in range(moves):
            self.now += seconds / moves
            for rank in self.ranks:
                rank.move(self.now)
            self.finish_round()
