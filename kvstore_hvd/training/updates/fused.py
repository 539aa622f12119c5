"""Updates that the back end runs itself, one engine op for a bucket, as the sums arrive."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from kvstore_hvd._native import HeldArrays, Numbers
from kvstore_hvd.backends.nccl import loading
from kvstore_hvd.backends.nccl.device_updates import prepare_kernels
from kvstore_hvd.control.formulas import Formula
from kvstore_hvd.control.operation import CPU, DType
from kvstore_hvd.log import logger
from kvstore_hvd.training.buckets import Bucket, Buckets, are_same
from kvstore_hvd.training.exchange import Exchange
from kvstore_hvd.training.parameters import Parameter
from kvstore_hvd.training.protocol import Decision, Settings
from kvstore_hvd.training.updates.optimizer import Optimizer
from kvstore_hvd.training.updates.shards import Shards


class Operands(NamedTuple):
    formula: Formula
    master: Any  # the float32 copy of a float16 weight, or None
    states: list[Any]


class Counted(Protocol):
    """One update that the optimizer has counted."""

    @property
    def rates(self) -> tuple[float, ...]:
        """From the schedule, if there is one: one for all parameters, or one for each."""

    def numbers(self, decision: Decision) -> bytes:
        """As `Numbers.give` takes them. Touches no optimizer, so any thread may call."""


class Fusible(Optimizer, Protocol):
    """What fusing needs of an optimizer."""

    def obstacle(self) -> str:
        """Why the framework's own code must run for all parameters, if it must."""

    def has_formula(self) -> bool: ...
    def needs_whole_tensors(self) -> bool: ...
    def needs_one_pass(self) -> bool:
        """Whether the result could change if some parameters were fused and the rest updated after them."""

    def refuses(self, weight: Any) -> str:
        """Why the framework's own code must run for this dense one, if it must."""

    def basis(self) -> list[Any]:
        """Objects that are replaced whenever any parameter's states are."""

    def operands(self, parameter: Parameter, shards: Shards | None) -> Operands | None:
        """Makes its states if need be. None if they have another form than the formula's."""

    def count_update(
        self, parameters: Sequence[Parameter], columns: list[int], own: Settings | None
    ) -> Counted:
        """The numbers will be in the order of the indexes `columns`. `own` are this rank's settings."""


class _Fused(NamedTuple):
    table: bytes
    arrays: HeldArrays
    weights: dict[Parameter, Any]  # those among the arrays


