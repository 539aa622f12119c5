"""Checks and pairs up the keys and arrays of a store call, before anything is submitted."""

from __future__ import annotations

from numbers import Integral
from typing import Any

from kvstore_hvd._native import describe_ndarray
from kvstore_hvd.mx.arrays import NDArray, duplicate

Arrays = list[Any]  # one for each device


def keys_of(key: Any) -> list[Any]:
    keys = list(key) if isinstance(key, (list, tuple)) else [key]
    for each in keys:
        if not isinstance(each, (Integral, str)):
            raise TypeError(f"A key must be an int or a str, not {type(each).__name__}.")
    return [each if isinstance(each, str) else int(each) for each in keys]


def arrays_by_key(key: Any, arrays: Any, what: str) -> list[Arrays]:
    if not isinstance(key, (list, tuple)):
        arrays = [arrays]
    elif not isinstance(arrays, (list, tuple)) or len(arrays) != len(key):
        raise ValueError(f"With a list of {len(key)} keys, {what} must be a list with an item for each key.")
    by_key = [list(each) if isinstance(each, (list, tuple)) else [each] for each in arrays]
    for each in by_key:
        if not each or not all(isinstance(array, NDArray) for array in each):
            found = ", ".join(type(array).__name__ for array in each) or "an empty list"
            raise TypeError(f"{what} must be an NDArray, or a list with one for each device, not {found}.")
    return by_key


def check_alike(key: Any, arrays: Arrays) -> None:
    first = arrays[0]
    for array in arrays[1:]:
        if array is not first and (array.shape, array.dtype) != (first.shape, first.dtype):
            raise ValueError(
                f"The arrays of key {key!r} must be alike, but one is {_describe(first)} and another "
                f"{_describe(array)}."
            )


def _describe(array: Any) -> str:
    return f"{getattr(array.dtype, '__name__', array.dtype)} of shape {array.shape}"


def read_before_writing(values: list[Arrays], outs: list[Arrays]) -> list[Arrays]:
    """`values`, with a copy in place of any that an earlier key of the same call overwrites."""
    if len(values) == 1:
        return values
    written: set[int] = set()
    safe = []
    for inputs, outputs in zip(values, outs):
        clashes = [describe_ndarray(array)[2] in written for array in inputs]
        safe.append(
            [_snapshot(a) if clash else a for a, clash in zip(inputs, clashes)] if any(clashes) else inputs
        )
        written.update(describe_ndarray(array)[2] for array in outputs)
    return safe


def _snapshot(array: Any) -> Any:
    return duplicate(array) if array.stype == "default" else array.copy()
