"""The store that `mx.kv.create('horovod')` makes, as do the names of MXNet's parameter server."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any, NoReturn

import mxnet as mx

from kvstore_hvd._native import can_receive
from kvstore_hvd.collectives.communicator import checked_root
from kvstore_hvd.collectives.job import barrier, init
from kvstore_hvd.collectives.process_sets import global_process_set
from kvstore_hvd.mx import arrays, compat
from kvstore_hvd.mx.arrays import NDArray
from kvstore_hvd.mx.store import names
from kvstore_hvd.mx.store.key_values import KeyValues
from kvstore_hvd.training.exchange import Exchange


class Horovod(mx.kv.KVStore):
    """Sums over devices and ranks. Calls return at once; MXNet orders them with the work on their arrays.

    Every rank holds all stored values and runs the optimizer, if there is one.
    """

    def __init__(self, name: str = names.OWN, averages: bool = False) -> None:
        """One that `averages` stands in for a local store, whose script knows only its own batch size."""
        init()
        self.name, self.averages = name.lower(), averages
        self.exchange = self.open("store")
        self.stored = KeyValues(self.exchange)
        self.model: Any = None  # the adapter of the Trainer or Module that updates here
        self.compression: Mapping[str, Any] | None = None
        self._runtime = self.exchange.communicator.runtime
        self._values = self.stored.values

    def open(self, kind: str) -> Exchange:
        ranks = global_process_set.communicator
        return Exchange(kind, ranks, arrays, 1 / ranks.size if self.averages else 1.0)

    @contextlib.contextmanager
    def under_own_name(self) -> Iterator[None]:
        """Trainer and Module restrict and rescale for a parameter server when they see its name."""
        name, self.name = self.name, names.OWN
        try:
            yield
        finally:
            self.name = name

    def divisor(self, own_batch: int) -> float:
        """What a Module divides by. MXNet's goes by the global batch only for a name with '_sync'."""
        exchange = self.exchange
        with exchange.waiting():
            total = int(
                exchange.communicator.internal.poll(exchange.about("the batch size"), None, own_batch)
                .wait()
                .total
            )
        is_global = "_sync" in self.name or (self.name == names.OWN and not self.averages)
        return total if is_global else total / self.num_workers

    def __del__(self) -> None:
        """There is no handle for KVStore's destructor to free."""

    def __deepcopy__(self, memo: object) -> Horovod:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("A store cannot be pickled, nor can its Trainer. Use save_states or a Checkpoint.")

    @property
    def type(self) -> str:
        return self.name

    @property
    def rank(self) -> int:
        return self._runtime.rank

    @property
    def num_workers(self) -> int:
        return self._runtime.size

    @property
    def local_rank(self) -> int:
        return self._runtime.world.local_position

    @property
    def num_local_workers(self) -> int:
        return len(self._runtime.world.local)

    @staticmethod
    def is_capable(capability: str) -> bool:
        if capability.lower() != mx.kv.KVStoreBase.OPTIMIZER:
            raise ValueError(f"Unknown capability: {capability}. The only one is 'optimizer'.")
        return True

    def pushpull(
        self,
        key: Any = None,
        value: Any = None,
        out: Any = None,
        priority: int = 0,
        average: bool = False,
        **nvidia: Any,
    ) -> None:
        """Sum `value` over devices and ranks into `out`, or in place.

        With an optimizer, the sum updates the stored value, and `out` receives that.
        """
        exchange = self.exchange
        special = average or nvidia or self.stored.updater or exchange.space.failure
        if not special and exchange.plain_sum and isinstance(value, NDArray):
            try:
                if key not in self._values and (out is None or can_receive(out, value)):
                    result = value if out is None else out
                    return exchange.communicator.push(key, exchange.plain_sum, priority, value, result)
            except (BufferError, TypeError):  # lists, a sparse array or a bad key, refused before it submits
                pass

        key, value, out = _renamed(nvidia, keys=key, ins=value, outs=out)
        return self.stored.pushpull(key, value, out, priority, average)

    def broadcast(
        self,
        key: Any = None,
        value: Any = None,
        out: Any = None,
        priority: int = 0,
        root_rank: int = 0,
        **nvidia: Any,
    ) -> None:
        """Send `value` from rank `root_rank` into `out`, or in place. An integer `out` is the root rank.

        The value is also stored if an optimizer is set or the key was initialized.
        """
        key, value = _renamed(nvidia, keys=key, values=value)
        if isinstance(out, Integral):
            out, root_rank = None, int(out)
        root = checked_root(root_rank, self.exchange.communicator.ranks)
        self.stored.broadcast(key, value, out, root, priority)

    def init(self, key: Any, value: Any) -> None:
        """Store rank 0's value."""
        self.stored.init(key, value)

    def push(self, key: Any, value: Any, priority: int = 0) -> None:
        """Replace the stored value by the sum of `value`; with an optimizer, update it by that sum."""
        self.stored.push(key, value, priority)

    def pull(self, key: Any, out: Any = None, priority: int = 0, ignore_sparse: bool = True) -> None:
        """Copy the stored value into `out`. No other rank takes part."""
        for stored, array in self.stored.for_pulling(key, out):
            if array.stype == "default" or not ignore_sparse:
                arrays.copy_into(stored, array)

    def row_sparse_pull(self, key: Any, out: Any = None, priority: int = 0, row_ids: Any = None) -> None:
        """Copy the stored rows `row_ids` into the row_sparse `out`. No other rank takes part."""
        pairs = self.stored.for_pulling(key, out)
        if any(array.stype != "row_sparse" for _, array in pairs):
            raise ValueError("row_sparse_pull writes into row_sparse arrays. For dense ones, use pull.")
        self.stored.pull_rows(pairs, row_ids)

    def barrier(self) -> None:
        """Wait until every rank has called this."""
        self.exchange.check()
        barrier()

    _barrier = barrier

    def set_gradient_compression(self, compression_params: Mapping[str, Any]) -> None:
        """For dense floating-point sums.

        {'type': 'fp16'}, {'type': '2bit', 'threshold': t} or {'type': 'powersgd', 'rank': r, 'start_step': n}
        """
        self.exchange.compress_as(compression_params)
        self.compression = dict(compression_params)

    def set_optimizer(self, optimizer: Any) -> None:
        # A Trainer calls this again after its weights are loaded, which must not drop the states.
        if getattr(self._updater, "optimizer", None) is not optimizer:
            self._set_updater(mx.optimizer.get_updater(optimizer))

    def _set_updater(self, updater: Any) -> None:
        self.stored.set_updater(updater)

    @property
    def _updater(self) -> Any:
        return self.stored.updater

    def save_optimizer_states(self, fname: str, dump_optimizer: bool = False) -> None:
        """Write MXNet's own format, atomically. No other rank takes part."""
        self.exchange.check()
        self.stepper().shared.save(fname, dump_optimizer)

    def load_optimizer_states(self, fname: str) -> None:
        """If only some ranks load before the first update, the lowest of them sends its states to all."""
        self.stepper().shared.load(fname)

    def stepper(self) -> Any:
        """The `Replica` or `StepsByKey` that runs this store's optimizer."""
        if self.stored.shared is None:
            raise ValueError("This store has no optimizer, so it has no states. Call set_optimizer first.")
        return self.model.replica if self.model else self.stored

    def _send_command_to_servers(self, head: int, body: str) -> None:
        raise NotImplementedError(f"This {self.name!r} store has no servers to send a command to.")


