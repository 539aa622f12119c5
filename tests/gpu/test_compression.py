"""PowerSGD and 2bit on real NCCL ranks that share one GPU."""

from support.gpu_jobs import SHARING_A_GPU, gpu_mpi
from support.suites import Suite


def on_cupy(ranks, without=None, **env):
    variables = {**SHARING_A_GPU, "TEST_ON_CUPY": 1, **env}
    return Suite(["test_compression_on_gpus.py"], ranks, without=without, mpi=gpu_mpi(), env=variables)


test_alone = on_cupy(1, without="join")
test_three_ranks = on_cupy(3, HOROVOD_NUM_NCCL_STREAMS=2)
test_in_tiers = on_cupy(4, without="float16|float64", DDL_OPTIONS="-mode b:2x2")
