"""DataParallel: tells a replica when backward writes a gradient, and when it ends."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle

from kvstore_hvd.collectives.compression import Compression
from kvstore_hvd.collectives.process_sets import ProcessSet, global_process_set
from kvstore_hvd.hook import paddle_variables
from kvstore_hvd.log import logger
from kvstore_hvd.paddle import compat, feedbacks
from kvstore_hvd.paddle.arrays import ARRAYS
from kvstore_hvd.paddle.gradients import Gradients
from kvstore_hvd.paddle.layers import Contents
from kvstore_hvd.paddle.optimizers import Optimizers
from kvstore_hvd.runtime import session
from kvstore_hvd.training.compression import is_built_in
from kvstore_hvd.training.eager.replica import EagerReplica
from kvstore_hvd.training.exchange import Exchange


class DataParallel(paddle.DataParallel):
    """Takes the place of `paddle.DataParallel`: when `backward()` returns, gradients are the ranks' averages.

    All ranks start from the parameters and buffers of the lowest. `comm_buffer_size` is the size of a
    bucket in MiB, and `group` a Paddle Group or a ProcessSet. `compression` is `hvd.Compression.none`,
    `.fp16` or `.powersgd(...)`. `strategy` and `last_comm_buffer_size` have no effect.
    """

    _hooks: _Hooks | None

    def __init__(
        self,
        layers: Any,
        strategy: Any = None,
        comm_buffer_size: float | None = None,
        last_comm_buffer_size: float = 1,
        find_unused_parameters: bool = False,
        group: Any = None,
        compression: Any = Compression.none,
    ) -> None:
        if not isinstance(layers, paddle.nn.Layer):
            raise TypeError(f"DataParallel wraps a paddle.nn.Layer, not a {type(layers).__name__}.")
        if not paddle.in_dynamic_mode():
            raise RuntimeError("DataParallel needs dynamic mode. Call paddle.disable_static() first.")
        if paddle_variables.are_paddles() and not session.runtime:
            raise RuntimeError(
                "Paddle's launcher or spawn() has started this process, so Paddle's own exchange is in use. "
                "Start the script with `hvdrun -np N python ...`, or wrap the layer in paddle.DataParallel."
            )
        process_set = _process_set_of(group)
        if not 0 <= (comm_buffer_size or 0) < math.inf:
            raise ValueError(f"comm_buffer_size must be 0 or more MiB, not {comm_buffer_size}.")
        if not is_built_in(compression):
            raise TypeError(
                f"compression is {compression!r}, but DataParallel takes only hvd.Compression.none, "
                "hvd.Compression.fp16 or hvd.Compression.powersgd(rank=4)."
            )
        # The base class gives no_sync() and the state_dict. Its constructor would use Paddle's own exchange.
        paddle.nn.Layer.__init__(self, f"{layers.full_name()}_data_parallel")
        self._layers, self.group, self.compression = layers, group, compression
        self.find_unused_parameters, self.grad_need_sync = find_unused_parameters, True
        if isinstance(layers, DataParallel):  # paddle.Model wraps whatever it is given
            if group is not None and process_set is not _process_set_of(layers.group):
                raise ValueError("This layer is wrapped already, for another group. Wrap the plain layer.")
            if compression not in (Compression.none, layers.compression):
                raise ValueError(
                    "This layer is wrapped already, with other compression. Wrap the plain layer."
                )
            if type(layers).forward is not DataParallel.forward:
                raise ValueError(
                    f"{type(layers).__name__} overrides forward(), which a second wrapper would skip. "
                    "Override it in the wrapped layer instead."
                )
            self._layers, self.group, self._hooks = layers._layers, layers.group, layers._hooks  # noqa: SLF001
            self.find_unused_parameters |= layers.find_unused_parameters
            self.compression = layers.compression
            return
        session.start()
        ranks = process_set.communicator
        exchange = Exchange("DataParallel", ranks, ARRAYS, prescale=1 / ranks.size)
        exchange.compress_with(compression)
        feedbacks.attach(layers, exchange)
        bucket_bytes = None if comm_buffer_size is None else int(comm_buffer_size * 2**20)
        self._hooks = _Hooks(layers, exchange, bucket_bytes)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        if not paddle.in_dynamic_mode():
            raise RuntimeError(
                "DataParallel cannot be compiled. Pass the layer to to_static(), and wrap that."
            )
        outputs = self._layers(*inputs, **named)
        if self._hooks:
            self._hooks.replica.first_weights.are_read = True
            if paddle.is_grad_enabled():
                self._hooks.after_forward(outputs, self.grad_need_sync, self.find_unused_parameters)
        return outputs

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "group": None}  # a process set may hold an MPI communicator


def _process_set_of(group: Any) -> ProcessSet:
    if isinstance(group, (ProcessSet, type(None))):
        return group or global_process_set
    if not isinstance(group, paddle.distributed.collective.Group):
        raise TypeError(f"group must be a Paddle Group or a ProcessSet, not a {type(group).__name__}.")
    if not group.is_member():
        raise ValueError(f"Only the members of a group of several ranks can wrap a layer for it: {group}.")
    return group.process_group.process_set


class _Backward(threading.local):
    depth = 0  # recomputing runs a backward pass within another

    def __init__(self) -> None:
        self.reached: set[_Hooks] = set()


_backward = _Backward()
_numbers = itertools.count()
_all_hooks: weakref.WeakSet[_Hooks] = weakref.WeakSet()


@contextmanager
def _around_backward() -> Iterator[None]:
    if _backward.depth == 0:
        _backward.reached = set()
    _backward.depth += 1
    try:
        yield
    except BaseException as error:
        for hooks in _backward.reached if _backward.depth == 1 else ():
            hooks.replica.sums.abandon(error)
        raise
    finally:
        _backward.depth -= 1
    if _backward.depth == 0:
        reached, _backward.reached = _backward.reached, set()
        closed = [each for each in sorted(reached, key=lambda each: each.number) if each.close()]
        for hooks in closed:
            # Several models may share a parameter, and each must send this rank's own gradient.
            hooks.replica.finish(hooks.may_be_unused, may_overwrite=len(closed) == 1)
        for hooks in reversed(closed):  # the first has displaced a shared parameter's own gradient
            hooks.gradients.move_back()


def _tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, paddle.Tensor):
        yield value
    elif isinstance(value, (list, tuple, dict)):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(each)
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in([getattr(value, each.name, None) for each in dataclasses.fields(value)])


def _on_gradient(reference: Callable[[], _Hooks | None], key: str) -> None:
    if hooks := reference():
        _backward.reached.add(hooks)
        try:  # noqa: SIM105  # it runs for every parameter
            hooks.replica.sums.written(hooks.by_key[key], hooks.exchanges and _backward.depth > 0)
        except Exception:
            pass  # Paddle would turn it into a SystemError. The bucket is tried again when backward ends.


def _on_set_value(tensor: Any) -> None:
    """Paddle's version of a tensor does not count this call, which `set_state_dict` makes too."""
    for hooks in _all_hooks:
        if parameter := hooks.by_id.get(id(tensor)):
            hooks.replica.on_assigned(parameter)


