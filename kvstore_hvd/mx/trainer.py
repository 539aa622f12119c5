"""Hands a Gluon Trainer's parameters and optimizer to a replica."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple, NoReturn

import mxnet as mx

from kvstore_hvd.collectives.compression import Compression
from kvstore_hvd.collectives.process_sets import ProcessSet, global_process_set
from kvstore_hvd.mx import arrays, compat, watch
from kvstore_hvd.mx.averaging import Averaging, mention_means
from kvstore_hvd.mx.compat import attached, data_of, gradients_of, patch
from kvstore_hvd.mx.distributed_optimizer import DistributedOptimizer, averages_by_itself
from kvstore_hvd.mx.formulas import FusibleOptimizer
from kvstore_hvd.mx.gradient_marks import GradientMarks
from kvstore_hvd.mx.loops.gluonts import adapt_gluonts
from kvstore_hvd.mx.store import names
from kvstore_hvd.mx.store.horovod import Horovod, asked_to_update_on_store, chosen, claim, is_ours
from kvstore_hvd.training.buckets import Trained
from kvstore_hvd.training.exchange import Exchange
from kvstore_hvd.training.parameters import Parameter, Role, Table, in_agreed_order, named
from kvstore_hvd.training.replica import Replica

Method = Callable[..., Any]

_STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_var")


def is_statistic(name: str, param: Any) -> bool:
    return name.endswith(_STATISTICS) and param.grad_req == "null"


class _Call(NamedTuple):
    """The script's call of `step` or `update` that is under way."""

    batch_size: Any
    ignore_stale: bool
    is_plain_step: bool  # nothing of the script's runs between the sums and the update


class TrainerAdapter:
    def __init__(
        self, trainer: Any, params: Any, exchange: Exchange, store: Horovod | None, groups: int = 0
    ) -> None:
        self.trainer, self.store = compat.InsideTrainer(trainer), store
        self.stored = store.stored if store and self.trainer.store_options["update_on_kvstore"] else None
        self.call: _Call | None = None
        self._devices_are_summed = False
        # As in Horovod, a DistributedOptimizer sums over the ranks only when it updates.
        self._sums_in_update = not store and isinstance(self.trainer.optimizer, DistributedOptimizer)
        # A parameter that layers share may be listed under several names.
        names = {id(param): name for name, param in in_agreed_order((p[0], p) for p in named(params))[::-1]}
        by_id = {}
        for slot, param in enumerate(self.trainer.params):
            if id(param) not in by_id:
                by_id[id(param)] = self._describe(param, names[id(param)], slot), param
        self.params: dict[Parameter, Any] = dict(by_id[id(param)] for _, param in named(params))
        table = Table(list(self.params), [parameter for parameter, _ in by_id.values()])
        optimizer = FusibleOptimizer(self._updaters, table, self.trainer, on_a_store=bool(store))
        self.replica = Replica(exchange, table, optimizer, whole_model=bool(store), groups=groups)
        self._marks = GradientMarks(self.params)
        if store and self.stored:
            store.model = self
        compat.attach(trainer, self)
        self.replica.first_weights.start()

    def __deepcopy__(self, memo: object) -> TrainerAdapter:
        return self  # a copy of the Trainer takes no part in training

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Trainer that exchanges cannot be pickled. Use save_states or a Checkpoint.")

    def _describe(self, param: Any, name: str, slot: int) -> Parameter:
        role = Role.STATISTIC if is_statistic(name, param) else Role.WEIGHT
        fields = {"gradients": MethodType(gradients_of, param), "slots": [slot], "role": role}
        if compat.storage_of(param) != "default" and self.stored:
            fields["values"] = functools.partial(self._whole_copy, param, slot)
        return watch.describe(name, param, **fields)

    def _whole_copy(self, param: Any, slot: int) -> list[Any] | None:
        """A sparse parameter holds only the rows last pulled, so the store has its one whole copy."""
        if data_of(param) is None or not self.stored:
            return None
        if slot not in self.stored.values or not watch.watch_of(param).is_stored:
            self.stored.keep(slot, arrays.duplicate(data_of(param)[0]), like=data_of(param)[0])
            watch.watch_of(param).is_stored = True
        return [self.stored.values[slot]]

    def _updaters(self) -> list[Any]:
        if self.store and self.stored and self.stored.updater is None:
            self.store.set_optimizer(self.trainer.optimizer)
        return [self.stored.updater] if self.stored else self.trainer.updaters

    def sum_gradients(self) -> None:
        """MXNet's first stage, of `step` or of `allreduce_grads`. Only the latter sums a second time."""
        call = self.call
        if self._sums_in_update and not call:  # the script is about to read them
            self._sum_devices()
        elif not (self._sums_in_update or (call and (call.is_plain_step or self._is_summed()))):
            self._sum(self.replica.trained(), call.ignore_stale if call else None)

    def update(self, ignore_stale: bool) -> None:
        """MXNet's second stage. Sums that are still due travel with the fused updates, if they can."""
        replica, marks, call, scaler = self.replica, self._marks, self.call, self.trainer.loss_scaler
        trained = replica.trained()
        summed = not (self._sums_in_update or (call and call.is_plain_step and not self._is_summed()))
        if self._devices_are_summed:
            self._keep_one_devices_sums()
        if not summed and (ignore_stale or scaler is not None):
            self._sum(trained, ignore_stale)
            summed = True
        if scaler is not None and self._has_overflow(scaler):
            if ignore_stale:
                marks.take_some(trained)  # or the infinite sums would be added again
            marks.end_step(ignore_stale)
            return replica.skip_update()
        stale = marks.take_some(trained) if ignore_stale else {}
        if not ignore_stale:
            marks.take_all(trained)
        if self.stored:
            self.stored.prepare_all(trained.parameters)
        size = call and call.batch_size  # None if a subclass has set the scale itself
        size = size.asnumpy().item() if isinstance(size, arrays.NDArray) else size
        return replica.update(trained, size, summed, **stale)

    def _has_overflow(self, scaler: Any) -> bool:
        """This also moves the loss scale on."""
        before, overflowed = scaler.loss_scale, scaler.has_overflow(self.trainer.params)
        self.replica.exchange.codec.follow_loss_scale(overflowed, scaler.loss_scale / before)
        return overflowed

    def _is_summed(self) -> bool:
        return self.replica.is_summed and self._marks.are_summed

    def _sum(self, trained: Trained, ignore_stale: bool | None) -> None:
        self._marks.before_summing(trained, ignore_stale)
        self.replica.sum_gradients(trained)

    def _sum_devices(self) -> None:
        self._devices_are_summed = True
        for copies in filter(None, (each.gradients() for each in self.params)):
            total = arrays.add(copies) if len(copies) > 1 else copies[0]
            for array in copies:
                arrays.copy_into(total, array)

    def _keep_one_devices_sums(self) -> None:
        self._devices_are_summed = False
        for each in self.params:
            for array in (each.gradients() or [])[1:]:
                arrays.zero(array)