def is_ours(kvstore: Any) -> bool:
    if not isinstance(kvstore, str):
        return isinstance(kvstore, Horovod)
    # Another library's name may have 'dist' in it.
    return mx.kv.KVStoreBase.kv_registry.get(kvstore.lower(), Horovod) is Horovod and names.is_ours(kvstore)


def chosen(kvstore: Any, owner: Any) -> Any:
    """What a Trainer or Module trains on, given what the script has passed."""
    if is_ours(kvstore) or not (isinstance(kvstore, str) or type(kvstore) is mx.kv.KVStore):
        return kvstore
    name = getattr(kvstore, "type", kvstore)
    is_local = name.lower() not in mx.kv.KVStoreBase.kv_registry  # unlike another library's
    return Horovod(averages=True) if is_local and names.takes_over(name, owner) else kvstore


@compat.patch("kv.create")
def _create(original: Callable[[str], Any], name: str = "local") -> Any:
    return Horovod(name) if isinstance(name, str) and is_ours(name) else original(name)


def claim(kvstore: Horovod | str) -> Horovod:
    """A store for its first Trainer or Module, and one like it for each further one or for its name."""
    store = Horovod(kvstore) if isinstance(kvstore, str) else kvstore
    if store.stored.has_owner:
        store, compression = Horovod(store.name, store.averages), store.compression
        if compression:
            store.set_gradient_compression(compression)
    store.stored.has_owner = True
    return store


def asked_to_update_on_store() -> bool:
    """MXNet's default is to do so, which rules out allreduce_grads(), clipping and its own AMP skip."""
    return bool(int(os.environ.get("MXNET_UPDATE_ON_KVSTORE", "0")))


def _renamed(given: Mapping[str, Any], **positional: Any) -> list[Any]:
    """Scripts for NVIDIA's container use other keyword names."""
    if unknown := set(given) - set(positional):
        raise TypeError(f"Unexpected keyword arguments: {', '.join(sorted(unknown))}.")
    return [given.get(name, value) for name, value in positional.items()]
