"""The timeline, hvd.stats() and the autotuner in whole jobs."""

import os
import re
import signal

from support.jobs import start_job
from support.suites import Suite
from support.timelines import read_timeline

ENDLESS = """
import os, time, numpy, kvstore_hvd as hvd
hvd.init()
print(f"rank {hvd.rank()} is process {os.getpid()}.")
while True:
    hvd.allreduce(numpy.ones(10), name="w")
    time.sleep(0.005)
"""

test_three_ranks_on_two_hosts = Suite(["test_seeing.py"], hosts=(2, 1))


def test_the_timeline_is_readable_after_its_writer_is_killed(tmp_path):
    path = tmp_path / "trace.json"
    with start_job(["-c", ENDLESS], env={"HOROVOD_TIMELINE": path}) as job:
        (pid,) = re.findall(r"rank 0 is process (\d+)\.", job.wait_for("is process", 2))
        job.wait_until(lambda: b'"rank 1"' in path.read_bytes() and path.stat().st_size > 50_000, "record")
        os.kill(int(pid), signal.SIGKILL)
        assert job.finish().status != 0
    rows, _ = read_timeline(path)
    assert set(rows) == {("tensor 'w'", 0), ("tensor 'w'", 1)}
