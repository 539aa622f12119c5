"""Which of MXNet's optimizers have a formula, and where they keep its numbers and states."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np

from kvstore_hvd.control.formulas import Common, Formula
from kvstore_hvd.mx import arrays, compat
from kvstore_hvd.mx.optimizer import MULTIPLIERS, SCALE, MxnetOptimizer
from kvstore_hvd.training.buckets import are_same
from kvstore_hvd.training.parameters import Parameter
from kvstore_hvd.training.protocol import Decision, Settings
from kvstore_hvd.training.updates.fused import Operands
from kvstore_hvd.training.updates.shards import Shards, map_states


class _Row(NamedTuple):
    formulas: dict[int, Formula]  # by the number of states
    attributes: dict[str, str]  # for the fields of Common
    master_first: bool = True


_ADAMS = {"beta1": "beta1", "beta2": "beta2", "epsilon": "epsilon"}
_ROWS = {
    "SGD": _Row({0: Formula.SGD, 1: Formula.MOMENTUM}, {"beta1": "momentum"}, master_first=False),
    "NAG": _Row({0: Formula.SGD, 1: Formula.NESTEROV}, {"beta1": "momentum"}, master_first=False),
    "Adam": _Row({2: Formula.ADAM}, _ADAMS),
    "AdaGrad": _Row({1: Formula.ADAGRAD}, {"epsilon": "float_stable_eps"}),
    "RMSProp": _Row(
        {1: Formula.RMSPROP, 3: Formula.CENTERED_RMSPROP},
        {"beta1": "gamma1", "beta2": "gamma2", "epsilon": "epsilon", "upper_bound": "clip_weights"},
    ),
    "LAMB": _Row({2: Formula.LAMB}, {**_ADAMS, "lower_bound": "lower_bound", "upper_bound": "upper_bound"}),
}
_NUMBERS = {
    name: {(each, None) for each in ("lr", "wd", "clip_gradient", *row.attributes.values())}
    for name, row in _ROWS.items()
}
_UNSET = Common(1.0, math.inf, 0.0, 0.0, 0.0, 0.0, math.inf)


class _Layout(NamedTuple):
    """Of the parameters that were last counted."""

    basis: list[Any]
    slots: list[Any]  # in the order of the numbers, like the next two
    keys: list[Any]
    multipliers: np.ndarray | None  # of the rates and then of the decays, unless all are 1
    calls: list[list[Any]]  # the slots of each of MXNet's calls of the schedule


class _Counted(NamedTuple):
    """See `training.updates.fused.Counted`."""

    name: str
    layout: _Layout
    own: Settings | None  # from which the layout has its multipliers
    rates: tuple[float, ...]
    counts: list[int]  # one for all parameters, or one for each
    averaging_factor: float

    def numbers(self, decision: Decision) -> bytes:
        settings, size = decision.settings, len(self.layout.keys)
        rates = self.rates if decision.rates is None else decision.rates
        rates = rates or (settings["lr", None],)
        multipliers = (
            self.layout.multipliers if settings is self.own else _multipliers(settings, self.layout.keys)
        )
        common = _common(self.name, settings)
        # All ranks' batches may be empty.
        scale = (
            settings[SCALE] / (decision.batch_size or 1)
            if SCALE in settings
            else settings["rescale_grad", None]
        )
        corrects = self.name == "Adam" or (self.name == "LAMB" and settings["bias_correction", None])
        corrections = [
            [1 - beta**count if corrects else 1 for count in self.counts]
            for beta in (common.beta1, common.beta2)
        ]
        table = array("d", (scale * self.averaging_factor, *common[1:]))
        for column in (rates, [settings["wd", None]], *corrections):
            table += array("d", column) * (size // len(column))
        if multipliers is not None:
            np.frombuffer(table)[len(common) : len(common) + 2 * size] *= multipliers
        return table.tobytes()


def _multipliers(settings: Settings, keys: list[Any]) -> np.ndarray | None:
    factors = [settings.get((name, key), 1.0) for name in MULTIPLIERS for key in keys]
    return None if set(factors) == {1} else np.array(factors, float)


def _common(name: str, settings: Settings) -> Common:
    """MXNet's operators take a bound of 0 or less for none. Only AdaGrad clips by itself, to any bound."""
    attributes = {**_ROWS[name].attributes, "gradient_bound": "clip_gradient"}
    given = {field: settings[attribute, None] for field, attribute in attributes.items()}
    used = {field: value for field, value in given.items() if value and value > 0}
    if name == "AdaGrad" and given["gradient_bound"] is not None:
        used["gradient_bound"] = given["gradient_bound"]
    return _UNSET._replace(**used)


