"""What the runtime does when the script ends, well or badly."""

from __future__ import annotations

import logging
from collections.abc import Callable

from mpi4py import MPI

from kvstore_hvd.log import insist
from kvstore_hvd.process.abort import abort_job
from kvstore_hvd.runtime.runtime import Runtime

_DRAIN_SECONDS = 0.5


class Endings:
    """The `Job` of `process.exits`."""

    def __init__(self, running: Callable[[], Runtime | None], stop: Callable[[], object]) -> None:
        self._running = running
        self._stop = stop

    def report_failure(self, what: str, error: BaseException | None) -> None:
        if runtime := self._running():
            runtime.watchdog.report_fatal(f"Ending the job, as rank {runtime.rank} {what}")
        else:
            insist(logging.CRITICAL, f"Ending the job, as rank {MPI.COMM_WORLD.rank} {what}")

    def leave(self) -> None:
        runtime = self._running()
        if runtime is None:
            return
        try:
            self._stop()
        except BaseException as error:
            runtime.watchdog.end_job(
                f"Ending the job, as {error!r} came while this rank waited for the others to end."
            )
        if runtime.failed_unseen:
            insist(
                logging.CRITICAL, "Work that was pending when the script ended has failed. Ending the job."
            )
            abort_job(1)

    def abandon(self, status: int) -> None:
        runtime = self._running()
        if runtime is None:
            return
        # MXNet would wait for ever for the exchanges that cannot finish.
        if not all(coordinator.queue.await_drained(_DRAIN_SECONDS) for coordinator in runtime.coordinators):
            abort_job(status)
