"""The communicator: the only caller of the queue, for arrays of every kind."""

from __future__ import annotations

import copy
import enum
import functools
import operator
import pickle
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Union

import cloudpickle
import numpy as np

from kvstore_hvd._native import Forecast, Numbers, Ticket, Transfer, connect_batch_norm, push_update
from kvstore_hvd.collectives import engine, paddle_tensors, sparse
from kvstore_hvd.collectives.checksums import checksums, checksums_of_inputs
from kvstore_hvd.collectives.engine import error_type_for, on_engine
from kvstore_hvd.collectives.foreign import Sources, shape_of
from kvstore_hvd.collectives.handle import Handle
from kvstore_hvd.collectives.poll_result import PollResult, encode_note
from kvstore_hvd.control.batch import Entry
from kvstore_hvd.control.names import INTERNAL, NAMED, UNNAMED, space_prefix
from kvstore_hvd.control.operation import CPU, Kind, Operation
from kvstore_hvd.control.poll_terms import terms_of
from kvstore_hvd.runtime.reply import Reply
from kvstore_hvd.runtime.spaces import Space

if TYPE_CHECKING:
    from kvstore_hvd.runtime.coordinator import Coordinator
    from kvstore_hvd.runtime.runtime import Runtime

Shape = tuple[int, ...]
Name = Union[int, str, None]  # operations without one pair up by the order of the calls

# Unnamed operations take their numbers in a circle, which bounds the cache. Uses of one number stay
# in order. With many divisors, a loop that makes a few such calls meets the same numbers again.
_UNNAMED_NUMBERS = 240
_POLL = Operation(Kind.POLL, optional=True)
_QUIET_POLL = _POLL._replace(quiet=True)

encode = functools.lru_cache(maxsize=32768)(Operation.encode)


class Result(enum.Enum):
    IN_PLACE = enum.auto()
    NEW = enum.auto()
    NONE = enum.auto()


# A Result, or a function from an input's shape to that of a new output.
Wanted = Union[Result, Callable[[Shape], Shape]]
# Given the addresses of dense inputs, outputs and any residuals, and their arrays, the newest last.
Prepared = Callable[[list[int], list[int], list[int], list[Any]], Handle]


def checked_root(root_rank: int, ranks: list[int]) -> int:
    if operator.index(root_rank) not in ranks:
        raise engine.bad_argument(
            f"root_rank is {root_rank}, but it must be the global rank of a member: one of {ranks}."
        )
    return operator.index(root_rank)


