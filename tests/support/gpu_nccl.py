"""A recording `Nccl` for ranks that are threads. It computes real results, and refuses calls that
differ between ranks, or that share a GPU with no order between them."""

import collections
import ctypes
import functools
import itertools
import os
import threading

import numpy as np

from kvstore_hvd.backends.nccl import api
from kvstore_hvd.control.operation import Reduction
from support.gpu_on_host import c_functions, c_string, store
from support.gpu_reference import decode, encode

COMBINE = {
    Reduction.SUM: np.add,
    Reduction.PRODUCT: np.multiply,
    Reduction.MIN: np.minimum,
    Reduction.MAX: np.maximum,
}
_DTYPES = {number: dtype for dtype, number in api.TYPES.items()}
_COMBINERS = {number: combiner for combiner, number in api.COMBINERS.items()}
_INVALID_USAGE = 5


def combine(inputs, dtype, combiner):
    with np.errstate(all="ignore"):  # padding holds rubbish
        return encode(functools.reduce(COMBINE[combiner], [decode(data, dtype) for data in inputs]), dtype)


class Switchboard:
    """Where threads meet. The n-th offers of all ranks under one key belong together."""

    def __init__(self):
        self._changed = threading.Condition()
        self._offers = collections.defaultdict(lambda: collections.defaultdict(list))

    def offer(self, key, rank, size, value):
        """Returns a function that waits for all ranks' values."""
        with self._changed:
            offers = self._offers[key]
            turn = len(offers[rank])
            offers[rank].append(value)
            self._changed.notify_all()

        def collect():
            with self._changed:
                complete = self._changed.wait_for(lambda: all(len(offers[r]) > turn for r in range(size)), 20)
                assert complete, f"not every rank came to {key}"
                return [offers[r][turn] for r in range(size)]

        return collect


