"""Starts every rank from the lowest rank's weights, at points that every rank passes.

    making the trainer        a handshake compares the models, and the weights are sent
    a barrier                 they are sent again, as the root may have loaded a file
    the first training pass   likewise
    the first step            likewise; after that, the updates keep them equal

The root sends copies, so it waits for nobody. CPU arrays travel only if their checksums differ. A read
never communicates, and deferred parameters are `deferred`'s until they have values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from kvstore_hvd import _native
from kvstore_hvd.collectives.handle import Handle
from kvstore_hvd.collectives.poll_result import PollResult
from kvstore_hvd.collectives.sync_points import Listener
from kvstore_hvd.control.names import describe_ranks, describe_values
from kvstore_hvd.log import logger
from kvstore_hvd.process import waits
from kvstore_hvd.training import deferred
from kvstore_hvd.training.broadcasts import describe_values_of, finish_deferred
from kvstore_hvd.training.exchange import UNASKED, Exchange, send_arrays
from kvstore_hvd.training.parameters import Parameter, Role, Table, without_numbers
from kvstore_hvd.training.updates import shards

_COMPARISON = "the comparison"  # stands among the keys of a pass for the poll that goes with it


def _unchanged_by_passes(parameters: Iterable[Parameter]) -> list[Parameter]:
    """What is not trained may hold each rank's own batch after one, as running statistics do."""
    return [each for each in parameters if each.gradients()]


