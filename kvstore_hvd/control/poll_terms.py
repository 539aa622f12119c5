"""The terms that a poll sums: a rank's number, and a digest of its note that shows whether all are equal."""

from __future__ import annotations

import hashlib
from array import array
from collections.abc import Sequence

_PARTS = 4  # of 16 bits, so that the sums of their squares are exact in float64


def terms_of(number: float, note: bytes | None) -> array[float]:
    """A rank that stands in has no note."""
    if note is None:
        return array("d", [0.0] * (1 + 2 * _PARTS))
    parts = array("H", hashlib.blake2b(note, digest_size=2 * _PARTS).digest())
    return array("d", [number, *parts, *(part * part for part in parts)])


def is_unanimous(sums: Sequence[float], voters: int) -> bool:
    """No variance means equal values. Ranks that stand in can tell that as well as those that voted."""
    return all(voters * int(sums[at + _PARTS]) == int(sums[at]) ** 2 for at in range(1, 1 + _PARTS))
