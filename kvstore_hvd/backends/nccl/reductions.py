"""The plans of the collectives that combine. Each dtype of a batch has a section of the buffer."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np

from kvstore_hvd.backends import tiers
from kvstore_hvd.backends.group import Group
from kvstore_hvd.backends.nccl.casts import Cast
from kvstore_hvd.backends.nccl.layout import Blocks, add_move, flat_link, starts
from kvstore_hvd.backends.nccl.plan import Call, HostStage, Kernel, Link, Places, Plan, Step
from kvstore_hvd.backends.nccl.powersgd import add_factors
from kvstore_hvd.backends.nccl.two_bit import WORD, Coded, add_codes
from kvstore_hvd.control.batch import Batch
from kvstore_hvd.control.formulas import shard_of
from kvstore_hvd.control.low_rank import as_matrix
from kvstore_hvd.control.operation import DType, Reduction, TensorSpec, share_of_rows
from kvstore_hvd.settings import Hierarchy, Settings

_ELEMENTS = {DType.bool: DType.uint8, DType.complex64: DType.float32, DType.complex128: DType.float64}


class _Section(NamedTuple):
    indices: np.ndarray  # of its tensors in the batch
    tensors: list[TensorSpec]
    counts: np.ndarray  # of real elements
    pack: Cast
    unpack: Cast
    combiner: Reduction

    @property
    def wire(self) -> DType:
        return self.pack.target

    def combine(self, nbytes: int) -> tuple[int, DType, Reduction]:
        return nbytes // self.wire.itemsize, self.wire, self.combiner

    def without(self, indices: Container[int]) -> _Section:
        kept = [place for place, index in enumerate(self.indices) if index not in indices]
        tensors = [self.tensors[place] for place in kept]
        return self._replace(indices=self.indices[kept], tensors=tensors, counts=self.counts[kept])


def plan_allreduce(batch: Batch, group: Group, settings: Settings) -> Plan:
    links, operation = _links(batch, group, settings), batch.operation
    plan = Plan(len(links) == 1 and _is_lone(batch), links, operation.copies)
    shards = math.prod(link.size(plan.copies) for link in links[:-1])
    multiple = shards * tiers.SHARD_ALIGNMENT if len(links) > 1 else 1
    sums: list[tuple[Blocks, _Section]] = []
    between: list[Kernel] = []
    later_sums = []
    for section in _sections(batch, group):
        dtype = section.tensors[0].dtype
        if threshold := operation.threshold_for(dtype):
            worth = threshold * operation.prescale * operation.postscale / batch.divisor
            coded = Coded(dtype, threshold, worth, section.indices, section.counts)
            words = add_codes(plan, coded, group.size * plan.copies, multiple)
            sums.append((words, section._replace(pack=Cast(WORD, WORD))))
            continue
        shapes = zip(section.indices, (as_matrix(each, operation.low_rank) for each in section.tensors))
        if matrices := {index: matrix for index, matrix in shapes if matrix}:
            scales = float(operation.prescale), operation.postscale / batch.divisor
            factors = add_factors(plan, matrices, dtype, scales, multiple)
            of_factors = section._replace(pack=Cast(factors.dtype, factors.dtype))
            sums.append((factors.p, of_factors))
            between += factors.between
            later_sums.append((factors.q, of_factors))
            section = section.without(matrices)
        if section.tensors:
            blocks = _pack_whole(plan, section, multiple)
            add_move(plan.unpacks, section.unpack, section.indices, 0, blocks.offsets, section.counts)
            sums.append((blocks, section))
    is_staged = len(links) > 1 and settings.hierarchy is Hierarchy.HOST_STAGED
    plan.stages = _summing_stages(plan, sums, group, is_staged)
    if later_sums:
        plan.stages += [*between, *_summing_stages(plan, later_sums, group, is_staged)]
    plan.links, plan.may_update = links[:1] if is_staged else links, plan.copies == 1
    return plan


def _summing_stages(
    plan: Plan, sums: list[tuple[Blocks, _Section]], group: Group, is_staged: bool
) -> list[Step]:
    """An allreduce of each part of the buffer, through the tiers of the plan's links."""
    links, copies, steps = plan.links, plan.copies, tiers.steps(len(plan.links))
    stages: list[list[Call]] = [[] for _ in steps]
    for blocks, section in sums:
        for slot in range(copies if blocks.nbytes else 0):
            # What this device holds on entering each tier: an offset and a size.
            held = [(blocks.start, blocks.nbytes)]
            for link in links[:-1]:
                shard = held[-1][1] // link.size(copies)
                held.append((held[-1][0] + link.rank(group.position, slot, copies) * shard, shard))
            for stage, (step, tier) in zip(stages, steps):
                stage.append(_step_call(step, links[tier], held[tier : tier + 2], section, slot))
    return [stages[0], HostStage(links[1].peers, stages[1]), *stages[2:]] if is_staged else [*stages]


