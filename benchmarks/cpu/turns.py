"""Starts one side's turn as a job, and reads its result."""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from works import BETWEEN_HOSTS

from support.jobs import TESTS, RunningJob, start_job

HERE = Path(__file__).resolve().parent
_DEADLINE_SECONDS = 300
_BECOME = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"


class Contender(NamedTuple):
    side: str  # in sides.py
    mpi: str
    python: str = sys.executable
    env: Mapping[str, str] = {}
    ranks: int = 2
    checkout: Path = TESTS.parent  # whose kvstore_hvd it runs


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else 'an unnamed CPU'}"


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def start_script(
    contender: Contender, script: Path, *arguments: str, **options: Any
) -> contextlib.AbstractContextManager[RunningJob]:
    """The options are those of start_job."""
    return start_job(
        ["-c", _BECOME, contender.python, script, *arguments],
        contender.ranks,
        mpi=contender.mpi,
        env={
            "PYTHONPATH": os.pathsep.join(map(str, [contender.checkout, HERE, HERE.parent, TESTS])),
            "CUDA_VISIBLE_DEVICES": "-1",  # beside a GPU, the hook would leave MXNet's bulking on
            **contender.env,
        },
        **options,
    )


def run_script(contender: Contender, script: str, *arguments: str, hosts: Any = None) -> list[Any]:
    """What each rank reported."""
    with _parameter_server() if contender.side == "dist_sync" else contextlib.nullcontext({}) as server_env:
        served = contender._replace(env={**server_env, **contender.env})
        with start_script(served, HERE / script, *arguments, hosts=hosts, deadline=_DEADLINE_SECONDS) as each:
            job = each.finish()
    if job.status != 0:
        raise SystemExit(f"{contender} failed:\n{job.output}")
    return [json.loads(text) for text in re.findall(r"^RESULT (.*)$", job.output, re.MULTILINE)]


def take_turn(contender: Contender, works: Sequence[str]) -> dict[str, float]:
    """The seconds of each work on the slowest rank."""
    seconds = {}
    on_one = [work for work in works if work not in BETWEEN_HOSTS]
    for hosts, some in ((None, on_one), ((1, 1), [work for work in BETWEEN_HOSTS if work in works])):
        if some:
            results = run_script(contender, "worker.py", contender.side, *some, hosts=hosts)
            if len({result["weights"] for result in results}) > 1:
                raise SystemExit(f"{contender} trained replicas that differ")
            seconds.update(
                {work: max(each["seconds"][work] for each in results) for work in results[0]["seconds"]}
            )
    return seconds


@contextlib.contextmanager
def _parameter_server() -> Iterator[dict[str, str]]:
    """Runs dist_sync's scheduler and one server on loopback, and gives the workers' environment."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(port),
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_NUM_SERVER": "1",
        "DMLC_NUM_WORKER": "2",
        "OMP_NUM_THREADS": "1",
    }
    helpers = [
        subprocess.Popen([sys.executable, "-c", "import mxnet"], env={**os.environ, **env, "DMLC_ROLE": role})
        for role in ("scheduler", "server")
    ]
    try:
        yield {**env, "DMLC_ROLE": "worker"}
    finally:
        for helper in helpers:
            helper.kill()
            helper.wait()
