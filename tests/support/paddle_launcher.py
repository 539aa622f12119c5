"""Runs a plain Paddle script under Paddle's own launcher, and under hvdrun."""

import sys

import numpy as np

from support.hosts import Hosts
from support.jobs import TESTS, run_hvdrun, run_job

# The libuv form of its rendezvous server sometimes aborts rank 0 when another rank exits.
GLOO = {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo", "FLAGS_tcp_store_using_libuv": 0}


def launch_line(ranks):
    return ["-m", "paddle.distributed.launch", "--nproc_per_node", ranks]


def run_in_a_namespace(args, env, cwd, deadline=180):
    """Paddle's rendezvous listens on every interface."""
    with Hosts((), "namespaces") as hosts:
        return run_job(args, mpi=None, hosts=hosts, env=GLOO | env, cwd=cwd, deadline=deadline)


def results_under_both_launchers(args, ranks, folder, env, deadline=180):
    """Ours and Paddle's, by rank and name. Each rank of the script writes them to RANK.npz."""
    ours, theirs = folder / "ours", folder / "theirs"
    ours.mkdir()
    theirs.mkdir()
    with Hosts((), "namespaces") as hosts:  # a project's trainer may try to download
        command = ["-np", ranks, sys.executable, *args]
        job = run_hvdrun(command, hosts=hosts, env=env, cwd=ours, deadline=deadline)
    assert job.status == 0 and "kvstore_hvd rank" not in job.output, job.output
    one_mesh = TESTS / "scripts/paddle_one_mesh.py"
    job = run_in_a_namespace([*launch_line(ranks), one_mesh, *args], env, theirs, deadline)
    assert job.status == 0, job.output
    return [[dict(np.load(each / f"{rank}.npz")) for rank in range(ranks)] for each in (ours, theirs)]


def assert_same_results(ours, theirs, tolerance):
    for rank, (own, expected) in enumerate(zip(ours, theirs)):
        assert own and list(own) == list(expected)
        for name in own:
            np.testing.assert_allclose(
                own[name],
                expected[name],
                tolerance,
                tolerance,
                equal_nan=False,
                err_msg=f"{name}, rank {rank}",
            )
