"""Which gradients travel together, and in which order they are handed over."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kvstore_hvd.training.exchange import Exchange
from kvstore_hvd.training.parameters import Parameter


def sum_in_buckets(exchange: Exchange, in_layer_order: Sequence[Parameter], groups: int) -> None:
    """In place. With `groups`, neighbouring layers make that many buckets. Without, the queue fuses them."""
    grouped, sparse = [], []
    for parameter in in_layer_order:
        gradients = parameter.gradients()
        assert gradients
        if not exchange.is_dense(gradients[0]):
            sparse.append((parameter, gradients))
        elif groups and len(gradients) == 1 and not exchange.codec.applies_to(gradients[0]):
            grouped.append((parameter, gradients[0]))
        else:
            exchange.sum(parameter.key, gradients, gradients, parameter.priority, parameter.label)
    for part in np.array_split(range(len(grouped)), min(groups, len(grouped))) if grouped else ():
        members, arrays = zip(*grouped[part[0] : part[-1] + 1])
        label = f"{members[0].label} to '{members[-1].name}'"
        exchange.sum_group(f"{members[0].key} to {members[-1].key}", list(arrays), members[0].priority, label)
    for parameter, gradients in sparse:  # these block, so they go last
        exchange.sum(parameter.key, gradients, gradients, parameter.priority, parameter.label)