class FusedUpdates:
    """`plan` sorts parameters into those that it updates and the `rest`."""

    def __init__(self, exchange: Exchange, optimizer: Fusible) -> None:
        self._exchange, self._optimizer = exchange, optimizer
        self._settings = exchange.communicator.runtime.settings
        self.may_shard = self._settings.shard_optimizer and exchange.communicator.size > 1
        self._obstacle = ""  # when the plan was made
        self._is_overruled = False
        self._columns: list[int] = []
        self.buckets: dict[Bucket, _Fused] = {}
        self.rest: list[Parameter] = []
        self._parameters: list[Parameter] = []
        self._on_several: list[list[Any]] = []
        self.shards = Shards(exchange) if self.may_shard else None
        self._is_sharded = self._has_warned = False
        self._basis: list[Any] = []

    def obstacle(self) -> str:
        if not self._settings.fuse_updates:
            return "KVSTORE_HVD_FUSE_UPDATES is off"
        return "" if self._is_overruled and self._optimizer.has_formula() else self._optimizer.obstacle()

    def overrule(self) -> None:
        """Other ranks fuse, and the framework's code would round differently."""
        if (obstacle := self.obstacle()) and self._optimizer.has_formula():
            self._is_overruled = True
            logger.warning(f"On this rank alone, {obstacle}. That is ignored, to keep the replicas equal.")

    def covers(self, buckets: Buckets) -> bool:
        """Whether the plan is for these and fuses all of them, so that a step needs nothing but numbers."""
        return bool(self.buckets) and not self.rest and self.is_planned(buckets)

    def is_planned(self, buckets: Buckets) -> bool:
        return are_same(self._basis, self._present_basis(buckets)) and self._obstacle == self.obstacle()

    def plan(self, in_update_order: Sequence[Parameter], buckets: Buckets) -> str:
        """Returns how they are updated, and why, for the job's summary."""
        reason = self._obstacle = self.obstacle()
        refusals = {
            each: next(filter(None, map(self._refusal, each.parameters)), "") for each in buckets.together
        }
        if not reason and (buckets.apart or any(refusals.values())) and self._optimizer.needs_one_pass():
            reason = "only some parameters could be, and the schedule is the script's own"
        unsharded = self._why_unsharded() if self.may_shard else ""
        self._is_sharded = self.may_shard and not unsharded
        chosen: dict[Bucket, list[Operands]] = {}
        shards = self.shards if self._is_sharded else None
        for bucket in [] if reason else buckets.together:
            if refusals[bucket]:
                reason = reason or refusals[bucket]
            elif all(operands := [self._optimizer.operands(each, shards) for each in bucket.parameters]):
                chosen[bucket] = list(filter(None, operands))
                self._prepare_gpus(bucket, chosen[bucket])
            else:
                reason = reason or f"the states of {bucket.label} have another form"
        fused = {each for bucket in chosen for each in bucket.parameters}
        self._parameters = [each for each in in_update_order if each in fused]
        self.rest = [each for each in in_update_order if each not in fused]
        # The order of the keys is the same on all ranks.
        self._columns = sorted(range(len(fused)), key=lambda index: self._parameters[index].key)
        places = {self._parameters[index]: place for place, index in enumerate(self._columns)}
        self.buckets = {bucket: _lay_out(bucket, operands, places) for bucket, operands in chosen.items()}
        self._on_several = [copies for each in self._parameters if len(copies := each.values() or []) > 1]
        self._basis = self._present_basis(buckets)
        if self.rest and not reason:
            reason = f"{self.rest[0].label} is sparse, compressed or on several GPUs of one rank"
        if self.may_shard and (unsharded or reason) and not self._has_warned:
            self._warn(unsharded or reason)
        how = "fused and sharded" if self._is_sharded else "fused"
        return how if not self.rest else f"{f'partly {how}' if chosen else 'not fused'}, as {reason}"

    def count_update(self, own: Settings | None = None) -> Counted:
        return self._optimizer.count_update(self._parameters, self._columns, own)

    def start(self, numbers: Numbers, summed: bool) -> None:
        exchange, communicator = self._exchange, self._exchange.communicator
        member = (communicator.position, communicator.size) if self._is_sharded else (0, 1)
        for bucket, fused in reversed(self.buckets.items()):
            update = (numbers, fused.table, fused.arrays, *member)
            if self._is_sharded:
                if not summed:
                    bucket.add_devices()
                exchange.update_shards(bucket.key, bucket.held, bucket.priority, bucket.label, update, summed)
            elif summed:
                communicator.push_update(bucket.priority, bucket.gradients, update)
            else:
                bucket.sum(update)
        for first, *others in self._on_several:
            for weight in others:
                exchange.arrays.copy_into(first, weight)

    def _present_basis(self, buckets: Buckets) -> list[Any]:
        return [buckets, self._optimizer.needs_one_pass(), *self._optimizer.basis()]

    def _refusal(self, parameter: Parameter) -> str:
        weight = (parameter.values() or [])[0]
        why = self._optimizer.refuses(weight) if self._exchange.is_dense(weight) else "is sparse"
        return why and f"{parameter.label} {why}"

    def _prepare_gpus(self, bucket: Bucket, operands: list[Operands]) -> None:
        arrays = self._exchange.arrays
        for gradient, each in zip(bucket.gradients, operands):
            if (device := arrays.describe(gradient)[1]) != CPU:
                dtype = DType[arrays.layout_of(gradient)[1]]
                prepare_kernels(loading.load_cuda(), device, each.formula, dtype)

    def _why_unsharded(self) -> str:
        if self._exchange.codec.half_on_wire:
            return "the weights would travel as float16, like the gradients"
        if self._exchange.codec.threshold:
            return "its gradients are compressed to 2bit"
        if self._exchange.codec.low_rank:
            return "its gradients are compressed by PowerSGD"
        return "its updates need whole tensors" if self._optimizer.needs_whole_tensors() else ""

    def _warn(self, reason: str) -> None:
        self._has_warned = True
        if self._exchange.communicator.position == 0:
            extent = "partly" if self._is_sharded and self.buckets else "not"
            logger.warning(f"The optimizer of {self._exchange.space.label} is {extent} sharded, as {reason}.")


def _lay_out(bucket: Bucket, operands: list[Operands], places: dict[Parameter, int]) -> _Fused:
    table, arrays, weights = array("q"), [], {each: (each.values() or [])[0] for each in bucket.parameters}
    for parameter, (formula, master, states) in zip(bucket.parameters, operands):
        table.extend((formula, places[parameter]))
        arrays += [weights[parameter], master, *states, *[None] * (3 - len(states))]
    return _Fused(table.tobytes(), HeldArrays(arrays), weights)
