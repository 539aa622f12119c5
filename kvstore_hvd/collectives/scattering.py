"""Reducescatter: the combined tensor is cut along its first axis, and lower ranks get the leftover rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from kvstore_hvd.collectives import gradients
from kvstore_hvd.collectives.communicator import Shape
from kvstore_hvd.collectives.handle import Handle
from kvstore_hvd.collectives.process_sets import ProcessSet, global_process_set
from kvstore_hvd.collectives.reductions import Average, reducing
from kvstore_hvd.control.operation import Kind, share_of_rows


def reducescatter(
    tensor: Any,
    op: int = Average,
    name: int | str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """This rank's rows of the tensors of all ranks combined."""
    operation = reducing(Kind.REDUCESCATTER, None, op, prescale_factor, postscale_factor)
    return gradients.run(
        process_set.communicator, name, operation, priority, [tensor], _own_share(process_set)
    )[0]


def grouped_reducescatter(
    tensors: Sequence[Any],
    op: int = Average,
    name: int | str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Any]:
    operation = reducing(Kind.REDUCESCATTER, None, op, prescale_factor, postscale_factor, True)
    return gradients.run(
        process_set.communicator, name, operation, priority, list(tensors), _own_share(process_set)
    )


def reducescatter_async(
    tensor: Any,
    op: int = Average,
    name: int | str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    operation = reducing(Kind.REDUCESCATTER, None, op, prescale_factor, postscale_factor)
    return gradients.start(
        process_set.communicator, name, operation, priority, [tensor], _own_share(process_set)
    ).then(itemgetter(0))


def grouped_reducescatter_async(
    tensors: Sequence[Any],
    op: int = Average,
    name: int | str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    operation = reducing(Kind.REDUCESCATTER, None, op, prescale_factor, postscale_factor, True)
    return gradients.start(
        process_set.communicator, name, operation, priority, list(tensors), _own_share(process_set)
    )


def _own_share(process_set: ProcessSet) -> Callable[[Shape], Shape]:
    def share(shape: Shape) -> Shape:
        if not shape:
            raise ValueError("A reducescatter needs at least one dimension. For a scalar, use allreduce.")
        communicator = process_set.communicator
        return (share_of_rows(shape[0], communicator.size)[communicator.position], *shape[1:])

    return share
