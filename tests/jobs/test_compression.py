"""Runs the suites of PowerSGD and 2bit. Paddle's is among those of test_paddle.py."""

from support.suites import Suite
from support.versions import MXNET2, using

FILES = ["test_powersgd.py"]
SHARDED = {"KVSTORE_HVD_SHARD_OPTIMIZER": 1}

test_three_ranks = Suite(FILES, 3, share=0.5)
test_two_ranks_that_ask_for_sharding = Suite(FILES, 2, without="stay_fused", share=0, env=SHARDED)
test_two_hosts = Suite(FILES, hosts=(2, 1), share=0)
test_one_rank = Suite(FILES, 1, mpi=None, without="disagree|add_nothing", share=0)
test_mxnet_2 = Suite(FILES, 2, without="Module|stay_fused", share=0, env=using(MXNET2))

HOSTS, MPI_ALONE = ["test_compression_between_hosts.py"], {"KVSTORE_HVD_SHARED_MEMORY": 0}

test_three_uneven_hosts = Suite(HOSTS, hosts=(2, 1, 2), mpi="openmpi", share=0.3)
test_four_hosts = Suite(HOSTS, hosts=(1, 1, 1, 1), share=0)
test_even_hosts = Suite(HOSTS, hosts=(2, 2, 2), share=0)
test_uneven_hosts_by_mpi_alone = Suite(HOSTS, hosts=(3, 2), env=MPI_ALONE, share=0)
test_two_blocks_of_ranks = Suite(HOSTS, 9, env=MPI_ALONE, mpi="openmpi", share=0)

ON_GPUS = ["test_compression_on_gpus.py"]
TWO_BY_TWO = {"hosts": (2, 2), "share": 0, "without": "float16|float64"}

test_stand_in_gpus = Suite(ON_GPUS, 3, share=0.5)
test_one_stand_in_gpu = Suite(ON_GPUS, 1, mpi=None, without="join", share=0)
test_stand_in_gpus_in_tiers = Suite(ON_GPUS, env={"HOROVOD_TORUS_ALLREDUCE": 1}, **TWO_BY_TWO)
test_stand_in_gpus_through_hosts = Suite(ON_GPUS, env={"HOROVOD_HIERARCHICAL_ALLREDUCE": 1}, **TWO_BY_TWO)
