"""What the step needs to do with a framework's arrays. None of it may be recorded for differentiation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

DENSE = 0


class Arrays(Protocol):
    def error(self, message: str) -> Exception:
        """The exception that the framework's users expect of a failed exchange."""

    def describe(self, array: Any, /) -> tuple[int, int, int]:
        """Its kind of storage, its device, and a number that views of one array share."""

    def unrecorded(self) -> AbstractContextManager[None]:
        """Around other code that must not be recorded."""

    def layout_of(self, array: Any) -> tuple[tuple[int, ...], str]:
        """Its shape, and the name of its type."""

    def beside(self, array: Any, other: Any) -> Any:
        """The array itself if it is on the other's device, and otherwise a copy there."""

    def is_float(self, array: Any) -> bool: ...
    def empty_like(self, array: Any) -> Any: ...
    def zeros(self, shape: tuple[int, ...], dtype: str, like: Any) -> Any:
        """A dense array on the device of `like`."""

    def duplicate(self, array: Any) -> Any:
        """A dense copy."""

    def snapshot(self, array: Any) -> Any:
        """Like `duplicate`, and in order even with operators that write what they claim only to read."""

    def copy_into(self, source: Any, target: Any) -> None: ...
    def zero(self, array: Any) -> None: ...
    def add(self, arrays: Sequence[Any], dtype: str | None = None) -> Any:
        """The sum of two or more, on the first one's device."""

    def divide(self, array: Any, divisor: int) -> Any: ...
    def scale(self, array: Any, factor: float) -> None: ...
    def to_numpy(self, array: Any) -> np.ndarray: ...
    def flat_part(self, array: Any, part: slice, like: Any) -> Any:
        """A copy of these elements, on the device of `like`."""

    def reader_of(self, array: Any) -> Callable[[], np.ndarray]:
        """Waits for the array, and gives `read_idle` of it as a function."""

    def read_idle(self, array: Any) -> np.ndarray:
        """The values of a dense array that no operator is writing, from any thread and without waiting."""

    def fill(self, array: Any, values: np.ndarray) -> None: ...
    def rows_of(self, sparse: Any) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the rows that it holds, as int64, and their values."""

    def from_rows(self, ids: np.ndarray, rows: Any, like: Any) -> Any: ...
    def take_rows(self, array: Any, ids: np.ndarray) -> Any:
        """As a sparse array. The numbers are sorted and distinct."""
