"""One rank's side of the protocol, as a state machine.

A round is an AND, over all ranks, of a header and a vector of cache bits. The bits that survive are
ready everywhere and run. If any rank has cleared the header's quiet bit, a negotiation follows: the
ranks' reports are merged, rank 0 decides, and all apply its decision. Whatever shapes a batch follows
from those two results alone, never from a rank's own timing.

A failure in the name space of a store or trainer is final. One decision tells all ranks of it, and from
then on each ends its own operations there without asking the others.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple, Protocol

from kvstore_hvd.control import checks
from kvstore_hvd.control.arbiter import Arbiter
from kvstore_hvd.control.batch import Batch, Entry, Failure
from kvstore_hvd.control.cache import ResponseCache
from kvstore_hvd.control.messages import Decision, Report, Request, Tuning
from kvstore_hvd.control.names import GLOBAL_SET, final_space_of, mask_of, process_set_of
from kvstore_hvd.control.operation import Kind, decode_signature
from kvstore_hvd.control.payload import HEADER_BYTES, FixedPayload, Verdict, is_payload
from kvstore_hvd.control.planner import Planner

_QUIET = (1).to_bytes(8, "little")
_HAS_NEWS = bytes(8)


class CacheBits(Protocol):
    """The queue, which turns ready uses into bits."""

    def bind(self, name: bytes, bit: int, /) -> None: ...
    def unbind(self, bit: int, /) -> None: ...


class Rules(NamedTuple):
    """What stays the same for a whole job."""

    size: int
    cache_capacity: int
    fixed_payload: int = 0
    fuse_groups: bool = True
    default_gpu: Callable[[int], int] = lambda rank: 0  # where a rank that has used none stands in


class Controller:
    def __init__(self, rank: int, rules: Rules, tuning: Tuning, queue: CacheBits) -> None:
        self.rank = rank
        self.tuning = tuning
        self.sets = {GLOBAL_SET: (1 << rules.size) - 1}  # the members of each, as a mask
        self.failed_spaces: dict[bytes, Failure] = {}  # by prefix; the runtime removes those out of use
        self.stopped = False
        self.hits = self.misses = self.evictions = 0
        self._rules = rules
        self._queue = queue
        self._cache = ResponseCache(rules.cache_capacity)
        self._planner = Planner(self._cache, self.sets, tuning)
        self._arbiter = Arbiter(rules.default_gpu, rules.fuse_groups) if rank == 0 else None
        self._payload = FixedPayload(rules.fixed_payload, rank) if rules.fixed_payload else None
        self._payload_plan: tuple[object, list[Batch]] = None, []
        self._news = Report()
        self._unanswered: dict[bytes, Request] = {}  # by name
        self._refused: list[Request] = []  # in failed name spaces, and not yet ended
        self._left_to_do: frozenset[bytes] | None = None
        self._after_join: list[Request] | None = None  # a list while this rank has joined
        self._outsider = False  # of some process set
        self._next_set = GLOBAL_SET + 1
        self._standing_bits = 0
        self.standing = b""  # the bits of the entries that do not wait for this rank

    # What the rank wants.

    def submit(self, requests: list[Request], now: float) -> None:
        """Call this whenever `patience` has run out, too."""
        if self.failed_spaces:
            requests = self._refuse(requests, self.failed_spaces)
        if self._after_join is not None:
            self._after_join += requests  # from other threads; this rank is standing in
            return
        if self._payload:
            requests = self._payload.hold(requests, now)
            self._news.payload_problem = self._news.payload_problem or self._payload.problem(now)
            self._news.overdue |= self._payload.overdue(now)
        self._ask(requests)

    def leave(self, left_to_do: Iterable[bytes]) -> None:
        """This rank will submit nothing more. Call it again as the names that it has pending dwindle."""
        names = frozenset(left_to_do)
        if names != self._left_to_do:
            self._left_to_do = self._news.leaving[self.rank] = names

    def fail(self, space: bytes, message: str) -> None:
        """Propose that a name space fail. From now on this rank offers nothing there that could run."""
        if space in self.failed_spaces:
            return
        self._news.failed_spaces.setdefault(space, Failure(message, ranks=1 << self.rank))
        for name, bit in self._cache.bit_of.items():
            if final_space_of(name) == space:
                self._queue.unbind(bit)
        if self._payload:
            self._ask(self._payload.withdraw({space}))

    def refusals(self) -> list[Batch]:
        """The batches that end this rank's requests in failed name spaces. They need no other rank."""
        if not self._refused:
            return []
        refused, self._refused = self._refused, []
        entries = []
        for name, signature, _ in refused:
            operation, cause = decode_signature(signature).operation, self.failed_spaces[final_space_of(name)]
            entries.append(checks.failed_entry(name, operation, cause, absent=~(1 << self.rank)))
        return self._runs(self._planner.for_entries(entries))

    def propose(self, tuning: Tuning) -> None:
        self._news.tuning = tuning

    def _ask(self, requests: list[Request]) -> None:
        self._news.requests.update(dict.fromkeys(requests, 1 << self.rank))
        self._unanswered.update({request[0]: request for request in requests})
        if any(decode_signature(signature).operation.kind is Kind.JOIN for _, signature, _ in requests):
            self._after_join = []

    # When to hold a round.

    @property
    def has_news(self) -> bool:
        """Whether to hold a round at once."""
        return bool(self._news) or bool(self._payload and self._payload.newly_full)

    @property
    def proposes_failure(self) -> bool:
        return bool(self._news.failed_spaces)

    @property
    def must_attend_rounds(self) -> bool:
        """Whether others may need this rank in a round although it has no cache bit to offer."""
        waiting = bool(self._unanswered) or bool(self._payload and self._payload.is_full)
        return waiting or self._outsider or self._left_to_do is not None

    def patience(self, now: float) -> float:
        return self._payload.patience(now) if self._payload else math.inf

    def header(self) -> bytes:
        flags = _HAS_NEWS if self._news else _QUIET
        return flags + self._payload.offer() if self._payload else flags

    # What the ranks have agreed.

    def on_replayed(self, last_uses: bytes) -> None:
        """Rounds that ran without Python count for the cache's order too, or the ranks' caches would part."""
        self._cache.touch_in_order(last_uses)

    def on_round(self, agreed: bytes) -> tuple[list[Batch], bool]:
        """The batches to take from the queue before anything else, and whether a negotiation follows."""
        start = 8 + HEADER_BYTES if self._payload else 8
        batches = self._planner.for_bits(agreed[start:])
        if self._payload:
            batches = batches + self._settle_payload(self._payload, agreed[8:start])
        runs = self._runs(batches)
        for batch in runs:
            self.hits += len(batch.entries)
        return runs, not agreed[0]

    def report(self) -> Report:
        news, self._news = self._news, Report()
        news.set_gpu_aside()
        return news

    def decide(self, report: Report) -> Decision:
        assert self._arbiter, "only rank 0 decides"
        decision = self._arbiter.decide(report, self.sets, self._cache.bit_of)
        if not (decision.warning and self._payload):
            return decision._replace(warning="")
        return decision._replace(
            warning=f"HOROVOD_FIXED_PAYLOAD={self._payload.count} does not fit this job: {decision.warning}. "
            "Going on without it. Set it to the number of allreduces in each step, or unset it."
        )

    def apply(self, decision: Decision) -> list[Batch]:
        if decision.tuning:
            self.tuning = decision.tuning
            self._planner.retune(self.tuning)
            self._payload_plan = None, []
        if decision.failed_spaces:
            self._fail_spaces(decision.failed_spaces)
        if decision.end_payload and self._payload:
            self._ask(self._payload.release())
            self._payload = None
        caching = self.tuning.cache and self._cache.capacity > 0
        self._update_cache(
            list(self._cache.bit_of) if decision.clear_cache or not caching else decision.evicted,
            [entry for entry in decision.entries if caching and decision.may_cache and self._recurs(entry)],
        )
        runs = self._runs(self._planner.for_entries(decision.entries))
        for batch in runs:
            if not batch.absent >> self.rank & 1:
                for entry in batch.entries:
                    del self._unanswered[entry.name]
                self.misses += len(batch.entries)
            self._follow(batch)
        self.stopped = decision.stop
        return self.refusals() + runs

    def _fail_spaces(self, failures: dict[bytes, Failure]) -> None:
        """Refuse this rank's requests in these name spaces, wherever they wait."""
        held = self._payload.withdraw(failures) if self._payload else []
        asked = self._refuse([*self._unanswered.values(), *held], failures)
        self._unanswered = {request[0]: request for request in asked}
        if self._after_join:
            self._after_join = self._refuse(self._after_join, failures)
        in_use = {final_space_of(name) for name, _, _ in self._refused}
        for space, failure in failures.items():
            # A process set that was removed has no members, but a rank may still use its spaces.
            if space in in_use or self.sets.get(process_set_of(space), failure.ranks) >> self.rank & 1:
                self.failed_spaces.setdefault(space, failure)

    def _refuse(self, requests: list[Request], spaces: Container[bytes]) -> list[Request]:
        """Set the requests of these name spaces aside for `refusals`, and return the others."""
        others: list[Request] = []
        for request in requests:
            (self._refused if final_space_of(request[0]) in spaces else others).append(request)
        return others

    def _runs(self, batches: list[Batch]) -> list[Batch]:
        """Those that concern this rank."""
        runs = []
        for batch in batches:
            concerned = ~batch.absent if batch.error else -1
            if (self.sets.get(batch.process_set, -1) & concerned) >> self.rank & 1:
                runs.append(batch)
        return runs

    def _follow(self, batch: Batch) -> None:
        """Take note of what a batch changes."""
        kind = batch.operation.kind
        if kind is Kind.JOIN and self._after_join is not None:
            held, self._after_join = self._after_join, None
            self._ask(held)
        if batch.error:
            return
        if self._payload:
            self._payload.learn_gpus(batch.entries[0])
        if kind is Kind.ADD_PROCESS_SET:
            self.sets[self._next_set] = mask_of(batch.operation.detail)
            batch.outcome, self._next_set = self._next_set, self._next_set + 1
        elif kind is Kind.REMOVE_PROCESS_SET:
            self.sets.pop(batch.operation.detail[0], None)
        else:
            return
        self._outsider = any(not members >> self.rank & 1 for members in self.sets.values())

    def _settle_payload(self, payload: FixedPayload, header: bytes) -> list[Batch]:
        verdict = payload.verdict(header)
        if verdict is Verdict.NOT_YET:
            return []
        self._news.overdue = frozenset()
        if verdict is Verdict.UNEQUAL:
            self._news.payload_problem = "the ranks hold different tensors"
        elif verdict is Verdict.ASK_ONCE:
            self._ask(payload.release())
        else:
            identity, held = payload.identity(), payload.release()
            if identity != self._payload_plan[0]:
                self._payload_plan = (
                    identity,
                    self._planner.for_entries(payload.entries(held, self._rules.fuse_groups)),
                )
            return self._payload_plan[1]
        return []

    def _recurs(self, entry: Entry) -> bool:
        kind = entry.operation.kind
        if entry.error or not entry.operation.recurs:
            return False
        return kind <= Kind.BARRIER and not (self._payload and is_payload(entry.name, kind))

    def _update_cache(self, evicted: list[bytes], inserted: list[Entry]) -> None:
        removed = 0
        for name in evicted:
            removed |= self._evict(name)
        for entry in inserted:
            if oldest := self._cache.least_recent():
                removed |= self._evict(oldest)
            bit = self._cache.insert(entry)
            if (self.sets[entry.process_set] & ~entry.absent) >> self.rank & 1:
                self._queue.bind(entry.name, bit)
            else:
                self._standing_bits |= 1 << bit
        if removed:
            self._planner.forget(removed)
        self.standing = self._standing_bits.to_bytes(self._cache.vector_bytes, "little")

    def _evict(self, name: bytes) -> int:
        bit = self._cache.remove(name)
        self.evictions += 1
        self._queue.unbind(bit)
        self._standing_bits &= ~(1 << bit)
        return 1 << bit
