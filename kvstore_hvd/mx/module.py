"""Hands a Module's parameters and optimizer to a replica."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from kvstore_hvd.collectives.checksums import checksum
from kvstore_hvd.mx import arrays, compat
from kvstore_hvd.mx.classes import is_a
from kvstore_hvd.mx.compat import InsideModule, attached, patch
from kvstore_hvd.mx.distributed_optimizer import DistributedOptimizer, averages_by_itself
from kvstore_hvd.mx.formulas import FusibleOptimizer
from kvstore_hvd.mx.store import names
from kvstore_hvd.mx.store.horovod import Horovod, asked_to_update_on_store, chosen, claim, is_ours
from kvstore_hvd.training.exchange import Exchange
from kvstore_hvd.training.parameters import Parameter, Role, Table
from kvstore_hvd.training.replica import Replica

Method = Callable[..., Any]


class ModuleAdapter:
    """Modules that share the owner's weights and optimizer, as buckets do, share this too."""

    def __init__(self, owner: Any, exchange: Exchange, store: Horovod | None, groups: int = 0) -> None:
        self._owner, self.store = InsideModule(owner), store
        self._stored = store.stored if store and self._owner.on_store else None
        group, devices = self._owner.group, len(self._owner.group.contexts)
        self._weights = [
            Parameter(
                name,
                functools.partial(self._values, name, index),
                functools.partial(self._gradients, name),
                [name] if self._stored else range(index * devices, (index + 1) * devices),
            )
            for index, name in enumerate(group.param_names)
        ]
        aux_states = [
            Parameter(name, functools.partial(self._aux_values, index), role=Role.STATISTIC)
            for index, name in enumerate(group.aux_names)
        ]
        table = Table([*self._weights, *aux_states], self._weights)
        optimizer = FusibleOptimizer(self._updaters, table, on_a_store=bool(store))
        self.replica = Replica(exchange, table, optimizer, bool(store), groups, self._on_new_weights)
        self._statistics = aux_states
        self._in_use = _gradients_by_name(group)
        self._before_pass: list[tuple[Any, Any]] = []  # statistics, and copies of them
        self.pulls_rows = False  # the script fetches those of sparse weights that each batch needs
        if store and self._stored:
            store.model = self
        compat.attach(owner, self)

    def __deepcopy__(self, memo: object) -> ModuleAdapter:
        return self

    def _values(self, name: str, index: int) -> list[Any]:
        copies = self._owner.group.param_arrays[index]
        return [self._stored.values[name]] if self._stored and copies[0].stype != "default" else copies

    def _aux_values(self, index: int) -> list[Any]:
        return self._owner.group.aux_arrays[index]

    def _gradients(self, name: str) -> list[Any] | None:
        return self._in_use.get(name)

    def _updaters(self) -> list[Any]:
        return (
            [self._stored.updater]
            if self._stored
            else [self._owner.updater] * len(self._owner.group.contexts)
        )

    def has_the_weights_of(self, module: Any) -> bool:
        """As it has of one that was bound with the owner as its `shared_module`."""
        own, theirs = (
            {arrays.describe(copies[0])[2] for copies in group.param_arrays}
            for group in (self._owner.group, InsideModule(module).group)
        )
        return theirs <= own

    def send_weights(self, is_first: bool = False) -> None:
        """Give all ranks rank 0's, as `fit` does each time."""
        first, stored, group = self.replica.first_weights, self._stored, self._owner.group
        host_weights, _ = self._owner.host_copies()
        if stored:
            for name, (array, *_) in zip(group.param_names, group.param_arrays):
                dense = array.stype == "default"
                whole = array if dense else arrays.duplicate(host_weights[name], array.context)
                stored.keep(name, whole, like=array)
        first.start() if is_first else first.send(self.replica.table)
        self._owner.host_copies()  # init_params with only some goes by these

    def on_read(self, training: bool = False) -> None:
        for each in self.replica.table if self.replica.first_weights.is_open else ():
            each.usage.on_read(training)

    def on_assigned(self) -> None:
        for each in self.replica.table:
            each.usage.on_assigned()

    def before_unknown_pass(self) -> None:
        """A forward pass without `is_train` may be one rank's evaluation, so it sends nothing.

        If backward follows, the pass has changed the statistics, and may have to run again.
        """
        first = self.replica.first_weights
        if first.is_open and not first.is_in_pass:
            copies = [array for each in self._statistics for array in each.values() or ()]
            self._before_pass = [(array, arrays.snapshot(array)) for array in copies]

    def before_backward(self) -> bool:
        """Returns whether the forward pass must run again, as it ran on other values than rank 0's."""
        first = self.replica.first_weights
        if not first.is_open or first.is_in_pass:
            return False
        earlier, self._before_pass = self._before_pass, []
        later = [(array, arrays.snapshot(array)) for array, _ in earlier]
        for array, values in earlier:
            arrays.copy_into(values, array)
        own = self._checksums()
        first.before_pass()
        changed = own != self._checksums()
        for array, values in [] if changed else later:
            arrays.copy_into(values, array)
        return changed

    def _checksums(self) -> list[int]:
        is_root = self.replica.communicator.position == 0
        return [
            checksum(values[0]) for each in self.replica.table if not is_root and (values := each.values())
        ]

    def _on_new_weights(self) -> None:
        """The executors have only copies of sparse weights that are in the store."""
        for name, copies in zip(self._owner.group.param_names, self._owner.group.param_arrays):
            if self._stored and copies[0].stype != "default":
                whole = self._stored.values[name]
                for array in copies:
                    arrays.copy_into(whole, array)
                if (
                    whole.stype == copies[0].stype
                    and whole.context == copies[0].context
                    and not self.pulls_rows
                ):
                    self._stored.values[name] = copies[0]  # which spares the copy from now on
        self._owner.host_is_stale = True

    def step(self, module: Any, in_a_bucket: bool = False) -> None:
        replica, own = self.replica, _gradients_by_name(InsideModule(module).group)
        # A parameter that only other ranks' buckets use gets zeros here. One that none uses is skipped.
        spare = _gradients_by_name(self._owner.group) if in_a_bucket else {}
        self._in_use = {**spare, **own}
        InsideModule(module).host_is_stale = self._owner.host_is_stale = True
        trained, stale = replica.trained(), {}
        if in_a_bucket:
            unused = [each for each in trained.parameters if each.name not in own]
            for array in (array for each in unused for array in spare[each.name]):
                arrays.zero(array)
            stale["stale"] = sorted(each.key for each in unused)
            replica.sum_gradients(trained)
        if self._stored:
            self._stored.prepare_all(trained.parameters)
        replica.update(trained, None, in_a_bucket, **stale)
        if self._stored and not self.pulls_rows:
            self._on_new_weights()


