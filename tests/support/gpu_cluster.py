"""Real NCCL back ends on stand-ins for CUDA, NCCL and MPI, with a thread for each rank."""

import ctypes
import time
from array import array
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from kvstore_hvd import _native
from kvstore_hvd.backends import mpi
from kvstore_hvd.backends.group import Group
from kvstore_hvd.backends.nccl import NcclBackend, staging
from kvstore_hvd.control.batch import Batch, Entry
from kvstore_hvd.control.operation import DType, TensorSpec
from kvstore_hvd.settings import Settings
from support.gpu_nccl import RecordingNccl, Switchboard, combine
from support.gpu_on_host import HostCuda


class Transfer:
    """One use, from a queue. Rows are pairs of NumPy arrays, input and output, with None for address 0."""

    def __init__(self, rows, event=0):
        self._rows, queue = rows, _native.Queue()
        addresses = [[0 if each is None else each.ctypes.data for each in row] for row in rows]
        sizes = [0 if source is None else source.nbytes for source, _ in rows]
        table = array("q", [word for pair, size in zip(addresses, sizes) for word in (*pair, size, 0, 0)])
        self.ticket = queue.submit(b"", 0, b"", table.tobytes(), event, 0)
        self.native = queue.take([name for name, _, _ in queue.misses()])

    @property
    def is_finished(self):
        return self.ticket.wait(0)

    def result(self):
        deadline = time.monotonic() + 20
        while not self.native.times():
            assert time.monotonic() < deadline, "the transfer was never finished"
            self.ticket.wait(0.01)
        return self.ticket.error()


class _Comm:
    def __init__(self, board, key, rank, size):
        self.board, self.key, self.rank, self.size = board, key, rank, size

    def allgather(self, value):
        return self.board.offer(self.key, self.rank, self.size, value)()

    def Free(self):
        del self.board


class _Route:
    def __init__(self, comm, tiers):
        peers = tiers[0].peers
        self._comm = _Comm(comm.board, (comm.key, peers), peers.index(comm.rank), len(peers))

    def allreduce(self, transfer, recipe):
        source, target, nbytes, dtype, _ = array("q", transfer.table())
        result = combine(self._comm.allgather(ctypes.string_at(source, nbytes)), DType(dtype), recipe[0][2])
        ctypes.memmove(target, result, nbytes)


class Rank:
    def __init__(self, number, host_of, board, settings, spin):
        self.number, self.now = number, 0.0
        self.cuda = HostCuda()
        self.nccl, self.log = RecordingNccl(board, self.cuda), self.cuda.log
        self.backend = NcclBackend(settings, spin, lambda: (self.cuda, self.nccl), lambda: self.now)
        self.groups, self._host_of, self._board = {}, host_of, board
        self._cycle = _native.Cycle(_native.Queue(), _native.Replays(), _native.Pipeline(), None)
        self.world = self.join_set(0, range(len(host_of)))

    def join_set(self, set_id, ranks):
        comm = _Comm(self._board, set_id, list(ranks).index(self.number), len(ranks))
        self.groups[set_id] = Group(set_id, comm, ranks, self._host_of)
        return self.groups[set_id]

    def start(self, batch, rows, event=0, timed=False):
        transfer = Transfer(rows, event)
        if timed:
            transfer.native.time_phases()
        plan = self.backend.native_plan(batch, self.groups[batch.process_set])
        self._cycle.start(plan, transfer.native, 0, batch.nbytes)
        return transfer

    def run(self, batch, rows, **options):
        transfer = self.start(batch, rows, **options)
        assert self.backend.fault() == transfer.result() == ""

    def await_fault(self):
        deadline = time.monotonic() + 20
        while not (fault := self.backend.fault()):
            assert time.monotonic() < deadline, "there is no fault"
            time.sleep(0.001)
        return fault

    def calls(self, *names):
        return [call for call in self.log if call[0] in names]

    def close(self):
        self.cuda.running.set()
        for group in self.groups.values():
            self.backend.release(group)
        self.backend.close()


class Cluster:
    def __init__(self, monkeypatch, host_of, spin=0.0, **settings):
        """`host_of` has a host's number for each rank."""
        monkeypatch.setattr(mpi, "allgather_objects", _Comm.allgather)
        monkeypatch.setattr(mpi, "duplicate", lambda c: _Comm(c.board, (c.key, "copy"), c.rank, c.size))
        monkeypatch.setattr(staging.Routes, "through_mpi", lambda routes, tiers: _Route(routes._comm, tiers))
        board = Switchboard()
        self.ranks = [
            Rank(number, host_of, board, Settings(**settings), spin) for number in range(len(host_of))
        ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for rank in self.ranks:
            rank.close()

    def each(self, function):
        """Call `function(rank)` on all ranks at once."""
        with ThreadPoolExecutor(len(self.ranks)) as pool:
            return list(pool.map(function, self.ranks))


def make_batch(operation, arrays, devices, *, rows=None, divisor=1, tiered=False, process_set=0, rings=1):
    """An entry for each array. `devices` is by member, or the number of members that use GPU 0."""
    devices = ((0,),) * devices if isinstance(devices, int) else devices
    specs = [
        each if isinstance(each, TensorSpec) else TensorSpec(DType[each.dtype.name], each.shape)
        for each in arrays
    ]
    entries = [
        Entry(b"%d" % index, process_set, operation, 0, (spec,), devices, rows[index] if rows else ())
        for index, spec in enumerate(specs)
    ]
    dtypes = tuple(dict.fromkeys(spec.dtype for spec in specs))
    return Batch(entries, dtypes, sum(spec.nbytes for spec in specs), divisor, tiered, rings=rings)


def sample(seed, shape, dtype="float32"):
    """Small whole numbers, whose sums and products are exact in every type."""
    rng = np.random.default_rng(seed)
    values = rng.integers(0 if dtype in ("uint8", "bool") else -3, 4, shape)
    return np.array(values + 1j * rng.integers(-3, 4, shape) if "complex" in dtype else values, dtype)
