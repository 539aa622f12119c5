"""Describes a Layer's parameters and buffers to `training`."""

from __future__ import annotations

import functools
from typing import Any

import paddle

from kvstore_hvd.collectives.paddle_tensors import without_autocast
from kvstore_hvd.paddle import compat
from kvstore_hvd.paddle.gradients import gradient_of
from kvstore_hvd.training.parameters import Parameter, Role, Table


class Contents:
    """Each tensor once, by its name in the `state_dict`. One that is marked `no_sync` is its rank's own."""

    def __init__(self, layer: Any) -> None:
        self.weights: dict[Parameter, Any] = {}
        self.unsaved: list[Parameter] = []  # buffers that are no part of the model's state, such as caches
        saved = []
        places: dict[int, list[tuple[Any, str]]] = {}  # by a tensor's id, its owners and its names there
        for path, owner in layer.named_sublayers(include_self=True):
            parameters = dict(owner.named_parameters(include_sublayers=False))
            for name, tensor in (*parameters.items(), *owner.named_buffers(include_sublayers=False)):
                places.setdefault(id(tensor), []).append((owner, name))
                if len(places[id(tensor)]) > 1 or getattr(tensor, "no_sync", False):
                    continue
                entry = Parameter(f"{path}.{name}" if path else name, _reader(owner, name, tensor))
                if name not in parameters and not compat.is_persistable(owner, name):
                    self.unsaved.append(entry)
                    continue
                saved.append(entry)
                if name in parameters:
                    self.weights[entry] = tensor
                    entry.gradients = functools.partial(_gradients_of, tensor)
                else:
                    entry.unshare = _unsharer(places[id(tensor)], tensor)
                # Paddle's own layers keep theirs in frozen parameters, such as BatchNorm's `_mean`.
                is_state = name not in parameters or (tensor.stop_gradient and name.startswith("_"))
                if is_state and entry.values() and paddle.is_floating_point(tensor):
                    entry.role = Role.STATISTIC
        self.table = Table(saved)


def _gradients_of(weight: Any) -> list[Any] | None:
    return None if (gradient := gradient_of(weight)) is None else [gradient]


def _reader(owner: Any, name: str, first: Any) -> Any:
    """Assigning to a buffer replaces its tensor."""

    def values() -> list[Any] | None:
        tensor = getattr(owner, name, first)
        return [tensor] if tensor is not None and compat.has_values(tensor) else None

    return values


def _unsharer(places: list[tuple[Any, str]], own: Any) -> Any:
    """A tensor that was assigned to a buffer may also be an input, an output, or saved for backward."""

    def unshare() -> None:
        nonlocal own
        owner, name = places[0]
        tensor = getattr(owner, name, None)
        if tensor is not own and tensor is not None and compat.has_values(tensor):
            with without_autocast():
                own = tensor.clone()
            for owner, name in places:
                if getattr(owner, name, None) is tensor:
                    setattr(owner, name, own)

    return unshare
