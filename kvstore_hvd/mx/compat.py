"""Everything that the front end patches in MXNet, and every private name of MXNet's that it uses.

All of it was seen on the TESTED versions. On any other, a self-test tries the native layouts first.
The repairs that must run before MXNet can be imported at all are in hook/repairs.py.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, check_call

TESTED = ("1.9.1", "2.0.0")  # the second is what 2.0.0b1 calls itself

# Each does as MXNet's own unless the object trains through this package. MXNet 2 lacks some.
PATCHES = {
    "gluon.Trainer.__init__": "it would drop a store that is named by a string when there is one device",
    "gluon.Trainer.step": "the ranks' batch sizes are averaged",
    "gluon.Trainer.update": "likewise",
    "gluon.Trainer.learning_rate": "rank 0's rate reaches the optimizer of a rank whose steps are fused",
    "gluon.Trainer._init_kvstore": "it reads every weight, which must not count as the script's read",
    "gluon.Trainer._init_params": "it would send the weights after the first backward pass",
    "gluon.Trainer._allreduce_grads": "it pairs and orders gradients by this rank's names",
    "gluon.Trainer._update": "it runs the optimizer on this rank's settings, in this rank's order",
    "gluon.Trainer._row_sparse_pull": "it is how a sparse parameter is read",
    "gluon.Trainer.save_states": "the file is replaced atomically, and says which parameter has which index",
    "gluon.Trainer.load_states": "the file's indices and device ids are the saving rank's",
    "gluon.Parameter.data": "the first read under record() begins the first training pass",
    "gluon.Parameter.list_data": "likewise",
    "gluon.Parameter.set_data": "the next step checks the replicas, and a sparse one's rows reach the store",
    "gluon.Parameter._init_impl": "likewise, and a deferred parameter gets rank 0's values",
    "mod.Module.init_params": "the next step checks the replicas",
    "mod.Module.set_params": "likewise",
    "mod.Module.get_params": "it is how a script reads weights before training",
    "mod.Module.prepare": "a script that does not pull a sparse weight's rows gets them all",
    "mod.Module.init_optimizer": "it would drop the store, and divide by this rank's batch size",
    "mod.Module.borrow_optimizer": "modules that share an optimizer share a replica",
    "mod.Module.forward": "weights that rank 0 has set since init_optimizer are sent",
    "mod.Module.backward": "likewise, after a forward pass that did not say that it trains",
    "mod.Module.update": "as Trainer._allreduce_grads and Trainer._update",
    "mod.Module.save_optimizer_states": "the file is replaced atomically",
    "mod.Module.load_optimizer_states": "as Trainer.load_states",
    "mod.module._create_kvstore": "it would update on the store by default",
    "mod.module._initialize_kvstore": "it would store every weight, and send none",
    "mod.BucketingModule.init_optimizer": "the ranks may be in different buckets",
    "mod.BucketingModule.update": "likewise",
    "mod.BucketingModule.get_params": "it reads one bucket's parameters, but other ranks change the rest",
    "mod.BaseModule.fit": "ranks with fewer batches would run ahead into the next epoch",
    "model.FeedForward.fit": "it would scale the gradients wrongly on 'horovod', so that is refused",
    "kv.create": "a parameter server's names would crash where there is none",
    "nd.save": "several ranks may write one file, so it is replaced atomically",
    "npx.save": "likewise",
    "sym.Symbol.save": "likewise",
    "gluon.contrib.estimator.Estimator.fit": "the ranks find out which handlers they all have",
    "gluon.contrib.estimator.GradientUpdateHandler.batch_end": "it would pass this rank's batch size",
    "gluon.contrib.estimator.EarlyStoppingHandler.epoch_end": "it would go by this rank's metric",
    "gluon.contrib.estimator.CheckpointHandler._save_checkpoint": "likewise, for the best model",
    "gluon.contrib.estimator.CheckpointHandler.__init__": "another rank may make the folder first",
    "gluon.contrib.estimator.CheckpointHandler._save_params_and_trainer": "or remove an old file first",
    "gluon.data.DataLoader.__iter__": "a checkpoint must know which batches the script has got",
    "nd.NDArray.backward": "a step must know whether the sums of allreduce_grads() have been overwritten",
    "autograd.backward": "likewise",
    "base.get_last_ffi_error": "an operator's error is raised once, but the job's last words need it",
}

# The names in ops/, and the symbols to try for each. The last three are C++ members, for
# oneDNN's blocked layouts. ops/ also relies on an NDArray starting with the pointer to its chunk, and on
# the three words of the engine's completion callback.
_SYMBOLS = {
    "push": ["MXEnginePushAsyncND"],
    "shallow_copy": ["MXShallowCopyNDArray"],
    "free": ["MXNDArrayFree"],
    "shape": ["MXNDArrayGetShapeEx64", "MXNDArrayGetShape64"],
    "dtype": ["MXNDArrayGetDType"],
    "storage_type": ["MXNDArrayGetStorageType"],
    "context": ["MXNDArrayGetContext"],
    "data": ["MXNDArrayGetData"],
    "to_dlpack": ["MXNDArrayToDLPack"],
    "free_dlpack": ["MXNDArrayCallDLPackDeleter"],
    "last_error": ["MXGetLastError"],
    "is_fresh": ["MXNDArrayGetGradState"],
    "set_fresh": ["MXNDArraySetGradState"],
    "is_recording": ["MXAutogradIsRecording"],
    "chunk_is_blocked": ["_ZNK5mxnet7NDArray5Chunk8IsMKLDNNEv", "_ZNK5mxnet7NDArray5Chunk6IsDNNLEv"],
    "unblock_chunk": ["_ZN5mxnet7NDArray5Chunk15Reorder2DefaultEv"],
    "unblocked_copy": ["_ZNK5mxnet7NDArray15Reorder2DefaultEv"],
}

Function = Callable[..., Any]
_replacements: dict[str, tuple[Function, Function]] = {}


def patch(target: str, when: Function = lambda _: True) -> Callable[[Function], Function]:
    """Where `when(first argument)` holds, the decorated function runs instead, given the original first."""

    def declare(replacement: Function) -> Function:
        _replacements[target] = replacement, when
        return replacement

    return declare


def apply_patches() -> None:
    assert _replacements.keys() == PATCHES.keys()
    for target in PATCHES:
        apply_patch(target)


@functools.cache
def apply_patch(target: str) -> None:
    path, _, name = target.rpartition(".")
    try:
        original = attrgetter(target)(mx)
    except AttributeError:
        if hasattr(mx, "mod"):
            raise
        return
    patched = _patched(getattr(original, "fget", original), *_replacements[target])
    setattr(attrgetter(path)(mx), name, property(patched) if isinstance(original, property) else patched)


def _patched(original: Function, replacement: Function, when: Function) -> Function:
    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        if when(args[0] if args else kwargs.get("kvstore")):
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    return patched


def attached(holder: Any) -> Any:
    """What the front end keeps on a Trainer, Module or Parameter, or None."""
    return getattr(holder, "_hvd", None)


def attach(holder: Any, ours: Any) -> None:
    holder._hvd = ours


def _member(name: str) -> Any:
    return property(attrgetter(f"of.{name}"), lambda self, value: setattr(self.of, name, value))


class _Inside:
    def __init__(self, of: Any) -> None:
        self.of = of


class InsideTrainer(_Inside):
    params = _member("_params")
    params_to_init = _member("_params_to_init")
    optimizer = _member("_optimizer")
    updaters = _member("_updaters")
    scale = _member("_scale")
    store_options = _member("_kvstore_params")
    has_sparse_weight = _member("_contains_sparse_weight")
    compression = _member("_compression_params")
    loss_scaler = property(lambda self: getattr(self.of, "_amp_loss_scaler", None))


class InsideModule(_Inside):
    group = _member("_exec_group")
    host_is_stale = _member("_params_dirty")
    store = _member("_kvstore")
    on_store = _member("_update_on_kvstore")
    updater = _member("_updater")
    states_to_load = _member("_preload_opt_states")
    weight_names = _member("_param_names")
    aux_names = _member("_aux_names")
    host_weights = _member("_arg_params")
    host_aux = _member("_aux_params")
    compression = _member("_compression_params")

    def host_copies(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """As `get_params`, which would count as the script's read."""
        if self.host_is_stale:
            self.of._sync_params_from_devices()
        return self.host_weights, self.host_aux

    # Of a BucketingModule.
    current_bucket = _member("_curr_module")
    default_bucket = property(lambda self: self.of._buckets[self.of._default_bucket_key])


