"""What a coordinator has run, from Python or by replay: for statistics and for the report of a stall."""

from __future__ import annotations

from array import array
from collections import deque

from kvstore_hvd._native import Replays
from kvstore_hvd.control.batch import Batch, Entry
from kvstore_hvd.control.names import describe_name
from kvstore_hvd.control.operation import WIDE_FLOATS

_RECENT_BATCHES = 6

_Ran = tuple[Entry, int, int]  # a batch's first entry, its number of entries and its bytes


class History:
    """The coordinator's thread writes it, and any thread may read."""

    def __init__(self, replays: Replays) -> None:
        self._replays = replays
        self._begun = self._batches = self._bytes = self._wide_bytes = 0
        self._recent: deque[_Ran] = deque(maxlen=_RECENT_BATCHES)
        self._entries: dict[int, Entry] = {}  # by cache bit

    @property
    def batches(self) -> int:
        return self._batches + self._replays.totals()[0]

    @property
    def batches_begun(self) -> int:
        """Also those that failed or move no tensors."""
        return self._begun + sum(self._replays.totals()[:2])

    @property
    def replayed_entries(self) -> int:
        return self._replays.totals()[2]

    @property
    def bytes(self) -> int:
        return self._bytes + self._replays.totals()[3]

    @property
    def is_mostly_wide(self) -> bool:
        """Whether float32 and float64 made most bytes. Every kind of batch runs from Python at first."""
        return 2 * self._wide_bytes > self._bytes

    def add(self, batch: Batch) -> None:
        self._begun += 1
        self._recent.append((batch.entries[0], len(batch.entries), batch.nbytes))
        if batch.operation.kind.moves_tensors and not batch.error:
            self._batches += 1
            self._bytes += batch.nbytes
            self._wide_bytes += batch.nbytes * WIDE_FLOATS.issuperset(batch.dtypes)

    def name_bits(self, batch: Batch) -> None:
        """For a batch whose entries may be replayed."""
        self._entries.update(zip(array("i", batch.bits), batch.entries))

    def keep_replayed(self) -> None:
        """Call this before `Replays.take_last_uses`, which forgets them."""
        self._recent.extend(self._replayed())

    def recent(self) -> list[str]:
        lines = []
        for first, entries, nbytes in [*self._recent.copy(), *self._replayed()][-_RECENT_BATCHES:]:
            what = describe_name(first.name, first.operation.label)
            what += f" and {entries - 1} more" if entries > 1 else ""
            lines.append(
                f"{first.operation.kind} of {what}, {'failed' if first.error else f'{nbytes} bytes'}"
            )
        return lines

    def _replayed(self) -> list[_Ran]:
        return [(self._entries[bit], entries, nbytes) for bit, entries, nbytes in self._replays.recent()]
