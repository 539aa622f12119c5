"""Says what a checkpoint holds of a Layer, an optimizer or a scaler. `paddle.load` reads the files."""

from __future__ import annotations

import ctypes
import json
import pickle
from collections.abc import Mapping
from functools import partial
from typing import IO, Any

import numpy as np
import paddle

from kvstore_hvd.checkpoint import changes
from kvstore_hvd.checkpoint.contents import Chunks, pickled
from kvstore_hvd.checkpoint.saved import ArrayKind, Finish, FrontEnd, Generator, Saved
from kvstore_hvd.checkpoint.transfer import Incoming
from kvstore_hvd.collectives.job import size
from kvstore_hvd.paddle import arrays, compat, feedbacks, optimizer_settings
from kvstore_hvd.paddle.layers import Contents
from kvstore_hvd.paddle.optimizer_states import OptimizerStates, ScalerStates, on_host
from kvstore_hvd.training.parameters import Role

Files = Mapping[str, IO[bytes]]

_RESIDUALS = "residuals of compression"  # beside the names of a rank's own tensors


def _adapt(thing: Any) -> Saved | None:
    if isinstance(thing, paddle.nn.Layer):
        return _Layer(thing)
    if isinstance(thing, paddle.amp.AmpScaler):
        return _Scaler(thing)
    thing = compat.unwrapped(thing)
    return _Optimizer(thing) if isinstance(thing, paddle.optimizer.Optimizer) else None


def _fill(tensor: Any, values: Incoming) -> None:
    if tensor.place.is_cpu_place() and tensor.is_contiguous() and _is_alike(tensor, values):
        memory = (ctypes.c_char * (values.size * values.dtype.itemsize)).from_address(tensor.data_ptr())
        values.into(np.frombuffer(memoryview(memory), values.dtype))
    else:
        values.when_whole(tensor.set_value)


def _new_on_host(values: Incoming) -> Any:
    tensor = compat.empty(list(values.shape), getattr(paddle, values.dtype.name), paddle.CPUPlace())
    _fill(tensor, values)
    return tensor


def _is_alike(tensor: Any, values: Incoming) -> bool:
    shape, dtype = arrays.layout_of(tensor)
    return (
        compat.has_values(tensor)
        and values.size > 0
        and (shape, dtype.replace("bfloat16", "uint16")) == (values.shape, values.dtype.name)
    )


def _from_numpy(values: np.ndarray, like: Any) -> Any:
    return paddle.to_tensor(values, place=None if like is None else like.place)


FRONT_END = FrontEnd(
    _adapt,
    ArrayKind(paddle.Tensor, on_host, _fill, _from_numpy, paddle.Tensor.data_ptr),
    Generator(compat.generator_states, compat.set_generator_states),
)


def _encode(state_dict: dict[str, Any]) -> Chunks:
    names = {key: each.name for key, each in state_dict.items() if isinstance(each, paddle.Tensor)}
    return pickled({**on_host(state_dict), compat.NAME_TABLE: names})


def _decode(file: IO[bytes]) -> dict[str, Any]:
    def as_incoming(value: Any) -> Any:
        if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], np.ndarray):
            return Incoming.of(value[1])  # paddle.save gives some tensors with their names
        if isinstance(value, dict):
            return {key: as_incoming(each) for key, each in value.items() if key != compat.NAME_TABLE}
        return Incoming.of(value) if isinstance(value, np.ndarray) else value

    return as_incoming(pickle.load(file))


def _is_ranks_own(tensor: Any) -> bool:
    return getattr(tensor, "no_sync", False)


