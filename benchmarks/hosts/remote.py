"""Starts one side's job on hosts of its own, and passes requests to all its ranks."""

from __future__ import annotations

import contextlib
import os
import socket
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from cells import Shape
from turns import Contender, start_script

from support.hosts import Hosts
from support.jobs import RunningJob
from support.links import Links

_MTU = 9000


class JobError(Exception):
    """The job failed, hung or ran out of time, and is of no further use."""


class Remote:
    """Each request has `patience` seconds, and none goes on past `end` on the monotonic clock."""

    def __init__(self, job: RunningJob, patience: float, end: float) -> None:
        self.links = Links(job.hosts)
        self._job, self._patience, self._end = job, patience, end
        self._ranks: list[Connection] = []

    def accept(self, listener: socket.socket, ranks: int) -> None:
        # The first start reads the frameworks from disk.
        limit = time.monotonic() + 2 * self._patience
        for _ in range(ranks):
            self._await(listener, limit, "start")
            self._ranks.append(Connection(listener.accept()[0].detach()))

    def ask(self, request: str, *arguments: Any) -> list[Any]:
        """Each rank's answer."""
        limit, answers = time.monotonic() + self._patience, []
        try:
            for rank in self._ranks:
                rank.send((request, arguments))
            for rank in self._ranks:
                self._await(rank, limit, request)
                answers.append(rank.recv())
        except (EOFError, OSError):
            time.sleep(1)  # its last words may be on their way
            raise self._error(f"lost a rank in {request}") from None
        return answers

    def _await(self, source: Any, limit: float, what: str) -> None:
        while not wait([source], 0.2):
            if not self._job.running:
                raise self._error(f"ended in {what}")
            if time.monotonic() > self._end:
                raise self._error(f"met the run's time limit in {what}")
            if time.monotonic() > limit:
                raise self._error(f"hung in {what}")

    def _error(self, what: str) -> JobError:
        return JobError(f"The job {what}.\n{self._job.output[-3000:]}".strip())


def cores_for(shape: Shape) -> list[list[int]] | None:
    """Each host's own: two for a rank, or else one. None where there are too few."""
    cores = sorted(os.sched_getaffinity(0))
    each = shape.ranks_each * min(2, len(cores) // (shape.hosts * shape.ranks_each))
    return [cores[host * each :][:each] for host in range(shape.hosts)] if each else None


@contextlib.contextmanager
def start_remote(
    contender: Contender, shape: Shape, congestion: str | None, patience: float, end: float
) -> Iterator[Remote]:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir="/dev/shm"))
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(os.path.join(folder, "socket"))
        listener.listen()
        slots = [shape.ranks_each] * shape.hosts
        hosts = stack.enter_context(
            Hosts(slots, "namespaces", cores=cores_for(shape), mtu=_MTU, congestion=congestion)
        )
        script = Path(__file__).resolve().with_name("rank.py")
        job = stack.enter_context(start_script(contender, script, contender.side, folder, hosts=hosts))
        remote = Remote(job, patience, end)
        remote.accept(listener, sum(slots))
        yield remote
