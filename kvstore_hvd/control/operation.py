"""What a rank asks for: the operation, and the tensors that it applies to."""

from __future__ import annotations

import enum
import marshal
import math
import operator
from array import array
from functools import lru_cache
from typing import Any, NamedTuple

CPU = -1  # a device is this, or a CUDA device number


class DType(enum.IntEnum):
    """MXNet's type codes, and two more. ops/dtype.h has the same."""

    float32 = 0
    float64 = 1
    float16 = 2
    uint8 = 3
    int32 = 4
    int8 = 5
    int64 = 6
    bool = 7
    bfloat16 = 12
    complex64 = 13
    complex128 = 14

    @property
    def itemsize(self) -> int:
        return _ITEMSIZES[self]


WIDE_FLOATS = frozenset({DType.float32, DType.float64})  # those that fp16 compresses


_ITEMSIZES = dict(zip(DType, (4, 8, 2, 1, 4, 1, 8, 1, 2, 8, 16)))


class Kind(enum.IntEnum):
    ALLREDUCE = 0
    BROADCAST = 1
    ALLGATHER = 2
    ALLTOALL = 3
    REDUCESCATTER = 4
    REDUCE = 5
    UPDATE = 6  # each rank sums its shard of the gradients and updates by it, and all gather the weights
    # The rest move no tensors.
    POLL = 7  # a rank may hold some, to base its vote on
    BARRIER = 8
    JOIN = 9
    ADD_PROCESS_SET = 10
    REMOVE_PROCESS_SET = 11

    @property
    def moves_tensors(self) -> bool:
        return self < Kind.POLL

    def __str__(self) -> str:
        return self.name.lower()


REDUCING = frozenset({Kind.ALLREDUCE, Kind.REDUCESCATTER, Kind.REDUCE})
# Their first dimensions may differ between ranks, so their outputs are made once all ranks are heard.
RAGGED = frozenset({Kind.ALLGATHER, Kind.ALLTOALL})


class Reduction(enum.IntEnum):
    """Horovod's numbers, and one more. ops/dtype.h has those that reach it."""

    AVERAGE = 0
    SUM = 1
    ADASUM = 2
    MIN = 3
    MAX = 4
    PRODUCT = 5
    AVERAGE_OF_ACTIVE = 6  # does not count the ranks that have joined


class Term(NamedTuple):
    """Something that a caller needs to be equal on all ranks, although it means nothing to the exchange."""

    title: str
    value: str
    otherwise: str = "unset"  # what a rank without this term is said to have
    remedy: str = ""


# The term of an update whose gradients hold their sums already.
SUMMED = Term(
    "way to step", "update() after the sums", "step()", "With a sharded optimizer, step alike on every rank"
)


