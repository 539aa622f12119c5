"""The watchdog thread: it answers the other ranks, and ends a job that can no longer end by itself."""

from __future__ import annotations

import math
import threading
import time
import traceback
from collections.abc import Sequence
from typing import NoReturn

from mpi4py import MPI

from kvstore_hvd.control.causes import Ending, gist_of
from kvstore_hvd.process import exits, keeper
from kvstore_hvd.process.abort import abort_job
from kvstore_hvd.process.signals import SignalWatch
from kvstore_hvd.runtime.coordinator import Coordinator
from kvstore_hvd.runtime.fatal_report import FatalReport
from kvstore_hvd.runtime.mail import Mail
from kvstore_hvd.runtime.stall_check import StallCheck
from kvstore_hvd.runtime.timeline import Timeline
from kvstore_hvd.settings import FROZEN_SECONDS, Settings

_TICK_SECONDS = 0.1
_BLOCKED_SECONDS = 1.0


class Watchdog:
    def __init__(
        self,
        settings: Settings,
        mail: Mail,
        timeline: Timeline,
        coordinators: Sequence[Coordinator],
        fatal_report: FatalReport,
    ) -> None:
        self.frozen_seconds = settings.stall_shutdown_seconds or FROZEN_SECONDS
        self._settings = settings
        self._mail = mail
        self._timeline = timeline
        self._coordinators = coordinators
        self._fatal_report = fatal_report
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._main, name="kvstore_hvd watchdog", daemon=True)
        self._silence = 0.0  # of the rank before this one, whose heartbeat it watches
        self._beat_at = -math.inf
        self._beat: MPI.Request | None = None
        self._signals = SignalWatch(settings.grace_seconds, settings.interrupt_seconds)
        self._stall_check = StallCheck(settings, mail, timeline, coordinators)
        mail.handlers["heartbeat"] = self._hear_heartbeat

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def end_job(self, message: str, status: int = 1) -> NoReturn:
        try:
            time.sleep(exits.grace_left() if status == 1 else 0)  # this or another rank may be saving
            keeper.tell("failing", status, f"rank {self._mail.rank} says: {gist_of(message)}")
            self._fatal_report.give(Ending(message))
        finally:
            abort_job(status)

    def _main(self) -> None:
        try:
            last, busy = time.monotonic(), False
            while not self._stopping.wait(0.001 if busy else _TICK_SECONDS):
                now = time.monotonic()
                # If the whole job was suspended, the time that this thread slept through is nobody's fault.
                self._silence += min(now - last, 5 * _TICK_SECONDS)
                last = now
                self._timeline.flush()
                busy = self._mail.pump()
                queues = [coordinator.queue for coordinator in self._coordinators]
                longest = max(max(queue.longest_wait(), queue.running_for()) for queue in queues)
                self._check_neighbour(now)
                self._check_signals(now, longest)
                self._check_stalls(now, longest)
                exits.check_script()
                self._coordinators[0].spaces.summon_idle_ranks()
                for coordinator in self._coordinators:
                    if fault := coordinator.executor.fault(self._fatal_report.blame_silent_ranks):
                        self.end_job(fault)
        except Exception:
            self.end_job(f"The watchdog lost contact with the other ranks:\n{traceback.format_exc()}")

    def _hear_heartbeat(self, _sender: int, _content: None) -> None:
        self._silence = 0.0

    def _check_neighbour(self, now: float) -> None:
        """Heartbeats go round a ring, so no rank's load grows with the job and rank 0 is watched too."""
        rank, size = self._mail.rank, self._mail.size
        period = min(self.frozen_seconds / 8, 5.0)
        if now - self._beat_at >= period and not self._beat:
            self._beat_at, self._beat = now, self._mail.send((rank + 1) % size, "heartbeat")
        if self._silence > self.frozen_seconds + period + 2 * _TICK_SECONDS:
            self.end_job(
                f"Nothing has been heard from rank {(rank - 1) % size} for {self._silence:.0f} s: it is "
                "frozen or cut off. Ending the job. HOROVOD_STALL_SHUTDOWN_TIME_SECONDS sets this limit."
            )

    def _check_signals(self, now: float, longest_wait: float) -> None:
        if overdue := self._signals.overdue(now, longest_wait > _BLOCKED_SECONDS):
            self.end_job(f"{overdue[1]}. Ending the job.", 128 + overdue[0])

    def _check_stalls(self, now: float, longest_wait: float) -> None:
        if self._settings.stall_check_disable:
            return
        if reason := self._stall_check.reason_to_end(now, longest_wait):
            self.end_job(reason)