class Communicator:
    """One name space on the ranks of one process set. Only members have one. Any thread may call.

    `internal` is a second name space beside it, for the exchanges that the package makes for itself.
    """

    def __init__(self, runtime: Runtime, set_id: int, ranks: Sequence[int]) -> None:
        self.runtime = runtime
        self.ranks = list(ranks)
        self.rank, self.position, self.size = runtime.rank, self.ranks.index(runtime.rank), len(ranks)
        self.set_id = set_id
        self._space: Space | None = None  # kept alive, as the runtime forgets the failure of a dropped one
        self._unnamed_prefix, self._unnamed = space_prefix(set_id, UNNAMED), 0
        self.calls: Counter[object] = Counter()  # see next_number; the whole process set shares it
        self.joins = 0  # how often the numbering has restarted
        self.streams: dict[int, Any] = {}  # for training.deferred, by root; shared likewise
        self._bind(runtime.main, space_prefix(set_id, NAMED))
        self.internal = self._sibling(runtime.main, space_prefix(set_id, INTERNAL))
        self.common: Communicator = self.internal  # the same for all name spaces of the process set
        self.internal.common = self.internal

    push_update = staticmethod(push_update)  # it involves no other rank

    def __deepcopy__(self, memo: object) -> Communicator:
        return self  # copying a net reaches its trainer

    def _bind(self, coordinator: Coordinator, prefix: bytes) -> None:
        self._coordinator, self._prefix = coordinator, prefix
        # push(name, encoded operation, priority, inputs, outputs[, update[, residuals]]) takes an engine's
        # arrays. Scripts come this way for every gradient, so it has no Python frame.
        self.push: Callable[..., None] = functools.partial(coordinator.queue.push, prefix)

    def _sibling(self, coordinator: Coordinator, prefix: bytes) -> Communicator:
        sibling = copy.copy(self)
        sibling._bind(coordinator, prefix)  # noqa: SLF001
        return sibling

    def split(self, kind: str) -> tuple[Communicator, Space]:
        """A new name space, in which a failure is final. Ranks make those of one kind in the same order."""
        space = self.runtime.spaces.new(kind, self.set_id)
        named = self._sibling(self._coordinator, space.prefix)
        named._space = space  # noqa: SLF001
        named.internal = named._sibling(self._coordinator, space.internal_prefix)  # noqa: SLF001
        return named, space

    @functools.cached_property
    def express(self) -> Communicator:
        """For exchanges of the whole job in the middle of a pass, which must not queue behind gradients."""
        return self._sibling(self.runtime.side, space_prefix(self.set_id, INTERNAL))

    def serve_batch_norm(self) -> None:
        """SyncBatchNorm's sums travel in this name space from now on, with its calls counted from 0."""
        exchanges = self.size > 1 or self.runtime.settings.force_exchange
        queue = self._coordinator.queue if exchanges else None
        connect_batch_norm(queue, self._prefix, encode(Operation(Kind.ALLREDUCE)))

    def next_number(self, sequence: object) -> int:
        """0, 1, 2 and so on for each sequence of calls that a joined rank misses."""
        self.calls[sequence] += 1
        return self.calls[sequence] - 1

    def restart_numbering(self) -> None:
        """Ranks that joined made fewer calls than the rest, so afterwards all count from 0 again."""
        self._unnamed = 0
        self.joins += 1
        self.calls.clear()

    def run(
        self,
        name: Name,
        operation: Operation,
        priority: int,
        tensors: list[Any],
        wanted: Wanted,
        on_stream: bool = False,
    ) -> list[Any]:
        """The outputs: at once for an engine's arrays, and for others after `wait` or `wait_on_stream`."""
        if not on_engine(tensors):
            handle = self.start(name, operation, priority, tensors, wanted)
            return handle.wait_on_stream() if on_stream else handle.wait()
        outputs = _engine_outputs(tensors, wanted)
        self._call(self._coordinator.queue.push, name, encode(operation), priority, tensors, outputs)
        return outputs

    def start(
        self, name: Name, operation: Operation, priority: int, tensors: list[Any], wanted: Wanted
    ) -> Handle:
        """A handle whose result is the list of outputs."""
        if not tensors:
            return Handle(None, list)
        if (
            operation.kind is Kind.ALLREDUCE
            and len(tensors) == 1
            and paddle_tensors.is_selected_rows(*tensors)
        ):
            gather, in_place = self.gatherer(name, priority), wanted is Result.IN_PLACE
            return sparse.start_allreduce(gather, operation, self.size, tensors[0], in_place)
        if on_engine(tensors):
            outputs = _engine_outputs(tensors, wanted)
            ticket = self._push_tracked(name, operation, priority, tensors, outputs)
            return Handle(ticket, lambda: outputs, error_type=error_type_for(tensors))

        sources = Sources(tensors, written=wanted is Result.IN_PLACE)
        result: Callable[[], list[Any]]
        if wanted is Result.IN_PLACE:
            result = sources.written_back
        elif wanted is Result.NONE:
            result = ([None] * len(tensors)).copy
        else:
            shapes = [shape if isinstance(wanted, Result) else wanted(shape) for _, shape in sources.specs()]
            sources.table[1::5], result = array("q", sources.allocate(shapes, True)), sources.outputs
        ticket, event = self._submit(name, operation, priority, sources)
        return Handle(ticket, result, event, sources=sources)

    def start_ragged(self, name: Name, operation: Operation, priority: int, tensors: list[Any]) -> Handle:
        """An allgather or alltoall. The result is the outputs, and for each the rows from each member."""
        if not tensors:
            return Handle(None, lambda: ([], []))
        if not all(map(shape_of, tensors)):
            raise ValueError(f"An {operation.kind} needs at least one dimension. Reshape the scalar to (1,).")
        sources = None if on_engine(tensors) else Sources(tensors, written=False)
        made: list[Any] = []
        rows: list[Sequence[int]] = []

        def allocate(entry: Entry, _: Transfer) -> list[int]:
            by_output = list(zip(*entry.rows))
            rows.extend(by_output if operation.kind is Kind.ALLGATHER else [by_output[self.position]])
            shapes = [(sum(counts), *spec.shape[1:]) for counts, spec in zip(rows, entry.tensors)]
            if sources:
                return sources.allocate(shapes, False)
            assert engine.current
            made.extend(map(engine.current.empty, tensors, shapes))
            return [engine.current.address(output) for output in made]

        with self._coordinator.executor.replies.expecting(Reply(allocate)) as tag:
            if sources:
                ticket, event = self._submit(name, operation, priority, sources, tag)
            else:
                nothing = [None] * len(tensors)
                ticket, event = self._push_tracked(name, operation, priority, tensors, nothing, tag), None
        return Handle(
            ticket,
            lambda: (sources.outputs() if sources else made, rows),
            keep=(event, made),
            error_type=error_type_for(tensors),
            sources=sources,
        )

    def prepare(self, name: str, operation: Operation, priority: int, like: list[Any]) -> Prepared:
        """For a group that comes at every step, with the layout of `like` and on no engine."""
        sources = Sources(like, written=False)
        signature, table, device = _signature(operation, priority, sources), sources.table, sources.device

        def start(inputs: list[int], outputs: list[int], residuals: list[int], owners: list[Any]) -> Handle:
            table[0::5], table[1::5] = array("q", inputs), array("q", outputs)
            newest = None if device == CPU else Sources(owners[-1:], written=False)
            event, kept = newest.record() if newest else None, array("q", residuals).tobytes()
            arguments = signature, table.tobytes(), event.handle() if event else 0, 0, False, kept
            ticket = self._coordinator.queue.submit(self._prefix, name, *arguments)
            return Handle(ticket, keep=(owners, event), sources=newest)

        return start

    def gatherer(self, name: Name, priority: int) -> sparse.Gather:
        return lambda operation, tensors: self.start_ragged(name, operation, priority, tensors)

    def start_empty(self, name: Name, operation: Operation, reply: Reply | None = None) -> Handle:
        """An operation without tensors. A join gives the last rank to join, and a new process set its id."""
        answer = reply or Reply()
        with self._coordinator.executor.replies.expecting(answer) as tag:
            return Handle(self._submit(name, operation, 0, None, tag)[0], lambda: answer.value)

    def poll(self, name: str, note: Any, number: float = 0.0) -> Handle:
        """The result is a PollResult. A note is made of built-in numbers, strings and containers."""
        vote = float(number), encode_note(note)
        return self.start_empty(name, _POLL, Reply(lambda *_: vote)).then(PollResult.decode)

    def poll_and(
        self,
        name: str,
        note: Any,
        number: float,
        then: Callable[[PollResult], None],
        on_error: Callable[[str], None] = lambda _: None,
        quiet: bool = False,
    ) -> Handle:
        """A poll that nobody need wait for. The callbacks are a Reply's."""
        reply = _reply_to_poll((float(number), encode_note(note)), note, then, on_error)
        return self.start_empty(name, _QUIET_POLL if quiet else _POLL, reply).then(PollResult.decode)

    def poll_with_forecast(
        self,
        name: str,
        note: Any,
        number: float,
        then: Callable[[PollResult], None],
        on_error: Callable[[str], None],
        outcome: tuple[Numbers, bytes],
    ) -> tuple[Handle, Forecast]:
        """Like `poll_and`, without a result. If all members give the same note and number, the forecast may
        come true: the numbers of `outcome` get its values, without the GIL, and `then` is not called.
        """
        vote = float(number), encode_note(note)
        terms = terms_of(*vote)
        sums = array("d", [term * self.size for term in terms])
        forecast = Forecast(terms.tobytes(), sums.tobytes(), *outcome)
        reply = _reply_to_poll(vote, note, then, on_error)
        with self._coordinator.executor.replies.expecting(reply, forecast) as tag:
            arguments = _signature(_POLL, 0, None), b"", 0, tag, False, b"", forecast
            return Handle(self._coordinator.queue.submit(self._prefix, name, *arguments)), forecast

    def poll_when_awaited(
        self,
        name: str,
        waiters: tuple[Numbers, int],
        make_note: Callable[[], Any],
        then: Callable[[PollResult], None],
        on_error: Callable[[str], None],
    ) -> None:
        """A poll that is ready once that many updates wait for the numbers. The callbacks are a Reply's."""
        reply = Reply(
            lambda *_: (0.0, encode_note(make_note())), lambda raw: then(PollResult.decode(raw)), on_error
        )
        signature = _signature(_POLL, 0, None)
        with self._coordinator.executor.replies.expecting(reply) as tag:
            self._coordinator.queue.submit(
                self._prefix, name, signature, b"", 0, tag, False, b"", None, waiters
            )

    def poll_checksums(
        self,
        name: str,
        labelled: dict[Any, Any],
        then: Callable[[PollResult], None] = lambda _: None,
        quiet: bool = False,
        holds: bool = False,
    ) -> Handle:
        """A poll whose notes map the same labels to checksums of the arrays. `then` is a Reply's callback.

        An engine's arrays are read when their computation ends, so the call does not wait for that.
        If the poll `holds` them as if to write, it is in order even with operators that only claim to
        read them, and they carry its failure. For `quiet`, see `Operation`.
        """
        arrays, operation = list(labelled.values()), _QUIET_POLL if quiet else _POLL
        known = None if on_engine(arrays) else checksums(arrays)

        def vote(_: Entry, transfer: Transfer) -> tuple[float, bytes]:
            return 0.0, encode_note(dict(zip(labelled, known or checksums_of_inputs(transfer))))

        reply = Reply(vote, lambda result: then(PollResult.decode(result)))
        if known is not None:
            return self.start_empty(name, operation, reply).then(PollResult.decode)
        assert engine.current
        on_host = list(map(engine.current.on_host, arrays))
        with self._coordinator.executor.replies.expecting(reply) as tag:
            ticket = self._push_tracked(
                name, operation, 0, on_host, arrays if holds else [None] * len(arrays), tag
            )
        return Handle(ticket, lambda: PollResult.decode(reply.value), error_type=error_type_for(arrays))

    def broadcast_object(self, name: str, obj: Any, root: int) -> Any:
        # An allgather learns the length on the way, where a broadcast would need one exchange more.
        pickles = self._gather_bytes(name, cloudpickle.dumps(obj) if self.rank == root else b"", root)
        return obj if self.rank == root else pickle.loads(max(pickles, key=len))

    def allgather_object(self, name: str, obj: Any) -> list[Any]:
        return list(map(pickle.loads, self._gather_bytes(name, cloudpickle.dumps(obj), 0)))

    def _gather_bytes(self, name: str, data: bytes, root: int) -> list[memoryview]:
        gathering = Operation(Kind.ALLGATHER, root=root)
        (joined,), (sizes,) = self.start_ragged(name, gathering, 0, [np.frombuffer(data, np.uint8)]).wait()
        return [joined[end - size : end].data for size, end in zip(sizes, accumulate(sizes))]

    def _call(self, method: Callable[..., Any], name: Name, *arguments: Any) -> Any:
        if name is not None:
            return method(self._prefix, name, *arguments)
        result = method(self._unnamed_prefix, self._unnamed, *arguments)
        self._unnamed = (self._unnamed + 1) % _UNNAMED_NUMBERS  # a call that was refused takes no number
        return result

    def _push_tracked(self, name: Name, operation: Operation, *arguments: Any) -> Ticket:
        return self._call(self._coordinator.queue.push_tracked, name, encode(operation), *arguments)

    def _submit(
        self, name: Name, operation: Operation, priority: int, sources: Sources | None, tag: int = 0
    ) -> tuple[Ticket, Any]:
        """Also returns the CUDA event that the back end waits for, which must outlive the operation."""
        if not -(2**31) <= operator.index(priority) < 2**31:
            raise ValueError("A priority must fit into 32 bits. Use a smaller one.")
        signature = _signature(operation, operator.index(priority), sources)
        table, event = (sources.table.tobytes(), sources.record()) if sources else (b"", None)
        arguments = signature, table, event.handle() if event else 0, tag, operation.quiet
        return self._call(self._coordinator.queue.submit, name, *arguments), event


def _reply_to_poll(
    vote: tuple[float, bytes], note: Any, then: Callable[[PollResult], None], on_error: Callable[[str], None]
) -> Reply:
    def on_value(result: tuple[float, dict[bytes, int]]) -> None:
        total, writers = result
        is_unanimous = len(writers) == 1
        then(
            PollResult(total, [(note, sum(writers.values()))]) if is_unanimous else PollResult.decode(result)
        )

    return Reply(lambda *_: vote, on_value, on_error)


def _signature(operation: Operation, priority: int, sources: Sources | None) -> bytes:
    """As `Signature.encode` gives it."""
    layout, count = (sources.layout, len(sources.arrays)) if sources else (b"", 0)
    return array("q", (len(layout) // 8 + 2, priority, count)).tobytes() + layout + encode(operation)


def _engine_outputs(tensors: list[Any], wanted: Wanted) -> list[Any]:
    assert engine.current
    if isinstance(wanted, Result) and wanted is not Result.NEW:
        return tensors if wanted is Result.IN_PLACE else [None] * len(tensors)
    return [engine.current.empty(t, t.shape if wanted is Result.NEW else wanted(t.shape)) for t in tensors]
