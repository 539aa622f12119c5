"""Compares version numbers, and knows which releases of MXNet are too old."""

from __future__ import annotations

import re
from types import ModuleType


def release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


def refuse_old_mxnet(module: ModuleType) -> None:
    """`module` is one of MXNet's. A version that is missing or has no number counts as new."""
    version = getattr(module, "__version__", "")
    if () < release(version) < (1, 7):
        # Not an ImportError, which scripts catch in order to go on without Horovod.
        raise RuntimeError(
            "kvstore_hvd needs MXNet 1.7 or later, which can take stores written in Python, but this "
            f"MXNet is {version}. Upgrade with `pip install mxnet==1.9.1` (or a GPU build, such as "
            "mxnet-cu117), or set KVSTORE_HVD_AUTOLOAD=0 to use this MXNet without the 'horovod' store."
        )
