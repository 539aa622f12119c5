"""Runs MXNet's modules with their repairs, and registers the store once MXNet is whole.

This file is loaded under Python's global import lock, where waiting for a module that another thread is
importing would deadlock. So NumPy and the repairs are imported only when a module runs.
"""

from __future__ import annotations

import sys
from _thread import _local

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.abc import Loader
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class _Progress(_local):
    """How far this thread is with importing MXNet and our front end."""

    depth = 0
    must_register = False


_progress = _Progress()


class _WatchingLoader:
    """Wraps the real loader until the module runs."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        # runpy, pkgutil and importlib.resources ask a loader for code and data.
        return getattr(object.__getattribute__(self, "_loader"), name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        name = module.__name__
        _progress.depth += 1
        try:
            if name.startswith("mxnet"):
                self._run_mxnet_module(module)
            else:
                self._loader.exec_module(module)
        except BaseException:
            if _progress.must_register:
                sys.modules.pop(name, None)  # Registration must not pick up the half-run module.
            raise
        finally:
            _progress.depth -= 1
            # If a front-end module imported MXNet, wait for its end too: register() may need it.
            if _progress.depth == 0 and _progress.must_register:
                _progress.must_register = False
                _register()

    def _run_mxnet_module(self, module: ModuleType) -> None:
        from kvstore_hvd.hook import bulking, libraries, releases, repairs

        if module.__name__ == "mxnet":
            bulking.choose()
        libraries.run_with_libraries(lambda: repairs.run_repaired(module, self._loader))
        # libinfo runs first, before an old MXNet can fail in a way that says less.
        if module.__name__ == "mxnet.libinfo":
            releases.refuse_old_mxnet(module)
        if module.__name__ == "mxnet":
            _progress.must_register = True


def watch(spec: ModuleSpec | None) -> ModuleSpec | None:
    """Wrap the loader of a spec. Nothing more happens unless the module is imported."""
    if spec is None or spec.loader is None or isinstance(spec.loader, _WatchingLoader):
        return spec
    spec.loader = _WatchingLoader(spec.loader)  # type: ignore[assignment]
    return spec


def adopt_loaded_mxnet() -> None:
    """Repair and register with an MXNet that was imported before the hook."""
    from kvstore_hvd.hook import releases, repairs

    releases.refuse_old_mxnet(sys.modules["mxnet"])
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "mxnet"]
    repairs.catch_up([module for module in modules if module is not None])
    _register()


def _register() -> None:
    from importlib import import_module

    try:
        import_module("kvstore_hvd.mx").register()
    except Exception as error:
        # Not an ImportError, which scripts catch in order to go on without Horovod.
        raise RuntimeError(
            f"kvstore_hvd could not add the 'horovod' store to MXNet ({type(error).__name__}: {error}). "
            "Without it every rank would train a model of its own. Reinstall kvstore-hvd, "
            "or set KVSTORE_HVD_AUTOLOAD=0 to use MXNet without it."
        ) from error
