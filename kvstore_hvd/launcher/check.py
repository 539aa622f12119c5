"""--check-build: what is installed, whether it works, and the remedy where it does not."""

from __future__ import annotations

import platform
import subprocess
import sys
import textwrap

from kvstore_hvd import __version__
from kvstore_hvd.launcher.inputs import LaunchError
from kvstore_hvd.launcher.mpi import find_library, find_mpiexec

_TIME_LIMIT = 120

_MXNET = """
import mxnet
from mxnet.runtime import Features
print(mxnet.__version__, "with CUDA" if Features().is_enabled("CUDA") else "for CPUs")
"""
_CUPY = """
import cupy
from cupy.cuda import runtime
print(f"{cupy.__version__}, CUDA {runtime.runtimeGetVersion() // 1000}, GPUs: {runtime.getDeviceCount()}")
"""
_NCCL = """
from kvstore_hvd.backends.nccl.loading import load_nccl
try:
    major, rest = divmod(load_nccl().version(), 10000)
except Exception as error:
    raise SystemExit(f"none of version 2.10 or later was found ({str(error).splitlines()[-1].strip()})")
print(major, *divmod(rest, 100), sep=".")
"""
_SUM = """
import numpy, kvstore_hvd as hvd
hvd.init()
total = hvd.allreduce(numpy.full(4, hvd.rank() + 1, "float32"), op=hvd.Sum).tolist()
if hvd.size() != 2 or total != [3] * 4:
    raise SystemExit(f"expected 2 ranks and a sum of 3, got {hvd.size()} and {total}")
"""

_OPTIONAL = (
    (
        "MXNet",
        _MXNET,
        "To train, run `pip install mxnet==1.9.1`, or mxnet-cu117 for GPUs. NumPy and CuPy arrays need none.",
    ),
    (
        "CuPy",
        _CUPY,
        "Only GPUs need it: with an NVIDIA driver, run `pip install cupy-cuda12x` (or 11x, 13x: your CUDA).",
    ),
    (
        "NCCL",
        _NCCL,
        "Only GPUs need it: run `pip install nvidia-nccl-cu12` (or cu11, cu13: your CUDA).",
    ),
)


def check_build(chosen_mpiexec: str | None) -> int:
    """Prints the report. The status is 0 if the sum is right, whatever optional part is missing."""
    print(f"kvstore_hvd {__version__}, Python {platform.python_version()} ({sys.executable})\n")
    for name, code, remedy in _OPTIONAL:
        works, output = _python("-c", code)
        last_line = output.rpartition("\n")[2]
        _report(works, name, last_line if works else f"{last_line}\n{remedy}")

    try:
        library = find_library()
        mpiexec = find_mpiexec(library, chosen_mpiexec)
    except LaunchError as error:
        _report(False, "MPI", str(error))
        _report(False, "Sum", "not tried, since it needs MPI")
        return 1
    _report(True, "MPI", f"{library}\nstarted by {mpiexec}")

    job = ["--mpiexec", mpiexec, "-np", "2", sys.executable, "-c", _SUM]
    works, output = _python("-m", "kvstore_hvd.launcher", *job)
    remedy = "If `hvdrun -np 2 python -m mpi4py.bench helloworld` fails too, mend MPI; else reinstall this."
    _report(works, "Sum", "right on two ranks" if works else f"failed on two ranks:\n{output}\n{remedy}")
    return 0 if works else 1


def _python(*arguments: str) -> tuple[bool, str]:
    """Each probe has its own process, so that a crash or a hang is only a line in the report."""
    try:
        done = subprocess.run(
            [sys.executable, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_TIME_LIMIT,
        )
    except subprocess.TimeoutExpired:
        return False, f"no answer within {_TIME_LIMIT} s"
    if done.returncode == 0:
        return True, done.stdout.strip()
    return False, (done.stdout + done.stderr).strip() or f"ended with status {done.returncode}"


def _report(works: bool, name: str, text: str) -> None:
    head = f"[{'x' if works else ' '}] {name:<7}"
    print(head + textwrap.indent(text, " " * len(head)).lstrip(), flush=True)
