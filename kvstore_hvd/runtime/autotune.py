"""The tuning that a job starts with, and rank 0's tuner with its clock and log."""

from __future__ import annotations

import time

from kvstore_hvd.backends.group import Group
from kvstore_hvd.backends.tiers import SHARD_ALIGNMENT
from kvstore_hvd.control.batch import Batch
from kvstore_hvd.control.controller import Controller
from kvstore_hvd.control.messages import Tuning
from kvstore_hvd.control.tuner import Sample, Schedule, Tuner
from kvstore_hvd.log import logger
from kvstore_hvd.settings import Hierarchy, Settings

_HIERARCHY_SETTINGS = {"hierarchical_allreduce", "torus_allreduce", "allreduce_mode", "ddl_tiers"}


def initial_tuning(settings: Settings, world: Group) -> Tuning:
    tiered_gpu = settings.hierarchy not in (Hierarchy.DEFAULT, Hierarchy.FLAT)
    threshold = settings.fusion_threshold
    if tiered_gpu:
        # A full buffer then cuts into whole shards without padding.
        unit = SHARD_ALIGNMENT * (world.size if settings.hierarchy is Hierarchy.DDL else len(world.hosts[0]))
        threshold = -(-threshold // unit) * unit
    return Tuning(
        threshold,
        settings.cycle_time_ms,
        cache=settings.cache_capacity > 0,
        rings=settings.rings,
        tiered_cpu=settings.hierarchy is not Hierarchy.FLAT,
        tiered_gpu=tiered_gpu,
    )


class Autotune:
    def __init__(self, settings: Settings, world: Group) -> None:
        has_tiers = 1 < len(world.hosts) < world.size and not settings.given & _HIERARCHY_SETTINGS
        cpu = {
            "fusion_threshold": "fusion_threshold" not in settings.given,
            "cycle_time_ms": "cycle_time_ms" not in settings.given,
            "cache": "cache_capacity" not in settings.given,
            "tiered_cpu": has_tiers,
        }
        gpu = {"rings": "rings" not in settings.given, "tiered_gpu": has_tiers}
        schedule = Schedule(
            settings.autotune_warmup_samples,
            settings.autotune_steps_per_sample,
            settings.autotune_max_samples,
        )
        self._tuner = Tuner(
            initial_tuning(settings, world), filter(cpu.get, cpu), filter(gpu.get, gpu), schedule
        )
        self._log_path = settings.autotune_log
        self._write("w", ",".join([*Tuning._fields, "bytes_per_second", "kept"]))

    @property
    def is_done(self) -> bool:
        return self._tuner.best is not None

    def observe(self, runs: list[Batch], controller: Controller) -> None:
        tuner = self._tuner
        for batch in runs:
            if tuner.best is None and (tuning := tuner.observe(batch, controller.tuning, time.monotonic())):
                controller.propose(tuning)
                self._write_sample(tuner.samples[-1], kept=False)
                if tuner.best:
                    self._write_sample(tuner.best, kept=True)
                    logger.info("Autotuning is done, and keeps %s.", tuning)

    def _write_sample(self, sample: Sample, kept: bool) -> None:
        self._write(
            "a", ",".join(f"{value:.12g}" for value in (*sample.tuning, round(sample.bytes_per_second), kept))
        )

    def _write(self, mode: str, line: str) -> None:
        if not self._log_path:
            return
        try:
            with open(self._log_path, mode) as log:
                print(line, file=log)
        except OSError as error:
            logger.warning("HOROVOD_AUTOTUNE_LOG cannot be written (%s). Tuning goes on without it.", error)
            self._log_path = ""
