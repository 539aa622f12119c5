"""The shared libraries that MXNet's wheels need and do not bring."""

from __future__ import annotations

from collections.abc import Callable

_CUDA = "install the CUDA toolkit that this MXNet was built for, and put its lib64 on LD_LIBRARY_PATH"
_REMEDIES = {
    "libquadmath": "run `apt install libquadmath0` or `dnf install libquadmath`",
    "libgomp": "run `apt install libgomp1` or `dnf install libgomp`",
    "libnccl": "run `pip install 'kvstore-hvd[cuda11]'`, or cuda12 or cuda13 to match this MXNet's CUDA",
    "libcuda": "install NVIDIA's driver, or start the container with `--gpus all`",
    "libcudnn": "install that version of cuDNN for this MXNet's CUDA, and put it on LD_LIBRARY_PATH",
    **dict.fromkeys(
        ("libcudart", "libcublas", "libcufft", "libcurand", "libcusolver", "libnvrtc", "libnvToolsExt"), _CUDA
    ),
    **dict.fromkeys(
        ("libarmpl_lp64_mp", "libarmpl_lp64", "libamath", "libastring"),
        "install Arm Performance Libraries, and put their lib folder on LD_LIBRARY_PATH",
    ),
}


def run_with_libraries(run_module: Callable[[], None]) -> None:
    try:
        try:
            run_module()
        except OSError as error:
            if _library_in(error) != "libnccl" or not _load_nccl():
                raise
            run_module()
    except OSError as error:
        library = _library_in(error)
        if library not in _REMEDIES:
            raise
        raise OSError(f"MXNet needs the system library {library}: {_REMEDIES[library]}. ({error})") from error


def _library_in(error: OSError) -> str:
    return str(error).partition(".so")[0]


def _load_nccl() -> bool:
    """A wheel's NCCL is off the loader's path, but the loader takes one that is loaded already."""
    from kvstore_hvd.backends import nccl

    return bool(nccl.version())