def _on_detach(tensor: Any) -> None:
    """`detach_` drops a tensor's hooks, which making it trainable again does not bring back."""
    for hooks in _all_hooks:
        if parameter := hooks.by_id.get(id(tensor)):
            hooks.unhooked[parameter.key] = tensor


class _Hooks:
    """A backward pass exchanges if it is the first after a forward pass, or comes through one's outputs."""

    exchanges: bool

    def __init__(self, layer: Any, exchange: Exchange, bucket_bytes: int | None) -> None:
        self._layer, contents = layer, Contents(layer)
        self._weights, self.by_key = contents.weights, {each.key: each for each in contents.weights}
        self.unhooked = {each.key: weight for each, weight in contents.weights.items()}
        self.by_id = {id(weight): each for each, weight in contents.weights.items()}
        gradients = self.gradients = Gradients(contents.weights)
        optimizers = Optimizers(contents.weights)
        self.replica = EagerReplica(
            exchange, contents.table, contents.weights, gradients, optimizers, bucket_bytes, contents.unsaved
        )
        self.number, self._forwards = next(_numbers), 0
        for older in _all_hooks:  # one that this replaces may be collected on some ranks only
            older.exchanges = False
            if older.by_id.keys() <= self.by_id.keys():
                older.replica.first_weights.is_open = False
        _all_hooks.add(self)
        self.exchanges = self.may_be_unused = False
        compat.wrap_backward(_around_backward)
        compat.after_tensor_method("set_value", _on_set_value)
        compat.after_tensor_method("detach_", _on_detach)
        self._hook_trained()

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies as None: a deep copy or a pickle of the model is its rank's own."""
        return type(None), ()

    def after_forward(self, outputs: Any, exchanges: bool, may_be_unused: bool) -> None:
        self.exchanges, self.may_be_unused = exchanges, may_be_unused
        self._hook_trained()
        self._forwards += 1
        if self._forwards & (self._forwards - 1) == 0:
            self._look_for_new_parameters()
        if exchanges:
            self.replica.before_pass()
            self.gradients.before_pass()
            for output in _tensors_in(outputs):
                if not (output.stop_gradient or output.is_leaf):
                    output.register_hook(self._on_output)

    def close(self) -> bool:
        """Returns whether this pass exchanges. It may pass through a frozen model, as a GAN's does."""
        exchanges = self.exchanges and not all(each.stop_gradient for each in self._weights.values())
        if exchanges:
            self.exchanges = False
            self.replica.close()
        return exchanges

    def _hook_trained(self) -> None:
        """A frozen parameter takes no hook. Hooks cannot be removed, so they hold this object weakly."""
        for key in [key for key, weight in self.unhooked.items() if not weight.stop_gradient]:
            compat.after_accumulation(
                self.unhooked.pop(key), functools.partial(_on_gradient, weakref.ref(self), key)
            )

    def _on_output(self, _: Any) -> None:
        if _backward.depth:  # not so in paddle.grad()
            self.exchanges = True
            _backward.reached.add(self)

    def _look_for_new_parameters(self) -> None:
        for name, weight in self._layer.named_parameters():
            if not (id(weight) in self.by_id or weight.stop_gradient or getattr(weight, "no_sync", False)):
                logger.warning(
                    f"Parameter '{name}' was added after {self.replica.exchange.space.label} was made, so "
                    "its gradient is not averaged. Wrap the layer again."
                )
                return
