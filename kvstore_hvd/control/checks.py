"""Checks the ranks' requests for one name against each other, and makes the entry that they agree on."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from functools import lru_cache, partial

from kvstore_hvd.control.batch import Entry, Failure
from kvstore_hvd.control.low_rank import as_matrix
from kvstore_hvd.control.names import describe_name, describe_ranks, lowest_rank, process_set_of, ranks_in
from kvstore_hvd.control.operation import (
    CPU,
    RAGGED,
    REDUCING,
    DType,
    Kind,
    Operation,
    Reduction,
    Signature,
    TensorSpec,
    Term,
)

Asked = Mapping[Signature, int]  # each distinct request, to a mask of the ranks that made it
_Aspect = Callable[[Signature], object]
_ByMember = tuple[tuple[int, ...], ...]

_FUSIBLE = (Kind.ALLREDUCE, Kind.BROADCAST, Kind.ALLGATHER)


def logical_tensors(signature: Signature) -> tuple[TensorSpec, ...]:
    if not signature.operation.kind.moves_tensors:
        return ()
    return signature.tensors[:1] if signature.operation.copies > 1 else signature.tensors


def own_gpus(signature: Signature) -> tuple[int, ...]:
    return tuple(device for device in signature.devices[: signature.operation.copies] if device != CPU)


def _listed(values: list[str]) -> str:
    return ", ".join(values)


def _shapes(signature: Signature) -> str:
    ragged = signature.operation.kind in RAGGED
    shapes = [("any", *tensor.shape[1:]) if ragged else tensor.shape for tensor in logical_tensors(signature)]
    return _listed([str(shape).replace("'", "") for shape in shapes])


# In the order in which a difference explains the most. The callers' own terms come before these.
_ASPECTS: dict[str, _Aspect] = {
    "operation": lambda s: str(s.operation.kind),
    "number of tensors": lambda s: len(logical_tensors(s)),
    "dtype": lambda s: _listed([tensor.dtype.name for tensor in logical_tensors(s)]),
    "shape": _shapes,
    "device": lambda s: "GPU" if own_gpus(s) else "CPU",
    "number of GPUs": lambda s: len(own_gpus(s)),
    "root rank": lambda s: s.operation.root,
    "reduction": lambda s: s.operation.reduction.name.capitalize(),
    "prescale factor": lambda s: repr(s.operation.prescale),
    "postscale factor": lambda s: repr(s.operation.postscale),
    "compression": lambda s: "fp16" if s.operation.half_on_wire else "none",
    "rank of PowerSGD's factors": lambda s: s.operation.low_rank or "unset",
    "process set": lambda s: () if s.operation.kind is Kind.ALLTOALL else s.operation.detail,
}


def comparable(signature: Signature) -> tuple[object, ...]:
    """What must be equal on all ranks."""
    return signature.operation.terms, *(aspect(signature) for aspect in _ASPECTS.values())


def _value_of(term: Term, signature: Signature) -> str:
    return next((own.value for own in signature.operation.terms if own.title == term.title), term.otherwise)


def _disagreement(asked: Asked) -> str:
    terms = {term.title: term for signature in asked for term in signature.operation.terms}
    aspects: dict[str, _Aspect] = {title: partial(_value_of, term) for title, term in terms.items()}
    for title, aspect in {**aspects, **_ASPECTS}.items():
        ranks_by_value: dict[object, int] = {}
        for signature, ranks in asked.items():
            value = aspect(signature)
            ranks_by_value[value] = ranks_by_value.get(value, 0) | ranks
        if len(ranks_by_value) > 1:
            by_lowest_rank = sorted(ranks_by_value.items(), key=lambda item: lowest_rank(item[1]))
            values = " but ".join(f"{value} on {describe_ranks(ranks)}" for value, ranks in by_lowest_rank)
            remedy = (title in terms and terms[title].remedy) or "Make the same call on every rank"
            return f"the ranks disagree. The {title} is {values}. {remedy}"
    return ""


@lru_cache(maxsize=1024)
def invalidity(signature: Signature) -> str:
    """What makes a request impossible whatever the others ask, if anything."""
    op, dtypes = signature.operation, {tensor.dtype for tensor in signature.tensors}
    if op.copies == 1 and len(set(signature.devices)) > 1:
        return "the tensors of a group are on different devices. Make one group for each device"
    if op.copies > 1 and len(set(signature.devices) - {CPU}) != op.copies:
        return "a GPU is named twice among its arrays. Pass one array for each device"
    if op.kind not in REDUCING:
        return ""
    if DType.bool in dtypes and (op.averages or op.prescale != 1 or op.postscale != 1):
        return "booleans cannot be averaged or scaled. Use op=Sum or Max for 'any', and Min for 'all'"
    if dtypes & {DType.complex64, DType.complex128} and not (op.averages or op.reduction is Reduction.SUM):
        return "complex numbers can only be summed or averaged. Use op=Sum or op=Average"
    return ""


def failure(name: bytes, operation: Operation, reason: str, absent: int) -> Entry:
    what = describe_name(name, operation.label)
    subject = f"The {operation.kind} of {what}" if operation.kind.moves_tensors else what
    return failed_entry(name, operation, Failure(f"{subject} failed: {reason}.", reason), absent)


def failed_entry(name: bytes, operation: Operation, cause: Failure, absent: int) -> Entry:
    return Entry(name, process_set_of(name), operation, 0, (), absent=absent, failure=cause)


def agree(
    name: bytes, asked: Asked, members: int, gpus_of: Callable[[int], tuple[int, ...]], fuse_groups: bool
) -> Entry:
    """The entry for a name that all `members` have asked for, or stand in for on `gpus_of(rank)`."""
    first = min(asked, key=lambda signature: lowest_rank(asked[signature]))
    op = first.operation
    absent = members & ~sum(asked.values())
    problem = _disagreement(asked) if len(asked) > 1 else ""
    for signature, ranks in asked.items():
        if not problem and invalidity(signature):
            problem = f"on {describe_ranks(ranks)}, {invalidity(signature)}"
    if problem:
        return failure(name, op, problem, absent)

    if op.kind is Kind.BROADCAST and absent >> op.root & 1:  # a root that has joined has nothing to send
        return make_entry(
            name, Signature(op._replace(kind=Kind.BARRIER), 0, (), ()), fuse_groups, (), (), absent
        )

    devices: _ByMember = ()
    rows: _ByMember = ()
    if own_gpus(first):
        users = [(own_gpus(signature), ranks) for signature, ranks in asked.items()]
        users += [(gpus_of(rank), 1 << rank) for rank in ranks_in(absent)]
        if any(len(gpus) != op.copies for gpus, _ in users):
            reason = f"{describe_ranks(absent)} joined before using {op.copies} GPUs. Use one each"
            return failure(name, op, reason, absent)
        devices = _gpus_by_member(frozenset(users))
    if op.kind in RAGGED:
        by_rank = {rank: signature for signature, ranks in asked.items() for rank in ranks_in(ranks)}
        if op.kind is Kind.ALLGATHER:
            own_rows = {
                rank: tuple(tensor.shape[0] for tensor in each.tensors) for rank, each in by_rank.items()
            }
            rows = tuple(own_rows.get(rank, (0,) * len(first.tensors)) for rank in ranks_in(members))
        elif op.kind is Kind.ALLTOALL:
            rows = tuple(by_rank[rank].operation.detail for rank in sorted(by_rank))
    return make_entry(name, first, fuse_groups, devices, rows, absent)


@lru_cache(maxsize=16)
def _gpus_by_member(users: frozenset[tuple[tuple[int, ...], int]]) -> _ByMember:
    """Entries share the result, so it is built and sent once for a step and not for each tensor."""
    by_rank = {rank: gpus for gpus, ranks in users for rank in ranks_in(ranks)}
    return tuple(by_rank[rank] for rank in sorted(by_rank))


def make_entry(
    name: bytes,
    signature: Signature,
    fuse_groups: bool,
    devices: _ByMember,
    rows: _ByMember = (),
    absent: int = 0,
) -> Entry:
    op, tensors = signature.operation, logical_tensors(signature)
    if op.kind is Kind.ALLGATHER:
        nbytes = sum(count * tensor.row_bytes for counts in rows for count, tensor in zip(counts, tensors))
    elif op.low_rank:
        nbytes = sum((as_matrix(each, op.low_rank) or each).nbytes for each in tensors)
    else:
        nbytes = sum(each.count + 1 if op.threshold_for(each.dtype) else each.nbytes for each in tensors)
    process_set = process_set_of(name)
    dtypes = {tensor.dtype for tensor in tensors}
    if op.kind in _FUSIBLE and len(dtypes) == 1 and (fuse_groups or not op.grouped):
        fusion_class = _class_of((process_set, op.arithmetic, *dtypes, devices, absent))
    else:
        fusion_class = _class_of(name)
    return Entry(
        name, process_set, op, signature.priority, tensors, devices, rows, nbytes, fusion_class, absent
    )


@lru_cache(maxsize=256)
def _class_of(traits: object) -> int:
    # A digest needs no table of the classes seen, which would grow with every new scale factor.
    return int.from_bytes(
        hashlib.blake2b(repr(traits).encode(), digest_size=8).digest(), "little", signed=True
    )
