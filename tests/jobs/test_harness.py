"""Other tests trust the harness to see leftovers and to keep hosts apart, so check that it does."""

import os
import re
import subprocess
import sys

import pytest

from support.hosts import MODES, Hosts, namespaces_work
from support.jobs import run_job, start_job
from support.links import Links, Throttle

USABLE_MODES = MODES if namespaces_work() else ("loopback",)

LAYOUT = """
from mpi4py import MPI
world = MPI.COMM_WORLD
sizes = world.gather(world.Split_type(MPI.COMM_TYPE_SHARED).size)
if world.rank == 0:
    print(f"{MPI.get_vendor()[0]} {sizes}")
"""


@pytest.mark.parametrize("mode", USABLE_MODES)
def test_mpi_sees_separate_hosts(mpi, mode):
    with Hosts((3, 1), mode) as hosts:
        job = run_job(["-c", LAYOUT], mpi=mpi, hosts=hosts)
    assert (job.status, job.leftovers) == (0, []), job.output
    assert f"{'MPICH' if mpi == 'mpich' else 'Open MPI'} [3, 3, 3, 1]" in job.output


@pytest.mark.parametrize("mode", USABLE_MODES)
def test_a_host_that_is_cut_off_gets_no_messages(mpi, mode, tmp_path):
    code = """
import os, time
from mpi4py import MPI
world = MPI.COMM_WORLD
world.Barrier()
print("ready")
while not os.path.exists("cut"):
    time.sleep(0.01)
request = world.Ibarrier()
time.sleep(0.3)
open(f"{world.rank}.{any(request.Test() for _ in range(1000))}", "w")
time.sleep(100)
"""
    expected = ["0.False", "1.False", "cut"] if mode == "namespaces" else ["0.False", "cut"]
    with Hosts((1, 1), mode) as hosts, start_job(["-c", code], mpi=mpi, hosts=hosts, cwd=tmp_path) as job:
        job.wait_for("ready", count=2)
        job.hosts.cut_off(1)
        (tmp_path / "cut").touch()
        job.wait_until(lambda: len(os.listdir(tmp_path)) == len(expected), "write its files")
    assert sorted(os.listdir(tmp_path)) == expected


@pytest.mark.parametrize("mode", USABLE_MODES)
def test_each_host_keeps_to_its_cores(mode):
    cores = [[min(os.sched_getaffinity(0))], [max(os.sched_getaffinity(0))]]
    code = "import os; print(f\"{os.environ['KVSTORE_TEST_HOST']} on {sorted(os.sched_getaffinity(0))}\")"
    with Hosts((1, 1), mode, cores=cores) as hosts:
        job = run_job(["-c", code], hosts=hosts)
    assert all(f"{name} on {own}" in job.output for name, own in zip(hosts.names, cores)), job.output


if namespaces_work():

    def test_links_count_bytes_and_what_a_throttle_drops():
        with Hosts((1, 1), mtu=9000) as hosts:
            links, (sender, _) = Links(hosts), hosts.links()[1]
            send = "import socket; socket.socket(type=socket.SOCK_DGRAM).sendto(bytes(8000), ({!r}, 9))"

            def counts_under(throttle):
                links.throttle(throttle)
                before = links.counters()
                command = [*sender.enter, sys.executable, "-c", send.format(hosts.names[1])]
                subprocess.run(command, check=True, timeout=60)
                return links.counters() - before

            for throttle in (Throttle(1e9), None):
                counts = counts_under(throttle)
                assert 8000 < counts["bytes"] < 16000 and not counts["drops"]
            counts = counts_under(Throttle(1e9, burst_kib=4))  # a larger packet can never pass
            assert counts["bytes"] < 8000 and counts["drops"] == 1


def test_leftovers_are_reported_and_then_removed():
    code = """
import os, subprocess, time
from subprocess import DEVNULL
open(f"/dev/shm/kvstore_hvd-{os.getpid()}-0", "w")
subprocess.Popen(["sleep", "100"], start_new_session=True, stdout=DEVNULL, stderr=DEVNULL)
time.sleep(0.5)
"""
    process, file = run_job(["-c", code], ranks=1).leftovers
    assert re.fullmatch(r"process \d+: sleep 100 ", process)
    assert file.startswith("/dev/shm/kvstore_hvd-") and not os.path.exists(file)


def test_the_deadline_shows_the_output():
    with pytest.raises(AssertionError, match=r"(?s)did not end within 2 s.*stuck"):
        run_job(["-c", "import time; print('stuck'); time.sleep(100)"], deadline=2)
