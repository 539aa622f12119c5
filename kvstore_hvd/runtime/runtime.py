"""One job, from start-up to shutdown: the object that owns everything else."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import math
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from mpi4py import MPI

from kvstore_hvd import _native, log
from kvstore_hvd.backends import eager_limit, mpi
from kvstore_hvd.backends.cores import update_threads
from kvstore_hvd.backends.group import Group
from kvstore_hvd.control.names import GLOBAL_SET, process_set_of
from kvstore_hvd.errors import CollectiveError
from kvstore_hvd.log import logger
from kvstore_hvd.process import waits
from kvstore_hvd.process.abort import abort_job
from kvstore_hvd.runtime import bootstrap, summary, topology
from kvstore_hvd.runtime.coordinator import Coordinator
from kvstore_hvd.runtime.fatal_report import FatalReport
from kvstore_hvd.runtime.ledger import ledger
from kvstore_hvd.runtime.mail import Mail
from kvstore_hvd.runtime.spaces import Spaces
from kvstore_hvd.runtime.timeline import Timeline
from kvstore_hvd.runtime.watchdog import Watchdog
from kvstore_hvd.settings import Hierarchy

_STATS_SECONDS = 5.0
_DRAIN_POLL_SECONDS = 0.05


class Runtime:
    def __init__(self, wanted: Sequence[int] | MPI.Intracomm | None) -> None:
        with bootstrap.watching_for_latecomers():
            comm = bootstrap.open_communicator(wanted)
            self.settings = settings = bootstrap.agree_on_settings(comm)
        self.rank, self.size = comm.rank, comm.size
        log.configure(self.rank, settings.log_level, settings.log_hide_time)
        host_of = topology.discover_hosts(comm)
        message_bytes = eager_limit.message_bytes(comm, host_of)
        self.world = Group(GLOBAL_SET, comm, range(self.size), host_of, message_bytes)
        ledger.forget_operator_errors()
        self._counters: dict[object, Iterator[int]] = defaultdict(itertools.count)

        self.mail = Mail(mpi.duplicate(comm))
        self.mail.handlers["lateness"] = lambda *_: self.main.cycle.lateness()
        started = mpi.broadcast_object(comm, time.time())
        self.timeline = Timeline(self.mail, started)
        self.spaces = Spaces(self.mail, started, lambda: self.main.loop)
        self._check_and_warn()
        _native.use_simd(settings.simd)
        _native.set_update_threads(update_threads(len(self.world.local)))

        # SyncBatchNorm exchanges in the middle of a pass, so it must never queue behind gradients.
        side_settings = dataclasses.replace(settings, fixed_payload=0, autotune=False, cycle_time_ms=0.0)
        side_world = Group(GLOBAL_SET, mpi.duplicate(comm), range(self.size), host_of, message_bytes)
        self.main = Coordinator(self.world, settings, self.timeline, self.spaces)
        self.side = Coordinator(side_world, side_settings, self.timeline, self.spaces)
        self.coordinators = (self.main, self.side)
        self.summary = summary.Summary(self.main.queue, has_link=len(self.world.hosts) > 1)
        if self.rank == 0:
            logger.info("The job has %d ranks. Route of CPU arrays: %s.", self.size, self.main.route)
            if message_bytes != eager_limit.UNCUT:
                logger.info("Messages between hosts have at most %d KiB.", message_bytes // 1024)
        self.fatal_report = FatalReport(self.mail, self.timeline, self.coordinators)
        self.watchdog = Watchdog(settings, self.mail, self.timeline, self.coordinators, self.fatal_report)
        core = settings.thread_affinity[self.world.local_position] if settings.thread_affinity else None
        for coordinator in self.coordinators:
            coordinator.start(core, self.watchdog.end_job)
        self.watchdog.start()

    def _check_and_warn(self) -> None:
        """The checks that need the topology or the file system. A problem on any rank is raised on all."""
        settings, problem = self.settings, ""
        cores, local_rank = settings.thread_affinity, self.world.local_position
        if settings.hierarchy is Hierarchy.DDL and math.prod(settings.ddl_tiers) != self.size:
            problem = (
                f"The tiers of DDL_OPTIONS, {'x'.join(map(str, settings.ddl_tiers))}, make "
                f"{math.prod(settings.ddl_tiers)} ranks, but the job has {self.size}. Make them equal."
            )
        elif cores and (local_rank >= len(cores) or cores[local_rank] >= (os.cpu_count() or 1)):
            problem = (
                f"HOROVOD_THREAD_AFFINITY names no core for local rank {local_rank}. "
                f"Give each local rank a number below {os.cpu_count()}."
            )
        records = self.rank == 0 and settings.timeline not in ("", "DYNAMIC")
        if records and not problem:
            try:
                self.timeline.open(settings.timeline)
            except OSError as error:
                problem = (
                    f"HOROVOD_TIMELINE cannot be written ({error}). Name a file in a folder that exists."
                )
        reports = mpi.allgather_objects(self.world.comm, (problem, records, settings.timeline_mark_cycles))
        for problem, _, _ in reports:
            if problem:
                raise CollectiveError(problem)
        _, records, mark_cycles = reports[0]
        self.timeline.switch(records, records and mark_cycles)
        if self.rank == 0:
            for warning in filter(None, (*settings.hints, settings.hierarchy_problem)):
                logger.warning(warning)

    def next_number(self, sequence: object) -> int:
        """0, 1, 2 and so on for each sequence: equal on ranks that make the same calls."""
        return next(self._counters[sequence])

    @waits.sleeps_on_exchanges
    def finish_pending(self, process_set: int | None = None) -> None:
        """Wait until this rank has nothing pending, or nothing in one process set."""
        for coordinator in self.coordinators:
            while not coordinator.queue.await_drained(_DRAIN_POLL_SECONDS):
                names = (name for name, *_ in coordinator.queue.outstanding())
                if process_set is not None and process_set not in map(process_set_of, names):
                    break

    def stats(self) -> dict[str, Any]:
        controller, executor = self.main.controller, self.main.executor
        hits = controller.hits + executor.history.replayed_entries
        answers = self.mail.ask_all("lateness", None, _STATS_SECONDS)
        # Each rank learns how late it was only in the next round, so the last one is settled here.
        longest: dict[int, float] = {}
        for _, last_round, _, waited in answers.values():
            longest[last_round] = max(waited, longest.get(last_round, 0))
        late = {
            rank: earlier + max(longest[last] - spent, 0)
            for rank, (earlier, last, spent, _) in answers.items()
        }
        return {
            "ranks": self.size,
            "route": self.main.route + ", NCCL for GPU arrays" * executor.used_gpus,
            **self.summary.figures(),
            "slowest_rank": max(late, key=late.__getitem__) if any(late.values()) else None,
            "bytes": executor.nbytes,
            "batches": executor.history.batches,
            "cache_hit_rate": hits / max(hits + controller.misses, 1),
            "kept_waiting_seconds": [late.get(rank, math.nan) for rank in range(self.size)],
        }

    def finish(self) -> None:
        """Finishes what is pending, and returns once every rank has called this. `close` must follow."""
        if self.settings.summary and self.rank == 0:
            can_halve = self.main.executor.history.is_mostly_wide
            print(summary.report(self.stats(), can_halve), file=sys.stderr, flush=True)
        for coordinator in self.coordinators:
            coordinator.leave()
        for coordinator in self.coordinators:
            coordinator.await_end()
        self.fatal_report.close()
        self.spaces.close()

    def close(self) -> None:
        """Until every rank has called this, one that freezes is still noticed."""
        self.mail.meet()
        self.watchdog.stop()
        self.timeline.flush()
        if not self.mail.close(self.watchdog.frozen_seconds + 1):
            log.insist(logging.CRITICAL, "A rank froze or was cut off during shutdown. Ending the job.")
            abort_job(1)
        self.timeline.close()
        if not self.fatal_report.has_begun:
            ledger.report_unread(self.rank)