class DistributedTrainer(mx.gluon.Trainer):
    """A Trainer that averages gradients over the ranks, which all start from rank 0's weights."""

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: Any = None,
        compression: Any = Compression.none,
        gradient_predivide_factor: float = 1.0,
        prefix: str | None = None,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        if isinstance(optimizer, DistributedOptimizer):
            warnings.warn(
                "DistributedTrainer averages by itself, so the DistributedOptimizer is unwrapped.",
                stacklevel=2,
            )
            optimizer = optimizer.wrapped
        super().__init__(params, optimizer, optimizer_params=optimizer_params, kvstore=None)
        averaging = Averaging(process_set, gradient_predivide_factor, num_groups)
        averaging.leave_means_if_asked()
        if exchange := averaging.open(f"trainer {prefix!r}" if prefix else "trainer"):
            exchange.compress_with(compression)
            TrainerAdapter(self, params, exchange, None, averaging.groups).trainer.scale *= (
                averaging.predivide / averaging.size
            )


def _is_original(trainer: Any) -> bool:
    return bool(attached(trainer)) and attached(trainer).trainer.of is trainer


def _adapter(trainer: Any) -> TrainerAdapter:
    if not _is_original(trainer):
        raise RuntimeError(
            "This Trainer is a copy, and a copy cannot exchange gradients. "
            "Make a new Trainer for the copied parameters, on every rank."
        )
    return attached(trainer)


