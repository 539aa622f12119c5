"""Forks while work is pending and a peer is late."""

from support.faults import LEAN_MXNET, MXNET, check, run_script, under_both_mpis
from support.jobs import TESTS

FORKS = (TESTS / "faults" / "scripts" / "forks.py").read_text()


@under_both_mpis
def test_every_kind_of_fork_with_engine_ops_pending(mpi):
    job = run_script(mpi, FORKS, prelude=LEAN_MXNET)
    check(job, "rank 0 is done", "rank 1 is done", "ValueError: only the child fails", fails=False)
    assert "Ending the job" not in job.output


@under_both_mpis
def test_without_mxnet_a_fork_does_not_wait_for_the_peer(mpi):
    code = """
    if rank == 0:
        handle = hvd.allreduce_async(own, name="before", op=hvd.Sum)
        if (child := os.fork()) == 0:
            for call in (handle.wait, hvd.join):
                try:
                    call()
                except RuntimeError as error:
                    say(error)
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    hvd.barrier()
    result = handle.wait() if rank == 0 else hvd.allreduce(own, name="before", op=hvd.Sum)
    assert (result == total).all()
    """
    check(run_script(mpi, code), "(A forked child process.*){2}", fails=False)


@under_both_mpis
def test_a_fork_that_waits_for_a_late_peer_is_a_stall_like_any_other(mpi):
    code = """
    if rank == 0:
        hvd.allreduce(mx.nd.ones(4), name="pending")
        os.fork()
    time.sleep(600)
    """
    job = run_script(mpi, code, prelude=MXNET, env={"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": 2})
    check(job, "'pending': sent by rank 0, not by rank 1", fails=1)


@under_both_mpis
def test_a_killed_rank_ends_the_job_although_its_workers_live(mpi):
    code = """
    if os.fork() == 0:
        time.sleep(600)
    hvd.barrier()
    if rank == 1:
        mark()
        os.kill(os.getpid(), signal.SIGKILL)
    hvd.allreduce(own, name="awaited")
    """
    check(run_script(mpi, code), fails=True, within=5)
