"""Streams and memory for GPU arrays that MXNet's engine does not order: CuPy's, PyTorch's and others'."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

from kvstore_hvd._native import Event
from kvstore_hvd.backends.nccl import loading

_threads = threading.local()


def proxy_stream(device: int) -> int:
    """Stands for the caller's current streams: a producer makes it wait for them when it exports an array."""
    streams = vars(_threads)  # each has its own, or its operations would wait for other threads' streams too
    if str(device) not in streams:
        streams[str(device)] = _new_stream(device)
    return streams[str(device)].ptr


def refuse_capture(device: int, stream: int) -> None:
    if loading.load_cuda().device(device).is_capturing(stream):
        vars(_threads).pop(str(device), None)  # an export may have drawn the proxy into the graph
        raise RuntimeError(
            "A collective cannot be part of a CUDA graph, and the current stream is capturing one. "
            "Call it before or after the capture."
        )


def record(device: int, streams: Collection[int]) -> Event:
    """An event after all that is on these streams now."""
    native = loading.load_cuda().device(device)
    if len(streams) == 1:
        return native.record(min(streams))
    proxy = proxy_stream(device)
    for stream in streams:
        native.record(stream).hold_up(proxy)
    return native.record(proxy)


def staging(device: int, nbytes: int) -> Any:
    """A CuPy uint8 array that our streams may write at once, and that must outlive all its uses."""
    with on_device(device), _arena(device):
        return loading.load_cuda().device(device).call(lambda: loading.load_cupy().empty(nbytes, "uint8"))


def download(device: int, ready: Event, addresses: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
    """These stretches of memory, as they are at the event."""
    cuda, stream, offsets = loading.load_cuda(), _arena(device), [0, *accumulate(sizes)]
    with on_device(device):
        pinned = cuda.allocate_pinned(offsets[-1] or 1)
        ready.hold_up(stream.ptr)
        for address, offset, nbytes in zip(addresses, offsets, sizes):
            if nbytes:
                cuda.copy(pinned.ptr + offset, address, nbytes, stream)
        stream.synchronize()
    return [ctypes.string_at(pinned.ptr + offset, nbytes) for offset, nbytes in zip(offsets, sizes)]


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    """Unlike CuPy's Device, this makes no context on GPU 0 when it leaves a thread that had none."""
    cuda = loading.load_cuda()
    previous = cuda.context()
    cuda.use(device)
    try:
        yield
    finally:
        if previous:
            cuda.use_context(previous)


@cache
def _arena(device: int) -> Any:
    """CuPy's pool keeps each stream's blocks apart."""
    return _new_stream(device)


def _new_stream(device: int) -> Any:
    with on_device(device):
        return loading.load_cuda().stream()
