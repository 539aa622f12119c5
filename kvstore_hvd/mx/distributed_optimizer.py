"""DistributedOptimizer. A Trainer or Module that is given one takes whole steps; other callers come here."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

import mxnet as mx

from kvstore_hvd.collectives.process_sets import ProcessSet, global_process_set
from kvstore_hvd.mx import arrays
from kvstore_hvd.mx.averaging import Averaging
from kvstore_hvd.mx.classes import is_a
from kvstore_hvd.mx.descriptions import describe
from kvstore_hvd.mx.optimizer import MxnetOptimizer, applying, title_of
from kvstore_hvd.training.buckets import Buckets
from kvstore_hvd.training.by_key import StepsByKey
from kvstore_hvd.training.exchange import UNASKED, Exchange, send_arrays
from kvstore_hvd.training.parameters import Parameter, Table
from kvstore_hvd.training.updates.shards import map_states


class _Steps(StepsByKey):
    """Of an optimizer that the script calls itself. The weights and states are the script's."""

    latest: ClassVar[_Steps | None] = None  # kept for a join, as the weights may outlive the optimizer

    def __init__(self, exchange: Exchange, optimizer: MxnetOptimizer, groups: int) -> None:
        super().__init__(exchange, title_of)
        self.use(optimizer)
        self._groups = groups
        self._seen: dict[Any, Parameter] = {}

    def parameters(self) -> dict[Any, Parameter]:
        return self._seen

    def step(self, parameters: list[Parameter], states: list[Any], apply: Callable[[], None]) -> None:
        exchange, ranks = self.exchange, self.communicator
        _Steps.latest = self
        unequal = self.agree([each.key for each in parameters])
        for each, state in zip(parameters, states):
            self._remember(each, state)
            name = exchange.about(f"the first {each.key!r}")
            # Also after a join, for a rank that had no step.
            if ranks.size > 1 and not ranks.next_number(name):
                how = UNASKED._replace(root=self.source, label=each.label)
                send_arrays(ranks, arrays, name, how, each.values() or [])
        Buckets(exchange, parameters, self._groups, singly=True).sum()
        apply()
        self.finish(parameters, unequal)

    def _remember(self, parameter: Parameter, state: Any) -> None:
        held = [*(parameter.values() or ())]
        if isinstance(state, (arrays.NDArray, tuple, list)):
            map_states(held.append, state)
        for place, array in enumerate(held):
            if isinstance(array, arrays.NDArray):
                key = parameter.key, place
                self._seen[key] = Parameter(parameter.name, [array].copy, key=key)


class DistributedOptimizer(mx.optimizer.Optimizer):
    """Wraps an optimizer so that it averages gradients over the ranks; for a Module with `kvstore=None`.

    With `skip_average` it sums them. Attributes are those of the wrapped optimizer.
    """

    def __init__(
        self,
        optimizer: Any,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
        skip_average: bool = False,
    ) -> None:
        averaging = Averaging(process_set, gradient_predivide_factor, num_groups)
        exchange = averaging.open("optimizer")
        updater = SimpleNamespace(optimizer=self, states={})  # the states are the caller's
        runner = MxnetOptimizer([updater].copy, Table())
        steps = exchange and _Steps(exchange, runner, averaging.groups)
        self.__dict__.update(_optimizer=optimizer, _skip_average=skip_average, _runner=runner)
        self.__dict__.update(averaging=averaging, steps=steps, _compression={"type": "none"})

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_optimizer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "wrapped":
            self.__dict__["_optimizer"] = value
        else:
            setattr(self._optimizer, name, value)

    def __reduce_ex__(self, protocol: object) -> Any:
        raise TypeError(
            "A DistributedOptimizer cannot be pickled or copied. Use save_states, or copy the one inside."
        )

    @property
    def wrapped(self) -> Any:
        return self._optimizer

    def open_for_a_model(self) -> Exchange | None:
        exchange = self.steps and self.averaging.open(f"{self.steps.exchange.space.label}, model")
        if exchange:
            exchange.compress_as(self._compression)
        return exchange

    def take_compression(self, params: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
        """Given a model's `compression_params`, returns those that are left for MXNet's own store.

        That store knows only 1bit and 2bit, between devices. The other types apply to the sums over ranks.
        """
        if not params or params.get("type") not in ("fp16", "powersgd"):
            return params
        if self.steps:
            self.steps.exchange.compress_as(params)
        self.__dict__["_compression"] = dict(params)
        return None

    def averaging_factor(self, on_a_store: bool) -> float:
        """What is left to multiply the sums by. A store's are over all ranks, and not divided."""
        averaging = self.averaging
        if not self.steps or (on_a_store and averaging.size < self.steps.exchange.communicator.runtime.size):
            return 1.0
        return (1 if on_a_store else averaging.predivide) / (1 if self._skip_average else averaging.size)

    def _step(self, run: Callable[..., None], index: Any, weight: Any, grad: Any, state: Any) -> None:
        if applying.get() or not self.steps:
            return run(index, weight, grad, state)

        def apply() -> None:
            with self._runner.running():
                run(index, weight, grad, state)

        if not isinstance(index, (list, tuple)):
            return self.steps.step([self._parameter(describe(index), weight, grad)], [state], apply)
        parameters = [self._parameter(describe(key), *pair) for key, *pair in zip(index, weight, grad)]
        return self.steps.step(parameters, state, apply)

    def _parameter(self, key: Any, weight: Any, gradient: Any) -> Parameter:
        priority = -key if isinstance(key, int) else 0
        return Parameter(
            str(self.idx2name.get(key, key)), lambda: [weight], lambda: [gradient], key=key, priority=priority
        )

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._step(self._optimizer.update, index, weight, grad, state)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        self._step(self._optimizer.update_multi_precision, index, weight, grad, state)

    def create_state(self, index: Any, weight: Any) -> Any:
        return self._optimizer.create_state(index, weight)

    def create_state_multi_precision(self, index: Any, weight: Any) -> Any:
        return self._optimizer.create_state_multi_precision(index, weight)

    def set_learning_rate(self, lr: float) -> None:
        self._optimizer.set_learning_rate(lr)

    def set_lr_mult(self, args_lr_mult: Any) -> None:
        self._optimizer.set_lr_mult(args_lr_mult)

    def set_wd_mult(self, args_wd_mult: Any) -> None:
        self._optimizer.set_wd_mult(args_wd_mult)


def averages_by_itself(optimizer: Any) -> bool:
    """By name, as Horovod's own may be installed."""
    return is_a(optimizer, DistributedOptimizer.__name__)
