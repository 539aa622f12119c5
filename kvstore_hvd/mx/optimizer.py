"""MXNet's optimizers as an `Optimizer` for `training`: their settings, and running them."""

from __future__ import annotations

import contextlib
import copy
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from operator import attrgetter
from typing import Any

import cloudpickle

from kvstore_hvd.mx import arrays, compat
from kvstore_hvd.mx.descriptions import SCALARS, describe, is_simple
from kvstore_hvd.mx.optimizer_states import OptimizerStates, adopt_schedule
from kvstore_hvd.training.parameters import Parameter, Table
from kvstore_hvd.training.protocol import SCHEDULE, Setting, Settings
from kvstore_hvd.training.updates.optimizer import Dependence

# Set while a replica runs the optimizer, when a DistributedOptimizer must not sum the gradients again.
applying: ContextVar[bool] = ContextVar("applying", default=False)

_DEPENDENCES = {"SGLD": Dependence.NOISE, **dict.fromkeys(["Nadam", "LBSGD", "LARS"], Dependence.ORDER)}
NO_SETTINGS = frozenset({"aggregate_num", "allow_np_array", "sym_info", "rank", "local_rank"})  # per process
_TITLES = {"lr": "learning_rate (lr)", "wd": "weight decay (wd)", "scale": "rescale_grad"}
_TITLES |= {"cur_lr": "latest learning_rate (cur_lr)", "last_lr": "previous learning_rate (last_lr)"}  # LARS
SCALE: Setting = "scale", None  # a Trainer's, which it divides by the batch size to get rescale_grad
MULTIPLIERS = ("lr_mult", "wd_mult")
_MULTIPLIER_GETTERS = [attrgetter(name) for name in MULTIPLIERS]


def is_mxnets(thing: Any) -> bool:
    return type(thing).__module__.startswith("mxnet.")


def title_of(setting: str) -> str:
    return _TITLES.get(setting, setting)


