"""The one narrow interface to CUDA, on CuPy. Tests without a GPU put host memory in its place."""

from __future__ import annotations

import contextlib
import ctypes
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvstore_hvd._native import Device
from kvstore_hvd.errors import CollectiveError

SOURCES = (
    *("half.cu", "block_sum.cu"),  # only these two cannot be built for the host
    *("numbers.cu", "pack.cu", "channels.cu", "batch_norm.cu"),
    *("formulas.cu", "update_piece.cu", "update.cu", "two_bit.cu"),
    *("powersgd_formulas.cu", "powersgd.cu"),
)
# In the order of ops/gpu/driver.h.
_DRIVER = (
    "CtxPushCurrent_v2 CtxPopCurrent_v2 ThreadExchangeStreamCaptureMode StreamIsCapturing MemAlloc_v2 "
    "MemHostAlloc MemFreeHost MemcpyHtoDAsync_v2 MemcpyAsync LaunchKernel StreamSynchronize StreamWaitEvent "
    "EventCreate EventRecord EventQuery EventSynchronize EventElapsedTime GetErrorName"
)
_HIGHEST_PRIORITY = -100  # CUDA clamps it to the device's range

# A framework adds a function that gives a device's cached memory back to CUDA.
cache_releasers: list[Callable[[int], None]] = []


def kernel_folder() -> Path:
    package = Path(__file__).resolve().parents[2]
    installed = package / "kernels"
    return installed if (installed / SOURCES[0]).exists() else package.parent / "cuda"


def kernel_source() -> str:
    return "".join((kernel_folder() / name).read_text(encoding="utf-8") for name in SOURCES)


def _driver_function(name: str) -> int:
    return ctypes.cast(getattr(ctypes.CDLL("libcuda.so.1"), f"cu{name}"), ctypes.c_void_p).value or 0


def _primary_context(device: int) -> int:
    """The one that all frameworks share. This leaves the thread's current device alone."""
    library, handle, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
    status = library.cuDeviceGet(ctypes.byref(handle), device)
    if status := status or library.cuDevicePrimaryCtxRetain(ctypes.byref(context), handle):
        raise CollectiveError(f"GPU {device} cannot be used (CUDA error {status}). Check nvidia-smi.")
    return context.value or 0


class Cuda:
    """Streams and memory have a `ptr`, and are freed when they are dropped.

    Calls apply to the device that this thread last gave to `use`.
    """

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._runtime = cupy.cuda.runtime
        self.device_count: int = self._runtime.getDeviceCount()
        cupy.cuda.nvrtc.getVersion()  # a missing compiler should show now, not in the first exchange
        self.driver = array("Q", map(_driver_function, _DRIVER.split())).tobytes()
        self._source = kernel_source()
        self._kernels: dict[tuple[int, str], Any] = {}
        self._devices: dict[int, Device] = {}
        self._pinned_pool = cupy.cuda.PinnedMemoryPool()

    def use(self, device: int) -> None:
        self._runtime.setDevice(device)

    def context(self) -> int:
        return self._cupy.cuda.driver.ctxGetCurrent()

    def use_context(self, context: int) -> None:
        self._cupy.cuda.driver.ctxSetCurrent(context)

    def device(self, number: int) -> Device:
        """For native code."""
        if number not in self._devices:
            self._devices.setdefault(number, Device(self.driver, _primary_context(number)))
        return self._devices[number]

    def bus_id(self, device: int) -> str:
        return self._runtime.deviceGetPCIBusId(device)

    def stream(self) -> Any:
        """Its kernels overtake queued compute, where CuPy can ask for that."""
        if hasattr(self._runtime, "streamCreateWithPriority"):
            return self._cupy.cuda.Stream(non_blocking=True, priority=_HIGHEST_PRIORITY)
        return self._cupy.cuda.Stream(non_blocking=True)

    def allocate(self, nbytes: int) -> Any:
        """Device memory outside the script's pool. Dropping it waits for the whole device."""
        with contextlib.suppress(self._runtime.CUDARuntimeError):
            return self._cupy.cuda.Memory(nbytes)
        device = self._runtime.getDevice()
        self._cupy.get_default_memory_pool().free_all_blocks()
        for release in cache_releasers:
            release(device)
        try:
            return self._cupy.cuda.Memory(nbytes)
        except self._runtime.CUDARuntimeError as error:
            raise CollectiveError(
                f"GPU {device} has no room for a buffer of {nbytes / 2**20:.0f} MiB, even with cached memory "
                f"released ({error}). Lower HOROVOD_FUSION_THRESHOLD or the batch size."
            ) from error

    def allocate_pinned(self, nbytes: int) -> Any:
        """Host memory for asynchronous copies. It is pooled, so dropping it never waits."""
        return self._pinned_pool.malloc(nbytes)

    def free_pinned(self) -> None:
        self._pinned_pool.free_all_blocks()
        for device in list(self._devices.values()):
            device.trim()

    def copy(self, target: int, source: int, nbytes: int, stream: Any) -> None:
        self._runtime.memcpyAsync(target, source, nbytes, self._runtime.memcpyDefault, stream.ptr)

    def kernel(self, name: str) -> Any:
        """A template instance, called as `kernel((blocks,), (threads,), arguments, stream=stream)`."""
        key = self._runtime.getDevice(), name
        if key not in self._kernels:
            # Fused multiply-adds would round differently from the host back end.
            options = ("--std=c++17", "--fmad=false")
            module = self._cupy.RawModule(code=self._source, options=options, name_expressions=[name])
            self._kernels[key] = module.get_function(name).kernel
        return self._kernels[key]
