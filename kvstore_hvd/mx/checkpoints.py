"""Says what a checkpoint holds of a Gluon net, a Trainer, a Module or a store."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import pickle
from collections.abc import Mapping
from types import SimpleNamespace
from typing import IO, Any

import mxnet as mx
import numpy as np

from kvstore_hvd.checkpoint import changes
from kvstore_hvd.checkpoint.contents import Chunks, pickled
from kvstore_hvd.checkpoint.saved import ArrayKind, Finish, FrontEnd, Generator, Saved
from kvstore_hvd.log import logger
from kvstore_hvd.mx import array_files, arrays, compat, optimizer_settings
from kvstore_hvd.mx.array_files import StoredArray, params_file, read_params
from kvstore_hvd.mx.broadcasts import states_of
from kvstore_hvd.mx.optimizer_states import OptimizerStates
from kvstore_hvd.mx.store.horovod import Horovod
from kvstore_hvd.mx.trainer import is_statistic
from kvstore_hvd.mx.watch import watch_of
from kvstore_hvd.training.parameters import Parameter, Role, Table, without_numbers

Files = Mapping[str, IO[bytes]]
Stored = dict[str, StoredArray]


def _adapt(thing: Any) -> Saved | None:
    if isinstance(thing, mx.gluon.Block):
        return _Net(thing)
    if isinstance(thing, (mx.gluon.Trainer, mx.optimizer.Updater)):
        return _Optimizer(thing)
    if hasattr(mx, "mod") and isinstance(thing, (mx.mod.Module, mx.mod.BucketingModule)):
        return _Module(thing)
    return _Store(thing) if isinstance(thing, Horovod) else None


def _reseed() -> int:
    """MXNet's generators cannot be read, so they start anew from a seed that they have drawn."""
    with arrays.unrecorded():
        seed = int(mx.nd.random.randint(0, 2**31 - 1, 1, ctx=mx.cpu()).asnumpy()[0])
    mx.random.seed(seed)
    return seed


def _from_numpy(values: np.ndarray, like: Any) -> Any:
    array = mx.nd.array(values, None if like is None else like.context, values.dtype)
    return array.as_np_ndarray() if mx.is_np_array() else array


def _memory_of(array: Any) -> int:
    return arrays.describe(array)[2]


FRONT_END = FrontEnd(
    _adapt,
    ArrayKind(arrays.NDArray, arrays.to_numpy, array_files.fill, _from_numpy, _memory_of),
    Generator(_reseed, mx.random.seed),
)


def _layout(array: Any) -> list[Any]:
    """Of an array, or of a parameter, whose shape may be partly unknown."""
    shape = array.shape and [size if size > 0 else None for size in array.shape]
    return [np.dtype(array.dtype).name, shape or None]


def _by_device(statistics: Mapping[str, list[Any]]) -> dict[str, Any]:
    return {f"{name}@{i}": each for name, copies in statistics.items() for i, each in enumerate(copies)}


def _own_statistics(own: Mapping[str, Any] | None, name: str, devices: int) -> list[Any]:
    """For each device, or none. A device that the saving job lacked gets the first one's."""
    first = (own := own or {}).get(f"{name}@0")
    return [] if first is None else [own.get(f"{name}@{i}", first) for i in range(devices)]


class _Thing(Saved):
    def read_own(self, file: IO[bytes]) -> Stored:
        return read_params(file)


