"""Every patch to Paddle and every private name that the front end uses, as seen in 3.3.1.

The patches are listed in docs/architecture.md.
"""

from __future__ import annotations

import copy
import functools
import gc
import itertools
import pkgutil
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import paddle
from paddle.base import core
from paddle.distributed import collective, parallel, parallel_helper
from paddle.distributed.communication import group as groups
from paddle.distributed.fleet.base import topology

from kvstore_hvd.collectives import read_ahead, sampling
from kvstore_hvd.hook.releases import release

_TESTED_RELEASE = (3, 3, 1)
_GLOO = "paddle.distributed.fleet.base.role_maker:Gloo"
# Each patch, with every name by which Paddle or a script reaches what it replaces.
_PLACES = {
    "DataParallel": [
        "paddle:DataParallel",
        "paddle.distributed:DataParallel",
        "paddle.distributed.parallel:DataParallel",
    ],
    "init_parallel_env": [
        "paddle.distributed:init_parallel_env",
        "paddle.distributed.parallel:init_parallel_env",
    ],
    "new_group": ["paddle.distributed:new_group", "paddle.distributed.collective:new_group"],
    "wait": ["paddle.distributed:wait", "paddle.distributed.communication:wait"],
    "synchronize": ["paddle.device:synchronize", "paddle.device.cuda:synchronize"],
    "fleet.init": ["paddle.distributed.fleet.fleet:Fleet.init"],
    "fleet's barrier": [f"{_GLOO}.barrier"],
    "fleet's all_gather": [f"{_GLOO}.all_gather"],
    "fleet's all_reduce": [f"{_GLOO}.all_reduce"],
    "sharding": ["paddle.distributed.sharding:group_sharded_parallel"],
    "ProcessMesh": ["paddle.distributed:ProcessMesh.__init__"],
    "launchers": [
        "paddle.distributed.launch.context:Context.__init__",
        "paddle.distributed.spawn:_get_subprocess_env_list",
    ],
    "SyncBatchNorm.forward": ["paddle.nn:SyncBatchNorm.forward"],
    "save": ["paddle:save", "paddle.framework:save", "paddle.framework.io:save"],
}
_COUNTS = {
    "Accuracy": ("total", "count"),
    "Precision": ("tp", "fp"),
    "Recall": ("tp", "fn"),
    "Auc": ("_stat_pos", "_stat_neg"),
}
_patched: list[tuple[Any, str, Any]] = []


@functools.cache
def wrap_backward(around: Callable[[], AbstractContextManager[None]]) -> None:
    """Paddle's own hook for the end of backward also runs after a nested pass, and never after an error."""
    original = core.eager.run_backward

    def run_backward(*arguments: Any, **options: Any) -> Any:
        with around():
            return original(*arguments, **options)

    core.eager.run_backward = run_backward


@functools.cache
def after_tensor_method(name: str, after: Callable[[Any], None]) -> None:
    """`after` is given the tensor."""
    original = getattr(paddle.Tensor, name)

    @functools.wraps(original)
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        result = original(self, *arguments, **options)
        after(self)
        return result

    setattr(paddle.Tensor, name, method)


