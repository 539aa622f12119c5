"""Makes the inputs of every rank's optimizer equal: the lowest rank's apply, and batch sizes are averaged."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from kvstore_hvd.collectives.tally import Tally
from kvstore_hvd.control.names import describe_ranks, ranks_in
from kvstore_hvd.log import logger
from kvstore_hvd.training.exchange import Exchange
from kvstore_hvd.training.parameters import Parameter, Table, without_numbers
from kvstore_hvd.training.turns import in_turn, take_turn
from kvstore_hvd.training.update import Setting, Update

_SHORT = reprlib.Repr()
_SHORT.maxdict, _SHORT.maxstring = 16, 60


def _by_ranks(values: Sequence[tuple[Any, int]]) -> str:
    return " but ".join(f"{value} on {describe_ranks(ranks)}" for value, ranks in values)


class Agreement:
    def __init__(self, exchange: Exchange, table: Table, update: Update) -> None:
        self._exchange, self._table, self._update = exchange, table, update
        self.leader = exchange.communicator.ranks[0]  # the lowest rank that has not joined
        self._loaded: int | None = None  # the fingerprint of states that no other rank has heard of
        self._warned: set[str] = set()

    def meet(self) -> bool:
        """Before the first step: pair the parameters, and pass on states that only some ranks loaded.

        Returns whether all ranks were here for this replica.
        """
        table = self._table
        tally = self._poll("the start", {"names": [each.name for each in table], "orders": table.own_orders})
        if tally:
            table.adopt_orders(tally.notes[0][0]["orders"])
            self._compare_names(tally)
            self._share_loaded_states(tally)
        return tally is not None

    def agree(self, batch_size: float, trained: Sequence[Parameter]) -> float:
        """Before each update. Returns the mean of the ranks' batch sizes."""
        tally = self._poll_step(batch_size, {"trained": [each.key for each in trained]})
        if tally and len(tally.notes) > 1:
            self._compare_trained(tally)
            self._adopt_settings(self._compare_settings(tally))
        return tally.mean if tally else batch_size

    def agree_apart(self, keys: list[Any]) -> bool:
        """Before an update of these keys alone. Returns whether the ranks now have the same settings."""
        tally = self._poll_step(1.0, {"keys": keys})
        differing = self._compare_settings(tally) if tally and len(tally.notes) > 1 else []
        if tally and differing and len(tally.on(lambda note: note["keys"])) > 1:
            return False  # the script may change them from key to key
        self._adopt_settings(differing)
        return True

    def _poll_step(self, batch_size: float, note: dict[str, Any]) -> Tally | None:
        tally = self._poll("the step", {"settings": self._update.settings(), **note}, batch_size)
        loaded = [each["loaded"] is not None for each, _ in tally.notes] if tally else []
        if tally and all(loaded):
            # The settings come with the states.
            return self._poll_step(batch_size, note) if self._share_loaded_states(tally) else tally
        return None if any(loaded) else tally  # the sums fail, and say why

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Around a load of optimizer states, which one rank may make alone."""
        before = self._update.fingerprint()
        yield
        if (after := self._update.fingerprint()) != before:
            self._loaded = after
            self._exchange.count_state_loads(self._exchange.state_loads + 1)

    def forget_loads(self) -> None:
        """All ranks have the same states again."""
        self._loaded = None
        self._exchange.count_state_loads(0)

    def _poll(self, purpose: str, note: dict[str, Any], number: float = 0.0) -> Tally | None:
        exchange = self._exchange
        note = {"optimizer": self._update.name, "loaded": self._loaded, **note}
        first = next(iter(self._table), None)
        with exchange.waiting(
            f"{exchange.space.label}{f', with {first.label},' if first else ''} cannot step: "
        ):
            tally: Tally = take_turn(exchange, purpose, note, number).wait()
        self.leader = tally.leader
        if not in_turn(tally):
            self._warn_of_crossing(tally)
            return None
        if len(classes := tally.on(lambda each: each["optimizer"])) > 1:
            exchange.fail(
                f"The optimizer of {exchange.space.label} is {_by_ranks(classes)}. "
                "Make the same on every rank."
            )
        return tally

    def _warn(self, topic: str, message: str) -> None:
        """Once in the job."""
        if topic not in self._warned and self._exchange.communicator.rank == self.leader:
            logger.warning(message)
        self._warned.add(topic)

    def _warn_of_crossing(self, tally: Tally) -> None:
        if all("settings" in note for note, _ in tally.notes):
            self._warn(
                "the order of the steps",
                f"The ranks step in different orders: {_by_ranks(tally.on(lambda note: note['turn'][0]))}. "
                "Such steps use each rank's own batch size and optimizer settings, so keep those equal.",
            )

    def _compare_names(self, tally: Tally) -> None:
        own = tally.notes[0][0]["names"]
        for note, ranks in tally.notes[1:]:
            for ours, theirs in zip(own, note["names"]):
                if without_numbers(ours) != without_numbers(theirs):
                    return self._warn(
                        "the names",
                        f"Parameter '{ours}' of {self._exchange.space.label} is paired with '{theirs}' on "
                        f"{describe_ranks(ranks)}. Parameters pair up in the order of their names. If these "
                        "are different layers, give them the same names on every rank.",
                    )
        return None

    def _share_loaded_states(self, tally: Tally) -> bool:
        """Returns whether any had to be sent."""
        versions = tally.on(lambda note: note["loaded"])
        loaders = [ranks for fingerprint, ranks in versions if fingerprint is not None]
        if len(versions) > 1:
            exchange, root = self._exchange, ranks_in(loaders[0])[0]
            if len(loaders) > 1:
                self._warn(
                    "the loaded states",
                    f"The ranks loaded different optimizer states into {exchange.space.label}: one "
                    f"version on {', another on '.join(map(describe_ranks, loaders))}. "
                    f"All go on with rank {root}'s.",
                )
            state = self._update.state() if exchange.communicator.rank == root else None
            with exchange.waiting():
                state = exchange.communicator.internal.broadcast_object(
                    exchange.about("the states"), state, root
                )
            self._update.restore(state, f"Rank {root}")
        if loaders:
            self.forget_loads()
        return len(versions) > 1

    def _compare_trained(self, tally: Tally) -> None:
        versions = tally.on(lambda note: set(note["trained"]))
        if len(versions) > 1:
            odd = set.union(*(keys for keys, _ in versions)) - set.intersection(
                *(keys for keys, _ in versions)
            )
            key = min(odd)
            label = next((each.label for each in self._table if each.key == key), "a further parameter")
            split = tally.on(lambda note: "trained" if key in note["trained"] else "frozen or missing")
            self._exchange.fail(
                f"In {self._exchange.space.label}, {label} is {_by_ranks(split)}. "
                "Train the same on every rank."
            )

    def _compare_settings(self, tally: Tally) -> list[Setting]:
        exchange, differing = self._exchange, []
        labels = {each.key: each.label for each in self._table}
        for setting in {setting: None for note, _ in tally.notes for setting in note["settings"]}:
            values = tally.on(lambda note, setting=setting: note["settings"].get(setting))  # type: ignore[misc]
            if len(values) > 1:
                differing.append(setting)
                name, key = setting
                what = name if key is None else f"{name} for {labels.get(key, f'key {key!r}')}"
                shown = [("unset" if value is None else _SHORT.repr(value), ranks) for value, ranks in values]
                self._warn(
                    name,
                    f"In {exchange.space.label}, the optimizer's {what} is {_by_ranks(shown)}. "
                    f"Rank {self.leader}'s applies on all ranks.",
                )
        return differing

    def _adopt_settings(self, differing: list[Setting]) -> None:
        exchange = self._exchange
        if differing:
            leads = exchange.communicator.rank == self.leader
            note = self._update.export(differing) if leads else None
            with exchange.waiting():
                sent: Tally = exchange.communicator.internal.poll(exchange.about("the settings"), note).wait()
            if not leads:
                self._update.adopt(sent.notes[0][0])