class _Net(_Thing):
    kind = "net"

    def __init__(self, net: Any) -> None:
        self._net = net

    def _params(self) -> dict[str, Any]:
        """By the names of save_parameters, which misses those that are no block's attribute."""
        params = compat.params_by_structure(self._net)
        listed = set(map(id, params.values()))
        return params | {name: p for name, p in self._net.collect_params().items() if id(p) not in listed}

    def arrays(self) -> list[Any]:
        return [each for param in self._params().values() for each in compat.data_of(param) or ()]

    def describe(self) -> dict[str, Any]:
        return {f"parameter '{name}'": _layout(param) for name, param in self._params().items()}

    def snapshot(self) -> dict[str, Chunks]:
        # save_parameters takes the mean over devices, which changes bits.
        values = {
            name: copies[0] if compat.storage_of(param) == "default" else compat.all_rows_of(param)
            for name, param in self._params().items()
            if (copies := compat.data_of(param))
        }
        return {"params": params_file(values)}

    def own_snapshot(self) -> Chunks:
        params = self._params().items()
        return params_file(
            _by_device({n: compat.data_of(p) or [] for n, p in params if is_statistic(p.name, p)})
        )

    def read(self, files: Files) -> Stored:
        return read_params(files["params"])

    def restore(self, content: Stored, own: Stored | None) -> Finish:
        params, statistics = self._params(), []
        for name, stored in content.items():
            param = params[name]
            if stored.is_dense and compat.storage_of(param) == "default":
                stored.values.sinks.append(functools.partial(_before_values, param, stored))
            else:
                array = stored.new()
                stored.values.when_whole(functools.partial(_load_sparse, param, array))
            if is_statistic(param.name, param):
                statistics.append(
                    (param, [each.new() for each in _own_statistics(own, name, len(param.list_ctx()))])
                )

        def finish() -> None:
            for param, values in statistics:
                for source, target in zip(values, compat.data_of(param)):
                    arrays.copy_into(source, target)
                watch_of(param).is_own = True

        return finish


def _before_values(param: Any, stored: StoredArray, start: int, _piece: np.ndarray) -> None:
    """A sink, which adds those for the parameter's own arrays. A deferred one gets its arrays only now."""
    if start:
        return
    if compat.data_of(param) is None:
        if arrival := watch_of(param).arrival:
            arrival.is_due = False  # every rank is about to get the same values anyway
        with mx.np_shape(True):
            compat.load_into(param, arrays.NDArray(compat.new_handle(stored.shape, mx.cpu(), stored.dtype)))
    stored.fill(compat.data_of(param))


def _load_sparse(param: Any, array: Any, _data: np.ndarray) -> None:
    compat.load_into(param, array)


class _Optimizer(_Thing):
    """One of its files is MXNet's own, and the others have what that leaves out."""

    kind = "trainer"

    def __init__(self, holder: Any) -> None:
        self._holder = holder
        with contextlib.suppress(ValueError):  # a store has no optimizer yet
            states, _ = states_of(holder)
            if states.optimizer.num_update == states.optimizer.begin_num_update:
                changes.note_given(holder, functools.partial(optimizer_settings.capture, states))

    def _loss_scaler(self) -> Any:
        return compat.InsideTrainer(self._holder).loss_scaler

    def describe(self) -> dict[str, Any]:
        states, replica = states_of(self._holder)
        if replica and replica.exchange.communicator.size < replica.exchange.communicator.runtime.size:
            raise ValueError(
                "This trainer is for a process set, but a checkpoint holds one model for all ranks."
            )
        if not replica and getattr(compat.InsideModule(self._holder), "on_store", False):
            raise ValueError("The states are in a store other than 'horovod'. Set update_on_kvstore=False.")
        names = [without_numbers(each.name) for each in getattr(replica, "table", ())]
        return {"the optimizer": states.name, "the number of parameters": len(names), "their names": names}

    def snapshot(self) -> dict[str, Chunks]:
        (states, replica), scaler = states_of(self._holder), self._loss_scaler()
        content = states.snapshot()
        if replica:
            replica.exchange.check()  # a failed step may be half applied
        indices = [[each.name, list(each.slots)] for each in getattr(replica, "table", ())]
        more = {"indices": indices, "loss_scaler": vars(scaler) if scaler else None}
        more["sums"] = replica.exchange.feedback.counts if replica else {}
        settings = changes.record(self._holder, optimizer_settings.capture(states))
        return {"states": content, "json": [json.dumps(more).encode()], "settings": pickled(settings)}

    def own_snapshot(self) -> Chunks:
        _, replica = states_of(self._holder)
        return params_file(replica.exchange.feedback.residuals if replica else {})

    @staticmethod
    def read(files: Files) -> Any:
        more, (states, optimizer) = json.load(files["json"]), array_files.read_pickle(files["states"])
        vars(optimizer).pop("parameter_names", None)
        table = Table([Parameter(name, list, slots=slots) for name, slots in more["indices"]])
        state = OptimizerStates(lambda: [SimpleNamespace(optimizer=optimizer, states=states)], table).state()
        # The scale follows from the batch and the number of ranks, which may be others now.
        del state.attributes["rescale_grad"]
        settings = pickle.load(files["settings"]) if "settings" in files else None
        return state._replace(loss_scaler=more["loss_scaler"]), settings, more.get("sums", {})

    def restore(self, content: Any, own: Stored | None) -> Finish:
        (states, replica), (state, settings, counts) = states_of(self._holder), content
        placed, keep_shards = states.place(state.states, getattr(replica, "shards", None))
        state, residuals = copy.deepcopy((state._replace(states={}), own or {}))
        content = state._replace(states=placed), settings, counts
        return functools.partial(self.take, content, residuals, keep_shards)

    def take(self, content: Any, residuals: dict[str, Any], keep_shards: Finish = lambda: None) -> None:
        """Once the arrays have their values."""
        (states, replica), (state, settings, counts) = states_of(self._holder), content
        if replica:
            replica.shared.forget()
            replica.exchange.feedback.restore(residuals, counts)
        is_changed = settings and optimizer_settings.restore(self._holder, states, state, settings)
        if not settings:
            states.restore(state, "The checkpoint")
        keep_shards()
        if is_changed:
            states.drop_misfits()
        if state.loss_scaler and not self._loss_scaler():
            logger.warning("The checkpoint's loss scale is lost. Call amp.init_trainer() before restore().")


