"""A `Cuda` on host memory. It runs the real kernel's source, built by the C++ compiler."""

import collections
import contextlib
import ctypes
import fcntl
import functools
import hashlib
import itertools
import os
import subprocess
import threading
import traceback
import weakref
from pathlib import Path

import numpy as np

from kvstore_hvd._native import Device
from kvstore_hvd.backends.nccl import device_updates, powersgd, two_bit
from kvstore_hvd.backends.nccl.casts import Cast
from kvstore_hvd.backends.nccl.cuda import SOURCES, kernel_folder, kernel_source
from kvstore_hvd.control.formulas import Formula
from kvstore_hvd.control.operation import DType
from support.gpu_reference import PAIRS

_OPS = Path(__file__).resolve().parents[2] / "ops"
# No thread of the kernel waits for another, so they can run one after the other.
_PROLOGUE = """
#include <cmath>
#include <cstring>
#include <utility>
#include "host/scalars.h"
#define __device__
#define __global__
#define __launch_bounds__(...)
static thread_local struct { unsigned x; } threadIdx, blockIdx, blockDim;
static void* __cvta_global_to_generic(size_t address) { return reinterpret_cast<void*>(address); }
static float half_to_float(unsigned short bits) { return float(hvd::bit_cast<hvd::Half>(bits)); }
static unsigned short round_to_half(float value) { return hvd::Half(value).bits; }
template <int kUse>
double block_sum(double value) {
  static thread_local double total;
  return total = value + (threadIdx.x ? total : 0);
}
INCLUDES
template <class... Arguments, size_t... kIndex>
void call(void (*kernel)(Arguments...), void** values, std::index_sequence<kIndex...>) {
  kernel(*static_cast<Arguments*>(values[kIndex])...);
}
// As CUDA does, it takes a pointer to each argument.
template <class... Arguments>
void launch(void (*kernel)(Arguments...), int blocks, int threads, void** values) {
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
      call(kernel, values, std::index_sequence_for<Arguments...>());
}
#define LAUNCHER(symbol, ...) \\
  extern "C" void symbol(int grid, int block, void** values) { launch(__VA_ARGS__, grid, block, values); }
"""
_FLOATS = ("float16", "float32", "float64")
KERNEL_NAMES = [
    *(Cast(*pair, scale).kernel_name for pair in PAIRS for scale in (1, 2)),
    *(f"{kernel}<{dtype}>" for kernel in ("measure_channels", "apply_lines") for dtype in _FLOATS),
    *(f"finish_channels<{dtype}>" for dtype in _FLOATS[1:]),
    "fold_rows<float64>",
    *(
        name
        for each in Formula
        for dtype in _FLOATS
        for name in device_updates.kernel_names(each, DType[dtype])
    ),
    *(name for dtype in _FLOATS for name in two_bit.kernel_names(DType[dtype])),
    *(name for dtype in _FLOATS for name in powersgd.kernel_names(DType[dtype])),
]
_build_lock = threading.Lock()
_handles = itertools.count(1000)
NOT_READY, ILLEGAL_ADDRESS, _BROKEN_RULE = 600, 700, 999
RELAXED = 2  # the capture mode in which a thread may allocate while another captures


@functools.cache
def _library():
    launchers = "".join(f"LAUNCHER(launch{index}, {name})\n" for index, name in enumerate(KERNEL_NAMES))
    source = (
        _PROLOGUE.replace("INCLUDES", "".join(f'#include "{name}"\n' for name in SOURCES[2:])) + launchers
    )
    # It takes seconds to build, so the processes of a test run share it.
    parts = [source, kernel_source(), (_OPS / "host" / "scalars.h").read_text()]
    output = _OPS.parent / "build" / f"kernels-{hashlib.sha1(''.join(parts).encode()).hexdigest()}.so"
    output.parent.mkdir(exist_ok=True)
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not output.exists():
            flags = [
                "-std=c++17",
                "-shared",
                "-fPIC",
                "-ffp-contract=off",
                f"-I{_OPS}",
                f"-I{kernel_folder()}",
            ]
            command = [os.environ.get("CXX", "c++"), *flags, "-x", "c++", "-", "-o", output]
            subprocess.run(command, input=source, text=True, check=True, timeout=120)
    return ctypes.CDLL(str(output))


class Memory:
    """Aligned as CUDA's, and full of rubbish."""

    def __init__(self, nbytes):
        self._bytes = np.full(nbytes + 256, 0xA5, np.uint8)
        self.ptr = self._bytes.ctypes.data + -self._bytes.ctypes.data % 256


class Handle(contextlib.nullcontext):
    """A stream or a kernel."""

    def __init__(self, device):
        super().__init__()
        self.device, self.ptr = device, next(_handles)

    def synchronize(self):
        pass


_WORD, _INT = ctypes.c_size_t, ctypes.c_int
_kept = []  # native threads may outlive a test


def c_functions(functions, on_error):
    """A table of addresses, from pairs of a function and its arguments: "w" for a word and "i" for an int.

    One that returns None has succeeded. If it raises, its status is what `on_error` gives for the traceback.
    """

    def guarded(function, *arguments):
        try:
            return function(*arguments) or 0
        except BaseException:
            return on_error(traceback.format_exc())

    made = [
        ctypes.CFUNCTYPE(ctypes.c_ssize_t, *[_WORD if each == "w" else _INT for each in types])(
            functools.partial(guarded, function)
        )
        for function, types in functions
    ]
    _kept.append(made)
    return b"".join(map(bytes, made))


