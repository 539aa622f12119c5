"""Replaces functions of other modules until the job shuts down."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_replaced: dict[tuple[Any, str], tuple[Any, Any]] = {}


def wrap(owner: Any, name: str, wrapper_of: Callable[[Any], Any]) -> None:
    if (owner, name) not in _replaced:
        original = getattr(owner, name)
        _replaced[owner, name] = original, wrapper_of(original)
        setattr(owner, name, _replaced[owner, name][1])


def unwrap_all() -> None:
    """One that the script has replaced since must stay, as the script's may call ours."""
    for (owner, name), (original, wrapper) in list(_replaced.items()):
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)
            del _replaced[owner, name]
