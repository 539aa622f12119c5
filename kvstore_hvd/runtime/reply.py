"""How the coordinator talks to the caller of one operation."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

from kvstore_hvd._native import Forecast, Transfer, drop_fulfilled
from kvstore_hvd.control.batch import Entry


class Reply:
    """The callbacks run on the coordinator's thread, so they must neither block nor raise.

    `prepare` runs once the ranks have agreed. It returns the addresses of the outputs of an allgather or
    alltoall, or the number and note of a poll. `on_value` or `on_error` runs before the operation's
    handle is released. If `on_value` fails the operation's name space, the operation ends with that failure.
    """

    def __init__(
        self,
        prepare: Callable[[Entry, Transfer], Any] = lambda *_: None,
        on_value: Callable[[Any], None] = lambda _: None,
        on_error: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.prepare, self.on_error = prepare, on_error
        self._on_value = on_value
        self.value: Any = None

    def give(self, value: Any) -> None:
        self.value = value
        self._on_value(value)


class Replies:
    """Those of the uses that have not run, by their tags. Any thread may call."""

    def __init__(self) -> None:
        self._plain: dict[int, Reply] = {}
        self._foreseen: dict[int, tuple[Forecast, Reply]] = {}
        self._tags = count(1)
        # Nobody takes a reply whose forecast has come true, and that of a model's last step would keep the
        # model alive. The callback is native, as one in Python could swallow a KeyboardInterrupt.
        self._drop_fulfilled = partial(drop_fulfilled, self._foreseen)
        gc.callbacks.append(self._drop_fulfilled)

    @contextmanager
    def expecting(self, reply: Reply, forecast: Forecast | None = None) -> Iterator[int]:
        """Around the submission of a use, which is given this tag."""
        tag = next(self._tags)
        if forecast:
            self._drop_fulfilled()  # the collector may be off
            self._foreseen[tag] = forecast, reply
        else:
            self._plain[tag] = reply
        try:
            yield tag
        except Exception:
            self._pop(tag)
            raise

    def take(self, transfer: Transfer) -> list[Reply]:
        return [self._pop(tag) for tag, _, _ in transfer.uses() if tag]

    def close(self) -> None:
        gc.callbacks.remove(self._drop_fulfilled)
        self._drop_fulfilled()

    def _pop(self, tag: int) -> Reply:
        return self._plain.pop(tag, None) or self._foreseen.pop(tag)[1]