def c_string(text):
    _kept.append(ctypes.create_string_buffer(text.encode()))
    return ctypes.addressof(_kept[-1])


def store(address, value, kind=_WORD):
    kind.from_address(address).value = value


class HostCuda:
    """Work happens at once, but events only while `running` is set. `log` has a tuple for each call."""

    device_count = 1
    in_place_of_kernels = None

    def __init__(self):
        self.log, self.capturing = [], set()
        self.capture_modes = collections.Counter()  # by thread
        self.waiters = set()  # the identifiers of the threads that have slept on an event
        # For each stream and event, by device: the number of the last NCCL launch that it is known to follow.
        self.follows = collections.defaultdict(collections.Counter)
        self.recorded_on = {}  # by event
        self.running = threading.Event()
        self.running.set()
        self.query = lambda: 0 if self.running.is_set() else NOT_READY
        self.status_of_waits = 0
        self._contexts = collections.defaultdict(lambda: [None])  # by thread, a stack of devices
        self._owners, self._devices, self._memory, self._kernels, self._error = {}, {}, {}, {}, ""
        functions = [
            (lambda context: self._stack.append(context - 1), "w"),
            (lambda _: self._stack.pop() * 0, "w"),
            (self._swap_capture_mode, "w"),
            (lambda stream, state: store(state, stream in self.capturing, _INT), "ww"),
            (self._allocate, "ww"),
            (self._allocate, "ww"),
            (lambda address: self._memory.pop(address) and 0, "w"),
            (functools.partial(self._copy, "upload"), "wwww"),
            (functools.partial(self._copy, "copy"), "wwww"),
            (self._launch, "wiiiiiiiwww"),
            (lambda stream: self.log.append(("synchronize", stream)), "w"),
            (lambda stream, event: self.wait_event(stream, event), "ww"),
            (lambda result: store(result, self._new().ptr), "w"),
            (self._record, "ww"),
            (lambda _: self.query(), "w"),
            (self._synchronize, "w"),
            (lambda result: store(result, 250, ctypes.c_float), "w"),
            (self._error_name, "iw"),
        ]
        self.driver = c_functions(functions, self._note)

    @property
    def _stack(self):
        return self._contexts[threading.get_ident()]

    def _note(self, error):
        self._error = error
        return _BROKEN_RULE

    def _error_name(self, status, result):
        store(result, c_string("CUDA_ERROR_ILLEGAL_ADDRESS" if status == ILLEGAL_ADDRESS else self._error))

    def _swap_capture_mode(self, address):
        mode, thread = _INT.from_address(address), threading.get_ident()
        mode.value, self.capture_modes[thread] = self.capture_modes[thread], mode.value

    def _new(self):
        handle = Handle(self._stack[-1])
        self._owners[handle.ptr] = handle.device
        return handle

    def _assert_current(self, *handles):
        assert {self._owners[each] for each in handles} == {self._stack[-1]}, "another device is current"

    def _allocate(self, result, nbytes):
        memory = Memory(nbytes)
        self._memory[memory.ptr] = memory
        store(result, memory.ptr)

    def _copy(self, name, target, source, nbytes, stream):
        self._assert_current(stream)
        self.log.append((name, stream, nbytes))
        ctypes.memmove(target, source, nbytes)

    def _launch(self, kernel, blocks, _y, _z, threads, *rest):
        (name, function), (stream, arguments, _) = self._kernels[kernel], rest[3:]
        self._assert_current(kernel, stream)
        assert blocks > 0
        self.log.append(("kernel", stream, name))
        (self.in_place_of_kernels or function)(blocks, threads, ctypes.c_void_p(arguments))

    def _record(self, event, stream):
        self._assert_current(event, stream)
        self.recorded_on[event], self.follows[event] = stream, self.follows[stream].copy()

    def _synchronize(self, event):
        self.waiters.add(threading.get_ident())
        assert self.running.wait(30)
        return self.status_of_waits

    def wait_event(self, stream, event):
        self.log.append(("wait_event", stream, self.recorded_on.get(event, event)))
        self.follows[stream] |= self.follows[event]

    def context(self):
        return 0 if self._stack[-1] is None else self._stack[-1] + 1

    def use(self, device):
        self._stack[-1] = device

    def use_context(self, context):
        self.use(context - 1)

    def device(self, number):
        return self._devices.setdefault(number, Device(self.driver, number + 1))

    def bus_id(self, device):
        return f"0000:{device:02x}:00.0"

    def stream(self):
        return self._new()

    def allocate(self, nbytes):
        self.log.append(("allocate", nbytes))
        memory = Memory(nbytes)
        weakref.finalize(memory, self.log.append, ("free", nbytes))
        return memory

    def allocate_pinned(self, nbytes):
        return Memory(nbytes)

    def free_pinned(self):
        for device in self._devices.values():
            device.trim()

    def copy(self, target, source, nbytes, stream):
        self._copy("copy", target, source, nbytes, stream.ptr)

    def kernel(self, name):
        with _build_lock:
            function = getattr(_library(), f"launch{KERNEL_NAMES.index(name)}")
        kernel = self._new()
        self._kernels[kernel.ptr] = name, function
        return kernel