class InsideOptimizer(_Inside):
    counts = _member("_index_update_count")
    counts_by_device = _member("_all_index_update_counts")
    COUNTS = ("_index_update_count", "_all_index_update_counts")


data_of = attrgetter("_data")  # of a Parameter, unwatched: a list by device, or None
gradients_of = attrgetter("_grad")
storage_of = attrgetter("_stype")
is_deferred = attrgetter("_deferred_init")
is_fresh = attrgetter("_fresh_grad")  # of an array: whether backward has written its gradient


def set_fresh(array: Any, fresh: bool) -> None:
    array._fresh_grad = fresh


def finish_deferred_init(param: Any, shape: tuple[int, ...]) -> None:
    param.shape = shape
    param._finish_deferred_init()


def state_without_trainer(param: Any, whole: Any, keeps_trainer: bool) -> dict[str, Any]:
    """A parameter's attributes without ours, and with `whole` as the values if it is not None."""
    state = {name: value for name, value in vars(param).items() if name != "_hvd"}
    if whole is not None:
        state["_data"] = [whole.as_in_context(each.context) for each in param._data]
    return state if keeps_trainer else {**state, "_trainer": None}


def params_by_structure(net: Any) -> dict[str, Any]:
    return net._collect_params_with_prefix()


def all_rows_of(sparse_param: Any) -> Any:
    return sparse_param._reduce()


