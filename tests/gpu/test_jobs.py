"""Whole jobs on real NCCL ranks. They share one GPU, which shows correctness and never speed."""

import importlib.util
import json
import re
import sys

import pytest

from support.gpu_jobs import SHARING_A_GPU, gpu_mpi, run_gpu_job, run_script
from support.jobs import TESTS, run_hvdrun


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


@needs("mxnet")
@pytest.mark.parametrize("rings", [1, 2])
@pytest.mark.parametrize("ranks", [2, 4])
def test_the_store(ranks, rings):
    run_gpu_job("through_store.py", ranks, env={"HOROVOD_NUM_NCCL_STREAMS": rings})


@pytest.mark.parametrize(
    ("ranks", "env"),
    [
        (1, {}),
        (1, {"KVSTORE_HVD_FORCE_EXCHANGE": 1}),
        (2, {"HOROVOD_BATCH_D2D_MEMCOPIES": 0}),
        (4, {"HOROVOD_NUM_NCCL_STREAMS": 2}),
    ],
    ids=["alone", "forced", "unbatched", "four"],
)
def test_cupy_arrays(ranks, env):
    run_gpu_job("on_cupy.py", ranks, env=env)


@needs("torch")
@pytest.mark.parametrize("script", ["on_torch.py", "on_streams.py"])
def test_torch_tensors(script):
    run_gpu_job(script, 2)


@needs("torch")
def test_an_eager_replica_equals_ddp(tmp_path):
    run_gpu_job("against_ddp.py", 2, tmp_path / "rendezvous", env={"GLOO_SOCKET_IFNAME": "lo"})


def test_a_killed_rank_gets_the_blame():
    command = ["-np", 2, sys.executable, TESTS / "gpu" / "scripts" / "killed.py"]
    job = run_hvdrun(command, mpi=gpu_mpi(), env=SHARING_A_GPU, deadline=150)
    assert job.status != 0 and re.search(
        r"rank 1 on \S+ was ended by signal 9|heard from rank 1", job.output.splitlines()[-1]
    ), job.output


def test_two_ranks_on_one_gpu_are_told_what_to_do():
    job = run_script("same_gpu.py", 2)
    assert job.status != 0 and "The coordinator failed" not in job.output, job.output
    assert "Ranks [0, 1] use the same GPU" in job.output and "mx.gpu(hvd.local_rank())" in job.output, (
        job.output
    )


def test_process_sets_rooted_collectives_and_join():
    run_gpu_job("groups.py", 4)


@pytest.mark.parametrize(
    ("host_of", "variable", "value", "communicator_sizes"),
    [
        ("0,0,2,2", "HOROVOD_TORUS_ALLREDUCE", "1", "2,2"),
        ("0,0,2,2", "HOROVOD_HIERARCHICAL_ALLREDUCE", "1", "2"),
        ("0,0,2,2", "DDL_OPTIONS", "-mode b:2x2", "2,2"),
        ("0,0,0,3", "HOROVOD_TORUS_ALLREDUCE", "1", "4"),
        ("0,0,0,3", "HOROVOD_HIERARCHICAL_ALLREDUCE", "1", "4"),
    ],
)
def test_tiers(host_of, variable, value, communicator_sizes):
    env = {"TEST_HOST_OF": host_of, variable: value, "HOROVOD_HIERARCHICAL_ALLGATHER": 1}
    run_gpu_job("tiered.py", 4, communicator_sizes, env=env)


def test_tensors_over_2_gib():
    run_gpu_job("huge.py", 1, env={"KVSTORE_HVD_FORCE_EXCHANGE": 1})


def test_an_asynchronous_error_aborts_a_stuck_collective_and_ends_the_job():
    job = run_script("stuck.py", 2)
    assert job.status != 0 and job.leftovers == []
    message = "NCCL failed on GPU 0, among ranks [0, 1]: a planted error"
    assert f"the kernel has ended: {message}" in job.output, job.output
    assert job.output.count(message) > 1, job.output  # the watchdog's report has it too


def test_a_stream_that_waits_for_a_stuck_collective_never_goes_on():
    job = run_script("stuck.py", 2, "on_stream")
    assert job.status != 0 and job.leftovers == []
    assert "the stream is waiting" in job.output and "a planted error" in job.output, job.output
    assert "the stream has gone on" not in job.output, job.output


def test_the_timeline_has_the_phases_of_each_rank_and_ring(tmp_path):
    path = tmp_path / "timeline.json"
    run_gpu_job("traced.py", 2, env={"HOROVOD_TIMELINE": path, "HOROVOD_NUM_NCCL_STREAMS": 2})
    events = json.loads(path.read_text())
    for phase in ("pack", "reduce", "unpack"):
        spans = [event for event in events if event["name"] == phase]
        assert sorted((span["tid"] - 1, span["args"]["ring"]) for span in spans) == sorted(
            2 * [(0, 0), (0, 1), (1, 0), (1, 1)]
        )
        assert all(span["dur"] > 0 for span in spans)