def _gradients_by_name(group: Any) -> dict[str, list[Any]]:
    return {
        name: each for name, each in zip(group.param_names, group.grad_arrays or ()) if each[0] is not None
    }


@patch("mod.module._create_kvstore", when=is_ours)
def _create_kvstore(_: Method, store: Horovod, _devices: int, weights: Any) -> tuple[Horovod, bool]:
    return store, asked_to_update_on_store() or any(each.stype != "default" for each in weights.values())


@patch("mod.module._initialize_kvstore", when=is_ours)
def _initialize_kvstore(*_: Any, **__: Any) -> None:
    """`ModuleAdapter.send_weights` follows."""


def _store_for(call: inspect.BoundArguments, module: Any) -> Any:
    """Also puts it into the call."""
    call.apply_defaults()
    if not averages_by_itself(call.arguments.get("optimizer")):
        call.arguments["kvstore"] = chosen(call.arguments["kvstore"], module)
    return call.arguments["kvstore"]


@patch("mod.Module.init_optimizer")
def _init_optimizer(original: Method, module: Any, *args: Any, **kwargs: Any) -> None:
    call, inside = inspect.signature(original).bind(module, *args, **kwargs), InsideModule(module)
    if not module.params_initialized or (
        module.optimizer_initialized and not call.arguments.get("force_init")
    ):
        if attached(module):  # a second fit(), which may have set other weights
            attached(module).send_weights()
        original(module, *args, **kwargs)
        return
    store, optimizer = _store_for(call, module), call.arguments["optimizer"]
    own_batch, compression = inside.group.batch_size, inside.compression
    averages = isinstance(optimizer, DistributedOptimizer)
    compat.attach(module, None)
    if is_ours(store):
        if is_a(module, "SVRGModule"):
            raise NotImplementedError(
                "SVRGModule cannot train on several ranks without parameter servers: it keeps its full "
                "gradients among the store's weights. Use mx.mod.Module, or one process with kvstore='local'."
            )
        call.arguments["kvstore"] = store = claim(store)
        if not averages:
            inside.group.batch_size = store.divisor(own_batch)
    elif averages:
        inside.compression = optimizer.take_compression(compression)
    states, inside.states_to_load = inside.states_to_load, None
    try:
        with store.under_own_name() if is_ours(store) else contextlib.nullcontext():
            original(*call.args, **call.kwargs)
    finally:
        inside.group.batch_size, inside.compression = own_batch, compression
    if is_ours(store):
        ModuleAdapter(module, store.exchange, store).send_weights(is_first=True)
    elif averages and inside.store is None and (exchange := optimizer.open_for_a_model()):
        ModuleAdapter(module, exchange, None, optimizer.averaging.groups).send_weights(is_first=True)
    if callable(states):  # left by a checkpoint that was restored earlier
        states()
    elif states:
        module.load_optimizer_states(states)


