"""Connects the package to the MXNet that has just been imported."""

import mxnet as mx

from kvstore_hvd.mx import compat, engine, module, trainer  # noqa: F401  # the adapters declare the patches
from kvstore_hvd.mx.store import Horovod


def install() -> None:
    engine.bind()
    mx.kv.KVStoreBase.kv_registry["horovod"] = Horovod
    compat.apply_patches()
