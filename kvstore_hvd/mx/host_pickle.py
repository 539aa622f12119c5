"""Unpickles onto the CPU. By itself an NDArray returns to the GPU that it was saved from."""

from __future__ import annotations

import io
import pickle
from typing import Any

from kvstore_hvd.mx import compat
from kvstore_hvd.mx.arrays import NDArray


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if not (isinstance(found, type) and issubclass(found, NDArray)):
            return found

        def restore(array: Any, state: dict[str, Any]) -> None:
            array.__class__ = found
            array.__setstate__(compat.state_on_host(state))

        return type(name, (found,), {"__slots__": (), "__setstate__": restore})
