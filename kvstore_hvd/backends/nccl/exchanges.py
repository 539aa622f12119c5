"""The plans of broadcast, allgather and alltoall, which move bytes whatever their type."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kvstore_hvd.backends import tiers
from kvstore_hvd.backends.group import Group
from kvstore_hvd.backends.nccl.casts import BYTES
from kvstore_hvd.backends.nccl.layout import Blocks, add_move, flat_link, starts
from kvstore_hvd.backends.nccl.plan import Call, Link, Plan
from kvstore_hvd.control.batch import Batch
from kvstore_hvd.settings import Settings


def plan_broadcast(batch: Batch, group: Group, settings: Settings) -> Plan:
    nbytes = np.array([[tensor.nbytes for entry in batch.entries for tensor in entry.tensors]], np.int64)
    plan, tensors = Plan(nbytes.size == 1, [flat_link(group)]), np.arange(nbytes.size)
    root = group.ranks.index(batch.operation.root)
    blocks = Blocks(plan, nbytes)
    if root == group.position:
        add_move(plan.packs, BYTES, tensors, 0, blocks.offsets, nbytes)
    add_move(plan.unpacks, BYTES, tensors, 0, blocks.offsets, nbytes)
    if blocks.nbytes:
        send = 0 if root == group.position else None
        plan.stages = [[Call("broadcast", plan.links[0], send, 0, (blocks.nbytes, root))]]
    return plan


def plan_allgather(batch: Batch, group: Group, settings: Settings) -> Plan:
    """Each member has a block. The hierarchical form gathers between hosts first, and then within them."""
    row_bytes = [tensor.row_bytes for entry in batch.entries for tensor in entry.tensors]
    nbytes = np.hstack([np.array(entry.rows, np.int64) for entry in batch.entries]) * row_bytes
    tiered = settings.hierarchical_allgather and group.is_uniform and len(tiers.host_tiers(group)) > 1
    # Members of equal local rank lie side by side, so that each step sends one stretch of the buffer.
    order = [member for column in zip(*group.hosts) for member in column] if tiered else [*range(group.size)]
    links = (
        [Link("host 0", group.local), Link("host 1", group.cross, False)] if tiered else [flat_link(group)]
    )
    plan, tensors = Plan(len(row_bytes) == 1 and not tiered, links), np.arange(len(row_bytes))
    blocks, own = Blocks(plan, nbytes[order]), order.index(group.position)
    add_move(plan.packs, BYTES, tensors, 0, blocks.offsets[own], nbytes[group.position])
    add_move(plan.unpacks, BYTES, tensors, starts(nbytes, 0)[order], blocks.offsets, nbytes[order])
    if not tiered:
        plan.stages = [_gather(links[0], group.position, 0, blocks.block_bytes)]
        return plan
    columns = np.reshape(blocks.block_bytes, (len(group.local), len(group.hosts)))
    column_start = blocks.block_starts[group.local_position * len(group.hosts)]
    plan.stages = [
        _gather(links[1], group.position, column_start, columns[group.local_position].tolist()),
        _gather(links[0], group.position, 0, columns.sum(1).tolist()),
    ]
    return plan


def plan_alltoall(batch: Batch, group: Group, settings: Settings) -> Plan:
    """A block for each member that is sent to, and then one for each that is received from."""
    by_entry = [np.array(entry.rows, np.int64) * entry.tensors[0].row_bytes for entry in batch.entries]
    nbytes = np.stack(by_entry, 2)  # by sender, receiver and tensor
    plan, tensors = Plan(len(by_entry) == 1, [flat_link(group)]), np.arange(len(by_entry))
    sent, received = nbytes[group.position], nbytes[:, group.position]
    outgoing, incoming = Blocks(plan, sent), Blocks(plan, received)
    add_move(plan.packs, BYTES, tensors, starts(sent, 0), outgoing.offsets, sent)
    add_move(plan.unpacks, BYTES, tensors, starts(received, 0), incoming.offsets, received)
    link, calls = plan.links[0], []
    for peer in range(group.size):
        if size := outgoing.block_bytes[peer]:
            calls.append(Call("send", link, outgoing.block_starts[peer], None, (size, peer)))
        if size := incoming.block_bytes[peer]:
            calls.append(Call("receive", link, None, incoming.block_starts[peer], (size, peer)))
    plan.stages = [calls]
    return plan


def _gather(link: Link, position: int, start: int, sizes: Sequence[int]) -> list[Call]:
    """Calls that give all of the link's members the blocks of these sizes, one from each."""
    own = link.peers.index(position)
    if len(set(sizes)) == 1:
        return [Call("allgather", link, start + own * sizes[0], start, (sizes[0],))] if sizes[0] else []
    calls = []
    for root, size in enumerate(sizes):
        if size:
            calls.append(Call("broadcast", link, start if root == own else None, start, (size, root)))
        start += size
    return calls