class _Module(_Thing):
    """It may be restored before fit(), which binds it and makes its optimizer."""

    kind = "module"

    def __init__(self, module: Any) -> None:
        self._module = module
        if module.optimizer_initialized:
            self._optimizer()
        elif isinstance(module, mx.mod.Module) or module.binded:
            self._plain().states_to_load = self._plain().states_to_load or self._optimizer

    def _optimizer(self) -> _Optimizer:
        """The first call, right after init_optimizer(), takes note of the script's settings."""
        return _Optimizer(self._plain().of)

    def _plain(self) -> compat.InsideModule:
        inside = compat.InsideModule(self._module)
        if isinstance(self._module, mx.mod.Module):
            return inside
        if not self._module.binded:
            raise ValueError("This BucketingModule has no buckets yet. Call bind() first.")
        return compat.InsideModule(inside.default_bucket)

    def _on_devices(self) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        group = self._plain().group
        weights = {f"arg:{name}": each for name, each in zip(group.param_names, group.param_arrays)}
        return weights, {f"aux:{name}": each for name, each in zip(group.aux_names, group.aux_arrays)}

    def arrays(self) -> list[Any]:
        inside = self._plain()
        on_devices = (
            [a for part in self._on_devices() for c in part.values() for a in c] if inside.of.binded else []
        )
        return [*on_devices, *(inside.host_weights or {}).values(), *(inside.host_aux or {}).values()]

    def describe(self) -> dict[str, Any]:
        inside = self._plain()
        names = [*(f"arg:{n}" for n in inside.weight_names), *(f"aux:{n}" for n in inside.aux_names)]
        bound = {n: c for part in self._on_devices() for n, c in part.items()} if inside.of.binded else {}
        optimizer = self._optimizer().describe()["the optimizer"] if inside.of.optimizer_initialized else None
        layouts = {f"'{name}'": _layout(bound[name][0]) if bound else None for name in names}
        return {"the optimizer": optimizer, **layouts}

    def snapshot(self) -> dict[str, Chunks]:
        if not self._module.optimizer_initialized:
            raise ValueError(
                "This Module has no optimizer yet. Save after init_optimizer(), or during fit()."
            )
        # get_params has all rows of a sparse weight, but its mean over devices changes bits.
        values = {
            name: copies[0] if copies[0].stype == "default" else self._module.get_params()[0][name[4:]]
            for part in self._on_devices()
            for name, copies in part.items()
        }
        return {"params": params_file(values), **self._optimizer().snapshot()}

    def own_snapshot(self) -> Chunks:
        if not self._module.optimizer_initialized:
            return []
        _, replica = states_of(self._module)
        return params_file(
            _by_device(self._on_devices()[1]) | (replica.exchange.feedback.residuals if replica else {})
        )

    def read(self, files: Files) -> Any:
        return read_params(files["params"]), _Optimizer.read(files)

    def restore(self, content: Any, own: Stored | None) -> Finish:
        module, inside, own = self._module, self._plain(), own or {}
        statistics = {name: each.new() for name, each in own.items() if name.startswith("aux:")}
        residuals = {name: each for name, each in own.items() if name not in statistics}
        hosts = {"arg": inside.host_weights or {}, "aux": inside.host_aux or {}}
        values: dict[str, dict[str, Any]] = {"arg": {}, "aux": {}}
        for key, stored in content[0].items():
            kind, _, name = key.partition(":")
            if module.binded and stored.fits(host := hosts[kind].get(name)):
                stored.fill([host])
            else:
                host = stored.new()
            values[kind][name] = host
        if module.optimizer_initialized:
            take_states = self._optimizer().restore(content[1], residuals)
        else:
            arrived = copy.deepcopy((content[1], residuals))

            def take_states() -> None:
                self._optimizer().take(*arrived)

        def restore_the_rest() -> None:
            take_states()
            for name, copies in self._on_devices()[1].items():
                for source, target in zip(_own_statistics(statistics, name, len(copies)), copies):
                    arrays.copy_into(source, target)
            for each in compat.attached(inside.of).replica.table if compat.attached(inside.of) else ():
                each.usage.is_own = each.role is Role.STATISTIC
            inside.host_is_stale = compat.InsideModule(module).host_is_stale = True

        def finish() -> None:
            if module.binded:
                module.set_params(values["arg"], values["aux"])
            else:  # as Module.load does
                inside.host_weights, inside.host_aux, module.params_initialized = *values.values(), True
            if not module.optimizer_initialized:
                inside.states_to_load = restore_the_rest
                return
            if adapter := compat.attached(inside.of):
                adapter.send_weights()  # for the store's copy of a sparse weight
            restore_the_rest()

        return finish


