"""The step of a framework without an engine: gradients are averaged within backward.

    during backward   a bucket leaves as soon as backward has written all its gradients
    at its end        the other buckets leave, with zeros for what is missing, and the ranks poll
    after the poll    what the buckets did not carry follows, and the averages replace the gradients

Ranks may write different gradients, in any order, so the buckets follow only from earlier polls. The first
pass has none. Sums that start before the poll go to other arrays: backward may still read a gradient's
memory, or add to it again. On the CPU they are copied back and the arrays are kept, as new memory costs page
faults. Sums after the poll are made in place. On the CPUs of one host, where an exchange only takes cores
from backward, all buckets are held until then.

Under PowerSGD a sum changes the residuals, so its result must not be thrown away. A bucket then waits for the
end of backward if a member has ever been written twice in a pass, and for the poll if one is missing. What
is unused on all ranks, or has its sum already, is left out.
"""

from __future__ import annotations

import ctypes
from collections.abc import Collection, Container, Iterable
from typing import Any, Protocol

from kvstore_hvd.collectives.communicator import Communicator, Prepared
from kvstore_hvd.collectives.handle import Handle
from kvstore_hvd.collectives.poll_result import PollResult
from kvstore_hvd.control.names import describe_ranks
from kvstore_hvd.control.operation import CPU
from kvstore_hvd.training.buckets import by_size, label_of
from kvstore_hvd.training.exchange import Exchange
from kvstore_hvd.training.parameters import Parameter, Table

SPARSE = "sparse"
# More than with an engine, as here the script's own thread hands each bucket over.
_HOST_BUCKET_BYTES = 4 * 2**20
_UNUSED, _FROZEN = "unused", "frozen"
_PASSES = ("the passes",)  # the codec counts them under this name


class Gradients(Protocol):
    """A form is SPARSE, or the name of a dense gradient's type."""

    def is_frozen(self, parameter: Parameter) -> bool: ...
    def form_of(self, parameter: Parameter) -> str | None:
        """None if it has no gradient."""

    def read(self, parameter: Parameter, form: str) -> Any:
        """Its gradient in this form and in row-major order, or zeros if it has none."""

    # These run for every bucket of every step, and take lists to spare a call for each parameter.
    def as_they_are(self, parameters: list[Parameter], form: str) -> list[Any] | None:
        """What `read` would give, unless it would have to convert or make any."""

    def layout(self, dense: list[Any]) -> Any:
        """Their shapes, and the type and device that they share."""

    def allocate(self, layout: Any) -> list[Any]: ...
    def addresses(self, dense: list[Any]) -> list[int]:
        """0 for None."""

    def sizes(self, dense: list[Any]) -> list[int]:
        """In bytes."""

    def replace(self, gradients: dict[Parameter, Any]) -> None: ...


class _Bucket:
    start: Prepared
    sizes: list[int]
    residuals: list[Any]  # by member, or empty
    layout: object = None  # which these three are for, with `low_rank`
    low_rank = 0

    def __init__(self, number: int, members: list[Parameter]) -> None:
        self.name, self.members = f"bucket {number}", members
        self.label = label_of(members)
        self.spare: list[Any] = []  # the last averages, if they were copied back
        self.reset()

    def reset(self) -> None:
        self.awaited = set(self.members)
        self.sums: Handle | None = None
        self.own: list[Any] = []  # the gradients in the bucket's form
        self.addresses: list[int] = []
        self.averages: list[Any] = []  # none if they take the gradients' memory
        self.left_out: Collection[Parameter] = ()
        self.is_complete = False  # whether it has a gradient of this pass for each member, unconverted


def _on_one_host(communicator: Communicator) -> bool:
    return set(communicator.ranks) <= set(communicator.runtime.world.local)


def _are_apart(buckets: list[_Bucket]) -> bool:
    """A PyLayer or a hook may give several parameters the same memory."""
    spans = sorted(span for each in buckets for span in zip(each.addresses, each.sizes))
    return all(start + size <= following for (start, size), (following, _) in zip(spans, spans[1:]))


