"""What the runtime does when the script ends, well or badly."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable

from mpi4py import MPI

from kvstore_hvd.control.causes import conclude
from kvstore_hvd.log import insist
from kvstore_hvd.process.abort import abort_job
from kvstore_hvd.runtime.failures import Failures
from kvstore_hvd.runtime.runtime import Runtime

_DRAIN_SECONDS = 0.5


class Endings:
    """The `Job` of `process.exits`. It outlasts the runtime, as a script can fail after hvd.shutdown()."""

    def __init__(
        self, running: Callable[[], Runtime | None], stop: Callable[[], object], failures: Failures
    ) -> None:
        self._running = running
        self._stop = stop
        self._failures = failures

    def report_failure(self, what: str, error: BaseException | None) -> None:
        runtime = self._running()
        rank = runtime.rank if runtime else MPI.COMM_WORLD.rank
        summary = "" if error is None else "".join(traceback.format_exception_only(type(error), error))
        ending = self._failures.ending(f"Ending the job, as rank {rank} {what}", summary.rstrip())
        if runtime:
            runtime.fatal_report.give(ending)
        elif ending.skipped:
            insist(logging.CRITICAL, conclude(ending.message, self._failures.of_operators, True))
        else:
            insist(logging.CRITICAL, ending.message)

    def leave(self) -> None:
        runtime = self._running()
        if runtime is None:
            return
        self._failures.script_has_ended = True
        try:
            self._stop()
        except BaseException as error:
            runtime.watchdog.end_job(
                f"Ending the job, as {error!r} came while this rank waited for the others to end."
            )
        if self._failures.unseen:
            abort_job(1)

    def abandon(self, status: int) -> None:
        runtime = self._running()
        if runtime is None:
            return
        # MXNet would wait for ever for the exchanges that cannot finish.
        if not all(coordinator.queue.await_drained(_DRAIN_SECONDS) for coordinator in runtime.coordinators):
            abort_job(status)
        if self._failures.happened:
            self._failures.take_unread()