@functools.cache
def watch_scalers(on_step: Callable[[Any, Any], None], on_change: Callable[[Any, bool, float], None]) -> None:
    """`on_step` is told of a scaler and an optimizer before they step.

    `on_change` is told of a scaler, whether it has skipped a step, and by what factor its scale has grown.
    """

    def stepping(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            on_step(self, optimizer)
            result = original(self, optimizer, *args, **kwargs)
            if self._enable and self._cache_found_inf:
                on_change(self, True, 1.0)
            return result

        return step

    base, original = paddle.amp.AmpScaler, paddle.amp.AmpScaler._update

    @functools.wraps(original)
    def update(self: Any) -> None:
        original(self)
        if self._enable and not self._cache_found_inf and self._incr_count == 0:
            on_change(self, False, self._incr_ratio)

    base._update, base.minimize = update, stepping(base.minimize)
    paddle.amp.GradScaler.step = stepping(paddle.amp.GradScaler.step)


def track_instances(*classes: type) -> Mapping[int, Any]:
    """A view of the living instances, oldest first. `__init__` would miss AdamW, which skips its base's."""
    numbers = itertools.count()
    earlier = [each for each in gc.get_objects() if issubclass(type(each), classes)]
    instances = weakref.WeakValueDictionary({next(numbers): each for each in earlier})

    def new(cls: type, *_: Any, **__: Any) -> Any:
        instance: Any = object.__new__(cls)
        instances[next(numbers)] = instance
        return instance

    for each in classes:
        each.__new__ = staticmethod(new)  # type: ignore[method-assign,assignment]
    return instances


def replace(patch: str, replacement_for: Callable[[Any], Any]) -> None:
    for place in _PLACES[patch]:
        module, _, path = place.partition(":")
        inside, _, name = path.rpartition(".")
        owner = pkgutil.resolve_name(f"{module}:{inside}")
        _patched.append((owner, name, getattr(owner, name)))
        setattr(owner, name, replacement_for(getattr(owner, name)))
    _bind_fleet()


def wrap(patch: str, wrapper: Callable[..., Any]) -> None:
    """The wrapper gets the original, and then the caller's arguments."""

    @functools.cache  # one for all its names, or it would not pickle
    def wrapped(original: Any) -> Any:
        return functools.wraps(original)(lambda *given, **named: wrapper(original, *given, **named))

    replace(patch, wrapped)


def undo_patches() -> None:
    while _patched:
        setattr(*_patched.pop())
    _bind_fleet()


def _bind_fleet() -> None:
    paddle.distributed.fleet.init = paddle.distributed.fleet.fleet.init


def allow_averages() -> None:
    """For ReduceOp.AVG Paddle asks whether NCCL has it, by a function that its CPU build lacks."""
    if not hasattr(core, "nccl_version"):
        core.nccl_version = lambda: 21000


def forget_parallel_env() -> None:
    """Paddle keeps what it has read from its variables, and every group."""
    parallel._global_parallel_env = collective._global_env = topology._HYBRID_PARALLEL_GROUP = None
    parallel_helper.__parallel_ctx__clz__ = None
    groups._GroupManager.group_map_by_id.clear()
    for each in (collective._group_map, collective._group_map_by_name, collective._group_map_backend):
        each.clear()


def set_default_group(rank: int, size: int, process_group: Any) -> None:
    """What `init_parallel_env` does after its rendezvous."""
    name, backend = collective._default_group_name, process_group.name().lower()
    group = groups.Group(rank, 0, list(range(size)), process_group, name)
    collective._group_map[0] = collective._group_map_by_name[name] = group
    collective._group_map_backend[group] = collective._default_backend = backend
    groups._add_new_group(group)
    parallel_helper.__parallel_ctx__clz__ = True


@contextmanager
def making_process_groups(make: Callable[[int], Any]) -> Iterator[None]:
    """For `new_group`. `make` takes the group's number."""
    original = collective._new_process_group_impl
    collective._new_process_group_impl = lambda *_, group_id, **__: make(group_id)
    try:
        yield
    finally:
        collective._new_process_group_impl = original


def is_collective(role_maker: Any) -> bool:
    return getattr(role_maker, "_is_collective", False)


def batch_norm_settings(layer: Any) -> tuple[Any, Any, float, float, str]:
    """The running mean and variance, the momentum, epsilon, and "NCHW" or "NHWC" for any number of axes."""
    layer._check_data_format()
    return layer._mean, layer._variance, layer._momentum, layer._epsilon, layer._data_format


def counts_of(metric: Any) -> tuple[str, ...]:
    """The attributes that add up over batches. A subclass with its own `update` may have others."""
    for name, counts in _COUNTS.items():
        if getattr(type(metric), "update", None) is getattr(paddle.metric, name).update:
            return counts
    return ()


def check_release() -> None:
    """On a release that has not been run, try the private names, as a change could go unnoticed."""
    if release(paddle.__version__) == _TESTED_RELEASE:
        return
    try:
        with paddle.base.dygraph.guard(paddle.CPUPlace()), paddle.enable_grad():
            _try_private_names()
    except Exception as error:
        raise RuntimeError(
            f"Paddle {paddle.__version__} fails kvstore_hvd's self-test ({type(error).__name__}: {error}). "
            "Install Paddle 3.3.1, or use Paddle's own launcher."
        ) from error


def _try_private_names() -> None:
    state = "_global_parallel_env", "_global_env", "_HYBRID_PARALLEL_GROUP", "__parallel_ctx__clz__"
    for module, name in zip((parallel, collective, topology, parallel_helper), state):
        getattr(module, name)
    for place in itertools.chain(
        *_PLACES.values(),
        ["paddle.distributed.collective:_new_process_group_impl", "paddle.amp:AmpScaler._update"],
    ):
        pkgutil.resolve_name(place)

    seen: list[Any] = []
    weight = paddle.to_tensor([1.0], stop_gradient=False)
    after_accumulation(weight, lambda: seen.append(weight.grad.item()))
    set_gradients([(weight, paddle.to_tensor([2.0]))])
    run_backward, core.eager.run_backward = core.eager.run_backward, lambda *_, **__: seen.append("backward")
    try:
        (weight * 3).backward()
    finally:
        core.eager.run_backward = run_backward
    (weight * 3).backward()

    recorder = types.SimpleNamespace(all_reduce=lambda _, op, sync_op: seen.append((op.name, sync_op)))
    paddle.distributed.all_reduce(weight, group=groups.Group(0, 1, [0, 1], recorder), sync_op=False)
    if seen != ["backward", 5.0, ("SUM", False)]:
        raise RuntimeError(f"its hooks and its process group saw {seen}")


def after_accumulation(weight: Any, callback: Callable[[], None]) -> None:
    """A public hook runs before the gradient is stored."""
    weight._register_backward_hook(callback)


def set_gradients(pairs: Iterable[tuple[Any, Any]]) -> None:
    """`grad =` would copy each, and refuse another type or storage."""
    assign = paddle.Tensor.grad_.__set__
    for weight, gradient in pairs:
        assign(weight, gradient)
        weight._unset_fake_empty()  # or after clear_grad(), the next pass would replace it instead of adding


# Takes a shape, a type and a device. The public function takes several times as long.
empty = paddle._C_ops.empty


def has_values(tensor: Any) -> bool:
    """Not so under LazyGuard, nor for a tokenizer's vocabulary."""
    return tensor.is_dense() and tensor._is_initialized()


def is_persistable(owner: Any, buffer_name: str) -> bool:
    return buffer_name not in owner._non_persistable_buffer_names_set


def wrapped_layer(model: Any) -> Any:
    return model._layers


def unwrapped(optimizer: Any) -> Any:
    """The optimizer within fleet's wrappers, which have no state of their own."""
    while type(optimizer).__name__ in (
        "HybridParallelOptimizer",
        "HeterParallelOptimizer",
        "MixPrecisionOptimizer",
    ):
        optimizer = optimizer._inner_opt
    return optimizer


def parameters_of(optimizer: Any) -> list[Any]:
    groups = getattr(optimizer, "_param_groups", None) or []  # its constructor may have raised
    return [each for group in groups for each in (group["params"] if isinstance(group, dict) else [group])]


def schedule_of(optimizer: Any) -> Any:
    rate = optimizer._learning_rate
    return rate if isinstance(rate, paddle.optimizer.lr.LRScheduler) else None


RATE = "_learning_rate"  # an optimizer's attribute


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    return [each for each in optimizer._param_groups if isinstance(each, dict)]


def has_stepped(optimizer: Any) -> bool:
    return bool(optimizer._learning_rate_map)


NAME_TABLE = "StructuredToParameterName@@"  # in a file of paddle.save: the tensors' own names


def _generators() -> list[Any]:
    place = paddle.framework._current_expected_place()
    on_gpu = (
        [core.default_cuda_generator(place.get_device_id())] if isinstance(place, paddle.CUDAPlace) else []
    )
    return [core.default_cpu_generator(), *on_gpu]


def generator_states() -> list[Any]:
    """Of the CPU's generator and the current GPU's. The public call gives only one kind, for all GPUs."""
    return [each.get_state() for each in _generators()]


def set_generator_states(states: list[Any]) -> None:
    for generator, state in zip(_generators(), states):
        generator.set_state(state)


def follow_loaders() -> None:
    """Tells a DistributedSampler that a checkpoint holds which batches the script has got."""
    original = paddle.io.DataLoader.__iter__

    @functools.wraps(original)
    def iterate(loader: Any) -> Any:
        return (
            read_ahead.batches_of(loader, "batch_sampler", original)
            if sampling.followed
            else original(loader)
        )

    paddle.io.DataLoader.__iter__ = iterate


def create_states(optimizer: Any, parameters: list[Any]) -> None:
    """Paddle waits for the first step, and only then takes what `set_state_dict` was given, by name."""
    optimizer._accumulators_holder = {}
    with paddle.no_grad():
        optimizer._create_accumulators(
            paddle.base.framework.default_main_program().global_block(), parameters
        )


def first_states(optimizer: Any, parameters: list[Any]) -> dict[str, Any]:
    """The `state_dict` that the optimizer had, or will have, before its first step for these."""
    twin = copy.copy(optimizer)
    twin._accumulators, twin._already_create_accumulator = defaultdict(dict), set()
    twin._master_weights, twin._opti_name_list = {}, []
    with paddle.utils.unique_name.guard():  # the real states must keep the names that a file has for them
        create_states(twin, parameters)
    return twin.state_dict()
