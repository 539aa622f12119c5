"""The timeline, hvd.stats() and the autotuner in whole jobs."""

import json
import os
import re
import signal
import sys

from support.jobs import run_hvdrun, run_job, start_job
from support.sample import LONG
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


SLOW_ON_RANK_1 = """
import json, time, mxnet as mx, kvstore_hvd as hvd
net = mx.gluon.nn.Dense(2, in_units=2)
net.initialize()
pairs = (net.weight, "adam"), (net.bias, "ftrl")
trainers = [mx.gluon.Trainer([param], name, kvstore="horovod") for param, name in pairs]
for step in range(5):
    time.sleep(0.1 * hvd.rank())
    with mx.autograd.record():
        loss = net(mx.nd.ones((1, 2)))
    loss.backward()
    for trainer in trainers:
        trainer.step(1)
    mx.nd.waitall()
print(f"stats {json.dumps(hvd.stats())}\\n", end="")  # in one write, or the ranks' lines can mix
"""


def test_the_summary_names_the_route_the_slowest_rank_and_why_an_update_is_not_fused():
    job = run_hvdrun(["-np", 2, "--summary", "--log-level", "info", sys.executable, "-c", SLOW_ON_RANK_1])
    assert job.status == 0, job.output
    for line in (
        "The job has 2 ranks. Route of CPU arrays: shared memory on one host",
        "Summary: 2 ranks, route: shared memory on one host",
        r"10 steps, \S+ a second",
        r"waiting for exchanges: \d+% of the time",
        "slowest: rank 1, which kept the others waiting for",
        "updates of trainer 0: fused$",
        "updates of trainer 1: not fused, as .* not Ftrl",
    ):
        assert len(re.findall(line, job.output, re.MULTILINE)) == 1, job.output
    shares = [json.loads(text)["waiting_share"] for text in re.findall(r"stats (.*)", job.output)]
    assert len(shares) == 2 and 0 <= min(shares) < max(shares) <= 1
    assert "link between hosts" not in job.output


@LONG
def test_between_hosts_the_summary_gives_the_links_share():
    script = SLOW_ON_RANK_1.replace('"horovod"', '"horovod", compression_params={"type": "fp16"}')
    job = run_job(["-c", script], hosts=(1, 1), env={"KVSTORE_HVD_SUMMARY": 1})
    assert job.status == 0, job.output
    assert len(re.findall(r"link between hosts: in use \d+% of the time", job.output)) == 1, job.output
    stats = list(map(json.loads, re.findall(r"stats (.*)", job.output)))
    assert [(0 < each["link_share"] < 1, each["compression"]) for each in stats] == [(True, "fp16")] * 2
