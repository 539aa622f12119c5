"""The MXNet front end: the only part of the package that imports mxnet.

It says what a Trainer, Module, optimizer or store holds, and hands that to `training`.
"""

import functools
from importlib import import_module


@functools.cache
def register() -> None:
    """Make 'horovod' a store type. The start-up hook calls this once mxnet is imported."""
    import_module("kvstore_hvd.mx.install").install()
