"""The gradients of collectives that an engine records. They are those of the sum of all ranks' losses."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kvstore_hvd.collectives import engine
from kvstore_hvd.collectives.communicator import Communicator, Name, Result, Wanted
from kvstore_hvd.collectives.handle import Handle
from kvstore_hvd.collectives.recorded import Vote
from kvstore_hvd.control.operation import Kind, Operation, Reduction

# An engine runs a backward pass in any order, so each call's gradient gets a name in the forward pass.
# The numbers go round in a circle, which bounds the cache.
_NUMBERS_FOR_UNNAMED, _NUMBERS_FOR_A_NAME = 960, 48

Finish = Callable[..., list[Any]]


def run(
    ranks: Communicator, name: Name, operation: Operation, priority: int, tensors: list[Any], wanted: Wanted
) -> list[Any]:
    """`Communicator.run`, for a script's call."""
    outputs = ranks.run(name, operation, priority, tensors, wanted)
    return _recorder(ranks, name, operation, tensors, wanted)(outputs)


def start(
    ranks: Communicator, name: Name, operation: Operation, priority: int, tensors: list[Any], wanted: Wanted
) -> Handle:
    handle = ranks.start(name, operation, priority, tensors, wanted)
    return handle.then(_recorder(ranks, name, operation, tensors, wanted))


def start_ragged(
    ranks: Communicator, name: Name, operation: Operation, priority: int, tensors: list[Any]
) -> Handle:
    handle = ranks.start_ragged(name, operation, priority, tensors)
    finish = _recorder(ranks, name, operation, tensors, Result.NEW)
    return handle.then(lambda result: (finish(*result), result[1]))


def warn_if_lost(tensors: Sequence[Any], what: str = "An in-place collective") -> None:
    current = engine.current
    if (
        current
        and current.is_recording()
        and engine.on_engine(tensors)
        and any(map(current.has_gradient, tensors))
    ):
        warnings.warn(
            f"{what} is not recorded by autograd, so the other ranks' part is missing from the gradient. "
            "Use the result of allreduce, broadcast, allgather, alltoall or reducescatter instead. If no "
            "gradient is wanted, call it on x.detach() or under autograd.pause().",
            stacklevel=2,
        )


def _recorder(ranks: Communicator, name: Name, op: Operation, tensors: list[Any], wanted: Wanted) -> Finish:
    """A function that takes the outputs, and returns them as they are or as part of the engine's graph."""
    current = engine.current
    if wanted is Result.IN_PLACE:
        warn_if_lost(tensors)
    if not (
        wanted is not Result.IN_PLACE
        and current
        and current.is_recording()
        and engine.on_engine(tensors)
        and ranks.runtime.settings.record_collectives
    ):
        return lambda outputs, _rows=None: outputs
    # A constant has a vote too, as it may be none on another rank. A broadcast needs only the root's.
    votes = {i: _new_vote(ranks, name) for i, tensor in enumerate(tensors) if current.is_float(tensor)}
    backwards = {
        index: _Backward(vote, op, tensors[index])
        for index, vote in votes.items()
        if op.kind is Kind.BROADCAST or current.has_gradient(tensors[index])
    }

    def finish(outputs: list[Any], rows: Sequence[Any] = ()) -> list[Any]:
        results = list(outputs)
        for index, backward in backwards.items():
            given_rows = functools.partial(backward, rows[index] if rows else ())
            results[index] = current.record(tensors[index], outputs[index], votes[index], given_rows)
        return results

    return finish


def _new_vote(ranks: Communicator, name: Name) -> Vote:
    number = ranks.next_number((Vote, name))
    if name is None:
        return Vote(ranks.internal, f"the gradient of unnamed collective {number % _NUMBERS_FOR_UNNAMED}")
    return Vote(ranks.internal, f"the gradient of {name!r} ({number % _NUMBERS_FOR_A_NAME})")


class _Backward:
    """From the gradient of this rank's output to that of its input. It has a thread, and may block."""

    def __init__(self, vote: Vote, operation: Operation, tensor: Any) -> None:
        assert engine.current
        self._engine, self._operation = engine.current, operation
        self._vote, self._ranks, self._name = vote, vote.ranks, vote.name
        self._shape = tuple(tensor.shape)
        is_linear = operation.reduction in (Reduction.SUM, Reduction.AVERAGE)
        self._input = None if is_linear else self._engine.duplicate(tensor)

    def __call__(self, rows: Sequence[int], gradient: Any) -> Any:
        """`rows` came from each rank. The result has the input's first rows, and the rest get zeros."""
        operation, ranks = self._operation, self._ranks
        if not self._vote.passes():
            return None
        if operation.kind is Kind.ALLTOALL:
            return self._ragged(Operation(Kind.ALLTOALL, detail=tuple(rows)), gradient)
        if operation.kind is Kind.ALLGATHER:
            first = sum(rows[: ranks.position])
            return self._engine.rows(self._sum(gradient), first, first + self._shape[0])
        if operation.kind is Kind.BROADCAST:
            total = self._sum(gradient)
            return total if ranks.rank == operation.root else None
        scale = operation.prescale * operation.postscale
        scale /= ranks.size if operation.reduction is Reduction.AVERAGE else 1
        if operation.kind is Kind.REDUCESCATTER:
            total = self._ragged(Operation(Kind.ALLGATHER), gradient)
            total = total if scale == 1 else total * scale
        else:
            total = self._sum(gradient, scale)
        return total if self._input is None else total * self._derivative(total)

    def _sum(self, gradient: Any, scale: float = 1.0) -> Any:
        summing = Operation(Kind.ALLREDUCE, prescale=scale)
        return self._ranks.run(self._name, summing, 0, [gradient], Result.NEW)[0]

    def _ragged(self, operation: Operation, tensor: Any, suffix: str = "") -> Any:
        return self._ranks.start_ragged(self._name + suffix, operation, 0, [tensor]).wait()[0][0]

    def _derivative(self, like: Any) -> Any:
        """Of a minimum, maximum or product by this rank's scaled input. Ranks that tie share it."""
        operation, position = self._operation, self._ranks.position
        own = self._engine.to_numpy(self._input)
        inputs = self._ragged(Operation(Kind.ALLGATHER), own[np.newaxis], ", inputs") * operation.prescale
        if operation.reduction is Reduction.PRODUCT:
            derivative = np.delete(inputs, position, axis=0).prod(axis=0)
        else:
            chosen = inputs == (inputs.max(0) if operation.reduction is Reduction.MAX else inputs.min(0))
            derivative = chosen[position] / np.maximum(chosen.sum(axis=0), 1)
        result = self._engine.empty(like, self._shape)
        self._engine.fill(result, np.asarray(derivative, own.dtype))
        return result