def load_into(param: Any, array: Any) -> None:
    """As load_parameters does, which also ends a deferred initialization."""
    param._load_init(array.as_np_ndarray() if mx.is_np_array() or not hasattr(mx, "mod") else array, None)


# Of the labels and predictions so far: their number, means, and sums of centred products.
PEARSON_MOMENTS = ("_label_nums", "_mean_l", "_mean_p", "_sse_l", "_sse_p", "_conv")
GLUONTS_TRAINER = "gluonts.mx.trainer._base"  # has `loss_value`, and loops over batches through `tqdm`


def modules_in(module: Any) -> list[Any]:
    """The plain Modules that do a module's work at present: itself, its bucket or its stages."""
    if isinstance(module, mx.mod.Module):
        return [module]
    parts = getattr(module, "_modules", None) or [getattr(module, "_curr_module", None)]
    return [each for part in parts if part is not None for each in modules_in(part)]


def as_metric_state(values: Any) -> Any:
    return values if hasattr(mx, "metric") else mx.np.array(values, "float64")


def graph_node(array: Any) -> Any:
    """The symbol that autograd has recorded for an array, or None.

    Unlike autograd.get_symbol, it leaves no error behind for an array outside the graph.
    """
    symbol = ctypes.c_void_p()
    return None if _LIB.MXAutogradGetSymbol(array.handle, ctypes.byref(symbol)) else mx.sym.Symbol(symbol)


CONSTANT_LEAF = "null"  # how autograd's names begin for inputs that have no gradient attached


def updaters_of(holder: Any) -> list[Any]:
    """Of a Trainer, Module or store that is not ours."""
    return getattr(holder, "_updaters", None) or [getattr(holder, "_updater", None)]


def is_unchanged(updater: Any, optimizer: Any) -> bool:
    """Whether MXNet 1's own code would run, and no subclass's or replacement."""
    own = vars(mx.optimizer.optimizer)
    names = ("update", "update_multi_precision", "_update_impl", "_get_lr", "_get_wd", "_get_lrs", "_get_wds")
    methods = [type(updater).__call__, *(getattr(optimizer, name, optimizer.update) for name in names)]
    is_wrapped = updater.optimizer is not optimizer
    return (
        own.get(type(optimizer).__name__) is type(optimizer)
        and all(getattr(method, "__globals__", None) is own for method in methods)
        and (not is_wrapped or type(updater.optimizer).__module__.startswith("kvstore_hvd."))
    )


def keeps_its_stages(trainer: Any) -> bool:
    """Whether nothing of the script's runs between the sums and the updates of `step`."""
    return all(
        getattr(getattr(trainer, name), "__func__", None) is getattr(mx.gluon.Trainer, name)
        and hasattr(getattr(trainer, name), "__wrapped__")
        for name in ("_allreduce_grads", "_update")
    )