@patch("mod.Module.borrow_optimizer")
def _borrow_optimizer(original: Method, module: Any, shared_module: Any) -> None:
    original(module, shared_module)
    adapter = attached(shared_module)
    compat.attach(module, adapter)
    if adapter and not adapter.has_the_weights_of(module):
        exchange = adapter.replica.exchange.for_further_model()
        ModuleAdapter(module, exchange, adapter.store, adapter.replica.groups).send_weights(is_first=True)
    if names.is_suspect(shared_module):
        names.inherit_suspicion(module, shared_module)


@patch("mod.Module.init_params", when=attached)
@patch("mod.Module.set_params", when=attached)
def _set_params(original: Method, module: Any, *args: Any, **kwargs: Any) -> None:
    original(module, *args, **kwargs)
    attached(module).on_assigned()


@patch("mod.Module.get_params", when=attached)
def _get_params(original: Method, module: Any) -> Any:
    attached(module).on_read()
    return original(module)


@patch("mod.Module.prepare", when=attached)
def _prepare(original: Method, module: Any, data_batch: Any, sparse_row_id_fn: Any = None) -> None:
    attached(module).pulls_rows |= sparse_row_id_fn is not None
    original(module, data_batch, sparse_row_id_fn)


@patch("mod.Module.forward", when=attached)
def _forward(original: Method, module: Any, data_batch: Any, is_train: bool | None = None) -> None:
    if is_train is None:
        attached(module).before_unknown_pass()
    attached(module).on_read(training=bool(is_train))
    original(module, data_batch, is_train)


@patch("mod.Module.backward", when=attached)
def _backward(original: Method, module: Any, out_grads: Any = None) -> None:
    if attached(module).before_backward():
        for executor in InsideModule(module).group.execs:
            executor.forward(is_train=True)  # again, on the batch that it still holds
    original(module, out_grads)


@patch("mod.Module.update")
def _update(original: Method, module: Any) -> None:
    names.before_local_step(module)
    attached(module).step(module) if attached(module) else original(module)


@patch("mod.Module.save_optimizer_states", when=attached)
def _save_optimizer_states(_: Method, module: Any, fname: str) -> None:
    attached(module).replica.save_states(fname, with_optimizer=False)


@patch("mod.Module.load_optimizer_states", when=attached)
def _load_optimizer_states(_: Method, module: Any, fname: str) -> None:
    attached(module).replica.shared.load(fname)


def _adapter_of_buckets(buckets: Any) -> Any:
    return buckets.binded and attached(InsideModule(buckets).default_bucket)


@contextlib.contextmanager
def _in_default_bucket(buckets: Any) -> Iterator[None]:
    inside = InsideModule(buckets)
    current, inside.current_bucket = inside.current_bucket, inside.default_bucket
    try:
        yield
    finally:
        inside.current_bucket = current


@patch("mod.BucketingModule.init_optimizer", when=lambda buckets: buckets.binded)
def _init_optimizer_of_buckets(original: Method, buckets: Any, *args: Any, **kwargs: Any) -> None:
    if adapter := _adapter_of_buckets(buckets):  # a second fit(), which may have set other weights
        InsideModule(InsideModule(buckets).default_bucket).host_is_stale = True
        adapter.send_weights()
    call = inspect.signature(original).bind(buckets, *args, **kwargs)
    ours = is_ours(_store_for(call, buckets)) or isinstance(call.arguments["optimizer"], DistributedOptimizer)
    with _in_default_bucket(buckets) if ours else contextlib.nullcontext():
        original(*call.args, **call.kwargs)


@patch("mod.BucketingModule.update", when=_adapter_of_buckets)
def _update_buckets(_: Method, buckets: Any) -> None:
    InsideModule(buckets).host_is_stale = True
    _adapter_of_buckets(buckets).step(InsideModule(buckets).current_bucket, in_a_bucket=True)


@patch("mod.BucketingModule.get_params", when=_adapter_of_buckets)
def _get_params_of_buckets(original: Method, buckets: Any) -> Any:
    with _in_default_bucket(buckets):
        return original(buckets)


@patch("model.FeedForward.fit")
def _fit_feed_forward(original: Method, model: Any, *args: Any, **kwargs: Any) -> None:
    store = _store_for(inspect.signature(original).bind(model, *args, **kwargs), model)
    if is_ours(store) and "dist" not in getattr(store, "type", store):
        raise NotImplementedError(
            "mx.model.FeedForward cannot use the 'horovod' store: it would scale the gradients wrongly. "
            "Use mx.mod.Module, whose fit takes the same symbol and data, or pass kvstore='dist_sync'."
        )
    names.before_local_step(model)
    original(model, *args, **kwargs)
