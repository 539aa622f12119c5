"""The store that `mx.kv.create('horovod')` makes."""

from __future__ import annotations

import os
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import mxnet as mx

from kvstore_hvd._native import can_receive
from kvstore_hvd.collectives.communicator import checked_root
from kvstore_hvd.collectives.job import barrier, init
from kvstore_hvd.collectives.process_sets import global_process_set
from kvstore_hvd.mx import arrays
from kvstore_hvd.mx.arguments import Arrays, arrays_by_key, check_alike, keys_of, read_before_writing
from kvstore_hvd.mx.arrays import NDArray, copy_into, duplicate, empty_like, unrecorded
from kvstore_hvd.mx.stored import Key, Stored, dense, take_rows
from kvstore_hvd.mx.two_bit import codec_of
from kvstore_hvd.training.exchange import Exchange
from kvstore_hvd.training.parameters import Parameter
from kvstore_hvd.training.replica import Replica


class Horovod(mx.kv.KVStore):
    """Sums over devices and ranks. Calls return at once; MXNet orders them with the work on their arrays.

    Every rank holds all stored values and runs the optimizer, if there is one.
    """

    def __init__(self) -> None:
        init()
        self.exchange = Exchange("store", global_process_set.communicator, arrays)
        self.stored = Stored(self.exchange)
        self.compression: Mapping[str, Any] | None = None
        self.is_claimed = False  # by a Trainer or Module
        self._runtime = self.exchange.communicator.runtime
        self._values = self.stored.values
        self._known: set[Key] = set()  # keys that were broadcast, and whose values were not kept

    def __del__(self) -> None:
        """There is no handle for KVStore's destructor to free."""

    def __deepcopy__(self, memo: object) -> Horovod:
        return self

    @property
    def type(self) -> str:
        return "horovod"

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
        for each, values, outs in self._paired(key, value, out, must_know=self._updater is not None):
            if self._updater is None and each not in self._values:
                exchange.sum(each, values, outs, priority, average=average)
            else:
                self._push(each, values, priority, average)
                for array in outs:
                    copy_into(self._values[each], array)
        return None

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
        for each, values, outs in self._paired(key, value, out):
            if self._updater is not None or each in self._values:
                self.stored.keep(each, empty_like(values[0]), values[0].stype)
                outs = [self._values[each], *outs]
            self._known.add(each)
            self.exchange.broadcast(each, dense(values[0]), outs, root, priority)

    def init(self, key: Any, value: Any) -> None:
        """Store rank 0's value."""
        self.exchange.check()
        for each, values in zip(keys_of(key), arrays_by_key(key, value, "value")):
            stored = duplicate(values[0])
            self.exchange.broadcast(each, stored, [stored], root=0)
            self.stored.keep(each, stored, values[0].stype)

    def push(self, key: Any, value: Any, priority: int = 0) -> None:
        """Replace the stored value by the sum of `value`; with an optimizer, update it by that sum."""
        for each, values, _ in self._paired(key, value, None, must_know=True, writes=False):
            self._push(each, values, priority)

    def pull(self, key: Any, out: Any = None, priority: int = 0, ignore_sparse: bool = True) -> None:
        """Copy the stored value into `out`. No other rank takes part."""
        for stored, outs in self._stored(key, out):
            for array in outs:
                if array.stype == "default" or not ignore_sparse:
                    copy_into(stored, array)

    def row_sparse_pull(self, key: Any, out: Any = None, priority: int = 0, row_ids: Any = None) -> None:
        """Copy the stored rows `row_ids` into the row_sparse `out`. No other rank takes part."""
        pairs = [(stored, array) for stored, outs in self._stored(key, out) for array in outs]
        given = row_ids if isinstance(row_ids, (list, tuple)) else [row_ids]
        ids = [each for item in given for each in (item if isinstance(item, (list, tuple)) else [item])]
        if len(ids) not in (1, len(pairs)) or not all(isinstance(each, NDArray) for each in ids):
            raise ValueError(
                f"row_ids must be one NDArray, or one for each of the {len(pairs)} arrays in out."
            )
        if any(array.stype != "row_sparse" for _, array in pairs):
            raise ValueError("row_sparse_pull writes into row_sparse arrays. For dense ones, use pull.")
        for (stored, array), rows in zip(pairs, ids * len(pairs)):
            copy_into(take_rows(stored, rows), array)

    def barrier(self) -> None:
        """Wait until every rank has called this."""
        self.exchange.check()
        barrier()

    _barrier = barrier

    def set_gradient_compression(self, compression_params: Mapping[str, Any]) -> None:
        """{'type': 'fp16'}, or {'type': '2bit', 'threshold': t}. It applies to dense floating-point sums."""
        self.exchange.compress(codec_of(compression_params, self.exchange.codec, self.num_workers))
        self.compression = dict(compression_params)

    def set_optimizer(self, optimizer: Any) -> None:
        self.stored.set_optimizer(optimizer)

    def _set_updater(self, updater: Any) -> None:
        self.stored.set_updater(updater)

    @property
    def _updater(self) -> Any:
        return self.stored.updater

    def save_optimizer_states(self, fname: str, dump_optimizer: bool = False) -> None:
        """Write MXNet's own format, atomically. No other rank takes part."""
        self.replica().save_states(fname, dump_optimizer)

    def load_optimizer_states(self, fname: str) -> None:
        """If only some ranks load before the first update, the lowest of them sends its states to all."""
        self.replica().load_states(fname)

    def replica(self) -> Replica:
        """The one that runs this store's optimizer."""
        if self.stored.replica is None:
            raise ValueError("This store has no optimizer, so it has no states. Call set_optimizer first.")
        return self.stored.model.replica if self.stored.model else self.stored.replica

    def _send_command_to_servers(self, head: int, body: str) -> None:
        raise NotImplementedError("A 'horovod' store has no servers to send a command to.")

    def _paired(
        self, key: Any, value: Any, out: Any, must_know: bool = False, writes: bool = True
    ) -> list[tuple[Key, Arrays, Arrays]]:
        self.exchange.check()
        keys, values = keys_of(key), arrays_by_key(key, value, "value")
        outs = values if out is None else arrays_by_key(key, out, "out")
        for each, inputs, outputs in zip(keys, values, outs):
            if (
                must_know
                and each not in self._values
                and (self._updater is not None or each not in self._known)
            ):
                raise self._unknown(each)
            check_alike(each, [*inputs, *outputs, *([self._values[each]] if each in self._values else [])])
        return list(zip(keys, read_before_writing(values, outs) if writes else values, outs))

    def _stored(self, key: Any, out: Any) -> list[tuple[Any, Arrays]]:
        self.exchange.check()
        pairs = list(zip(keys_of(key), arrays_by_key(key, out, "out")))
        for each, outs in pairs:
            if each not in self._values:
                raise self._unknown(each)
            if any(array.shape != self._values[each].shape for array in outs):
                check_alike(each, [self._values[each], *outs])
        return [(self._values[each], outs) for each, outs in pairs]

    def _unknown(self, key: Key) -> Exception:
        why = (
            "was broadcast while no optimizer was set, so its value is not stored"
            if key in self._known
            else "has not been initialized"
        )
        return mx.MXNetError(f"Key {key!r} {why}. Call init({key!r}, value) on every rank first.")

    def _push(self, key: Key, values: Arrays, priority: int, average: bool = False) -> None:
        stored, total = self.stored, []

        def sum_values() -> None:
            if values[0].stype != "default":
                total.append(self.exchange.sum_sparse(key, values, priority, average=average))
            else:
                # Fresh memory costs more in page faults than the exchange does.
                reusable = (
                    stored.updater is None
                    and key in self._values
                    and can_receive(self._values[key], values[0])
                )
                total.append(self._values[key] if reusable else empty_like(values[0]))
                self.exchange.sum(key, values, total, priority, average=average)
            if stored.updater is None:
                stored.keep(key, total[0], total[0].stype)
            else:
                stored.prepare(key, total[0])

        if stored.replica:
            parameter = Parameter(str(key), lambda: [self._values[key]], lambda: total, [key], key=key)
            return stored.replica.step_apart([parameter], sum_values)
        sum_values()
        with unrecorded():
            return stored.updater and stored.updater(key, total[0], self._values[key])


def is_ours(kvstore: Any) -> bool:
    return isinstance(kvstore, Horovod) or (isinstance(kvstore, str) and kvstore.lower() == "horovod")


def claim(kvstore: Horovod | str) -> Horovod:
    """A store for its first Trainer or Module, and one like it for each further one or for its name."""
    store = kvstore if isinstance(kvstore, Horovod) and not kvstore.is_claimed else Horovod()
    if isinstance(kvstore, Horovod) and kvstore.compression:
        store.set_gradient_compression(kvstore.compression)
    store.is_claimed = True
    return store


def asked_to_update_on_store() -> bool:
    """MXNet's default is to do so, which rules out allreduce_grads(), clipping and its own AMP skip."""
    return bool(int(os.environ.get("MXNET_UPDATE_ON_KVSTORE", "0")))


def _renamed(given: Mapping[str, Any], **positional: Any) -> list[Any]:
    """Scripts for NVIDIA's container use other keyword names."""
    if unknown := set(given) - set(positional):
        raise TypeError(f"Unexpected keyword arguments: {', '.join(sorted(unknown))}.")
    return [given.get(name, value) for name, value in positional.items()]