def count_update(
    optimizer: Any, calls: Sequence[Sequence[Any]], device: int
) -> tuple[list[float], dict[Any, int]]:
    """As MXNet 1 does for each of these groups of slots. Returns the schedule's rates, and counts by slot."""
    optimizer._set_current_context(device)
    rates = []
    for slots in calls:
        optimizer._update_count(slots)
        if optimizer.lr_scheduler is not None:
            rates.append(float(optimizer.lr_scheduler(optimizer.num_update)))
    return rates, optimizer._index_update_count


def count_alike(optimizer: Any, slots: list[Any], device: int) -> int | None:
    """Counts an update of slots whose counts are all equal, and returns the new one. Otherwise None."""
    optimizer._set_current_context(device)
    counts = optimizer._index_update_count
    if len(set(map(counts.get, slots))) > 1:
        return None
    optimizer._update_count(slots[0])
    counts.update(dict.fromkeys(slots, counts[slots[0]]))
    return counts[slots[0]]


def native_version() -> int:
    version = ctypes.c_int()
    check_call(_LIB.MXGetVersion(ctypes.byref(version)))
    return version.value


def native_functions() -> dict[str, int]:
    """The addresses of those that this build has."""
    found = {
        name: getattr(_LIB, each, None)
        for name, all_ in _SYMBOLS.items()
        for each in all_
        if hasattr(_LIB, each)
    }
    return {
        name: ctypes.cast(function, ctypes.c_void_p).value or 0
        for name, function in found.items()
        if function
    }


def register_operator(name: str, creator: int) -> None:
    check_call(_LIB.MXCustomOpRegister(name.encode(), ctypes.c_void_p(creator)))


def wait_for_all() -> str:
    """The error that `waitall` would raise, if any."""
    return str(_LIB.MXGetLastError(), errors="replace") if _LIB.MXNDArrayWaitAll() else ""


def new_handle(shape: tuple[int, ...], context: Any, dtype: Any) -> Any:
    """Unlike mx.nd.empty, it takes shapes that are empty or have no dimensions."""
    return mx.nd.ndarray._new_alloc_handle(shape, context, True, dtype)


def address_of(idle_array: Any) -> int:
    pointer = ctypes.c_void_p()
    check_call(_LIB.MXNDArrayGetData(idle_array.handle, ctypes.byref(pointer)))
    return pointer.value or 0


def copy_to_address(array: Any, address: int) -> None:
    """It waits for the array, as the next does."""
    check_call(
        _LIB.MXNDArraySyncCopyToCPU(array.handle, ctypes.c_void_p(address), ctypes.c_size_t(array.size))
    )


def copy_from_address(array: Any, address: int) -> None:
    check_call(
        _LIB.MXNDArraySyncCopyFromCPU(array.handle, ctypes.c_void_p(address), ctypes.c_size_t(array.size))
    )


def dtype_of(code: int) -> np.dtype:
    return np.dtype(mx.nd.ndarray._DTYPE_MX_TO_NP[code])


def code_of(dtype: Any) -> int:
    return next(code for code in mx.nd.ndarray._DTYPE_MX_TO_NP if code >= 0 and dtype_of(code) == dtype)


BATCH_SAMPLER = "_batch_sampler"  # of a DataLoader


def sampling_of(loader: Any) -> tuple[Any, Any]:
    """Its sampler and `last_batch`, unless it has a batch sampler of another class."""
    return getattr(loader._batch_sampler, "_sampler", None), getattr(
        loader._batch_sampler, "_last_batch", None
    )


def state_on_host(state: dict[str, Any]) -> dict[str, Any]:
    """A pickled array's bytes start with a mark, its storage type, its shapes and its context."""
    data = bytearray(state["handle"] or b"")
    if not data:
        return state
    at, is_sparse = 8, any(data[4:8])
    for _ in range(1 + is_sparse):
        at += 4 + 8 * max(struct.unpack_from("i", data, at)[0], 0)
    if at < len(data):
        struct.pack_into("ii", data, at, mx.cpu().device_typeid, 0)
    return {"handle": data}


def untraced() -> AbstractContextManager[Any]:
    """MXNet 2's hybridize records the operators that run while it traces."""
    tracing = getattr(mx, "_deferred_compute", None)
    return tracing.context(False) if tracing else nullcontext()
