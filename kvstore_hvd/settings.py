"""The environment variables, read once into one frozen object."""

from __future__ import annotations

import difflib
import enum
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from kvstore_hvd.log import LEVELS

_SWITCH = {
    "1": True,
    "true": True,
    "on": True,
    "yes": True,
    "0": False,
    "false": False,
    "off": False,
    "no": False,
}

FROZEN_SECONDS = 600.0  # unless a stall shutdown time is set

_PREFIX = re.compile("^(HOROVOD|KVSTORE_HVD)_")

# Job scripts export these for Horovod's build, launcher or other frameworks.
_HARMLESS = """
    MPI_THREADS_DISABLE DYNAMIC_PROCESS_SETS GROUPED_ALLREDUCES CONTROLLER CPU_OPERATIONS GPU_OPERATIONS
    GPU_ALLREDUCE GPU_ALLGATHER GPU_BROADCAST GPU_ALLTOALL GPU_REDUCESCATTER ENABLE_ASYNC_COMPLETION
    AUTOTUNE_GAUSSIAN_PROCESS_NOISE CCL_BGT_AFFINITY
"""


class Hierarchy(enum.Enum):
    DEFAULT = "default"  # shared memory and then MPI for CPU arrays, flat NCCL for GPU arrays
    FLAT = "flat"
    TORUS = "torus"  # NCCL within and between hosts
    HOST_STAGED = "hierarchical"  # NCCL within a host, MPI between hosts
    DDL = "ddl"  # the tiers of Settings.ddl_tiers


def _switch(text: str) -> bool:
    if text.lower() not in _SWITCH:
        raise ValueError("use 1 or 0 (or true, false, on, off)")
    return _SWITCH[text.lower()]


def _mode(text: str) -> str:
    """Job scripts carry other modes, which get a warning rather than an error."""
    return str(int(_SWITCH[text.lower()])) if text.lower() in _SWITCH else text


def _whole(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"\+?\d+(\.0*)?", text) or not low <= float(text) <= high:
            raise ValueError(f"use a whole number from {low} to {high}")
        return int(float(text))

    return parse