class _Layer(Saved):
    kind = "net"

    def __init__(self, layer: Any) -> None:
        if isinstance(layer, paddle.DataParallel):
            if layer.group and len(layer.group.ranks) < size():
                raise ValueError("This model is for a process set, but a checkpoint holds one for all ranks.")
            layer = compat.wrapped_layer(layer)
        self._layer = layer

    def arrays(self) -> list[Any]:
        return list(filter(compat.has_values, self._layer.state_dict().values()))

    def describe(self) -> dict[str, Any]:
        layouts = {name: arrays.layout_of(tensor) for name, tensor in self._layer.state_dict().items()}
        return {f"'{name}'": [dtype, list(shape)] for name, (shape, dtype) in layouts.items()}

    def snapshot(self) -> dict[str, Chunks]:
        files = {"pdparams": _encode(self._layer.state_dict())}
        if counts := {path: each.counts for path, each in feedbacks.within(self._layer).items()}:
            files["json"] = [json.dumps({"sums": counts}).encode()]
        return files

    def own_snapshot(self) -> Chunks:
        statistics = {each.name for each in Contents(self._layer).table if each.role is Role.STATISTIC}
        own = {n: t for n, t in self._layer.state_dict().items() if n in statistics or _is_ranks_own(t)}
        if residuals := {path: each.residuals for path, each in feedbacks.within(self._layer).items()}:
            own[_RESIDUALS] = residuals
        return pickled(on_host(own)) if own else []

    def read(self, files: Files) -> Any:
        return _decode(files["pdparams"]), json.load(files["json"])["sums"] if "json" in files else {}

    def read_own(self, file: IO[bytes]) -> Any:
        return _decode(file)

    def restore(self, content: Any, own: dict[str, Any] | None) -> Finish:
        values, counts = content[0] | (own or {}), content[1]
        for name, tensor in self._layer.state_dict().items():
            _fill(tensor, values[name])
        residuals = {
            path: {name: _new_on_host(each) for name, each in saved.items()}
            for path, saved in values.get(_RESIDUALS, {}).items()
        }
        return partial(feedbacks.restore, self._layer, residuals, counts)


class _Optimizer(Saved):
    """Beside Paddle's own file, two have what that leaves out."""

    kind = "optimizer"

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._states = optimizer, OptimizerStates(optimizer)
        if not compat.has_stepped(optimizer):
            changes.note_given(optimizer, partial(optimizer_settings.capture, optimizer))

    def describe(self) -> dict[str, Any]:
        return {
            "the optimizer": self._states.describe(),
            "the shape of its parameters": [
                list(each.shape) for each in compat.parameters_of(self._optimizer)
            ],
        }

    def snapshot(self) -> dict[str, Chunks]:
        return {
            "pdopt": _encode(self._optimizer.state_dict()),
            "json": [json.dumps(self._states.facts()).encode()],
            "settings": pickled(changes.record(self._optimizer, optimizer_settings.capture(self._optimizer))),
        }

    def own_snapshot(self) -> Chunks:
        is_shared = not any(map(_is_ranks_own, compat.parameters_of(self._optimizer)))
        return (
            []
            if is_shared
            else pickled({**self._states.facts(), "states": on_host(self._optimizer.state_dict())})
        )

    def read(self, files: Files) -> Any:
        settings = pickle.load(files["settings"]) if "settings" in files else None
        return {**json.load(files["json"]), "states": _decode(files["pdopt"])}, settings

    def read_own(self, file: IO[bytes]) -> Any:
        return _decode(file)

    def restore(self, content: Any, own: Any) -> Finish:
        state, settings = own or content[0], content[1]
        first_values = []
        for tensor, values in self._states.pair_up(state, "The checkpoint"):
            if isinstance(values, Incoming):
                _fill(tensor, values)
            else:
                first_values.append((tensor, values))

        def finish() -> None:
            for tensor, values in first_values:
                tensor.set_value(values)
            if settings:
                optimizer_settings.restore(self._optimizer, settings)
            else:
                self._states.restore_rate(state)

        return finish


class _Scaler(Saved):
    kind = "scaler"

    def __init__(self, scaler: Any) -> None:
        self._scaler, self._states = scaler, ScalerStates(scaler)
        changes.note_given(scaler, lambda: _scalers_settings(self._states.state()))

    def snapshot(self) -> dict[str, Chunks]:
        return {"pdscaler": pickled(on_host(self._states.state()))}

    def read(self, files: Files) -> Any:
        return pickle.load(files["pdscaler"])

    def restore(self, content: Any, own: None) -> Finish:
        def finish() -> None:
            saved = _scalers_settings(content)  # training changes none of them
            merged, _ = changes.merge(self._scaler, {"given": saved, "saved": saved}, "the scaler")
            self._states.restore(content and content | {n: v for (n,), v in merged.items()}, "The checkpoint")

        return finish


def _scalers_settings(state: dict[str, Any]) -> dict[tuple[Any, ...], Any]:
    return {
        (name,): value for name, value in state.items() if name != "scale" and not name.endswith("_count")
    }
