"""Keeps ranks in step whose shards have unequal numbers of batches, without leaving a sample out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kvstore_hvd.collectives.handle import Handle
from kvstore_hvd.control.names import count_ranks
from kvstore_hvd.training.exchange import Exchange


class Pacer:
    """A rank that has run out takes idle steps until all have. They are real steps, of weight 0."""

    def __init__(self, exchange: Exchange, batch_size: int) -> None:
        self._exchange, self._batch_size = exchange, batch_size
        self._roll_call: Handle | None = None
        self.is_idle = False  # until this batch's step

    def batches(self, own: Iterable[Any], filler: Callable[[Any], Any]) -> Iterator[Any]:
        """An epoch. `filler` makes an idle step's batch from the last real one, or from None."""
        batch = None
        for batch in own:
            self._roll_call = self._call_roll(is_active=True)
            yield batch
        while any(is_active for (is_active, _), _ in self._answers(self._call_roll(is_active=False))):
            self.is_idle = True
            yield filler(batch)

    def weights(self) -> tuple[float, float]:
        """For this rank's gradients, and for its running statistics: they make the means the active ranks'.

        A rank with a batch hears from the others only here, when its passes are under way.
        """
        was_idle, roll_call = self.is_idle, self._roll_call
        self.is_idle, self._roll_call = False, None
        if was_idle or not roll_call:  # a callback may take a step of its own
            return (0.0, 0.0) if was_idle else (1.0, 1.0)
        ranks = [(is_active, size, count_ranks(mask)) for (is_active, size), mask in self._answers(roll_call)]
        active = [each for each in ranks if each[0]]
        samples, active_samples = (sum(size * count for _, size, count in each) for each in (ranks, active))
        count, active_count = (sum(count for *_, count in each) for each in (ranks, active))
        return samples / active_samples, count / active_count

    def _call_roll(self, is_active: bool) -> Handle:
        note = is_active, self._batch_size
        return self._exchange.communicator.internal.poll(self._exchange.about("the next batch"), note)

    def _answers(self, roll_call: Handle) -> list[tuple[Any, int]]:
        with self._exchange.waiting():
            return roll_call.wait().notes
