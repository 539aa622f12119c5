"""The settings that a flag or the YAML file can give, and the variable that carries each to the ranks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable

from kvstore_hvd.launcher.inputs import number, one_of, positive, switch, whole_number


@dataclass(frozen=True)
class Setting:
    flag: str
    key: str  # section.key in the YAML file
    variable: str
    convert: Callable[[str], str]  # from what the user wrote to the variable's value; raises ValueError
    help: str
    opposite: str = ""  # the flag that turns a switch off; only switches have one


def _count(text: str) -> str:
    return str(whole_number(text))


def _positive(text: str) -> str:
    return str(positive(text))


def _number(text: str) -> str:
    return repr(number(text)).removesuffix(".0")


def _mebibytes(text: str) -> str:
    return str(round(number(text) * 2**20))


def _on(text: str) -> str:
    return str(int(switch(text)))


def _off(text: str) -> str:
    return str(int(not switch(text)))


def _cores(text: str) -> str:
    return ",".join(_count(core) for core in text.split(","))


def _level(text: str) -> str:
    return one_of(text, ("trace", "debug", "info", "warning", "error", "fatal"))


def _value(flag: str, key: str, variable: str, convert: Callable[[str], str], help: str) -> Setting:
    return Setting(f"--{flag}", key, f"HOROVOD_{variable}", convert, help)


def _switch(flag: str, key: str, variable: str, help: str, convert: Callable[[str], str] = _on) -> Setting:
    return Setting(f"--{flag}", key, f"HOROVOD_{variable}", convert, help, f"--no-{flag}")


def _ours(flag: str, help: str) -> Setting:
    name = flag.replace("-", "_")
    return Setting(f"--{flag}", f"params.{name}", f"KVSTORE_HVD_{name.upper()}", _on, help, f"--no-{flag}")


def _named(key: str, convert: Callable[[str], str], help: str, variable: str = "") -> Setting:
    """A setting whose flag, and unless it is given its variable, follow from its key."""
    name = key.removeprefix("params.").removeprefix("library_options.").replace(".", "_")
    flag, variable = name.replace("_", "-"), variable or name.upper()
    if convert is _on:
        return _switch(flag, key, variable, help)
    return _value(flag, key, variable, convert, help)


SETTINGS = (
    Setting(
        "--kvstore",
        "params.kvstore",
        "KVSTORE_HVD_KVSTORE",
        lambda text: one_of(text, ("horovod", "local")),
        "horovod: a script that was written for one process trains one model; local: one on each rank",
    ),
    _ours("shard-optimizer", "give each rank its share of the optimizer's states and work"),
    _ours("summary", "say at the end where the steps' time went"),
    _named("params.fusion_threshold_mb", _mebibytes, "largest fused batch; 0 is off", "FUSION_THRESHOLD"),
    _named("params.cycle_time_ms", _number, "longest that a ready tensor waits for others", "CYCLE_TIME"),
    _named("params.cache_capacity", _count, "entries in the response cache; 0 is off"),
    _named("params.hierarchical_allreduce", _on, "reduce within each host, then between hosts on MPI"),
    _named("params.hierarchical_allgather", _on, "gather within each host, then between hosts"),
    _named("params.torus_allreduce", _on, "reduce within each host, then between hosts on NCCL"),
    _switch("autotune", "autotune.enabled", "AUTOTUNE", "search for the fastest settings while training"),
    _named("autotune.log_file", str, "where to record the search", "AUTOTUNE_LOG"),
    _named("autotune.warmup_samples", _count, "samples to discard first"),
    _named("autotune.steps_per_sample", _positive, "steps measured for each sample"),
    _named("autotune.bayes_opt_max_samples", _positive, "most samples to take"),
    _named("timeline.filename", str, "where to write a trace", "TIMELINE"),
    _named("timeline.mark_cycles", _on, "mark the coordinator's rounds in the trace"),
    _switch("stall-check", "stall_check.enabled", "STALL_CHECK_DISABLE", "warn of late ranks", _off),
    _named("stall_check.warning_time_seconds", _number, "warn after this long", "STALL_CHECK_TIME_SECONDS"),
    _named(
        "stall_check.shutdown_time_seconds",
        _number,
        "end the job after this long; 0 is never",
        "STALL_SHUTDOWN_TIME_SECONDS",
    ),
    _named("library_options.num_nccl_streams", _positive, "NCCL rings that run side by side"),
    _named("library_options.thread_affinity", _cores, "the coordinator's core for each local rank: 0,8"),
    _named("library_options.mpi_threads_disable", _on, "passed on, and harmless"),
    _value("log-level", "logging.level", "LOG_LEVEL", _level, "trace, debug, info, warning, error or fatal"),
    Setting(
        "--log-with-timestamp",
        "logging.with_timestamp",
        "HOROVOD_LOG_HIDE_TIME",
        _off,
        "put the time in log messages",
        "--log-without-timestamp",
    ),
    _switch("log-hide-timestamp", "logging.hide_timestamp", "LOG_HIDE_TIME", "older form of the above"),
)

# Flags and keys that tune parts of Horovod which have no counterpart here.
UNUSED = {
    "--autotune-gaussian-process-noise": "autotune.gaussian_process_noise",
    "--ccl-bgt-affinity": "library_options.ccl_bgt_affinity",
    "--gloo-timeout-seconds": "library_options.gloo_timeout_seconds",
}
