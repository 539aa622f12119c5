"""The handle of an operation in flight."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from kvstore_hvd._native import Event, Ticket, await_launch, end_of
from kvstore_hvd.control.operation import CPU
from kvstore_hvd.errors import CollectiveError
from kvstore_hvd.process import waits
from kvstore_hvd.runtime.ledger import ledger

if TYPE_CHECKING:
    from kvstore_hvd.collectives.foreign import Sources

_SIGNAL_CHECK_SECONDS = 0.2

_unfinished: set[Handle] = set()
_sweep_at = 8


class Handle:
    """What the `*_async` functions return. Do not touch the operation's arrays until it is done."""

    def __init__(
        self,
        ticket: Ticket | None,
        result: Callable[[], Any] = lambda: None,
        keep: object = None,
        error_type: type[Exception] = CollectiveError,
        sources: Sources | None = None,
    ) -> None:
        self._ticket = ticket
        self._result: Callable[[], Any] | None = result
        self._value: Any = None
        self._keep, self._sources = keep, sources
        self._copied: Event | None = None  # follows the copies that taking the result has queued on a GPU
        self._error_type = error_type
        if ticket and (keep or sources):
            _keep_until_idle(self)

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        if not self.ends_within(0):
            return False
        if not self._error():
            self._take_result()  # an array with gaps gets its values only now
            if not self._is_idle():
                return False
            self.wait()
        return True

    def wait(self) -> Any:
        """Block until the operation ends, and return what its blocking form returns."""
        if self._ticket and not self._ticket.wait(0):
            _sleep_until(self._ticket.wait)
        if error := self._error():
            _unfinished.discard(self)
            raise ledger.give(self._error_type, error)
        self._take_result()
        if self._copied and not self._copied.has_happened():
            self._copied.wait()
        _unfinished.discard(self)
        self._keep = self._sources = self._copied = None
        return self._value

    def wait_on_stream(self) -> Any:
        """Like `wait`, but for GPU arrays the current stream waits for the data, and not the host.

        It blocks until all ranks have made the call and the operation is launched. The result is complete
        only for later work on that stream. For CPU arrays, MXNet's, and those of a library that does not
        show its current stream, this is `wait`.
        """
        global _sweep_at
        ticket, sources = self._ticket, self._sources
        if not (ticket and sources and sources.device != CPU):
            return self.wait()
        if not await_launch(ticket, 0):
            _sleep_until(partial(await_launch, ticket))
        # An earlier call may have queued the copies on another stream.
        if not sources.hold_up_streams(self._copied or end_of(ticket)) or self._error():
            return self.wait()
        self._take_result()
        _sweep_at = 0  # the script will not come back to release the arrays
        return self._value

    def _take_result(self) -> None:
        if self._result:
            self._value, self._result = self._result(), None
            self._copied = self._sources.end_of_copies() if self._sources else None
            if self._copied:
                _unfinished.add(self)  # a sweep may have found it idle before

    def _is_idle(self) -> bool:
        """Whether nothing uses its memory any more."""
        copied = self._copied
        return self.ends_within(0) and (not copied or copied.has_happened())

    def ends_within(self, seconds: float) -> bool:
        """For the package, which calls `wait` afterwards."""
        return self._ticket is None or self._ticket.wait(seconds)

    def _error(self) -> str:
        return self._ticket.error() if self._ticket else ""

    def then(self, convert: Callable[[Any], Any]) -> Handle:
        """For the package, before it hands the handle out: pass the result through `convert`."""
        earlier = self._result
        assert earlier
        self._result = lambda: convert(earlier())
        return self


@waits.sleeps_on_exchanges
def _sleep_until(holds_within: Callable[[float], bool]) -> None:
    while not holds_within(_SIGNAL_CHECK_SECONDS):
        pass


def _keep_until_idle(handle: Handle) -> None:
    """The coordinator works on bare addresses, so a handle that the script drops must keep its arrays."""
    global _sweep_at
    if len(_unfinished) >= _sweep_at:
        _unfinished.difference_update([each for each in _unfinished.copy() if each._is_idle()])  # noqa: SLF001
        _sweep_at = 2 * len(_unfinished) + 8
    _unfinished.add(handle)


def poll(handle: Handle) -> bool:
    """Whether the operation has ended."""
    return handle.done()


def synchronize(handle: Handle) -> Any:
    """Wait for the operation, and return its result."""
    return handle.wait()
