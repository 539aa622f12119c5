"""The interfaces to NCCL and CUDA, on a stand-in library and a stand-in CuPy."""

import ctypes
import os
import subprocess
from unittest import mock

import pytest

from kvstore_hvd.backends.nccl import cuda
from kvstore_hvd.backends.nccl.api import Nccl, Seat
from kvstore_hvd.errors import CollectiveError
from kvstore_hvd.launcher import check
from support.interpreter import run_python

# As with NCCL_COMM_BLOCKING=0: a group goes on for three polls.
NCCL = """
int polls_left, outcome;
int ncclGetVersion(int* code) { *code = 22703; return 0; }
int ncclGroupEnd() { polls_left = 3; return 7; }
int ncclCommInitRank(long* comm) { *comm = 1; return 7; }
int ncclCommGetAsyncError(long comm, int* state) {
  *state = polls_left && polls_left-- ? 7 : outcome;
  return 0;
}
const char* ncclGetErrorString(int code) { return code == 2 ? "system error" : "invalid usage"; }
"""
IDLE = "GetUniqueId CommDestroy CommAbort GroupStart "
IDLE += "AllReduce ReduceScatter Reduce Broadcast AllGather Send Recv"
NCCL += "".join(f"int nccl{name}() {{ return 0; }}" for name in IDLE.split())


def build(path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-x", "c", "-", "-o", path, *flags]
    subprocess.run(command, input=source, text=True, check=True, timeout=60)
    return path


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    build(site / "nvidia/nccl/lib/libnccl.so.2", NCCL, "-Wl,-soname,libnccl.so.2")
    return site


def test_a_call_in_progress_is_waited_for(tmp_path):
    # Without the name that would make it this process's NCCL.
    library = ctypes.CDLL(str(build(tmp_path / "patient.so", NCCL)))
    nccl = Nccl(library)
    assert nccl.create([Seat(0, bytes(128), 1, 0)], lambda _: None) == [1]
    assert ctypes.c_int.in_dll(library, "polls_left").value == 0
    ctypes.c_int.in_dll(library, "outcome").value = 2
    with pytest.raises(CollectiveError, match="system error"):
        nccl.create([Seat(0, bytes(128), 1, 0)], lambda _: None)


def test_an_mxnet_that_links_to_nccl_finds_the_wheels(wheel, tmp_path):
    flags = [f"-L{wheel}/nvidia/nccl/lib", "-l:libnccl.so.2"]
    library = build(
        tmp_path / "libmxnet.so", "int ncclGroupEnd(); int f() { return ncclGroupEnd(); }", *flags
    )
    code = f"""if True:
        import ctypes
        from kvstore_hvd.hook.libraries import run_with_libraries
        run_with_libraries(lambda: print(ctypes.CDLL({str(library)!r}).f()))
    """
    assert run_python(code, env={"PYTHONPATH": str(wheel)}).strip() == "7"


def test_check_build_reports_the_back_ends_nccl(wheel):
    assert run_python(check._NCCL, env={"PYTHONPATH": str(wheel)}).strip() == "2.27.3"


def test_cached_memory_is_released_for_a_buffer_that_does_not_fit(monkeypatch):
    def memory(nbytes):
        if nbytes > 2**20 * len(released):
            raise MemoryError("out of memory")
        return nbytes

    released, cupy = [], mock.Mock()
    cupy.cuda.Memory, cupy.cuda.runtime.CUDARuntimeError = memory, MemoryError
    cupy.cuda.runtime.getDevice.return_value = 3
    monkeypatch.setattr(cuda, "_driver_function", lambda _: 0)
    monkeypatch.setattr(cuda, "cache_releasers", [released.append])
    assert cuda.Cuda(cupy).allocate(2**20) == 2**20 and released == [3]
    with pytest.raises(CollectiveError, match=r"GPU 3 has no room .* 8 MiB.*HOROVOD_FUSION_THRESHOLD"):
        cuda.Cuda(cupy).allocate(2**23)
