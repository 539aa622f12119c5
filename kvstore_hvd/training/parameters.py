"""The table of a model's parameters, which pairs them up across ranks."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

_NUMBERS = re.compile(r"(\d+)")
_Value = TypeVar("_Value")


class Role(enum.Enum):
    WEIGHT = enum.auto()
    STATISTIC = enum.auto()  # each rank's forward pass changes it, as with BatchNorm's running mean


class Usage:
    """Who needs to know when the script reads or sets one of the framework's parameters.

    All `Parameter`s that describe it share this, and the front end makes the `on_` calls.
    """

    def __init__(self) -> None:
        self.replicas: WeakKeyDictionary[Any, Parameter] = WeakKeyDictionary()
        self.latest_replica: Any = None  # kept for a join, which may follow the end of its trainer
        self.watcher: Any = None  # the FirstWeights of its latest trainer, until training has begun
        self.arrival: Any = None  # see `deferred`
        self.is_own = False  # a statistic that this rank has gathered or restored, which first weights spare
        self._watched: Parameter | None = None

    @property
    def is_expecting(self) -> bool:
        return bool(self.arrival and self.arrival.is_due)

    def watch(self, watcher: Any, parameter: Parameter | None = None) -> None:
        self.watcher, self._watched = watcher, watcher and parameter

    def on_read(self, training: bool) -> None:
        if self.watcher:
            self.watcher.on_read(self._watched, training)

    def on_assigned(self) -> None:
        if self.arrival:
            self.arrival.is_superseded = True
        for replica, parameter in list(self.replicas.items()):
            replica.on_assigned(parameter)


@dataclass(eq=False)
class Parameter:
    name: str  # this rank's own
    # An array for each device, or None while it has no values, or is not trained.
    values: Callable[[], list[Any] | None]
    gradients: Callable[[], list[Any] | None] = lambda: None
    slots: Sequence[Any] = ()  # for each device, the optimizer's index for it
    role: Role = Role.WEIGHT
    key: Any = None  # the same on all ranks
    priority: int = 0  # the next pass needs the first layers first
    usage: Usage = field(default_factory=Usage)
    initialize: Callable[[tuple[int, ...]], None] = lambda shape: None  # ends a deferred initialization
    unshare: Callable[[], None] = lambda: None  # before an exchange overwrites values unasked
    label: str = field(init=False)

    def __post_init__(self) -> None:
        self.label = f"parameter '{self.name}'"


class Table:
    """Ranks may list parameters in other orders and number their names differently, so they pair by key.

    Iterating gives the order of the keys, which needs no communication.
    """

    def __init__(self, in_layer_order: Sequence[Parameter] = (), in_update_order: Sequence[Parameter] = ()):
        self._in_key_order = in_agreed_order([(each.name, each) for each in in_layer_order])
        for position, parameter in enumerate(self._in_key_order):
            parameter.key = f"#{position}"
        for position, parameter in enumerate(in_layer_order):
            parameter.priority = -position
        self.keys = {slot: each.key for each in in_layer_order for slot in each.slots}
        self.own_orders = [[each.key for each in order] for order in (in_layer_order, in_update_order)]
        self.in_layer_order = list(in_layer_order)
        self.in_update_order = list(in_update_order)

    def __iter__(self) -> Iterator[Parameter]:
        return iter(self._in_key_order)

    def __len__(self) -> int:
        return len(self._in_key_order)

    def adopt_orders(self, orders: Sequence[Sequence[str]]) -> None:
        """Take another rank's `own_orders`, as what travels together must be the same everywhere."""
        places = [{key: place for place, key in enumerate(order)} for order in orders]
        self.in_layer_order = sorted(self, key=lambda each: places[0].get(each.key, len(self)))
        self.in_update_order.sort(key=lambda each: places[1].get(each.key, len(self)))

    def by_slot(self, keyed: Mapping[Any, _Value]) -> dict[Any, _Value]:
        slots = {each.key: each.slots for each in self}
        return {slot: value for key, value in keyed.items() for slot in slots.get(key, [key])}

    def keys_for(self, names: Mapping[Any, str]) -> dict[Any, Any]:
        """Like `keys`, for a file's indices with these names, if they are ours apart from their numbers."""
        theirs = in_agreed_order((name, (slot, without_numbers(name))) for slot, name in names.items())
        for own in (list(self), [each for each in self if each.gradients()]):
            if theirs and [stem for _, stem in theirs] == [without_numbers(each.name) for each in own]:
                return {slot: each.key for (slot, _), each in zip(theirs, own)}
        return self.keys


def by_key(by_slot: dict[Any, _Value], keys: Mapping[Any, Any]) -> dict[Any, _Value]:
    """Of a parameter's devices, the first counts."""
    return {keys.get(slot, slot): value for slot, value in reversed(by_slot.items())}


def named(params: Any) -> list[tuple[str, Any]]:
    """The pairs of a dict or ParameterDict, or of a list of parameters, arrays or pairs, as given."""
    if hasattr(params, "state_dict"):  # a Layer of Paddle's, whose `no_sync` marks what is a rank's own
        params = {
            name: each for name, each in params.state_dict().items() if not getattr(each, "no_sync", False)
        }
    if hasattr(params, "items"):
        return [(str(name), value) for name, value in params.items()]
    if not isinstance(params, Iterable) or isinstance(params, str) or hasattr(params, "shape"):
        raise ValueError(
            f"Expected a dict, ParameterDict or list of parameters, not {type(params).__name__}."
        )
    return [
        (str(each[0]), each[1])
        if isinstance(each, tuple)
        else (str(getattr(each, "name", None) or index), each)
        for index, each in enumerate(params)
    ]


def in_agreed_order(pairs: Iterable[tuple[str, _Value]]) -> list[_Value]:
    """The values, sorted by their names with numbers by value.

    Automatic numbering (dense9, dense10) shifts on a rank that has built another net. This order does not.
    """

    def parts(pair: tuple[str, _Value]) -> list[int | str]:
        return [int(part) if part.isdecimal() else part for part in _NUMBERS.split(pair[0])]

    return [value for _, value in sorted(pairs, key=parts)]


def without_numbers(name: str) -> str:
    return _NUMBERS.sub("#", name)
