"""Python's own numbers as tensors. One rank may pass 0 where another passes 0.5."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np

_EXACT = 2**53  # float64 holds every integer up to here


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float, complex)) and not isinstance(value, np.generic)


def as_summand(number: Any) -> np.ndarray:
    if isinstance(number, int) and abs(number) > _EXACT:
        raise ValueError(f"{number} is too large to be combined exactly. Pass a float, or a numpy.int64.")
    return np.array(number, np.complex128 if isinstance(number, complex) else np.float64)


def as_result(combined: np.ndarray, like: Any) -> Any:
    """An int for an int, unless that would round."""
    value = combined.item()
    return int(value) if isinstance(like, int) and value.is_integer() and abs(value) <= _EXACT else value


def as_bytes(number: Any) -> np.ndarray:
    """For a number that is only moved, and so keeps its type and size."""
    return np.frombuffer(pickle.dumps(number), np.uint8)


def from_bytes(joined: np.ndarray, sizes: Any) -> list[Any]:
    return [pickle.loads(part.tobytes()) for part in np.split(joined, np.cumsum(sizes)[:-1])]
