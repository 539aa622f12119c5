"""The back end for GPU arrays. Importing it loads neither CuPy nor NCCL, and starts no MPI."""

from typing import TYPE_CHECKING

from kvstore_hvd.backends.nccl.loading import cuda_available, default_device, require, version

__all__ = ["NcclBackend", "cuda_available", "default_device", "require", "version"]

if TYPE_CHECKING:
    from kvstore_hvd.backends.nccl.backend import NcclBackend
else:

    def __getattr__(name: str) -> object:
        if name != "NcclBackend":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from kvstore_hvd.backends.nccl.backend import NcclBackend  # mpi4py starts MPI when it is imported

        return NcclBackend