class RecordingNccl:
    _serials = itertools.count(1)

    def __init__(self, board, cuda):
        self.log, self.seats, self.errors = cuda.log, {}, {}
        self._board, self._cuda, self._deferred = board, cuda, None
        self._launches = collections.Counter()  # by device
        self.polls_per_group, self._polls_left, self._error = 0, 0, ""
        # Native code's arguments, in NCCL's order.
        functions = [
            (self._start_group, ""),
            (self._end_group, ""),
            (functools.partial(self._combining, "allreduce"), "wwwiiww"),
            (functools.partial(self._combining, "reduce_scatter"), "wwwiiww"),
            (functools.partial(self._combining, "reduce"), "wwwiiiww"),
            (lambda send, receive, n, _, root, *on: self.broadcast(send, receive, *on, n, root), "wwwiiww"),
            (lambda send, receive, n, _, *on: self.allgather(send, receive, *on, n), "wwwiww"),
            (lambda send, n, _, peer, *on: self.send(send, *on, n, peer), "wwiiww"),
            (lambda receive, n, _, peer, *on: self.receive(receive, *on, n, peer), "wwiiww"),
            (self._state, "ww"),
            (lambda _: c_string("invalid usage"), "i"),
            (lambda _: c_string(self._error), "w"),
        ]
        self.functions = c_functions(functions, self._note)

    def unique_id(self):
        return (os.getpid() << 64 | next(self._serials)).to_bytes(128, "little")

    def create(self, seats, use_device):
        assert len({seat.device for seat in seats}) == len(seats), "one group initializes a device twice"
        comms = [next(self._serials) for _ in seats]
        self.seats.update(zip(comms, seats))
        self.log.append(("create", comms))
        waits = [self._board.offer(seat.unique_id, seat.rank, seat.size, seat.size) for seat in seats]
        assert all(len(set(wait())) == 1 for wait in waits)
        return comms

    def destroy(self, comm):
        self.log.append(("destroy", comm))

    def abort(self, comm):
        self.log.append(("abort", comm))
        self._cuda.running.set()  # as with the real one, its kernels end and the events happen

    def async_error(self, comm):
        assert ("destroy", comm) not in self.log and ("abort", comm) not in self.log
        return self.errors.get(comm, "")

    def _note(self, error):
        self._error = error
        return _INVALID_USAGE

    def _start_group(self):
        assert not self._polls_left, "the last group is still in progress"
        self._deferred = []

    def _end_group(self):
        for finish in self._deferred:
            finish()
        self._polls_left = self.polls_per_group
        return api.IN_PROGRESS * bool(self._polls_left)

    def _state(self, comm, result):
        self._polls_left = max(self._polls_left - 1, 0)
        store(result, api.IN_PROGRESS * bool(self._polls_left), ctypes.c_int)

    def _combining(self, name, send, receive, count, dtype, combiner, *rest):
        getattr(self, name)(
            send, receive, *rest[-2:], count, _DTYPES[dtype], _COMBINERS[combiner], *rest[:-2]
        )

    def allreduce(self, send, receive, comm, stream, count, dtype, combiner):
        data = ctypes.string_at(send, count * dtype.itemsize)
        call = "allreduce", count, dtype, combiner
        self._collective(call, comm, stream, data, receive, lambda sent: combine(sent, dtype, combiner))

    def reduce(self, send, receive, comm, stream, count, dtype, combiner, root):
        data = ctypes.string_at(send, count * dtype.itemsize)
        call, receive = ("reduce", count, dtype, combiner, root), receive * (self.seats[comm].rank == root)
        self._collective(call, comm, stream, data, receive, lambda sent: combine(sent, dtype, combiner))

    def reduce_scatter(self, send, receive, comm, stream, count, dtype, combiner):
        seat, nbytes = self.seats[comm], count * dtype.itemsize
        assert receive == send + seat.rank * nbytes or not send - nbytes < receive < send + seat.size * nbytes
        data, share = (
            ctypes.string_at(send, seat.size * nbytes),
            slice(seat.rank * nbytes, (seat.rank + 1) * nbytes),
        )
        call = "reduce_scatter", count, dtype, combiner
        self._collective(
            call, comm, stream, data, receive, lambda sent: combine(sent, dtype, combiner)[share]
        )

    def broadcast(self, send, receive, comm, stream, nbytes, root):
        data = ctypes.string_at(send, nbytes) if self.seats[comm].rank == root else b""
        self._collective(("broadcast", nbytes, root), comm, stream, data, receive, b"".join)

    def allgather(self, send, receive, comm, stream, nbytes):
        seat = self.seats[comm]
        assert (
            send == receive + seat.rank * nbytes or not receive - nbytes < send < receive + seat.size * nbytes
        )
        self._collective(
            ("allgather", nbytes), comm, stream, ctypes.string_at(send, nbytes), receive, b"".join
        )

    def send(self, send, comm, stream, nbytes, peer):
        seat = self._launch(comm, stream)
        self.log.append(("send", comm, stream, nbytes))
        self._board.offer((seat.unique_id, seat.rank, peer), 0, 2, ctypes.string_at(send, nbytes))

    def receive(self, receive, comm, stream, nbytes, peer):
        seat = self._launch(comm, stream)
        collect = self._board.offer((seat.unique_id, peer, seat.rank), 1, 2, None)

        def finish():
            data = collect()[0]
            assert len(data) == nbytes
            ctypes.memmove(receive, data, nbytes)

        self._deferred.append(finish)

    def _launch(self, comm, stream):
        seat, follows = self.seats[comm], self._cuda.follows[stream]
        assert follows[seat.device] == self._launches[seat.device], f"unordered launches on GPU {seat.device}"
        self._launches[seat.device] += 1
        follows[seat.device] += 1
        return seat

    def _collective(self, call, comm, stream, data, receive, result_of):
        seat = self._launch(comm, stream)
        self.log.append((call[0], comm, stream, *call[1:]))
        collect = self._board.offer(seat.unique_id, seat.rank, seat.size, (call, data))

        def finish():
            calls, sent = zip(*collect())
            assert set(calls) == {call}
            if receive:
                result = result_of(sent)
                ctypes.memmove(receive, result, len(result))

        self._deferred.append(finish)