class BackwardSums:
    """A pass calls `written` for each gradient, and then `close` and `wait`. Only `parameters` have any."""

    def __init__(
        self,
        exchange: Exchange,
        table: Table,
        parameters: Container[Parameter],
        gradients: Gradients,
        bucket_bytes: int | None,
    ) -> None:
        self._exchange, self._table, self._gradients = exchange, table, gradients
        self._parameters = [each for each in table if each in parameters]
        self._bucket_bytes = bucket_bytes
        self._written: set[Parameter] = set()  # since the last exchange, so also in passes without one
        self._fresh: set[Parameter] = set()  # in this pass
        self._outdated: set[Parameter] = set()  # their buckets carry less than they now hold
        self._has_state = bool(exchange.codec.low_rank)
        self._rewritten: set[Parameter] = set()  # in any one pass so far, if the sums have state
        self.plan({})

    def plan(self, forms: dict[Parameter, str]) -> None:
        """Make buckets for these dense gradients, which must be the same on all ranks."""
        in_reverse = [each for each in reversed(self._table.in_layer_order) if each in forms]
        like = {each: values[0] for each in in_reverse if (values := each.values())}
        parts = by_size(self._exchange, like, self._bucket_bytes, _HOST_BUCKET_BYTES, forms)
        self._forms = forms
        self._on_cpu = all(self._exchange.arrays.describe(each)[1] == CPU for each in like.values())
        self._holds = self._on_cpu and _on_one_host(self._exchange.communicator)
        self._buckets = [_Bucket(number, part[::-1]) for number, part in enumerate(parts)]
        self._bucket_of = {each: bucket for bucket in self._buckets for each in bucket.members}
        self._unplanned = [each for each in self._parameters if each not in self._bucket_of]

    @property
    def has_own_gradients(self) -> bool:
        """Whether backward has written any that were not exchanged."""
        return bool(self._written)

    def written(self, parameter: Parameter, send: bool) -> None:
        self._written.add(parameter)
        if not send:
            return
        if self._has_state and parameter in self._fresh:
            self._rewritten.add(parameter)
        self._fresh.add(parameter)
        if not self._holds and (bucket := self._bucket_of.get(parameter)):
            bucket.awaited.discard(parameter)
            if bucket.sums:  # by a backward pass within this one, as in recomputing
                self._outdated.add(parameter)
                bucket.is_complete = False
            elif not bucket.awaited and self._rewritten.isdisjoint(bucket.members):
                self._fill(bucket)
                self._send(bucket)

    def close(self, note: dict[str, Any]) -> Handle:
        """It does not wait. The caller's `note` goes into the poll, whose handle this returns."""
        for bucket in self._buckets:
            if not bucket.sums:
                self._fill(bucket)
                if not self._holds and (bucket.is_complete or not self._has_state):
                    self._send(bucket)
        idle, left = {}, {}
        doubtful = [each for bucket in self._buckets if not bucket.is_complete for each in bucket.members]
        for each in self._unplanned + doubtful:
            form = self._gradients.form_of(each)
            if form is None or each not in self._written:
                idle[each.key] = _FROZEN if self._gradients.is_frozen(each) else _UNUSED
            if form and (form != self._forms.get(each) or each in self._outdated):
                left[each.key] = form
        name = self._exchange.about("the backward pass")
        own = {"idle": idle, "left": left, "outdated": sorted(each.key for each in self._outdated)}
        return self._exchange.communicator.internal.poll(name, own | note)

    def abandon(self, cause: BaseException) -> None:
        """In place of `close`, after backward has raised."""
        if any(bucket.sums for bucket in self._buckets):
            self._exchange.space.fail(f"backward() raised {cause!r} after some gradients had left this rank.")
        for bucket in self._buckets:
            bucket.reset()
        self._fresh.clear()

    def wait(self, result: PollResult, may_be_unused: bool, may_overwrite: bool) -> None:
        """A gradient that no rank has written stays as it is. `may_overwrite` allows averaging in place."""
        notes = [note for note, _ in result.notes]
        idle = set.intersection(*(set(note["idle"]) for note in notes))
        self._check_use(result, {key for note in notes for key in note["idle"]} - idle, may_be_unused)
        held = self._holds
        unused = {each for each in self._table if each.key in idle} if idle and self._has_state else set()
        for bucket in () if held else self._buckets:
            if not bucket.sums:
                self._send(bucket, left_out=unused)
        is_regular = not idle and not any(note["left"] for note in notes)
        sums = (
            {}
            if held
            else self._collect(self._buckets, is_regular and may_overwrite and self._may_copy_back())
        )
        late = self._late_forms(notes, idle)
        dense = {each: form for each, form in late.items() if form != SPARSE}
        if self._has_state and dense:
            self._drop_spoiled(sums, dense, {key for note in notes for key in note["outdated"]})
        frozen = {key for key in idle if notes[0]["idle"][key] == _FROZEN}
        forms = {p: form for p, form in self._forms.items() if p.key not in frozen and p not in late} | dense
        if forms != self._forms:
            self.plan(forms)
        rest = [
            each for each in self._buckets if held or (dense and not dense.keys().isdisjoint(each.members))
        ]
        for bucket in rest:
            if not bucket.own:
                self._fill(bucket)
        in_place = may_overwrite and _are_apart(rest)
        left_out = unused.union(sums) if rest and self._has_state else ()
        for bucket in rest:
            self._send(bucket, in_place and bucket.is_complete, left_out)
            for each in bucket.members if sums and not self._has_state else ():
                sums.pop(each, None)
        for each in late:
            if each not in dense:
                own = [self._gradients.read(each, SPARSE)]
                sums[each] = self._exchange.sum_sparse(each.key, own, each.priority, each.label)
        sums |= self._collect(rest)
        self._gradients.replace({p: sum_ for p, sum_ in sums.items() if p.key not in idle} if idle else sums)
        self._written.clear()
        self._fresh.clear()
        self._outdated.clear()
        self._exchange.codec.count_sum(_PASSES)

    def _drop_spoiled(
        self, sums: dict[Parameter, Any], forms: dict[Parameter, str], outdated: set[str]
    ) -> None:
        """Drop the sums of gradients that changed after they had left, and their residuals with them."""
        spoiled = [p for p in forms if p in sums and (p.key in outdated or forms[p] != self._forms[p])]
        self._exchange.feedback.clear(each.key for each in spoiled)
        for each in spoiled:
            del sums[each]

    def _fill(self, bucket: _Bucket) -> None:
        gradients, codec, first = self._gradients, self._exchange.codec, bucket.members[0]
        form = self._forms[first]
        plain = gradients.as_they_are(bucket.members, form)
        own = bucket.own = plain or [gradients.read(each, form) for each in bucket.members]
        layout, low_rank = gradients.layout(own), codec.next_rank(_PASSES)
        if (layout, low_rank) != (bucket.layout, bucket.low_rank):  # scripts may move or resize parameters
            keys = [each.key for each in bucket.members]
            bucket.residuals = (low_rank and codec.residuals(keys, own)) or []
            sum_rank = low_rank if bucket.residuals else 0
            bucket.start = self._exchange.prepare_sum(
                bucket.name, own, first.priority, bucket.label, sum_rank
            )
            bucket.spare = []
            bucket.layout, bucket.low_rank, bucket.sizes = layout, low_rank, gradients.sizes(own)
        bucket.addresses = gradients.addresses(own)
        bucket.is_complete = bool(plain) and self._fresh.issuperset(bucket.members)

    def _send(self, bucket: _Bucket, in_place: bool = False, left_out: Collection[Parameter] = ()) -> None:
        spare, bucket.spare = bucket.spare, []
        outs = bucket.averages = [] if in_place else spare or self._gradients.allocate(bucket.layout)
        inputs = bucket.addresses
        outputs = inputs if in_place else self._gradients.addresses(outs)
        if left_out:  # without memory, this rank stands in for a tensor as if it had joined
            inputs, outputs = (
                [0 if each in left_out else address for each, address in zip(bucket.members, addresses)]
                for addresses in (inputs, outputs)
            )
        bucket.left_out = left_out
        bucket.sums = bucket.start(
            inputs, outputs, self._gradients.addresses(bucket.residuals), bucket.own + outs
        )

    def _may_copy_back(self) -> bool:
        """Whether the memory that the buckets sent is still that of the gradients, each its own."""

        def is_current(bucket: _Bucket) -> bool:
            own = self._gradients.as_they_are(bucket.members, self._forms[bucket.members[0]])
            return bucket.is_complete and self._gradients.addresses(own or []) == bucket.addresses

        return self._on_cpu and all(map(is_current, self._buckets)) and _are_apart(self._buckets)

    def _collect(self, buckets: Iterable[_Bucket], copy_back: bool = False) -> dict[Parameter, Any]:
        sums: dict[Parameter, Any] = {}
        with self._exchange.waiting():
            for bucket in buckets:
                assert bucket.sums
                bucket.sums.wait_on_stream()
                if copy_back:
                    bucket.spare, bucket.averages = bucket.averages, []
                    for each in zip(bucket.addresses, self._gradients.addresses(bucket.spare), bucket.sizes):
                        ctypes.memmove(*each)
                pairs = zip(bucket.members, bucket.averages)
                sums.update(
                    (pair for pair in pairs if pair[0] not in bucket.left_out) if bucket.left_out else pairs
                )
                bucket.reset()
        return sums

    def _late_forms(self, notes: list[Any], idle: set[str]) -> dict[Parameter, str]:
        """For the gradients that must still travel. One stays sparse if it is so on all that have it."""
        left = {key for note in notes for key in note["left"]} - idle
        forms = {}
        for each in [each for each in self._table if each.key in left] if left else ():
            dense = [form for note in notes if (form := note["left"].get(each.key, SPARSE)) != SPARSE]
            forms[each] = dense[0] if dense else self._forms.get(each, SPARSE)
        return forms

    def _check_use(self, result: PollResult, partly_idle: set[str], may_be_unused: bool) -> None:
        for each in [each for each in self._table if each.key in partly_idle] if partly_idle else ():
            ranks = dict(result.on(lambda note, key=each.key: note["idle"].get(key)))  # type: ignore[misc]
            users = describe_ranks(ranks[None])
            what = f"In {self._exchange.space.label}, {each.label} has a gradient on {users}"
            if _FROZEN in ranks:
                self._exchange.fail(
                    f"{what} but is frozen on {describe_ranks(ranks[_FROZEN])}. Train the same on every rank."
                )
            if not may_be_unused:
                self._exchange.fail(
                    f"{what} but none on {describe_ranks(ranks[_UNUSED])}. If the ranks are meant to use "
                    "different parts of the model, pass find_unused_parameters=True."
                )
