"""This rank's shards of an optimizer's states, and the way back to the whole ones.

One rank may ask for those alone. The others' watchdog threads answer, and read the memory past the engine:
once the asker's own updates are done, so are theirs, and no later one can begin without the asker.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kvstore_hvd.control.formulas import shard_of
from kvstore_hvd.control.names import mask_of
from kvstore_hvd.runtime import session
from kvstore_hvd.training.exchange import Exchange

if TYPE_CHECKING:
    from kvstore_hvd.runtime.runtime import Runtime

_TOPIC = "shards"
_ELEMENTS_IN_A_QUESTION = 2**21

_Name = tuple[int, str, int]  # a mask of the replica's ranks, its name, and a number that those ranks share

# By replica, then by key: a state with a reader in place of each array. A script may drop its trainer while
# another rank is still saving, so these stay until all ranks have dropped theirs.
_readers: dict[_Name, dict[Any, Any]] = {}
_dropped: set[_Name] = set()


def map_states(function: Callable[..., Any], *states: Any) -> Any:
    """Over the arrays of states that nest alike."""
    if isinstance(states[0], (tuple, list)):
        return type(states[0])(map_states(function, *parts) for parts in zip(*states))
    return None if states[0] is None else function(*states)


class _Shard(NamedTuple):
    state: Any
    shape: tuple[int, ...]  # of the whole


class Shards:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        owner = mask_of(exchange.communicator.ranks), exchange.about("the shards")
        self._name = *owner, exchange.communicator.runtime.next_number(owner)
        self.own: dict[Any, _Shard] = {}  # by key
        _readers[self._name] = {}
        weakref.finalize(self, _dropped.add, self._name)

    def part_of(self, weight: Any) -> slice:
        """This rank's elements, when it is flat."""
        communicator = self._exchange.communicator
        return shard_of(math.prod(weight.shape), communicator.position, communicator.size)

    def cut(self, whole: Any, weight: Any) -> Any:
        """This rank's part of an array that is shaped like `weight`, on that one's device."""
        part = self.part_of(weight)
        return self._exchange.arrays.flat_part(
            whole, slice(part.start, max(part.stop, part.start + 1)), weight
        )

    def keep(self, key: Any, state: Any, shape: tuple[int, ...]) -> None:
        """All ranks have just agreed on a step, so none is asking for what this replaces."""
        self.own[key] = _Shard(state, shape)
        _readers[self._name][key] = map_states(self._exchange.arrays.reader_of, state)

    def wholes(self, keys: Iterable[Any], convert: Callable[[np.ndarray], Any]) -> dict[Any, Any]:
        """With `convert` applied to each array's values. No other rank's script takes part."""
        result: dict[Any, Any] = {}
        group, elements = [], 0
        for key in keys:
            group.append(key)
            if (elements := elements + math.prod(self.own[key].shape)) > _ELEMENTS_IN_A_QUESTION:
                result.update(self._gather(group, convert))
                group, elements = [], 0
        return {**result, **self._gather(group, convert)} if group else result

    def _gather(self, keys: list[Any], convert: Callable[[np.ndarray], Any]) -> dict[Any, Any]:
        arrays, communicator = self._exchange.arrays, self._exchange.communicator
        self._exchange.check()
        for key in keys:
            map_states(arrays.to_numpy, self.own[key].state)  # waits for this rank's updates
        answers = communicator.runtime.mail.ask(communicator.ranks, _TOPIC, (self._name, keys), math.inf)

        def join(shape: tuple[int, ...], *parts: np.ndarray) -> Any:
            spans = [shard_of(math.prod(shape), member, len(parts)) for member in range(len(parts))]
            return convert(
                np.concatenate([p[: s.stop - s.start] for p, s in zip(parts, spans)]).reshape(shape)
            )

        return {
            key: map_states(
                lambda *parts, key=key: join(self.own[key].shape, *parts),
                *(answers[rank][place] for rank in communicator.ranks),
            )
            for place, key in enumerate(keys)
        }


def dropped() -> list[_Name]:
    return sorted(_dropped)


def free(notes: Sequence[tuple[list[_Name], int]]) -> None:
    """Each note is what some ranks have `dropped`, with a mask of those."""
    for name in dropped():
        if sum(ranks for names, ranks in notes if name in names) == name[0]:
            _readers.pop(name, None)
            _dropped.discard(name)


def _answer(_asker: int, question: tuple[_Name, list[Any]]) -> list[Any]:
    name, keys = question
    # The asker has not waited for a state without arrays, so this rank may not have got to it.
    return [map_states(lambda read: read(), _readers[name].get(key)) for key in keys]


def _open(runtime: Runtime | None) -> None:
    global _dropped
    _readers.clear()
    _dropped = set()  # an earlier job's replicas may yet be collected, and had the same names
    if runtime:
        runtime.mail.handlers[_TOPIC] = _answer


session.observe(_open)
