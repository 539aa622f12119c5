"""Connects the package to the MXNet that has just been imported."""

import mxnet as mx

from kvstore_hvd.mx import checkpoints, compat, engine, loops, module, trainer  # noqa: F401  # patches
from kvstore_hvd.mx.store import Horovod
from kvstore_hvd.mx.sync_batch_norm import register_operator
from kvstore_hvd.training import metrics, saved


def install() -> None:
    engine.bind()
    metrics.insides = compat
    mx.kv.KVStoreBase.kv_registry["horovod"] = Horovod
    register_operator()
    compat.apply_patches()
    saved.register(checkpoints.adapt)