class MxnetOptimizer(OptimizerStates):
    """`updaters()` has one for each device that runs the optimizer. Other devices get copies."""

    title_of = staticmethod(title_of)

    def __init__(
        self,
        updaters: Callable[[], list[Any]],
        table: Table,
        trainer: compat.InsideTrainer | None = None,
        on_a_store: bool = False,
    ) -> None:
        super().__init__(updaters, table, trainer)
        self._on_a_store = on_a_store
        self._devices: list[int] = []
        self._multipliers: dict[Setting, float] = {}
        self._multipliers_basis: list[Any] = []
        self._runs_once = False  # for good, as the other devices' states fall behind

    @property
    def dependence(self) -> Dependence:
        kinds = [
            kind.__name__ for kind in type(self.optimizer).__mro__ if kind.__module__.startswith("mxnet.")
        ]
        known = _DEPENDENCES.get(kinds[0], Dependence.NONE) if kinds else Dependence.UNKNOWN
        return known if known is Dependence.NOISE or is_mxnets(self.optimizer) else Dependence.UNKNOWN

    @property
    def has_own_schedule(self) -> bool:
        """One of the script's own may change with each call. MXNet's go by the count alone."""
        schedule = self.optimizer.lr_scheduler
        return schedule is not None and not is_mxnets(schedule)

    def settings(self, per_batch: bool) -> Settings:
        optimizer = self.optimizer
        schedule = optimizer.lr_scheduler
        if schedule is not None and is_mxnets(schedule):
            schedule(optimizer.num_update)  # as on a rank that has logged its learning rate
        settings: Settings = {
            (name, None): value if type(value) in SCALARS else describe(value)
            for name, value in vars(optimizer).items()
            if (type(value) in SCALARS or (type(value) is not dict and is_simple(value)))
            and name not in NO_SETTINGS
        }
        settings[SCHEDULE] = describe(schedule)
        if per_batch and self._trainer:
            settings.pop(("rescale_grad", None), None)
            settings[SCALE] = float(self._trainer.scale)
        settings.update(self.multipliers())
        return settings

    def multipliers(self) -> dict[Setting, float]:
        """Those that are not 1. Cached: the same dict for as long as they stay the same."""
        optimizer = self.optimizer
        given = [[*map(getter, optimizer.param_dict.values())] for getter in _MULTIPLIER_GETTERS]
        basis = [given, optimizer.lr_mult, optimizer.wd_mult, optimizer.idx2name]
        if basis != self._multipliers_basis:
            self._multipliers_basis = list(map(copy.copy, basis))
            self._multipliers = {
                (name, key): float(multiplier)
                for key, slots in self.slots_by_key().items()
                for name in MULTIPLIERS
                if (multiplier := _multiplier(optimizer, name, slots[0])) != 1
            }
        return self._multipliers

    def export_schedule(self) -> bytes:
        with contextlib.suppress(Exception):  # the replica check tells if one that cannot travel matters
            return cloudpickle.dumps(self.optimizer.lr_scheduler)
        return b""

    def adopt(self, settings: Settings) -> None:
        optimizer = self.optimizer
        for (name, key), value in settings.items():
            if key is not None:
                for slot in self.slots_by_key().get(key, [key]):
                    _set_multiplier(optimizer, name, slot, value)
            elif (name, key) == SCHEDULE:
                adopt_schedule(optimizer, pickle.loads(value))
            elif (name, key) == SCALE and self._trainer:
                self._trainer.scale = value
            else:
                setattr(optimizer, name, value)

    def slots_by_key(self) -> dict[Any, Sequence[Any]]:
        if self._table:
            return {each.key: each.slots for each in self._table if each.slots}
        optimizer = self.optimizer
        others = {*optimizer.lr_mult, *optimizer.wd_mult} - set(optimizer.idx2name.values())
        slots = sorted({*optimizer.param_dict, *optimizer.idx2name, *others}, key=str)
        return {describe(slot): [slot] for slot in slots}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around a run of the optimizer on summed gradients."""
        optimizer, factor = self.optimizer, self._averaging_factor()
        scale, token = optimizer.rescale_grad, applying.set(True)
        if factor != 1:
            optimizer.rescale_grad = scale * factor
        try:
            with arrays.unrecorded():
                yield
        finally:
            applying.reset(token)
            if factor != 1:
                optimizer.rescale_grad = scale

    def _averaging_factor(self) -> float:
        outer = self._updaters()[0].optimizer
        return 1.0 if outer is self.optimizer else outer.averaging_factor(self._on_a_store)

    def apply(self, parameters: Sequence[Parameter], batch_size: float | None = None) -> None:
        if batch_size is not None and self._trainer:
            self.optimizer.rescale_grad = self._trainer.scale / (batch_size or 1)
        if not parameters:
            return
        self.unshard(parameters)
        values: list[Any] = [each.values() for each in parameters]
        gradients: list[Any] = [each.gradients() for each in parameters]
        self._runs_once = self._runs_once or (len(values[0]) > 1 and not self._is_repeatable(parameters))
        updaters = self._updaters()[: 1 if self._runs_once else len(values[0])]
        self._follow_devices(values[0][: len(updaters)])
        with self.running():
            for device, updater in enumerate(updaters):
                slots = [each.slots[device % len(each.slots)] for each in parameters]
                updater(slots, [each[device] for each in gradients], [each[device] for each in values])
        for copies in values:
            for array in copies[len(updaters) :]:
                arrays.copy_into(copies[0], array)

    def _follow_devices(self, copies: Sequence[Any]) -> None:
        """MXNet counts updates by device id."""
        devices = [array.context.device_id for array in copies]
        if self._table and self._devices not in ([], devices):
            self.free_counts_from_devices()
        self._devices = devices

    def _is_repeatable(self, parameters: Sequence[Parameter]) -> bool:
        """Whether a run for the next device gives the same. A schedule goes by the highest count so far."""
        counts = self._counts() if self.optimizer.lr_scheduler else {}
        is_pure = self.dependence is Dependence.NONE and not self.has_own_schedule
        return is_pure and len({counts.get(each.slots[0]) for each in parameters}) == 1


def _multiplier(optimizer: Any, name: str, slot: Any) -> float:
    """MXNet looks for it in this order."""
    if slot in optimizer.param_dict:
        return getattr(optimizer.param_dict[slot], name)
    given = getattr(optimizer, name)
    return given[slot] if slot in given else given.get(optimizer.idx2name.get(slot), 1.0)


def _set_multiplier(optimizer: Any, name: str, slot: Any, value: float) -> None:
    if slot in optimizer.param_dict:
        setattr(optimizer.param_dict[slot], name, value)
    else:
        given = getattr(optimizer, name)
        given[slot if slot in given else optimizer.idx2name.get(slot, slot)] = value
