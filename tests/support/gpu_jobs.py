"""Runs a script of tests/gpu/scripts on several real NCCL ranks that share one GPU."""

import shutil

from support.jobs import TESTS, run_job

SHARING_A_GPU = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "WARN"}


def gpu_mpi():
    return "system" if shutil.which("ompi_info") else "mpich"


def run_script(script, ranks, *arguments, env=None):
    command = [TESTS / "gpu" / "scripts" / script, *arguments]
    return run_job(command, ranks, mpi=gpu_mpi(), env={**SHARING_A_GPU, **(env or {})}, deadline=150)


def run_gpu_job(script, ranks, *arguments, env=None):
    """The job must pass on every rank and leave nothing behind."""
    job = run_script(script, ranks, *arguments, env=env)
    assert job.status == 0, job.output
    assert job.output.count("all checks passed") == ranks, job.output
    assert job.leftovers == []