@patch("gluon.Trainer.__init__")
def _create(original: Method, trainer: Any, params: Any, *args: Any, **kwargs: Any) -> None:
    original(trainer, params, *args, **kwargs)
    inside = compat.InsideTrainer(trainer)
    options, optimizer = inside.store_options, inside.optimizer
    for usage in filter(None, map(attached, inside.params)):
        usage.watch(None)  # an earlier Trainer's first weights must not overwrite this one's work
    if not averages_by_itself(optimizer):
        options["kvstore"] = chosen(options["kvstore"], trainer)
    if is_ours(options["kvstore"]):
        options["kvstore"] = store = claim(options["kvstore"])
        if options["update_on_kvstore"] is None:
            options["update_on_kvstore"] = inside.has_sparse_weight or asked_to_update_on_store()
        if inside.compression:  # MXNet would only do this in the first step, too late for an error
            store.set_gradient_compression(inside.compression)
        TrainerAdapter(trainer, params, store.open("trainer"), store)
        if store.averages:
            adapt_gluonts()
    elif isinstance(optimizer, DistributedOptimizer):
        inside.compression = optimizer.take_compression(inside.compression)
        local = "dist" not in str(getattr(options["kvstore"], "type", options["kvstore"]))
        needs_store = inside.has_sparse_weight or inside.compression
        if local and not needs_store and (exchange := optimizer.open_for_a_model()):
            options.update(kvstore=None, update_on_kvstore=None)  # the exchange sums over devices too
            TrainerAdapter(trainer, params, exchange, None, optimizer.averaging.groups)


@patch("gluon.Trainer._init_kvstore", when=_is_original)
def _init_kvstore(original: Method, trainer: Any) -> None:
    adapter = _adapter(trainer)
    with watch.paused(), adapter.store.under_own_name() if adapter.store else contextlib.nullcontext():
        original(trainer)
    if adapter.store and adapter.store.compression:
        adapter.replica.exchange.compress_as(adapter.store.compression)


@patch("gluon.Trainer._init_params", when=attached)
def _init_params(_: Method, trainer: Any) -> None:
    """One rank may get here alone, so this sends nothing."""
    adapter, inside = attached(trainer), compat.InsideTrainer(trainer)
    if adapter.stored:
        adapter.stored.hold(adapter.params)
    inside.params_to_init = [param for param in inside.params_to_init if data_of(param) is None]


@patch("gluon.Trainer._row_sparse_pull", when=attached)
def _row_sparse_pull(original: Method, trainer: Any, parameter: Any, *args: Any, **kwargs: Any) -> None:
    watch.before_read(parameter)
    original(trainer, parameter, *args, **kwargs)


@patch("gluon.Trainer.step", when=attached)
def _step(original: Method, trainer: Any, batch_size: Any, ignore_stale_grad: bool = False) -> None:
    _run(original, trainer, _Call(batch_size, bool(ignore_stale_grad), compat.keeps_its_stages(trainer)))


@patch("gluon.Trainer.update", when=attached)
def _update(original: Method, trainer: Any, batch_size: Any, ignore_stale_grad: bool = False) -> None:
    _run(original, trainer, _Call(batch_size, bool(ignore_stale_grad), False))


def _run(original: Method, trainer: Any, call: _Call) -> None:
    adapter, size = _adapter(trainer), call.batch_size
    adapter.call = call
    try:
        # One rank's last batch may be empty, and MXNet divides by this before the mean replaces it.
        original(trainer, size if isinstance(size, arrays.NDArray) else size or 1, call.ignore_stale)
    finally:
        adapter.call = None


@patch("gluon.Trainer._allreduce_grads", when=attached)
def _sum_gradients(_: Method, trainer: Any) -> None:
    adapter = _adapter(trainer)
    if isinstance(trainer, DistributedTrainer) and not adapter.call:
        mention_means(adapter.replica.exchange, adapter.replica.table)
    adapter.sum_gradients()


@patch("gluon.Trainer._update", when=lambda trainer: attached(trainer) or names.is_suspect(trainer))
def _finish_step(original: Method, trainer: Any, ignore_stale_grad: bool = False) -> None:
    if attached(trainer):
        return _adapter(trainer).update(bool(ignore_stale_grad))
    names.before_local_step(trainer)
    return original(trainer, ignore_stale_grad)


@patch("gluon.Trainer.learning_rate", when=_is_original)
def _learning_rate(original: Method, trainer: Any) -> float:
    replica = attached(trainer).replica
    if replica.communicator.position and not replica.exchange.space.failure:
        replica.shared.catch_up()
    return original(trainer)


@patch("gluon.Trainer.save_states", when=_is_original)
def _save_states(_: Method, trainer: Any, fname: str) -> None:
    attached(trainer).replica.save_states(fname, with_optimizer=True)


@patch("gluon.Trainer.load_states", when=_is_original)
def _load_states(_: Method, trainer: Any, fname: str) -> None:
    attached(trainer).replica.shared.load(fname)
