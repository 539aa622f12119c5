"""Compiles a plan into the native program that launches each run of its batch; see ops/gpu/program.h."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvstore_hvd._native import Launcher, Replay, gpu_plan
from kvstore_hvd.backends.nccl import api
from kvstore_hvd.backends.nccl.casts import simplest
from kvstore_hvd.backends.nccl.contexts import Context, RingSet
from kvstore_hvd.backends.nccl.plan import Address, Call, HostStage, Kernel, Move, Places, Plan, Step, Table

_NONE = -1


def compile_plan(plan: Plan, launcher: Launcher, rings: RingSet, ring_count: int) -> Replay:
    """The plan's links must be connected. It loads the kernels."""
    contexts = rings.contexts[0]  # all rings have the same kernels and links

    def steps(some: Sequence[Step]) -> list[tuple[str, Any]]:
        return [_step(each, rings) for each in some if each]

    return gpu_plan(
        launcher,
        rings.native,
        ring_count,
        _layout(plan),
        [compile_move(each, contexts) for each in plan.packs],
        steps(plan.encodes),
        steps(plan.stages),
        [compile_move(each, contexts) for each in plan.unpacks],
        steps(plan.decodes),
        plan.sums if plan.may_update else None,
    )


def compile_move(move: Move, contexts: Sequence[Context]) -> tuple[Any, ...]:
    cast = simplest(move.cast)
    counts = move.counts * (move.cast.source.itemsize // cast.source.itemsize)
    pieces = np.stack([move.tensors, move.within, move.offsets, counts], 1).astype(np.int64)
    kernels = [each.kernel(cast.kernel_name) for each in contexts]
    return kernels, cast.source.itemsize, cast.target.itemsize, *cast[2:], cast.is_copy, pieces.tobytes()


def _layout(plan: Plan) -> bytes:
    send = receive = 0
    if plan.packs and plan.packs[0].cast.is_copy:
        send = plan.packs[0].cast.source.itemsize
    if plan.unpacks and (cast := plan.unpacks[0].cast).source is cast.target:
        receive = cast.source.itemsize
    sizes = plan.nbytes, plan.scratch_bytes, *plan.packed, *plan.unpacked
    switches = plan.lone, plan.alone, plan.may_update, plan.is_sharded
    return array("q", [*sizes, send, receive, *switches]).tobytes()


def _step(step: Step, rings: RingSet) -> tuple[str, Any]:
    context = rings.contexts[0][0]
    if isinstance(step, Places):
        return "update", step
    if isinstance(step, Table):
        return "table", (step.words.tobytes(), step.patches.astype(np.int64).tobytes(), step.offset)
    if isinstance(step, Kernel):
        return "kernel", (context.kernel(step.name), step.blocks, step.threads, *_arguments(step.arguments))
    if isinstance(step, HostStage):
        calls = [(0, call.slot, 0, call.send or 0, 0, *call.arguments, 0) for call in step.calls]
        return "host", (rings.host_stage, np.array(calls, np.int64).tobytes())
    links = list(context.comms)
    return "calls", np.array([_call(each, links) for each in step], np.int64).tobytes()


def _call(call: Call, links: list[str]) -> tuple[int, ...]:
    offsets = (_NONE if offset is None else offset for offset in (call.send, call.receive))
    where = api.METHODS.index(call.method), call.slot, links.index(call.link.name)
    return *where, *offsets, *api.numbers_of(call.method, call.arguments)


def _arguments(arguments: Sequence[int | float | Address]) -> tuple[bytes, bytes]:
    words, patches = b"", array("q")
    for index, each in enumerate(arguments):
        if isinstance(each, Address):
            patches.extend((index, each.base, 0))
        value = each.offset if isinstance(each, Address) else each
        words += struct.pack("d" if isinstance(value, float) else "q", value)
    return words, patches.tobytes()
