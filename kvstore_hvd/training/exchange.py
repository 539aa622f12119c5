"""The sums and broadcasts of one store or replica, over its devices and the ranks."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from kvstore_hvd._native import HeldArrays
from kvstore_hvd.collectives import sparse
from kvstore_hvd.collectives.communicator import Communicator, Name, Prepared, Result, encode
from kvstore_hvd.collectives.poll_result import PollResult
from kvstore_hvd.collectives.sync_points import Listener
from kvstore_hvd.control.operation import CPU, SUMMED, Kind, Operation, Reduction
from kvstore_hvd.errors import CollectiveError
from kvstore_hvd.runtime.ledger import ledger
from kvstore_hvd.training.arrays import DENSE, Arrays
from kvstore_hvd.training.compression import Codec, codec_for, codec_of
from kvstore_hvd.training.feedback import Feedback
from kvstore_hvd.training.parameters import Parameter

# A broadcast that the script has not asked for, so it must fail no job that would do without.
UNASKED = Operation(Kind.BROADCAST, optional=True, quiet=True, unless_equal=True)


def send_arrays(
    ranks: Communicator,
    arrays: Arrays,
    name: str,
    broadcast: Operation,
    copies: list[Any],
    detached: bool = False,
    takes: bool = True,
) -> None:
    """Give all of `copies`, on every rank that `takes` them, the values of the root's first.

    A `detached` root sends a copy, so that it can use and change its own before the others are ready.
    """
    first, is_root = copies[0], ranks.rank == broadcast.root
    is_dense = arrays.describe(first)[0] == DENSE
    in_place = is_dense and (not detached if is_root else takes)
    carrier = first if in_place else arrays.snapshot(first)
    ranks.run(name, broadcast, 0, [carrier], Result.NONE if is_root else Result.IN_PLACE)
    if takes and not (is_root or is_dense):  # optimizers need all rows, and a plain copy drops those of zeros
        carrier = arrays.from_rows(np.arange(carrier.shape[0]), carrier, carrier)
    for array in copies[is_root:] if takes else ():
        arrays.copy_into(first if is_root else carrier, array)


class Exchange(Listener):
    """Owns a name space, in which a failure is final."""

    def __init__(self, kind: str, ranks: Communicator, arrays: Arrays, prescale: float = 1.0) -> None:
        communicator, self.space = ranks.split(kind)
        self.arrays = arrays
        self._prescale = prescale
        self._subject = self.space.label
        self.feedback = Feedback(arrays)
        self._use(Codec())
        super().__init__(communicator, self.about("the compression"))

    def __deepcopy__(self, memo: object) -> Exchange:
        return self  # copying a net reaches its trainer

    def for_further_model(self) -> Exchange:
        """One in the same name space, for a model that steps apart. All ranks call this in one order."""
        further = copy.copy(self)
        further._subject += f", model {self.communicator.runtime.next_number(self.space.prefix) + 1}"  # noqa: SLF001
        return further

    def _use(self, codec: Codec) -> None:
        self.codec = codec
        self._summing = Operation(
            Kind.ALLREDUCE,
            prescale=self._prescale,
            half_on_wire=codec.half_on_wire,
            threshold=codec.threshold,
            terms=codec.terms,
        )
        self._encoded_sums: dict[tuple[str, bool, int], bytes] = {}
        # For callers that push by themselves. It is empty if the codec has a say.
        self.plain_sum = self._summing.encode() if type(self.codec) is Codec else b""

    def compress_as(self, params: Mapping[str, Any]) -> None:
        """By MXNet's compression parameters."""
        self._use(codec_of(params, self.codec, self.arrays, self.feedback))
        self.communicator.runtime.summary.compression = self.codec.name

    def compress_with(self, compressor: Any) -> None:
        """By Horovod's `compression` argument."""
        self._use(codec_for(compressor, self.arrays, self.feedback))
        self.communicator.runtime.summary.compression = self.codec.name

    def join_note(self) -> Any:
        return dict(self.feedback.counts)

    def after_join(self, notes: PollResult) -> None:
        """Ranks that joined have missed sums, and must start PowerSGD when the others do."""
        for counts, _ in notes.notes:
            self.feedback.counts |= Counter(counts)

    def check(self) -> None:
        if self.space.failure:
            self.fail(self.space.failure)

    def fail(self, message: str) -> NoReturn:
        self.space.fail(message)
        raise ledger.give(self.arrays.error, self.space.failure) from None

    @contextmanager
    def waiting(self, context: str = "") -> Iterator[None]:
        """Around a call that blocks, whose failure is then as final as any other."""
        try:
            yield
        except CollectiveError as error:
            self.fail(f"{context}{error}")

    def about(self, purpose: str) -> str:
        """A name in the internal name space."""
        return f"{purpose} of {self._subject}"

    def is_dense(self, array: Any) -> bool:
        return self.arrays.describe(array)[0] == DENSE

    def sum(
        self,
        key: Name,
        values: Sequence[Any],
        outs: Sequence[Any],
        priority: int,
        label: str = "",
        average: bool = False,
    ) -> None:
        """Give each of `outs` the sum of `values` over devices and ranks. `outs` may be `values`."""
        arrays, push = self.arrays, self.communicator.push
        if not all(map(self.is_dense, values)):
            return self._spread([self.sum_sparse(key, values, priority, label, average)], outs)
        if outs is values and len(values) == 1 and self.plain_sum and not average:
            return push(key, self._encoded_sum(label), priority, values[0], values[0])

        op = self._summing._replace(label=label, reduction=Reduction.AVERAGE if average else Reduction.SUM)
        encoded = self.codec.applies_to(values[0])
        gpus = {arrays.describe(value)[1] for value in values} - {CPU}
        takes_one = encoded or op.threshold or self.codec.low_rank
        if len(values) > 1 and (takes_one or len(gpus) < len(values)):  # NCCL takes one a GPU
            if average and not arrays.is_float(values[0]):
                # The sum may overflow, and only the end result may be truncated.
                total = [arrays.add(values, "int64")]
                self.sum(key, total, total, priority)
                return self._spread([arrays.divide(total[0], len(values) * self.communicator.size)], outs)
            op = op._replace(postscale=1 / len(values) if average else 1.0)
            values = [arrays.add(values)]

        results = self._outputs_for(values, outs)
        if encoded:
            wire, decode = self.codec.encode(key, values[0])
            push(key, encode(op), priority, wire, wire)
            decode(wire, results[0])
        else:
            residuals = self.codec.residuals([key], values)
            low_rank = self.codec.count_sum([repr(key)]) if residuals else 0
            op = op._replace(copies=len(values), low_rank=low_rank)
            push(key, encode(op), priority, list(values), results, None, residuals)
        return self._spread(results, outs)

    def sum_sparse(
        self, key: Name, values: Sequence[Any], priority: int, label: str = "", average: bool = False
    ) -> Any:
        """A new sparse array. It blocks."""
        own, (height, *_) = list(map(self.arrays.rows_of, values)), self.arrays.layout_of(values[0])[0]
        gather = self.communicator.gatherer(key, priority)
        with self.waiting():
            ids, rows = sparse.start_sum(gather, label, self._summing.terms, height, own).wait()
        rows = rows if self._prescale == 1 else rows * self._prescale
        rows = rows / (len(values) * self.communicator.size) if average else rows
        return self.arrays.from_rows(ids, rows, values[0])

    def sum_group(
        self, key: Name, group: HeldArrays, priority: int, label: str, low_rank: int, *attached: Any
    ) -> None:
        """In place. `attached` are the update and the residuals, for `Communicator.push`."""
        operation = self._encoded_sum(label, group.count() > 1, low_rank)
        self.communicator.push(key, operation, priority, group, group, *attached)

    def _encoded_sum(self, label: str, grouped: bool = False, low_rank: int = 0) -> bytes:
        if (which := (label, grouped, low_rank)) not in self._encoded_sums:
            operation = self._summing._replace(grouped=grouped, label=label, low_rank=low_rank)
            self._encoded_sums[which] = operation.encode()
        return self._encoded_sums[which]

    def update_shards(
        self, key: Name, group: HeldArrays, priority: int, label: str, update: Any, summed: bool
    ) -> None:
        terms = self._summing.terms + (SUMMED,) * summed
        operation = self._summing._replace(kind=Kind.UPDATE, grouped=True, label=label, terms=terms)
        self.communicator.push(f"the shards of {key}", encode(operation), priority, group, group, update)

    def prepare_sum(self, key: str, like: list[Any], priority: int, label: str, low_rank: int) -> Prepared:
        operation = self._summing._replace(grouped=True, label=label, low_rank=low_rank)
        return self.communicator.prepare(key, operation, priority, like)

    def broadcast(self, key: Name, value: Any, outs: Sequence[Any], root: int, priority: int = 0) -> None:
        results = self._outputs_for([value], outs)
        self.communicator.push(key, encode(Operation(Kind.BROADCAST, root=root)), priority, [value], results)
        self._spread(results, outs)

    def copy_parameters(self, source: int, parameters: Iterable[Parameter]) -> None:
        """Give them the values that they have on rank `source`. Ranks that have joined stand in."""
        for each in parameters if self.communicator.size > 1 else ():
            each.unshare()
            if copies := each.values():
                name = self.about(f"the new value of {each.key!r}")
                how = Operation(Kind.BROADCAST, root=source, optional=True)
                send_arrays(self.communicator.internal, self.arrays, name, how, copies)

    def _outputs_for(self, values: Sequence[Any], outs: Sequence[Any]) -> list[Any]:
        """For each value, an array on its device to receive the result: one of `outs` if possible."""
        facts = list(map(self.arrays.describe, values))
        usable = {}
        for out in reversed(outs):
            kind, device, variable = self.arrays.describe(out)
            # Another view of a value's memory may overlap it, and be written before that part is read.
            if kind == DENSE and all(out is v or variable != fact[2] for v, fact in zip(values, facts)):
                usable[device] = out
        return [
            usable[device] if device in usable else self.arrays.empty_like(value)
            for value, (_, device, _) in zip(values, facts)
        ]

    def _spread(self, results: Sequence[Any], outs: Sequence[Any]) -> None:
        for out in outs:
            if not any(out is result for result in results):
                self.arrays.copy_into(results[0], out)