class Operation(NamedTuple):
    kind: Kind
    reduction: Reduction = Reduction.SUM
    root: int = 0  # a global rank
    prescale: float = 1.0
    postscale: float = 1.0
    half_on_wire: bool = False  # float32 and float64 travel as float16
    copies: int = 1  # an allreduce may take one tensor on each of this many GPUs, and sums over them too
    grouped: bool = False
    detail: tuple[int, ...] = ()  # an alltoall's splits, a new process set's ranks or an old one's id
    label: str = ""  # what messages call the tensor, where its key would say too little
    optional: bool = False  # ranks that have joined stand in for it, as they do for any allreduce or barrier
    unless_equal: bool = False  # a broadcast of CPU arrays first compares checksums
    threshold: float = 0.0  # if set, an allreduce compresses floats to 2bit codes; see ops/host/two_bit.h
    low_rank: int = 0  # if set, an allreduce sends matrices as PowerSGD's factors of this rank
    recurs: bool = True  # if not, its name is used once, so it stays out of the cache
    quiet: bool = False  # its failure reaches only its handle or callback: no log, no failed name space
    terms: tuple[Term, ...] = ()

    def encode(self) -> bytes:
        # As built-in types: marshal would take a NumPy scalar for a string of bytes.
        plain: Any = (
            *map(operator.index, (self.kind, self.reduction, self.root)),
            *map(float, (self.prescale, self.postscale)),
            bool(self.half_on_wire),
            operator.index(self.copies),
            bool(self.grouped),
            tuple(map(operator.index, self.detail)),
            self.label.encode(errors="backslashreplace").decode(),
            self.optional,
            self.unless_equal,
            float(self.threshold),
            operator.index(self.low_rank),
            self.recurs,
            self.quiet,
            tuple(map(tuple, self.terms)),
        )
        return marshal.dumps(plain, 2)  # version 2 gives equal bytes for equal values

    @property
    def arithmetic(self) -> tuple[object, ...]:
        """What operations must have in common to share a batch."""
        return (
            self.kind,
            self.reduction,
            self.root,
            self.prescale,
            self.postscale,
            self.half_on_wire,
            self.copies,
            self.unless_equal,
            self.threshold,
            self.low_rank,
        )

    def threshold_for(self, dtype: DType) -> float:
        return self.threshold if dtype in (DType.float16, DType.float32, DType.float64) else 0.0

    def wire_dtype(self, dtype: DType, members: int) -> DType:
        """The type in which tensors of `dtype` are packed and combined."""
        if self.threshold_for(dtype):
            return DType.int8 if members < 2**7 else DType.int32
        if self.half_on_wire and dtype in WIDE_FLOATS:
            return DType.float16
        if self.averages and dtype in (DType.uint8, DType.int8, DType.int32):
            return DType.int64  # the sum may overflow although the average fits
        return dtype

    def combiner(self, dtype: DType) -> Reduction:
        """SUM, MIN, MAX or PRODUCT. Booleans are combined as bytes."""
        if dtype is DType.bool:
            return Reduction.MIN if self.reduction in (Reduction.MIN, Reduction.PRODUCT) else Reduction.MAX
        return Reduction.SUM if self.averages else self.reduction

    @property
    def is_summed(self) -> bool:
        return SUMMED in self.terms

    @property
    def averages(self) -> bool:
        return self.reduction in (Reduction.AVERAGE, Reduction.AVERAGE_OF_ACTIVE)


class TensorSpec(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


class Signature(NamedTuple):
    """All that one rank says about one use of a name. ops/queue/use.h writes the same bytes."""

    operation: Operation
    priority: int
    tensors: tuple[TensorSpec, ...]
    devices: tuple[int, ...]  # one for each tensor

    def encode(self) -> bytes:
        words = [self.priority, len(self.tensors)]
        for tensor, device in zip(self.tensors, self.devices):
            words += [tensor.dtype, device, len(tensor.shape), *tensor.shape]
        return array("q", [len(words), *words]).tobytes() + self.operation.encode()


@lru_cache(maxsize=1024)
def decode_signature(encoded: bytes) -> Signature:
    end = 8 * (1 + array("q", encoded[:8])[0])
    priority, count, *words = array("q", encoded[8:end])
    tensors, devices, at = [], [], 0
    for _ in range(count):
        dtype, device, ndim = words[at : at + 3]
        tensors.append(TensorSpec(DType(dtype), tuple(words[at + 3 : at + 3 + ndim])))
        devices.append(device)
        at += 3 + ndim
    return Signature(_decode_operation(encoded[end:]), priority, tuple(tensors), tuple(devices))


@lru_cache(maxsize=1024)
def _decode_operation(encoded: bytes) -> Operation:
    kind, reduction, *rest = marshal.loads(encoded)
    return Operation(Kind(kind), Reduction(reduction), *rest)._replace(terms=tuple(map(Term._make, rest[-1])))


def share_of_rows(rows: int, size: int) -> list[int]:
    """How many rows a reducescatter gives to each of `size` ranks: lower ranks get the leftover."""
    return [rows // size + (position < rows % size) for position in range(size)]
