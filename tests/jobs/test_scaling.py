"""Jobs of up to 8 ranks on one host, and of 4 on two hosts that talk TCP."""

import re
import sys
from pathlib import Path

import pytest

from support.hosts import Hosts
from support.jobs import run_hvdrun, run_job
from support.links import Throttle
from support.sample import LONG
from support.suites import Suite

SCRIPTS = Path(__file__).with_name("scripts")
EVERY_MODE = ["test_across_hosts.py"]
COLLECTIVES = [f"test_numpy_{topic}.py" for topic in ("collectives", "errors", "join", "process_sets")]

test_eight_ranks = Suite(["test_host_sums.py"], 8, share=0.5)
test_even_hosts_under_mpich = Suite(EVERY_MODE, hosts=(2, 2), share=0)
test_even_hosts_under_openmpi = Suite(EVERY_MODE, hosts=(2, 2), mpi="openmpi", share=0)
test_uneven_hosts_under_mpich = Suite(EVERY_MODE, hosts=(3, 1), share=0)
test_uneven_hosts_under_openmpi = Suite(EVERY_MODE, hosts=(3, 1), mpi="openmpi")
test_slices_on_two_ranks = Suite(["test_slices.py", "test_replay.py"], 2, share=0)
test_slices_on_three_ranks = Suite(["test_slices.py"], 3, share=0)
test_slices_across_hosts = Suite(["test_slices.py", "test_replay.py"], hosts=(2, 1))
SCHEDULES, MPI_ALONE = ["test_between_hosts.py"], {"KVSTORE_HVD_SHARED_MEMORY": 0}
test_schedules_on_uneven_hosts = Suite(SCHEDULES, hosts=(2, 1, 2), mpi="openmpi")
test_schedules_on_uneven_hosts_by_mpi_alone = Suite(SCHEDULES, hosts=(3, 2), env=MPI_ALONE, share=0)
test_schedules_on_even_hosts = Suite(SCHEDULES, hosts=(2, 2, 2, 2), share=0)
test_schedules_on_even_hosts_by_mpi_alone = Suite(SCHEDULES, hosts=(2, 2, 2), env=MPI_ALONE, share=0)
test_schedules_on_one_host = Suite(SCHEDULES, 3, share=0)
test_schedules_in_tiers_on_one_host = Suite(SCHEDULES, 4, env={"DDL_OPTIONS": "-mode b:2x2"}, share=0)
test_schedules_in_two_blocks = Suite(SCHEDULES, 9, env=MPI_ALONE, share=0.3)
test_schedules_in_three_blocks = Suite(SCHEDULES, 19, env=MPI_ALONE, mpi="openmpi", share=0)
test_collectives_across_hosts = Suite(
    COLLECTIVES, hosts=(2, 2), share=0, env={"HOROVOD_HIERARCHICAL_ALLGATHER": 1}
)


@LONG
def test_hvdrun_trains_across_hosts_with_a_fixed_payload():
    with Hosts((3, 1)) as hosts:
        command = ["-np", 4, "-H", hosts.spec, sys.executable, SCRIPTS / "train_across_hosts.py"]
        job = run_hvdrun(command, hosts=hosts, env={"HOROVOD_FIXED_PAYLOAD": 4}, deadline=120)
    assert job.status == 0, job.output
    places, digests = zip(*re.findall(r"(\d of 4 on \S+) weights (\w+)", job.output))
    assert sorted(places) == [f"1 of 4 on {hosts.names[1]}", *[f"3 of 4 on {hosts.names[0]}"] * 3]
    assert len(set(digests)) == 1
    assert "does not fit" not in job.output
    assert not job.leftovers


@pytest.mark.parametrize(
    ("limit_kib", "expected"),
    [(128, ["124"]), pytest.param(8, [], marks=LONG), pytest.param(1024, [], marks=LONG)],
)
def test_messages_between_hosts_are_cut_to_the_transports_eager_limit(limit_kib, expected):
    script = "import kvstore_hvd as hvd, numpy as np; hvd.init(); own = np.arange(10**6) + hvd.rank(); "
    script += "assert (hvd.allreduce(own, op=hvd.Sum) == 2 * np.arange(10**6) + 1).all()"
    env = {"OMPI_MCA_btl_tcp_eager_limit": 1024 * limit_kib, "OMPI_MCA_btl_tcp_max_send_size": 2**21}
    job = run_job(["-c", script], hosts=(1, 1), mpi="openmpi", env={**env, "HOROVOD_LOG_LEVEL": "info"})
    assert job.status == 0, job.output
    assert re.findall(r"have at most (\d+) KiB", job.output) == expected


def growth_of_memory(operation, hosts):
    job = run_job([SCRIPTS / "one_way_memory.py", operation], hosts=hosts, mpi="openmpi", deadline=120)
    assert job.status == 0, job.output
    return max(map(int, re.findall(r"grew by (-?\d+) MiB", job.output)))


@LONG
def test_a_broadcast_does_not_pile_up_before_a_slow_link():
    with Hosts((1, 1, 1, 1)) as hosts:
        if hosts.mode == "namespaces":
            switch, ports = hosts.links()[0]
            switch.batch("tc", [Throttle(4e8).command(ports[2])])
        assert growth_of_memory("broadcast", hosts) < 8


@LONG
def test_a_rank_that_gets_all_of_a_reducescatter_needs_little_more_memory():
    assert growth_of_memory("reducescatter", (8, 8, 1)) < 8