class _Store(_Thing):
    """One that the script pushes to. A Trainer's or Module's is saved with its owner."""

    kind = "store"

    def __init__(self, store: Horovod) -> None:
        self._store, self._optimizer = store, _Optimizer(store)

    def _values(self) -> dict[str, Any]:
        return {repr(key): value for key, value in self._store.stored.values.items()}

    def _only_sums(self) -> bool:
        """The script updates by itself, so compression has the only state."""
        return self._store.stored.updater is None and not self._store.stored.has_owner

    def describe(self) -> dict[str, Any]:
        if self._only_sums():
            return {"the optimizer": "none"}
        return self._optimizer.describe() | {f"key {key}": _layout(v) for key, v in self._values().items()}

    def snapshot(self) -> dict[str, Chunks]:
        if self._only_sums():
            return {"json": [json.dumps({"sums": self._store.exchange.feedback.counts}).encode()]}
        return {"params": params_file(self._values()), **self._optimizer.snapshot()}

    def own_snapshot(self) -> Chunks:
        if self._only_sums():
            return params_file(self._store.exchange.feedback.residuals)
        return self._optimizer.own_snapshot()

    def read(self, files: Files) -> Any:
        if self._only_sums():
            return json.load(files["json"])["sums"]
        return read_params(files["params"]), _Optimizer.read(files)

    def restore(self, content: Any, own: Stored | None) -> Finish:
        if self._only_sums():
            return functools.partial(self._store.exchange.feedback.restore, copy.deepcopy(own or {}), content)
        for key, value in self._values().items():
            content[0][key].fill([value])
        return self._optimizer.restore(content[1], own)
