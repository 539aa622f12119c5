"""The coordinator thread: it drives one controller with one queue over one communicator."""

from __future__ import annotations

import os
import threading
import traceback
from collections.abc import Callable

from kvstore_hvd._native import Cycle, Queue, Replays
from kvstore_hvd.backends import nccl
from kvstore_hvd.backends.cores import has_a_spare_core
from kvstore_hvd.backends.group import Group
from kvstore_hvd.backends.host import HostBackend
from kvstore_hvd.control.batch import Batch
from kvstore_hvd.control.controller import Controller, Rules
from kvstore_hvd.runtime.autotune import Autotune, initial_tuning
from kvstore_hvd.runtime.control_plane import ControlPlane
from kvstore_hvd.runtime.executor import Executor
from kvstore_hvd.runtime.round_loop import RoundLoop
from kvstore_hvd.runtime.spaces import Spaces
from kvstore_hvd.runtime.timeline import Timeline
from kvstore_hvd.settings import Settings

_GPU_SPIN_SECONDS = 1e-3
_IDLE_SPIN_SECONDS = 300e-6
_CORES_TO_SPIN = 4  # the script and MXNet's two workers for a GPU come first


class Coordinator:
    def __init__(self, world: Group, settings: Settings, timeline: Timeline, spaces: Spaces) -> None:
        """All ranks call this. It takes over the group's communicator."""
        self.queue, self.spaces = Queue(), spaces
        self.queue.set_gpu_spin(_GPU_SPIN_SECONDS * (len(os.sched_getaffinity(0)) >= _CORES_TO_SPIN))
        if world.size > 1 and has_a_spare_core(len(world.local)):
            self.queue.set_idle_spin(_IDLE_SPIN_SECONDS)
        host = HostBackend(settings)
        windows = host.open(world)
        self.route = _describe_route(world, bool(windows))
        self._plane = ControlPlane(world, windows, settings.two_stage_loop)
        self._replays = Replays()
        self.cycle = Cycle(self.queue, self._replays, host.pipeline, self._plane.route)
        self.executor = Executor(
            world, settings, self.queue, self.cycle, self._replays, host, timeline, spaces
        )
        rules = Rules(
            world.size,
            settings.cache_capacity,
            settings.fixed_payload,
            fuse_groups=not settings.disable_group_fusion,
            default_gpu=lambda rank: nccl.default_device(
                next(h.index(rank) for h in world.hosts if rank in h)
            ),
        )
        self.controller = Controller(world.position, rules, initial_tuning(settings, world), self.queue)
        self._autotune = Autotune(settings, world) if settings.autotune and world.position == 0 else None
        self._timeline = timeline
        self._ended = threading.Event()
        self.loop = RoundLoop(
            self.controller,
            self.queue,
            self.cycle,
            self._replays,
            negotiate=self._plane.negotiate,
            execute=self._execute,
            before_round=self._before_round,
            on_failed_space=spaces.on_failed,
        )
        timeline.on_switch.append(self._allow_replay)
        self._allow_replay()

    def start(self, core: int | None, end_job: Callable[[str], None]) -> None:
        self._thread = threading.Thread(
            target=self._main, args=(core, end_job), name="kvstore_hvd coordinator", daemon=True
        )
        self._thread.start()

    def leave(self) -> None:
        """Refuse new work. The thread ends once every rank has left and finished what it had pending."""
        self.queue.close(
            "kvstore_hvd has been shut down. Call hvd.init() again, and make new stores and trainers."
        )
        self.loop.leaving = True
        self.queue.wake()

    def await_end(self) -> None:
        self._ended.wait()  # a join that a signal's handler interrupts cannot be repeated
        self._thread.join()

    def _main(self, core: int | None, end_job: Callable[[str], None]) -> None:
        try:
            if core is not None:
                os.sched_setaffinity(0, {core})
            self.loop.run()
            self.executor.close()
            self._plane.free()
            self._ended.set()
        except Exception:
            end_job(f"The coordinator failed, which leaves the ranks out of step:\n{traceback.format_exc()}")

    def _execute(self, runs: list[Batch]) -> None:
        self.executor.run(runs)
        if self._autotune and runs:
            self._autotune.observe(runs, self.controller)
            if self._autotune.is_done:
                self._autotune = None
                self._allow_replay()

    def _allow_replay(self) -> None:
        """The timeline and the autotuner must see every batch."""
        self._replays.enable(not (self._timeline.recording or self._autotune or self.loop.leaving))

    def _before_round(self) -> None:
        self.executor.history.keep_replayed()
        if self._timeline.marks_cycles:
            self._timeline.mark_cycle()


def _describe_route(world: Group, has_window: bool) -> str:
    """Of CPU arrays."""
    within = "shared memory" if has_window else "MPI"
    if len(world.hosts) == 1:
        return f"{within} on one host" if world.size > 1 else "none needed"
    return f"{within + ' within and ' if has_window else ''}MPI between {len(world.hosts)} hosts"
