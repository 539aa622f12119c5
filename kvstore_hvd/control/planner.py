"""Turns agreed entries into batches, and keeps the plans that recur."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from kvstore_hvd.control.batch import Batch, Entry
from kvstore_hvd.control.cache import ResponseCache, set_bits
from kvstore_hvd.control.fusion import fuse, traits_of
from kvstore_hvd.control.messages import Tuning
from kvstore_hvd.control.names import count_ranks
from kvstore_hvd.control.operation import Reduction

_MOST_PLANS = 256
_MOST_PLANNED_ENTRIES = 100_000


class Planner:
    def __init__(self, cache: ResponseCache, sets: Mapping[int, int], tuning: Tuning) -> None:
        self._cache = cache
        self._sets = sets
        self._tuning = tuning
        self._plans: dict[bytes, tuple[np.ndarray, list[Batch]]] = {}  # by agreed bit vector
        self._planned_entries = 0

    def retune(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self._plans.clear()

    def forget(self, bits: int) -> None:
        """Drop the plans that use any bit of this mask."""
        self._plans = {
            vector: plan
            for vector, plan in self._plans.items()
            if not int.from_bytes(vector, "little") & bits
        }

    def for_bits(self, vector: bytes) -> list[Batch]:
        bits, batches = self._plans.get(vector) or self._plan(vector)
        self._cache.touch(bits)
        return batches

    def for_entries(self, entries: Sequence[Entry]) -> list[Batch]:
        # Failures go first and process sets change last, so a batch never outlives its process set.
        failures = [[entry] for entry in entries if entry.error]
        data = [entry for entry in entries if not entry.error and entry.operation.kind.moves_tensors]
        others = [[entry] for entry in entries if not entry.error and not entry.operation.kind.moves_tensors]
        fused = (
            [data] if len(data) == 1 else [[data[i] for i in part] for part in self._fuse(traits_of(data))]
        )
        return [self._batch(part) for part in failures + fused + others]

    def _fuse(self, traits: np.ndarray) -> list[np.ndarray]:
        return fuse(traits, self._tuning.fusion_threshold)

    def _plan(self, vector: bytes) -> tuple[np.ndarray, list[Batch]]:
        bits, batches = set_bits(vector), []
        for part in self._fuse(self._cache.traits[bits]):
            chosen = bits[part]
            entries = list(map(self._cache.entries.__getitem__, chosen.tolist()))
            nbytes = int(self._cache.traits[chosen, -1].sum())
            batches.append(self._batch(entries, nbytes, chosen.astype(np.int32).tobytes()))
        self._planned_entries += len(bits)
        if len(self._plans) >= _MOST_PLANS or self._planned_entries > _MOST_PLANNED_ENTRIES:
            self._plans, self._planned_entries = {}, len(bits)
        self._plans[vector] = bits, batches
        return bits, batches

    def _batch(self, entries: list[Entry], nbytes: int | None = None, bits: bytes = b"") -> Batch:
        first, divisor = entries[0], 1
        op = first.operation
        if op.averages and not first.error:
            uncounted = first.absent if op.reduction is Reduction.AVERAGE_OF_ACTIVE else 0
            divisor = count_ranks(self._sets[first.process_set] & ~uncounted) * op.copies
        return Batch(
            entries,
            dtypes=tuple(dict.fromkeys(tensor.dtype for tensor in first.tensors)),
            nbytes=sum(entry.nbytes for entry in entries) if nbytes is None else nbytes,
            divisor=divisor,
            tiered=self._tuning.tiered_gpu if first.devices else self._tuning.tiered_cpu,
            bits=bits,
            rings=self._tuning.rings,
        )
