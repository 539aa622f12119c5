"""Sums of arrays that hold only some of their rows. Only those rows travel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from kvstore_hvd.collectives import paddle_tensors
from kvstore_hvd.collectives.handle import Handle
from kvstore_hvd.control.operation import Kind, Operation, Reduction, Term

Rows = tuple[np.ndarray, np.ndarray]  # their numbers and their values
Gather = Callable[[Operation, list[Any]], Handle]  # a communicator's start_ragged, for one name


def start_sum(gather: Gather, label: str, terms: tuple[Term, ...], height: int, own: list[Rows]) -> Handle:
    """The result is the Rows of the sum over all ranks' `own`, of arrays that have `height` rows in all."""
    terms = Term("storage type", "row_sparse", "dense"), Term("number of rows", str(height)), *terms
    gathering = Operation(Kind.ALLGATHER, grouped=True, label=label, optional=True, terms=terms)
    rows = _merged(*(own[0] if len(own) == 1 else map(np.concatenate, zip(*own))))
    return gather(gathering, list(rows)).then(lambda result: _merged(*result[0]))


def start_allreduce(gather: Gather, operation: Operation, size: int, gradient: Any, in_place: bool) -> Handle:
    """For one of Paddle's sparse gradients. The result is a list of one."""
    if not (operation.averages or operation.reduction is Reduction.SUM):
        raise ValueError("A sparse gradient can only be summed or averaged. Use op=Sum or op=Average.")
    factor = operation.prescale * operation.postscale / (size if operation.averages else 1)

    def present(total: Rows) -> list[Any]:
        return [paddle_tensors.from_rows(total[0], total[1] * factor, gradient, in_place)]

    height, own = paddle_tensors.height_of(gradient), [paddle_tensors.rows_of(gradient)]
    return start_sum(gather, "", (Term("scale factor", repr(factor)),), height, own).then(present)


def _merged(ids: np.ndarray, data: np.ndarray) -> Rows:
    """Rows with the same number are added in the order given, so every rank gets the same bits."""
    if (ids[:-1] < ids[1:]).all():
        return ids, data
    order = np.argsort(ids, kind="stable")
    distinct, firsts = np.unique(ids[order], return_index=True)
    if len(distinct) == len(ids):
        return distinct, data[order]
    return distinct, np.add.reduceat(data[order], firsts, axis=0, dtype=data.dtype)
