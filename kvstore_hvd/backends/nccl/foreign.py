"""Streams and outputs for GPU arrays that MXNet's engine does not order: CuPy's, PyTorch's and others'."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from kvstore_hvd.backends.nccl.loading import load_cupy

_threads = threading.local()


class CallerStream:
    """Stands for the caller's current stream, which DLPack lets us wait for but not see."""

    def __init__(self, device: int) -> None:
        self._device = device
        # Each thread has its own, or its operations would wait for other threads' streams too.
        streams = vars(_threads).setdefault("streams", {})
        if device not in streams:
            streams[device] = _new_stream(device)
        self._stream = streams[device]
        self.pointer: int = self._stream.ptr

    def on_device(self) -> AbstractContextManager[None]:
        """Around an export: a producer looks for its current stream on the current GPU."""
        return _on(self._device)

    def record(self) -> Any:
        """An event that follows all the work that producers have ordered before `pointer`."""
        with _on(self._device):
            event = load_cupy().cuda.Event(disable_timing=True)
            event.record(self._stream)
        _outputs(self._device).reuse_after(event)
        return event


def empty(device: int, nbytes: int) -> Any:
    """A CuPy uint8 array that our streams may write at once. Any thread may call this."""
    return _outputs(device).take(nbytes)


class _Outputs:
    """Holds a dropped output back until the caller's stream has passed the work that may still use it.

    CuPy's pool hands a freed block out again at once, which is safe only on the stream that used it.
    """

    def __init__(self, device: int) -> None:
        self._device = device
        self._arena = _new_stream(device)  # the pool keeps each stream's blocks apart
        self._dropped: deque[Any] = deque()
        self._held: list[tuple[Any, list[Any]]] = []
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> Any:
        cupy = load_cupy()
        with _on(self._device), self._arena:
            if not nbytes:
                return cupy.empty(0, "uint8")
            with self._lock:
                self._release_passed()
            block = cupy.get_default_memory_pool().malloc(nbytes)
            memory = cupy.cuda.UnownedMemory(block.ptr, nbytes, _Lease(block, self._dropped), self._device)
            return cupy.ndarray(nbytes, "uint8", cupy.cuda.MemoryPointer(memory, 0))

    def reuse_after(self, event: Any) -> None:
        with self._lock:
            self._release_passed()
            if self._dropped:
                self._held.append((event, [self._dropped.pop() for _ in range(len(self._dropped))]))

    def _release_passed(self) -> None:
        self._held = [(event, blocks) for event, blocks in self._held if not event.done]


class _Lease:
    def __init__(self, block: Any, dropped: deque[Any]) -> None:
        self._block, self._dropped = block, dropped

    def __del__(self) -> None:
        self._dropped.append(self._block)


@cache
def _outputs(device: int) -> _Outputs:
    return _Outputs(device)


def _new_stream(device: int) -> Any:
    with _on(device):
        return load_cupy().cuda.Stream(non_blocking=True)


@contextlib.contextmanager
def _on(device: int) -> Iterator[None]:
    """Unlike CuPy's Device, this makes no context on GPU 0 when it leaves a thread that had none."""
    cuda = load_cupy().cuda
    previous = cuda.driver.ctxGetCurrent()
    cuda.runtime.setDevice(device)
    try:
        yield
    finally:
        if previous:
            cuda.driver.ctxSetCurrent(previous)