def _real(high: int, unit: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not 0 <= value <= high:
            raise ValueError(f"use a number of {unit} from 0 to {high}")
        return value

    return parse


def _log_level(text: str) -> str:
    if text.lower() not in LEVELS:
        raise ValueError(f"use one of {', '.join(LEVELS)}")
    return text.lower()


def _store(text: str) -> str:
    if text.lower() not in ("horovod", "local"):
        raise ValueError("use horovod to train one model, or local to train one on each rank")
    return text.lower()


def _cores(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+(\s*,\s*\d+)*", text):
        raise ValueError("give a core number for each local rank, with commas between them")
    return tuple(map(int, text.split(",")))


def _ddl_tiers(text: str) -> tuple[int, ...]:
    if not re.search(r"(^|\s)-mode\b", text):
        return ()
    mode = re.search(r"(?:^|\s)-mode\s+[a-zA-Z]:([1-9]\d*(?:x[1-9]\d*)*)(?:\s|$)", text)
    if not mode:
        raise ValueError('give the tier sizes like "-mode b:4x2"')
    return tuple(map(int, mode[1].split("x")))


def _variable(names: str, parse: Callable[[str], Any], default: Any, *, agreed: bool = True) -> Any:
    """A field read from the first of `names` that is set. All ranks must have an `agreed` field equal."""
    return field(default=default, metadata={"names": names.split(), "parse": parse, "agreed": agreed})


@dataclass(frozen=True)
class Settings:
    fusion_threshold: int = _variable("HOROVOD_FUSION_THRESHOLD", _whole(0, 2**40), 128 * 2**20)
    cycle_time_ms: float = _variable("HOROVOD_CYCLE_TIME", _real(60_000, "milliseconds"), 8.0)
    cache_capacity: int = _variable("HOROVOD_CACHE_CAPACITY", _whole(0, 2**20), 32768)
    rings: int = _variable("HOROVOD_NUM_NCCL_STREAMS HOROVOD_NUM_STREAMS", _whole(1, 64), 1)
    batch_d2d_memcopies: bool = _variable("HOROVOD_BATCH_D2D_MEMCOPIES", _switch, True)
    disable_group_fusion: bool = _variable("HOROVOD_DISABLE_GROUP_FUSION", _switch, False)
    hierarchical_allreduce: bool = _variable("HOROVOD_HIERARCHICAL_ALLREDUCE", _switch, False)
    hierarchical_allgather: bool = _variable("HOROVOD_HIERARCHICAL_ALLGATHER", _switch, False)
    torus_allreduce: bool = _variable("HOROVOD_TORUS_ALLREDUCE", _switch, False)
    allreduce_mode: str = _variable("HOROVOD_ALLREDUCE_MODE", _mode, "0")
    ddl_tiers: tuple[int, ...] = _variable("DDL_OPTIONS", _ddl_tiers, ())
    two_stage_loop: bool | None = _variable("HOROVOD_TWO_STAGE_LOOP", _switch, None)
    fixed_payload: int = _variable("HOROVOD_FIXED_PAYLOAD", _whole(0, 2**20), 0)
    stall_check_disable: bool = _variable("HOROVOD_STALL_CHECK_DISABLE", _switch, False)
    stall_check_seconds: float = _variable("HOROVOD_STALL_CHECK_TIME_SECONDS", _real(10**9, "seconds"), 60.0)
    stall_shutdown_seconds: float = _variable(
        "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", _real(10**9, "seconds"), 0.0
    )
    grace_seconds: float = _variable("KVSTORE_HVD_GRACE_SECONDS", _real(10**6, "seconds"), 30.0, agreed=False)
    interrupt_seconds: float = _variable(
        "KVSTORE_HVD_INTERRUPT_SECONDS", _real(10**6, "seconds"), 3.0, agreed=False
    )
    clean_up_seconds: float = _variable(
        "KVSTORE_HVD_CLEAN_UP_SECONDS", _real(10**6, "seconds"), 2.0, agreed=False
    )
    restart_pause_seconds: float = _variable(
        "KVSTORE_HVD_RESTART_PAUSE_SECONDS", _real(10**6, "seconds"), 1.0, agreed=False
    )
    timeline: str = _variable("HOROVOD_TIMELINE", str, "", agreed=False)
    timeline_mark_cycles: bool = _variable("HOROVOD_TIMELINE_MARK_CYCLES", _switch, False, agreed=False)
    log_level: str = _variable("HOROVOD_LOG_LEVEL", _log_level, "warning", agreed=False)
    log_hide_time: bool = _variable("HOROVOD_LOG_HIDE_TIME", _switch, False, agreed=False)
    autotune: bool = _variable("HOROVOD_AUTOTUNE", _switch, False)
    autotune_log: str = _variable("HOROVOD_AUTOTUNE_LOG", str, "", agreed=False)
    autotune_warmup_samples: int = _variable("HOROVOD_AUTOTUNE_WARMUP_SAMPLES", _whole(0, 10**6), 3)
    autotune_steps_per_sample: int = _variable("HOROVOD_AUTOTUNE_STEPS_PER_SAMPLE", _whole(1, 10**6), 10)
    autotune_max_samples: int = _variable("HOROVOD_AUTOTUNE_BAYES_OPT_MAX_SAMPLES", _whole(1, 10**6), 20)
    thread_affinity: tuple[int, ...] = _variable("HOROVOD_THREAD_AFFINITY", _cores, (), agreed=False)
    check_replicas: int | None = _variable("KVSTORE_HVD_CHECK_REPLICAS", _whole(0, 10**9), None)
    kvstore: str = _variable("KVSTORE_HVD_KVSTORE", _store, "")
    gradient_means: bool | None = _variable("KVSTORE_HVD_GRADIENT_MEANS", _switch, None)
    record_collectives: bool = _variable("KVSTORE_HVD_RECORD_COLLECTIVES", _switch, True)
    shared_memory: bool = _variable("KVSTORE_HVD_SHARED_MEMORY", _switch, True)
    simd: bool = _variable("KVSTORE_HVD_SIMD", _switch, True, agreed=False)
    fuse_updates: bool = _variable("KVSTORE_HVD_FUSE_UPDATES", _switch, True)
    shard_optimizer: bool = _variable("KVSTORE_HVD_SHARD_OPTIMIZER", _switch, False)
    summary: bool = _variable("KVSTORE_HVD_SUMMARY", _switch, False, agreed=False)
    force_exchange: bool = _variable("KVSTORE_HVD_FORCE_EXCHANGE", _switch, False)

    given: frozenset[str] = frozenset()  # the fields that the user set
    hints: tuple[str, ...] = ()

    @classmethod
    def from_environment(cls, environ: Mapping[str, str]) -> Settings:
        values: dict[str, Any] = {}
        for each in _VARIABLES:
            name = next((name for name in each.metadata["names"] if environ.get(name, "").strip()), None)
            if name:
                try:
                    values[each.name] = each.metadata["parse"](environ[name].strip())
                except ValueError as remedy:
                    raise ValueError(f"{name}={environ[name]!r} is not valid: {remedy}.") from None
        return cls(**values, given=frozenset(values), hints=_spelling_hints(environ))

    @classmethod
    def or_defaults(cls, environ: Mapping[str, str]) -> Settings:
        """For use before the job has started, which reports a bad value."""
        try:
            return cls.from_environment(environ)
        except ValueError:
            return cls()

    def agreed_values(self) -> dict[str, Any]:
        """What every rank must have in common, by variable name."""
        values = {each.name: getattr(self, each.name) for each in _VARIABLES}
        if self.autotune and "rings" not in self.given:
            values["rings"] = None  # see max_rings
        return {
            each.metadata["names"][0]: values[each.name] for each in _VARIABLES if each.metadata["agreed"]
        }

    @property
    def max_rings(self) -> int:
        """How many NCCL rings a batch may be sent to. The tuner may try more than it starts with."""
        return 4 if self.autotune and "rings" not in self.given else self.rings

    @property
    def hierarchy(self) -> Hierarchy:
        if self.hierarchy_problem:
            return Hierarchy.FLAT
        return next(iter(self._asked_hierarchies()), Hierarchy.DEFAULT)

    @property
    def hierarchy_problem(self) -> str:
        asked = self._asked_hierarchies()
        if self.allreduce_mode.lower() not in _SWITCH:
            return (
                f"HOROVOD_ALLREDUCE_MODE={self.allreduce_mode} is neither 0 nor 1; using the flat allreduce."
            )
        if len(asked) > 1:
            return f"{' and '.join(asked.values())} conflict; using the flat allreduce. Set only one."
        return ""

    def _asked_hierarchies(self) -> dict[Hierarchy, str]:
        choices = [
            (self.torus_allreduce, Hierarchy.TORUS, "HOROVOD_TORUS_ALLREDUCE"),
            (_SWITCH.get(self.allreduce_mode.lower()), Hierarchy.TORUS, "HOROVOD_ALLREDUCE_MODE"),
            (self.hierarchical_allreduce, Hierarchy.HOST_STAGED, "HOROVOD_HIERARCHICAL_ALLREDUCE"),
            (self.ddl_tiers, Hierarchy.DDL, "DDL_OPTIONS"),
        ]
        return {hierarchy: name for asked, hierarchy, name in choices if asked}


_VARIABLES = [each for each in fields(Settings) if each.metadata]


def read_one(setting: str, environ: Mapping[str, str]) -> Any:
    """For a script that may never start a job, and so must not fail over another variable."""
    (names,) = (each.metadata["names"] for each in _VARIABLES if each.name == setting)
    return getattr(Settings.from_environment({n: environ[n] for n in names if n in environ}), setting)


def _spelling_hints(environ: Mapping[str, str]) -> tuple[str, ...]:
    known = [name for each in _VARIABLES for name in each.metadata["names"]] + ["KVSTORE_HVD_AUTOLOAD"]
    harmless = {f"HOROVOD_{name}" for name in _HARMLESS.split()}
    # The shared prefix would make every name look close to every other.
    by_ending = {_PREFIX.sub("", name): name for name in known if _PREFIX.match(name)}
    return tuple(
        f"{name} is not a setting and is ignored. Did you mean {by_ending[close]}?"
        for name in sorted(set(environ) - set(known) - harmless)
        if _PREFIX.match(name)
        for close in difflib.get_close_matches(_PREFIX.sub("", name).upper(), by_ending, n=1, cutoff=0.8)
    )
