"""Messages from rank to rank, outside the rounds: they reach a rank that is idle or stuck in an exchange."""

from __future__ import annotations

import itertools
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from mpi4py import MPI

from kvstore_hvd import _native
from kvstore_hvd.errors import CollectiveError

_PUMP_SECONDS = 0.001
_MEETING_SECONDS = 0.01
_LIVELY_SECONDS = 0.05  # one question is often followed by another
_PIECE_BYTES = 2**30  # Open MPI refuses a message of over 2 GiB
_LAST_PIECE, _MORE_PIECES = 0, 1  # tags


class Mail:
    """Nothing here blocks on another rank, which may be frozen. Any thread may call."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.rank, self.size = comm.rank, comm.size
        # By topic: called with the sender and the content. For a question, the result is the answer.
        self.handlers: dict[str, Callable[[int, Any], Any]] = {}
        self._comm = comm
        self.lock = threading.RLock()
        self._sending: list[MPI.Request] = []
        self._receiving: dict[int, deque[tuple[MPI.Request, bytearray, int]]] = {}  # with the tags
        self._pieces: dict[int, list[bytearray]] = {}  # of each sender's unfinished message
        self._answers: dict[int, dict[int, Any]] = {}
        self._question_numbers = itertools.count(1)
        self._answering: list[MPI.Request] = []
        self._lively_until = 0.0
        self._closing = False

    def send(self, rank: int, topic: str, content: Any = None, question: int = 0) -> MPI.Request | None:
        with self.lock:
            if self._closing:
                return None
            if rank == self.rank:
                self._deliver(rank, topic, content, question)
                return None
            # A synchronous send completes only once it is matched, which is how `close` knows the end.
            data = memoryview(pickle.dumps((topic, content, question), pickle.HIGHEST_PROTOCOL))
            for start in range(0, len(data), _PIECE_BYTES):
                tag = _MORE_PIECES if start + _PIECE_BYTES < len(data) else _LAST_PIECE
                self._sending.append(self._comm.Issend(data[start : start + _PIECE_BYTES], rank, tag))
            return self._sending[-1]

    def ask_all(self, topic: str, content: Any, seconds: float) -> dict[int, Any]:
        """The answers that come in time, by rank, this one's included."""
        return self.ask(range(self.size), topic, content, seconds)

    def ask(self, ranks: Sequence[int], topic: str, content: Any, seconds: float) -> dict[int, Any]:
        if _native.in_forked_child():
            raise CollectiveError(
                "A forked child process (a DataLoader worker, for example) cannot reach the other ranks. "
                "Make this call from the rank's own process."
            )
        number = next(self._question_numbers)
        answers = self._answers[number] = {}
        deadline = time.monotonic() + seconds
        for rank in ranks:
            self.send(rank, topic, content, number)
        while len(answers) < len(ranks) and time.monotonic() < deadline and not self._closing:
            self.pump()
            time.sleep(_PUMP_SECONDS)
        with self.lock:
            return self._answers.pop(number)

    def pump(self) -> bool:
        """Deliver what has come. Returns whether more is likely to come, or a long answer is going out."""
        with self.lock:
            if not self._comm:
                return False
            status = MPI.Status()
            # A probe that finds nothing also drives progress, so only the second miss means an empty box.
            while message := self._comm.Improbe(status=status) or self._comm.Improbe(status=status):
                piece = bytearray(status.Get_count())
                arrival = message.Irecv(piece), piece, status.tag
                self._receiving.setdefault(status.source, deque()).append(arrival)
            for sender, requests in list(self._receiving.items()):
                while requests and requests[0][0].Test():
                    _, piece, tag = requests.popleft()
                    self._pieces.setdefault(sender, []).append(piece)
                    if tag == _LAST_PIECE:
                        self._deliver(sender, *pickle.loads(b"".join(self._pieces.pop(sender))))
                if not requests:
                    del self._receiving[sender]
            self._sending = [request for request in self._sending if not request.Test()]
            self._answering = [request for request in self._answering if request]
            return bool(self._receiving or self._answering) or time.monotonic() < self._lively_until

    def _deliver(self, sender: int, topic: str, content: Any, question: int) -> None:
        if topic == "answer":
            self._answers.get(question, {})[sender] = content
            return
        # A rank may lack a handler that another has, as it has not loaded that part of the package yet.
        answer = self.handlers[topic](sender, content) if topic in self.handlers else None
        if question and (request := self.send(sender, "answer", answer, question)):
            self._answering.append(request)
            self._lively_until = time.monotonic() + _LIVELY_SECONDS

    def meet(self) -> None:
        """All ranks call this. It has no limit, so the watchdog must be running."""
        barrier, pause = self._comm.Ibarrier(), _PUMP_SECONDS / 10
        while not barrier.Test():
            time.sleep(pause)
            pause = min(1.2 * pause, _MEETING_SECONDS)

    def close(self, seconds: float) -> bool:
        """All ranks call this. Returns whether all did in time, with every message delivered."""
        self._closing = True
        deadline = time.monotonic() + seconds
        barrier = None
        while self.pump() or barrier is None or not barrier.Test():
            if barrier is None and not self._sending:
                barrier = self._comm.Ibarrier()
            if time.monotonic() > deadline:
                return False
            time.sleep(_PUMP_SECONDS)
        with self.lock:
            self._comm.Free()
        return True
