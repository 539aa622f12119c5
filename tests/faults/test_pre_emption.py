"""After a SIGTERM every rank has the whole grace period, and no more."""

import os
import signal
import sys
import time

from support.faults import MXNET, NUMPY, check, for_each_under_both_mpis, start_script, under_both_mpis
from support.jobs import start_hvdrun

SAVE = """
def save_and_exit(*_):
    if rank == 0:
        time.sleep(3)
        say("saved")
    sys.exit(143)
"""
TRAIN = """
say("training")
while True:
    hvd.allreduce(own, name="gradient")
    time.sleep(0.02)
"""
WAYS_TO_SAVE = [
    f"{SAVE}signal.signal(signal.SIGTERM, save_and_exit){TRAIN}",
    f"{SAVE}if rank == 0:\n    signal.signal(signal.SIGTERM, save_and_exit){TRAIN}",
    f"{SAVE}signal.signal(signal.SIGTERM, save_and_exit)\nsay('training')\ntime.sleep(600 * (rank == 0))",
]


def terminate(mpi, code, prelude=NUMPY, flags=("--max-restarts", 1), **options):
    with start_script(mpi, code, prelude=prelude, hvdrun=flags, **options) as job:
        job.wait_for("training", 2)
        time.sleep(0.2)
        sent = time.time()
        os.kill(job.pid, signal.SIGTERM)
        ended = job.finish()
    assert "Restarting" not in ended.output
    return ended, sent


@for_each_under_both_mpis(WAYS_TO_SAVE)
def test_rank_0_saves_although_rank_1_exits_dies_or_has_ended(mpi, code):
    job, sent = terminate(mpi, code)
    check(job, "saved", fails=143, within=3 + 7, since=sent)


@under_both_mpis
def test_rank_0_validates_while_rank_1_is_blocked_and_the_workers_live_on(mpi):
    code = """
    data = mx.gluon.data.DataLoader(mx.gluon.data.ArrayDataset(np.arange(8.0)), 4, num_workers=1)
    workers = data._worker_pool._pool[:]
    checkpoint = hvd.Checkpoint("runs")
    from kvstore_hvd.process import signals
    say("training")
    while rank == 0 and not signals.stop_came():
        time.sleep(0.02)
    time.sleep(2.5 * (rank == 0))
    hvd.allreduce(mx.nd.ones(1)).wait_to_read()
    assert checkpoint.stop_requested() and workers[0].is_alive() and len(list(data)) == 2
    checkpoint.save(epoch=1)
    say("saved", checkpoint.restore())
    """
    job, sent = terminate(mpi, code, MXNET)
    check(job, "(saved {'epoch': 1}.*){2}", fails=143, within=3 + 7, since=sent)


@under_both_mpis
def test_the_grace_period_is_a_setting(mpi):
    code = f"signal.signal(signal.SIGTERM, signal.SIG_IGN){TRAIN}"
    job, sent = terminate(mpi, code, env={"KVSTORE_HVD_GRACE_SECONDS": 1})
    check(job, fails=143, within=1 + 4, since=sent)
    assert job.ended - sent > 1


@under_both_mpis
def test_a_script_that_never_asks_still_ends_after_a_sigterm(mpi):
    code = f"hvd.Checkpoint('runs')\nmark()\nrank and signal.raise_signal(signal.SIGTERM){TRAIN}"
    with start_script(mpi, code, env={"KVSTORE_HVD_GRACE_SECONDS": 0.5}) as job:
        check(job.finish(), r"has not asked stop_requested\(\)", fails=143, within=5)


WRAPPED = """
import os, signal, sys, time
def save_and_exit(number, _):
    signal.signal(number, signal.SIG_IGN)
    time.sleep(2.5)
    sys.exit("saved")
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(int(sys.argv[1]), save_and_exit)
print("training")
time.sleep(600)
"""
# A shell dies of these signals, and `timeout` leaves the process group that mpiexec signals.
SHELL, TIMEOUT = ["sh", "-c", '"$@"; true', "sh"], ["timeout", "600"]


@for_each_under_both_mpis([(SHELL, signal.SIGTERM), (SHELL, signal.SIGUSR1), (TIMEOUT, signal.SIGTERM)])
def test_a_rank_behind_a_wrapper_has_time_to_save(mpi, case):
    wrapper, number = case
    with start_hvdrun(["-np", 1, *wrapper, sys.executable, "-c", WRAPPED, int(number)], mpi=mpi) as job:
        job.wait_for("training")
        time.sleep(1)  # so small a program can be up before hvdrun has heard that the job has started
        os.kill(job.pid, number)
        check(job.finish(), ":saved", fails=128 + number)


@under_both_mpis
def test_a_rank_in_a_process_group_of_its_own_ends_with_mpiexec(mpi):
    with start_hvdrun(
        ["-np", 1, *TIMEOUT, sys.executable, "-c", WRAPPED, int(signal.SIGUSR2)], mpi=mpi
    ) as job:
        job.wait_for("training")
        time.sleep(1)
        os.kill(job.pid, signal.SIGKILL)  # so that it cannot clean up, as it cannot on another host
        check(job.finish(), fails=True)