def plan_reduce(batch: Batch, group: Group, settings: Settings) -> Plan:
    plan, calls = Plan(_is_lone(batch), [flat_link(group)]), []
    root = group.ranks.index(batch.operation.root)
    for section in _sections(batch, group):
        blocks = _pack_whole(plan, section, 1)
        if root == group.position:
            add_move(plan.unpacks, section.unpack, section.indices, 0, blocks.offsets, section.counts)
        if blocks.nbytes:
            calls.append(_reduce_call(group, section, blocks.start, blocks.nbytes, root))
    plan.stages = [calls]
    return plan


def plan_reducescatter(batch: Batch, group: Group, settings: Settings) -> Plan:
    plan, calls, own = Plan(_is_lone(batch), [flat_link(group)]), [], group.position
    for section in _sections(batch, group):
        rows = np.array([share_of_rows(tensor.shape[0], group.size) for tensor in section.tensors]).T
        counts = rows * [tensor.row_bytes // section.pack.source.itemsize for tensor in section.tensors]
        blocks = Blocks(plan, counts * section.wire.itemsize)
        within = starts(counts, 0) * section.pack.source.itemsize
        add_move(plan.packs, section.pack, section.indices, within, blocks.offsets, counts)
        add_move(plan.unpacks, section.unpack, section.indices, 0, blocks.offsets[own], counts[own])
        if blocks.nbytes and len(set(blocks.block_bytes)) == 1:
            how = section.combine(blocks.block_bytes[own])
            calls.append(
                Call("reduce_scatter", flat_link(group), blocks.start, blocks.block_starts[own], how)
            )
        else:
            for root, (start, nbytes) in enumerate(zip(blocks.block_starts, blocks.block_bytes)):
                if nbytes:
                    calls.append(_reduce_call(group, section, start, nbytes, root))
    plan.stages = [calls]
    return plan


def plan_update(batch: Batch, group: Group, settings: Settings) -> Plan:
    """Each member has a block, which takes the sums of its shards and then their new weights."""
    link, own, sums = flat_link(group), group.position, not batch.operation.is_summed
    plan, scatters, gathers = Plan(False, [link], is_sharded=True), [], []
    offsets = np.zeros(len(batch.entries[0].tensors), np.int64)
    for section in _sections(batch, group):
        shards = [shard_of(section.counts, member, group.size) for member in range(group.size)]  # type: ignore[arg-type]
        counts = np.array([each.stop - each.start for each in shards])
        within = np.array([each.start for each in shards]) * section.wire.itemsize
        blocks = Blocks(plan, np.broadcast_to(counts.max(0) * section.wire.itemsize, counts.shape))
        offsets[section.indices] = blocks.offsets[own]
        start, nbytes = blocks.block_starts[own], blocks.block_bytes[own]
        if sums:
            add_move(plan.packs, section.pack, section.indices, within, blocks.offsets, counts)
            scatters.append(Call("reduce_scatter", link, blocks.start, start, section.combine(nbytes)))
        gathers.append(Call("allgather", link, start, blocks.start, (nbytes,)))
        counts[own] = 0  # the update writes those itself
        add_move(plan.unpacks, section.unpack, section.indices, within, blocks.offsets, counts)
    plan.stages = [scatters, Places(offsets.tobytes(), sums, False), gathers]
    return plan


def _is_lone(batch: Batch) -> bool:
    is_coded = batch.operation.threshold or batch.operation.low_rank
    return len(batch.entries) == len(batch.entries[0].tensors) == 1 and not is_coded


def _links(batch: Batch, group: Group, settings: Settings) -> list[Link]:
    """A communicator for each tier. A process's own devices all belong to the first."""
    if not batch.tiered or settings.hierarchy is Hierarchy.FLAT:
        return [flat_link(group)]
    if settings.hierarchy is Hierarchy.DDL:
        name, chosen = "ddl", tiers.sized_tiers(group, settings.ddl_tiers)
    else:
        name, chosen = "host", tiers.host_tiers(group) if group.is_uniform else []
    if len(chosen) < 2:
        return [flat_link(group)]
    return [Link(f"{name} {index}", tier.peers, index == 0) for index, tier in enumerate(chosen)]


def _pack_whole(plan: Plan, section: _Section, multiple: int) -> Blocks:
    blocks = Blocks(plan, section.counts[None] * section.wire.itemsize, multiple)
    add_move(plan.packs, section.pack, section.indices, 0, blocks.offsets, section.counts)
    return blocks


def _step_call(
    step: tiers.Step, link: Link, held: list[tuple[int, int]], section: _Section, slot: int
) -> Call:
    start, nbytes = held[0]
    if step is tiers.Step.ALLREDUCE:
        return Call("allreduce", link, start, start, section.combine(nbytes), slot)
    shard_start, shard_bytes = held[1]
    if step is tiers.Step.REDUCE_SCATTER:
        return Call("reduce_scatter", link, start, shard_start, section.combine(shard_bytes), slot)
    return Call("allgather", link, shard_start, start, (shard_bytes,), slot)


def _reduce_call(group: Group, section: _Section, start: int, nbytes: int, root: int) -> Call:
    receive = start if root == group.position else None
    return Call("reduce", flat_link(group), start, receive, (*section.combine(nbytes), root))


def _sections(batch: Batch, group: Group) -> Iterator[_Section]:
    operation, terms = batch.operation, group.size * batch.operation.copies
    everything = [tensor for entry in batch.entries for tensor in entry.tensors]
    for dtype in batch.dtypes:
        combiner = operation.combiner(dtype)
        element = _ELEMENTS.get(dtype, dtype)
        wire = element if dtype in _ELEMENTS else operation.wire_dtype(dtype, group.size)
        prescale, postscale = float(operation.prescale), float(operation.postscale)
        # NCCL sums in the wire's type, so a sum of float16 may overflow although the scaled result fits.
        if wire is DType.float16 and combiner is Reduction.SUM and 0 < abs(postscale) < batch.divisor:
            if element is DType.float16:
                wire = DType.float32
            else:  # the script has asked for fewer bytes, so the terms shrink instead
                shrink = 2.0 ** math.ceil(math.log2(min(batch.divisor / abs(postscale), terms)))
                prescale, postscale = prescale / shrink, postscale * shrink
        indices = [index for index, tensor in enumerate(everything) if tensor.dtype is dtype]
        tensors = [everything[index] for index in indices]
        counts = np.array([tensor.nbytes // element.itemsize for tensor in tensors], np.int64)
        pack = Cast(element, wire, prescale, 1, _neutral_bits(dtype, wire, combiner))
        unpack = Cast(wire, element, postscale, batch.divisor)
        yield _Section(np.array(indices), tensors, counts, pack, unpack, combiner)


def _neutral_bits(dtype: DType, wire: DType, combiner: Reduction) -> int:
    """What a rank that has joined sends, so that it leaves the result alone."""
    if combiner is Reduction.SUM:
        return 0
    if dtype is DType.bool:
        return int(combiner is Reduction.MIN)
    carrier = np.dtype("float32" if wire is DType.bfloat16 else wire.name)
    low, high = (
        (-math.inf, math.inf) if carrier.kind == "f" else (np.iinfo(carrier).min, np.iinfo(carrier).max)
    )
    value = {Reduction.PRODUCT: 1, Reduction.MIN: high, Reduction.MAX: low}[combiner]
    return int.from_bytes(np.array(value, carrier).tobytes()[-wire.itemsize :], "little", signed=True)
