"""Runs a script of tests/gpu/scripts, or a suite, on several real NCCL ranks that share one GPU."""

import shutil

from support.jobs import TESTS, run_job
from support.suites import Suite

SHARING_A_GPU = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_DEBUG": "WARN"}
# The tests with what gpu_mxnet.py lacks: Modules, sparse arrays, BatchNorm, or operators that do not wait.
NEEDS_CUDA_BUILD = "[Mm]odule|sparse|claim_to_read|pass_between_the_sums|peer_is_late|pushes|updater"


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


def on_gpu(files, ranks=2, without=None, **env):
    """With the GPU as MXNet's default context."""
    # TF32 would round more coarsely than these tests allow.
    variables = {**SHARING_A_GPU, "TEST_ON_GPU": 1, "NVIDIA_TF32_OVERRIDE": 0, **env}
    return Suite(files, ranks, without=without, mpi=gpu_mpi(), env=variables)