class FusibleOptimizer(MxnetOptimizer):
    _layout: _Layout | None = None

    def has_formula(self) -> bool:
        return self.name in _ROWS and mx.__version__.startswith("1.9.")  # others compute some differently

    def settings(self, per_batch: bool) -> Settings:
        """With every number of the formula, whatever type the script has given it."""
        settings = super().settings(per_batch)
        if (numbers := _NUMBERS.get(self.name)) and not settings.keys() >= numbers:
            for name, key in numbers - settings.keys():
                if hasattr(self.optimizer, name):
                    settings[name, key] = float(getattr(self.optimizer, name))
        if not (SCALE in settings or ("rescale_grad", None) in settings):
            settings["rescale_grad", None] = float(self.optimizer.rescale_grad)
        return settings

    def obstacle(self) -> str:
        if not self.has_formula():
            return f"only {', '.join(_ROWS)} of MXNet 1.9 are, and not {self.name} of {mx.__version__}"
        unchanged = compat.is_unchanged(self._updaters()[0], self.optimizer)
        return "" if unchanged else f"the script has changed how {self.name} updates"

    def needs_whole_tensors(self) -> bool:
        return self.name == "LAMB"

    def needs_one_pass(self) -> bool:
        return self.has_own_schedule

    def refuses(self, weight: Any) -> str:
        if weight.dtype in (np.float32, np.float64) or (
            weight.dtype == np.float16 and self.optimizer.multi_precision
        ):
            return ""
        return f"is {np.dtype(weight.dtype)}{' without multi_precision' * arrays.is_float(weight)}"

    def basis(self) -> list[Any]:
        optimizer, states = self.optimizer, self._updaters()[0].states
        has_momentum = bool(getattr(optimizer, "momentum", 0) > 0)
        return [optimizer, states, has_momentum, *states.values()]

    def operands(self, parameter: Parameter, shards: Shards | None) -> Operands | None:
        copies = parameter.values() or []
        weight, row = arrays.classic(copies[0]), _ROWS[self.name]
        with arrays.unrecorded():
            state = self._shard(parameter, weight, shards) if shards else self._whole(parameter, weight)
        found: list[Any] = []
        map_states(found.append, state)
        has_master = weight.dtype == np.float16
        fit = all(
            isinstance(each, arrays.NDArray)
            and (each.stype, each.dtype) == ("default", np.float32 if has_master else weight.dtype)
            and (shards or each.shape == weight.shape)
            for each in found
        )
        count = len(found) - has_master
        if (
            not fit
            or count not in row.formulas
            or (self.name == "SGD" and self.optimizer.momentum > 0 == count)
        ):
            return None
        self._runs_once |= len(copies) > 1
        master = found.pop(0 if row.master_first else -1) if has_master else None
        return Operands(row.formulas[count], master, found)

    def count_update(
        self, parameters: Sequence[Parameter], columns: list[int], own: Settings | None
    ) -> _Counted:
        optimizer, layout = self.optimizer, self._lay_out(parameters, columns, own is not None)
        device = self._devices[0]
        count = None if self.has_own_schedule else compat.count_alike(optimizer, layout.slots, device)
        if count is None:
            by_call, by_slot = compat.count_update(optimizer, layout.calls, device)
            rate_of = {slot: rate for slots, rate in zip(layout.calls, by_call) for slot in slots}
            rates = tuple(
                map(rate_of.__getitem__, layout.slots if len(set(by_call)) > 1 else list(rate_of)[:1])
            )
            counts = list(map(by_slot.__getitem__, layout.slots))
        else:
            rates, counts = (
                () if optimizer.lr_scheduler is None else (float(optimizer.learning_rate),),
                [count],
            )
        return _Counted(self.name, layout, own, rates, counts, self._averaging_factor())

    def _lay_out(self, parameters: Sequence[Parameter], columns: list[int], has_settings: bool) -> _Layout:
        multipliers = self._multipliers if has_settings else self.multipliers()  # `settings` has looked
        if not self._layout or not are_same(self._layout.basis, [parameters, multipliers]):
            self._follow_devices((parameters[0].values() or [])[:1])
            ordered = [parameters[index] for index in columns]
            slots, keys = [each.slots[0] for each in ordered], [each.key for each in ordered]
            calls = self._calls_of_schedule(parameters)
            self._layout = _Layout(
                [parameters, multipliers], slots, keys, _multipliers(multipliers, keys), calls
            )
        return self._layout

    def _calls_of_schedule(self, parameters: Sequence[Parameter]) -> list[list[Any]]:
        """An optimizer that aggregates goes type by type, and SGD asks once for each aggregate."""
        aggregate = self.optimizer.aggregate_num if self._updaters()[0].aggregate_updates else 0
        by_type: dict[Any, list[Any]] = {}
        for each in parameters:
            by_type.setdefault(aggregate and (each.values() or [])[0].dtype, []).append(each.slots[0])
        most = aggregate if aggregate and self.name == "SGD" else 1
        return [slots[at : at + most] for slots in by_type.values() for at in range(0, len(slots), most)]

    def _whole(self, parameter: Parameter, weight: Any) -> Any:
        self.unshard([parameter])
        updater, slot = self._updaters()[0], parameter.slots[0]
        if slot not in updater.states:
            updater.states[slot] = self.optimizer.create_state_multi_precision(slot, weight)
        elif not updater.states_synced[slot]:
            updater.states[slot] = updater.sync_state_context(updater.states[slot], weight.context)
        updater.states_synced[slot] = True
        return updater.states[slot]

    def _shard(self, parameter: Parameter, weight: Any, shards: Shards) -> Any:
        self.shards, states, slot = shards, self._updaters()[0].states, parameter.slots[0]
        if slot in states:
            state = map_states(lambda whole: shards.cut(whole, weight), states[slot])
        elif parameter.key in shards.own:
            state = map_states(lambda part: arrays.beside(part, weight), shards.own[parameter.key].state)
        else:
            state = self.optimizer.create_state_multi_precision(slot, shards.cut(weight, weight))
        for updater in self._updaters():
            for each in parameter.slots:
                updater.states.pop(each, None)
        shards.keep(parameter.key, state, weight.shape)
        return state