class FirstWeights(Listener):
    """`on_sent` tells the front end that values may have changed."""

    def __init__(self, exchange: Exchange, table: Table, on_sent: Callable[[], None]) -> None:
        super().__init__(exchange.communicator, exchange.about("the first weights"))
        self._exchange, self._table, self._on_sent = exchange, table, on_sent
        self._root = exchange.communicator.ranks[0]
        self.is_open = exchange.communicator.size > 1  # until the first step
        self._handshake: Handle | None = None
        self._sent_in_pass: set[str] = set()
        self._read: set[str] = set()  # since they were last sent; on the root, also those that were set
        self._has_warned = False
        for each in table:
            each.usage.watch(self if self.is_open else None, each)

    def start(self) -> None:
        """When the trainer is made. Only a rank that has parameters without values waits for the others."""
        exchange, table = self._exchange, self._table
        if not self.is_open:
            return
        by_key = {each.key: each for each in table}
        note = {
            "names": [each.name for each in table],
            "orders": table.own_orders,
            "values": describe_values_of(by_key, exchange.arrays),
            "dropped": shards.dropped(),
        }
        ranks = exchange.communicator.internal
        self._handshake = ranks.poll_and(
            exchange.about("the start"), note, 0, self._compare_models, quiet=True
        )
        without_values = {key: each for key, each in by_key.items() if not each.values()}
        self.send(table)
        if without_values:
            notes = [note["values"] for note, _ in self._await_handshake().notes]
            finish_deferred(without_values, notes, lambda _, each: self.send([each]), self._expect)

    def agree_on_orders(self) -> None:
        """Before the first sums: take the root's order of layers. Waits until all have made the trainer."""
        if self._handshake:
            self._table.adopt_orders(self._await_handshake().notes[0][0]["orders"])
            self._handshake = None

    def on_read(self, parameter: Parameter, training: bool) -> None:
        if self._exchange.space.failure or _native.in_forked_child():
            return
        if training and parameter.key not in self._sent_in_pass:
            self.before_pass([parameter] if self.is_in_pass else None)
        self._read.add(parameter.key)

    def on_assigned(self, key: str) -> None:
        if self.communicator.rank == self._root:
            self._read.add(key)
        else:
            self._read.discard(key)

    @property
    def is_in_pass(self) -> bool:
        return _COMPARISON in self._sent_in_pass

    def before_pass(self, parameters: Iterable[Parameter] | None = None) -> None:
        """Before a training pass reads these, or by default all. Each is sent once, when it has values."""
        if not self.is_open:
            return
        if not self.is_in_pass:
            self._compare_reads(self._table)
        chosen = self._table if parameters is None else parameters
        due = [each for each in chosen if each.key not in self._sent_in_pass and each.values()]
        self._sent_in_pass.update([_COMPARISON, *(each.key for each in due)])
        self.send(due)

    def before_step(self) -> None:
        if self.is_open:
            self.before_pass()  # this rank may have had none
            weights = _unchanged_by_passes(self._table)
            self._compare_reads(weights, detached=False)
            self.send(weights, detached=False)
            self.close()

    def close(self) -> None:
        self.is_open = False
        for each in self._table:
            each.usage.watch(None)

    def barrier_note(self) -> Any:
        """A later trainer of the same parameters takes over."""
        is_due = self.is_open and not self._exchange.space.failure
        watched = [each.key for each in self._table if is_due and each.usage.watcher is self]
        own = [each.key for each in self._table if each.usage.is_own]
        return (watched, sorted(self._sent_in_pass), own) if is_due else None

    def after_barrier(self, notes: PollResult) -> None:
        everyones_watched, everyones_in_pass, (roots_own, *_) = zip(*(note for note, _ in notes.notes))
        for each in self._table:
            each.usage.is_own &= each.key in roots_own  # or the root has loaded it since
        if in_pass := set().union(*everyones_in_pass):  # some rank has run one alone
            self.before_pass([each for each in self._table if each.key in in_pass])
        self._sent_in_pass.clear()
        if watched := set.intersection(*map(set, everyones_watched)):
            parameters = [each for each in self._table if each.key in watched]
            self._compare_reads(_unchanged_by_passes(parameters) if in_pass else parameters)
            self.send(parameters)

    def join_note(self) -> Any:
        self._sent_in_pass.clear()  # ranks that had none have stood in for it

    def send(self, parameters: Iterable[Parameter], detached: bool = True) -> None:
        exchange, ranks = self._exchange, self.communicator
        for each in parameters if ranks.size > 1 else ():
            if copies := each.values():
                name, how = f"the first {each.key}", UNASKED._replace(root=self._root, label=each.label)
                # A pass may have changed a statistic unseen, if a later trainer watches it.
                keeps = each.usage.is_own or (each.role is Role.STATISTIC and each.usage.watcher is not self)
                send_arrays(ranks, exchange.arrays, exchange.about(name), how, copies, detached, not keeps)
        self._on_sent()

    def _expect(self, key: str, parameter: Parameter, is_expected: bool) -> None:
        if not is_expected:
            exchange = self._exchange
            deferred.expect(self.communicator, exchange.arrays, self._root, exchange.about(key), parameter)

    @waits.blocking_call(
        "the start of training", "Every rank must make the same trainers, in the same order."
    )
    def _await_handshake(self) -> PollResult:
        assert self._handshake
        with self._exchange.waiting():
            return self._handshake.wait()

    def _compare_models(self, result: PollResult) -> None:
        """On the coordinator's thread."""
        space, roots = self._exchange.space, result.notes[0][0]
        shards.free(result.on(lambda note: note["dropped"]))
        remedy = "Make the same model on every rank."
        if len(counts := result.on(lambda note: len(note["names"]))) > 1:
            return space.fail(
                f"In {space.label}, the number of parameters is {describe_values(counts)}. {remedy}"
            )
        for each in self._table if len(result.notes) > 1 else ():
            known = PollResult(
                0, [(v, r) for n, r in result.notes if type(v := n["values"][each.key]) is tuple]
            )
            for index, aspect in enumerate(("shape", "dtype")):
                if len(values := known.on(lambda layout, index=index: layout[index])) > 1:  # type: ignore[misc]
                    return space.fail(
                        f"In {space.label}, the ranks disagree on {each.label}. The {aspect} is "
                        f"{describe_values(values)}. {remedy}"
                    )
        pairs = (
            (ours, theirs, ranks)
            for note, ranks in result.notes[1:]
            for ours, theirs in zip(roots["names"], note["names"])
            if without_numbers(ours) != without_numbers(theirs)
        )
        if self.communicator.rank == result.leader and (pair := next(pairs, None)):
            logger.warning(
                f"Parameter '{pair[0]}' of {space.label} is paired with '{pair[1]}' on "
                f"{describe_ranks(pair[2])}. Parameters pair up in the order of their names. If these are "
                "different layers, give them the same names on every rank."
            )
        return None

    def _compare_reads(self, parameters: Iterable[Parameter], detached: bool = True) -> None:
        """Before they are sent again: find out in the background whether a rank has read outdated values."""
        exchange, read, self._read = self._exchange, self._read, set()
        arrays = {
            each.key: values[0]
            if exchange.is_dense(values[0]) and not detached
            else exchange.arrays.snapshot(values[0])
            for each in parameters
            if each.key in read and not each.usage.is_own and (values := each.values())
        }
        name = exchange.about("the reads before training")
        self.communicator.internal.poll_checksums(name, arrays, self._warn_of_reads, quiet=True, holds=True)

    def _warn_of_reads(self, result: PollResult) -> None:
        roots = result.notes[0][0]
        if self._has_warned or self.communicator.rank != self._root:
            return
        for each in self._table:
            sums = result.on(lambda note, key=each.key: note.get(key))  # type: ignore[misc]
            if each.key in roots and (
                readers := sum(ranks for value, ranks in sums[1:] if value is not None)
            ):
                self._has_warned = True
                logger.warning(
                    f"The script has read {each.label} of {self._exchange.space.label} on "
                    f"{describe_ranks(readers)}, and rank {self._root}'s values have replaced it since. If "
                    f"rank {self._root} alone loads or sets weights, call hvd.barrier() on every rank after "
                    "that and before the others read them."
                )
                return
